"""The worker's end of the line protocol, shared by the script's threads and event loops."""

from __future__ import annotations

import gc
from _thread import allocate_lock
from os import _exit, read, write
from select import POLLIN, poll
from time import monotonic

from .spinning import Spinner
from .values import pack
from .wire import decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _thread import LockType
    from collections.abc import Callable
    from typing import Any

    Message = dict[str, Any]

READ_BYTES = 2**16
_HEAD_BYTES = 64
BATCH = 64  # calls to a write, so that the host starts on them while the script makes more

_BUILT_IN: tuple[Any, ...] = (ValueError, KeyError, LookupError, TypeError, RuntimeError, OSError)
_BASES = {
    kind.__name__: kind
    for kind in (
        *_BUILT_IN,
        *OSError.__subclasses__(),
        *ConnectionError.__subclasses__(),
    )
    if kind.__module__ == "builtins"
}
_error_classes: dict[str, type[Exception]] = {}


class ToolError(Exception):
    """A tool failed. Where the tool raised a common built-in exception, this is one of those too."""

    __module__ = "builtins"


def outcome(reply: Message) -> Any:
    """The value in a reply. Raises the error in it."""
    if "error" not in reply:
        return reply["value"]
    name = reply["error"]["type"]
    if name == "MemoryError":  # ours, not the tool's
        raise MemoryError(reply["error"]["message"])
    if name in _BASES and name not in _error_classes:
        _error_classes[name] = type(name, (_BASES[name], ToolError), {"__module__": "builtins"})
    error = _error_classes.get(name, ToolError)(reply["error"]["message"])
    if isinstance(error, OSError):
        error.errno = reply["error"].get("errno")
    raise error


class Bridge:
    def __init__(self, fd: int) -> None:
        self.attach(fd)
        self.spinner = Spinner()
        self.is_open = False
        self.last_id = 0
        self.waiting: dict[int, Callable[[Message], object]] = {}
        self.runs: list[Message] = []
        self._outbox: list[bytes] = []
        self._partial = bytearray()
        self._is_cut = False
        self._sleepers: list[LockType] = []
        self._reading = allocate_lock()
        self.sending = allocate_lock()

    def attach(self, fd: int) -> None:
        self.fd = fd
        self._poll = poll()
        self._poll.register(fd, POLLIN)

    def disown(self) -> None:
        """In a process that the script forked, whose messages would mix with its parent's."""
        self.is_open = False
        self.fd = -1

    def request(self, body: bytes, on_reply: Callable[[Message], object], flush: bool = True) -> int:
        """Sends `body`, an encoded JSON object, under a new id."""
        if not self.is_open:
            raise RuntimeError("tools can be called only while a run lasts, and only from its own process")
        with self.sending:
            number = self.last_id = self.last_id + 1
            self.waiting[number] = on_reply
            self._outbox.append(b'{"id":%d,%b\n' % (number, body[1:]))
            if flush or len(self._outbox) >= BATCH:
                self._flush()
        return number

    def exchange(self, body: bytes) -> Any:
        replies: list[Message] = []
        self.request(body, replies.append)
        self.wait(replies.__len__)
        return outcome(replies.pop())

    def ask(self, helper: str, *args: Any) -> Any:
        return self.exchange(encode({"type": "helper", "name": helper, "args": [pack(arg) for arg in args]}))

    def cancel(self, number: int) -> None:
        """Tells the host not to start this call. If it has started, it goes on."""
        self.send(b'{"type":"cancel","id":%d}\n' % number)

    def send(self, line: bytes = b"") -> None:
        with self.sending:
            self._outbox.append(line)
            self._flush()

    def _flush(self) -> None:
        data = b"".join(self._outbox)
        self._outbox.clear()
        if data:
            self.write(data)

    def write(self, data: bytes) -> None:
        sent = write(self.fd, data)
        while sent < len(data):
            sent += write(self.fd, memoryview(data)[sent:])

    def is_readable(self, milliseconds: float) -> bool:
        return bool(self._poll.poll(milliseconds))

    def wait(self, is_done: Callable[[], object], seconds: float | None = None) -> None:
        """Reads until `is_done()`, or sleeps while another thread does the reading."""
        deadline = None if seconds is None else monotonic() + seconds
        while not is_done():
            left = None if deadline is None else deadline - monotonic()
            if left is not None and left <= 0:
                return
            if not self.receive(left, is_done, spin=True):
                alarm = allocate_lock()
                alarm.acquire()
                self._sleepers.append(alarm)
                # The reader may have left before it could see the alarm.
                if self._reading.locked() and not is_done():
                    alarm.acquire(timeout=-1 if left is None else left)

    def receive(
        self, seconds: float | None = 0, is_done: Callable[[], object] = bool, spin: bool = False
    ) -> bool:
        """Dispatches what arrives within `seconds`. False if another thread is reading."""
        if not self._reading.acquire(False):
            return False
        try:
            if not is_done() and self._arrives(seconds, spin):
                self.dispatch(read(self.fd, READ_BYTES) or _exit(0))
        except ConnectionError:
            _exit(0)
        finally:
            self._reading.release()
            while self._sleepers:
                try:
                    self._sleepers.pop().release()
                except IndexError:  # the next reader took the last one
                    break
        return True

    def _arrives(self, seconds: float | None, spin: bool) -> object:
        poll = self._poll.poll
        return (spin and self.spinner.spin(poll)) or poll(None if seconds is None else seconds * 1000)

    def listen(self, loop: Any) -> None:
        loop.add_reader(self.fd, self.receive)

    def dispatch(self, data: bytes) -> None:
        if b"\n" not in data:
            return self._collect(data)
        lines: list[Any] = data.split(b"\n")
        rest = lines.pop()
        if self._partial:
            self._collect(lines[0])
            lines[0], self._partial = self._partial, bytearray()
        for line in lines:
            if not line:  # a nudge: a script is about to come
                self.spinner.is_on = True
                continue
            is_small = len(line) < READ_BYTES and not self._is_cut
            message = decode(line.decode()) if is_small else self._decode_large(line)
            if message["type"] == "run":
                self.runs.append(message)
            elif on_reply := self.waiting.pop(message["id"], None):
                on_reply(message)
        return self._collect(rest)

    def _collect(self, part: bytes) -> None:
        try:
            if not self._is_cut:
                self._partial += part
        except MemoryError:  # the rest of the line must still be read past
            self._is_cut = True
            del self._partial[_HEAD_BYTES:]

    def _decode_large(self, line: bytearray) -> Any:
        is_cut, self._is_cut = self._is_cut, False
        was_collecting = gc.isenabled()
        gc.disable()  # fresh JSON has no cycles, yet would set off one collection after another
        try:
            if not is_cut:
                return decode(line.decode())
        except MemoryError:
            pass
        finally:
            if was_collecting:
                gc.enable()
        head = decode(b",".join(line[:_HEAD_BYTES].split(b",")[:2]).decode() + "}")  # its type and id
        return head | {"error": {"type": "MemoryError", "message": "there is no room for this data"}}
