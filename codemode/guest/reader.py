"""Bytes from the host in, whole messages out, with no I/O. One that there is no room for becomes an error."""

from __future__ import annotations

import gc

from .wire import decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Message = dict[str, Any]

READ_BYTES = 2**16
_HEAD_BYTES = 64
_PART = b'{"type":"part"'
_NO_ROOM = {"type": "MemoryError", "message": "there is no room for this data"}


class Reader:
    def __init__(self) -> None:
        self._partial = bytearray()
        self._is_cut = False  # whether all but the head of this line is being dropped
        self._begun: Message | None = None  # a reply whose list is coming in parts

    def feed(self, data: bytes) -> list[Message]:
        if b"\n" not in data:
            self._collect(data)
            return []
        lines: list[Any] = data.split(b"\n")
        rest = lines.pop()
        if self._partial:
            self._collect(lines[0])
            lines[0], self._partial = self._partial, bytearray()
        messages = []
        for line in lines:
            if len(line) >= READ_BYTES or self._is_cut or self._begun or line.startswith(_PART):
                messages += self._take_large(line)
            elif line:  # an empty one only wakes us
                messages.append(decode(line.decode()))
        if rest:
            self._collect(rest)
        return messages

    def _collect(self, data: bytes) -> None:
        try:
            if not self._is_cut:
                self._partial += data
        except MemoryError:  # the rest of the line must still be read past
            self._is_cut = True
            del self._partial[_HEAD_BYTES:]

    def _take_large(self, line: bytearray) -> list[Message]:
        begun, self._begun = self._begun, None
        is_lost, self._is_cut = self._is_cut or (begun and "error" in begun), False
        message = None if is_lost else _decode_if_room(line, begun["value"] if begun else None)
        if message is None:
            del begun
            type_and_id = b",".join(line[:_HEAD_BYTES].split(b",")[:2])
            message = decode(type_and_id.decode() + "}") | {"error": _NO_ROOM}
        if message["type"] == "part":
            self._begun = message
            return []
        return [message]


def _decode_if_room(line: bytearray, items: list[Any] | None) -> Message | None:
    """The message, with `items` before those of its value."""
    was_collecting = gc.isenabled()
    gc.disable()  # fresh JSON has no cycles, yet would set off one collection after another
    try:
        _room_to_read_on = bytes(4 * READ_BYTES)
        message: Message = decode(line.decode())
        if items and "value" in message:
            items += message["value"]
            message["value"] = items
    except MemoryError:
        return None
    finally:
        if was_collecting:
            gc.enable()
    return message
