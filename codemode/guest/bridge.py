"""The worker's end of the line protocol, shared by the script's threads and event loops."""

from __future__ import annotations

import gc
from _thread import allocate_lock
from os import _exit, read, write
from select import POLLIN, poll
from time import monotonic

from .errors import as_exception
from .reader import READ_BYTES, Reader
from .spinning import Spinner
from .values import pack
from .wire import encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _thread import LockType
    from collections.abc import Callable
    from typing import Any, NoReturn

    from .reader import Message


class Bridge:
    def __init__(self, fd: int, write: Callable[[int, Any], int] = write) -> None:
        self.fd = fd
        self.spinner = Spinner()
        self.is_open = False
        self.last_id = 0
        self.waiting: dict[int, Callable[[Message], object]] = {}
        self.runs: list[Message] = []
        self.sending = allocate_lock()
        events = poll()
        events.register(fd, POLLIN)
        self.poll, self._write = events.poll, write
        self._reader = Reader()
        self._reading = allocate_lock()
        self._sleepers: list[LockType] = []

    def disown(self) -> None:
        """In a process that the script forked, whose messages would mix with its parent's."""
        self.is_open = False
        self.fd = -1
        self.sending = allocate_lock()  # a thread that held it is not here to release it
        self.waiting.clear()

    def request(self, message: bytes, on_reply: Callable[[Message], object]) -> int:
        """Sends `message`, which is a JSON object, under a new id."""
        with self.sending:
            if not self.is_open:
                raise RuntimeError(
                    "tools can be called only while a run lasts, and only from its own process"
                )
            number = self.last_id = self.last_id + 1
            self.waiting[number] = on_reply
            self._write_all(b'{"id":%d,%b\n' % (number, message[1:]))
        return number

    def exchange(self, message: bytes) -> Any:
        replies: list[Message] = []
        self.request(message, replies.append)
        self.wait(replies.__len__)
        if "error" in replies[0]:
            raise as_exception(replies[0]["error"])
        return replies[0]["value"]

    def ask(self, helper: str, *args: Any, describe: Callable[[Any], str] | None = None) -> Any:
        packed = [pack(arg, describe) for arg in args]
        return self.exchange(encode({"type": "helper", "name": helper, "args": packed}))

    def cancel(self, number: int) -> None:
        """Tells the host not to start this call. If it has started, it goes on."""
        self.send(b'{"type":"cancel","id":%d}\n' % number)

    def send(self, line: bytes) -> None:
        with self.sending:
            self._write_all(line)

    def _write_all(self, data: bytes) -> None:
        sent = self._write(self.fd, data)
        while sent < len(data):
            sent += self._write(self.fd, memoryview(data)[sent:])

    def send_last(self, line: bytes) -> NoReturn:
        """Ends the last run, and then only waits: the host reads our usage from the kernel, and kills us."""
        self.sending.acquire()  # for good, so that a daemon's next call stops it as silently as an exit would
        try:
            self._write_all(line)
            while read(self.fd, READ_BYTES):
                pass
        finally:
            _exit(0)

    def close(self, line: bytes) -> None:
        """Ends a session's run. The host answers nothing more, so whoever still waits must be told."""
        with self.sending:
            self.is_open = False
            self._write_all(line)
        while self.waiting:
            number, on_reply = self.waiting.popitem()
            error = {"type": "RuntimeError", "message": "the run ended before this call"}
            on_reply({"id": number, "error": error})

    def wait(self, is_done: Callable[[], object], seconds: float | None = None) -> None:
        """Reads until `is_done()`, or sleeps while another thread does the reading."""
        deadline = None if seconds is None else monotonic() + seconds
        while not is_done():
            left = None if deadline is None else deadline - monotonic()
            if left is not None and left <= 0:
                return
            if not self.receive(left, is_done, True):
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
            if not is_done() and (
                (spin and self.spinner.is_on and self.spinner.spin(self.poll))
                or self.poll(seconds and seconds * 1000)
            ):
                self._dispatch(read(self.fd, READ_BYTES) or _exit(0))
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

    def _dispatch(self, data: bytes) -> None:
        # Fresh JSON has no cycles, yet would set off one collection after another. And a finalizer that
        # called a tool from here would wait for ever, since this thread is the one that reads.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            for message in self._reader.feed(data):
                if message["type"] == "run":
                    self.runs.append(message)
                elif on_reply := self.waiting.pop(message["id"], None):
                    on_reply(message)
        finally:
            if was_collecting:
                gc.enable()
