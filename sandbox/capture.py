"""Moves a command's input and output, all three streams together, in bounded memory."""

import errno
import os
import select
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Literal

from sandbox.feed import Feed
from sandbox.process import Process

Stream = Literal["stdout", "stderr"]
_CHUNK = 1 << 16


class HeadAndTail:
    """Keeps the first and last bytes of a stream, `size` in all."""

    def __init__(self, size: int) -> None:
        self._size, self._total, self._tail_size = size, 0, 0
        self._head = bytearray()
        self._tail = deque[bytearray]()

    @property
    def cut(self) -> int:
        return max(self._total - self._size, 0)

    def add(self, data: bytes) -> None:
        self._total += len(data)
        room = self._size // 2 - len(self._head)
        self._head += data[:room]
        if not self._tail or len(self._tail[-1]) >= _CHUNK // 2:
            self._tail.append(bytearray())
        self._tail[-1] += (rest := data[room:])
        self._tail_size += len(rest)
        while len(self._tail) > 1 and self._tail_size - len(self._tail[0]) >= self._size - len(self._head):
            self._tail_size -= len(self._tail.popleft())

    def __bytes__(self) -> bytes:
        tail = memoryview(b"".join(self._tail))
        if not self.cut:
            return b"".join([self._head, tail])
        notice = b"\n[... %d bytes cut ...]\n" % self.cut
        return b"".join([self._head, notice, tail[len(tail) - (self._size - len(self._head)) :]])


def pump(process: Process, feed: Feed, deliver: Callable[[Stream, bytes], None]) -> None:
    """Feeds the process, and delivers its output until it has exited."""
    pipes: dict[Stream, IO[bytes] | None] = {"stdout": process.stdout, "stderr": process.stderr}
    pipes["stdout"] = process.terminal or process.stdout
    outputs = {pipe.fileno(): stream for stream, pipe in pipes.items() if pipe}
    # End of file is no sign of the end: a fork of this program may hold a pipe open.
    exited, announce = os.pipe()

    def wake(_: object) -> None:
        with suppress(BrokenPipeError), open(announce, "wb", buffering=0) as pipe:
            pipe.write(b"!")

    process.exited.add_done_callback(wake)
    with open(exited, "rb", buffering=0):
        while True:
            poll = select.poll()
            for fd in (exited, *outputs):
                poll.register(fd, select.POLLIN)
            if awaited := feed.awaited():
                poll.register(*awaited)
            ready = {fd for fd, _ in poll.poll(feed.patience)}
            if exited in ready:
                return _drain(outputs, deliver)
            for fd in ready.intersection(outputs):
                if (data := _read(fd, _CHUNK)) is None:
                    continue
                if data:
                    deliver(outputs[fd], data)
                else:
                    del outputs[fd]
            if awaited and awaited[0] in ready:
                feed.advance()


def _drain(outputs: dict[int, Stream], deliver: Callable[[Stream, bytes], None]) -> None:
    """Delivers what they hold now. One read empties a pipe, but a terminal gives a little at a time."""
    for fd, stream in outputs.items():
        os.set_blocking(fd, False)
        while data := _read(fd, 1 << 20):
            deliver(stream, data)
            if not os.isatty(fd):
                break


def _read(fd: int, size: int) -> bytes | None:
    try:
        return os.read(fd, size)
    except BlockingIOError:
        return None
    except OSError as error:
        if error.errno == errno.EIO:  # This is how a terminal ends.
            return b""
        raise
