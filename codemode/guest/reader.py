"""Bytes from the host in, whole messages out, with no I/O."""

from __future__ import annotations

from binascii import a2b_base64
from marshal import loads

from .wire import decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Message = dict[str, Any]

READ_BYTES = 2**16


class Reader:
    def __init__(self) -> None:
        self._partial = bytearray()
        self._items: list[Any] = []  # of a list that is coming in parts

    def feed(self, data: bytes) -> list[Message]:
        lines: list[Any] = data.split(b"\n")
        rest = lines.pop()
        if lines and self._partial:
            self._partial += lines[0]
            lines[0], self._partial = self._partial, bytearray()
        if rest:
            self._partial += rest
        messages = []
        for line in lines:
            if not line:
                continue
            message = decode(line.decode())
            if message["type"] == "part":
                self._items += (
                    message["value"] if "value" in message else loads(a2b_base64(message["marshal"]))
                )
                continue
            if self._items:
                items, self._items = self._items, []
                if "value" in message:  # or else the rest of the list could not be sent
                    items += message["value"]
                    message["value"] = items
            messages.append(message)
        return messages
