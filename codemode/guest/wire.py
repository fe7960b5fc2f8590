"""JSON through the C half of the `json` module: quick to load, and out of a script's reach."""

from __future__ import annotations

import _json

from .values import TAG, untag

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_MESSAGE_VALUES = 1_000_000
_TAG_KEY = f'"{TAG}"'


class _ScannerOptions:
    strict = True
    object_pairs_hook = None
    parse_float, parse_int, parse_constant = float, int, float

    def __init__(self, object_hook: Any) -> None:
        self.object_hook = object_hook


_c_json: Any = _json
_scan = _c_json.make_scanner(_ScannerOptions(None))
_scan_tagged = _c_json.make_scanner(_ScannerOptions(untag))
_encode = _c_json.make_encoder(None, None, _json.encode_basestring, None, ":", ",", False, False, False)


def decode(text: str) -> Any:
    return (_scan_tagged if "$" in text and _TAG_KEY in text else _scan)(text, 0)[0]


def encode(packed: Any) -> bytes:
    """Raises ValueError for what the host would refuse, so that the script gets the error and its line."""
    encoded = "".join(_encode(packed, 0)).encode()
    if len(encoded) > MAX_MESSAGE_VALUES:
        if len(encoded) > MAX_MESSAGE_BYTES - 100:  # room for the envelope
            raise ValueError("more than 16 MiB cannot be sent at once; send less, or send it in parts")
        most = MAX_MESSAGE_VALUES - 10
        if sum(map(encoded.count, b",[{")) > most and _count_values(packed) > most:
            raise ValueError(
                "more than 1,000,000 values cannot be sent at once; send less, or send it in parts"
            )
    return encoded


def _count_values(packed: Any) -> int:
    count, level = 0, [packed]
    while level:
        count += len(level)
        level = [
            item
            for parent in level
            if type(parent) in (list, tuple, dict)
            for item in (parent.values() if type(parent) is dict else parent)
        ]
    return count
