"""JSON as editors keep their settings in it: with comments and trailing commas."""

import json
import re
from typing import Any

# A string or a comment that never ends is kept whole, so that it is scanned once and the parser reports it.
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*+|/\*.*?\*/)|/\*.*", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*+[]}}])", re.DOTALL)


def loads(text: str) -> Any:
    """Refuses a key that is given twice, since one of its values would be lost."""
    strict = _TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text))
    return json.loads(strict, object_pairs_hook=_without_repeats)


def _blank(match: re.Match[str]) -> str:
    """Spaces keep an error's line and column true."""
    return "\n".join(" " * len(line) for line in match[1].split("\n")) if match[1] else match[0]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} is given twice")
        members[key] = value
    return members
