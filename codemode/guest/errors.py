"""The exceptions that a failed call raises in a script."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BUILT_IN: tuple[Any, ...] = (ValueError, KeyError, LookupError, TypeError, RuntimeError, OSError)
_BASES = {
    kind.__name__: kind
    for kind in (*_BUILT_IN, *OSError.__subclasses__(), *ConnectionError.__subclasses__())
    if kind.__module__ == "builtins"
}
_classes: dict[str, type[Exception]] = {}


class ToolError(Exception):
    """A tool failed. Where the tool raised a common built-in exception, this is one of those too."""

    __module__ = "builtins"


def as_exception(described: dict[str, Any]) -> Exception:
    name = described["type"]
    if name in _BASES and name not in _classes:
        _classes[name] = type(name, (_BASES[name], ToolError), {"__module__": "builtins"})
    error = _classes.get(name, ToolError)(described["message"])
    if isinstance(error, OSError):
        error.errno = described.get("errno")
    return error
