"""Refuses, unread, the arguments that would take too much of the host's memory once they were objects."""

from codemode.runtime.limits import MIB
from codemode.runtime.workers.protocol import ToolCall
from codemode.tools import pieces

MAX_VALUES = 500_000
"""In one call's arguments. No call starts while those under way hold as many."""
_MAX_DECODED_BYTES = 88 * MIB
_FEW_VALUES = 50_000  # So few fit beside the longest text that a message can hold.
_VALUE_BYTES, _STRING_BYTES = 40, 32
_MARK_BYTES = {b":": 80, b"{": 110, b"[": 60}
"""What CPython takes at worst for a key, a dict and a list, on top of the value and the string."""


def most_values(message: ToolCall) -> int:
    """A quick upper bound on the values in a call's arguments."""
    return sum(map(b"".join((message.kwargs, message.args)).count, (b",", b"[", b"{")))


def excess_of(message: ToolCall, most_values: int) -> str | None:
    """What its arguments have too much of, if anything."""
    if most_values < _FEW_VALUES:
        return None
    values, decoded_bytes = _measure(b"".join((message.kwargs, message.args)))
    if values > MAX_VALUES:
        return f"more than {MAX_VALUES:,} values"
    return "data that may take more than 88 MiB once read" if decoded_bytes > _MAX_DECODED_BYTES else None


def _measure(data: bytes) -> tuple[int, int]:
    """How many values JSON holds at any depth, not counting keys, and the most bytes that it may take."""
    values, strings, size, last = 0, 0, 0, b""
    for parts, is_inside in pieces.split_at_quotes(data):
        structure = b"0".join(parts[is_inside::2])
        values += sum(map(structure.count, b",[{")) - sum(map((last + structure).count, (b"[]", b"{}")))
        strings += len(parts) // 2
        size += sum(structure.count(mark) * cost for mark, cost in _MARK_BYTES.items())
        last = structure[-1:]
    if data.isascii() and b"\\u" not in data and b'"$tag":"str"' not in data:
        size += len(data) + _STRING_BYTES * strings
    else:  # One emoji makes every character of its string take four bytes.
        size += 4 * len(data) + 2 * _STRING_BYTES * strings
    return values, size + _VALUE_BYTES * values
