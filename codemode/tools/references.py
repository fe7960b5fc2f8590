"""Follows a JSON Schema's references to parts of itself."""

from typing import Any
from urllib.parse import unquote


def target_of(reference: object, root: object) -> object:
    """What a `$ref` points to within `root`, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return target
