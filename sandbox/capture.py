"""Moves a command's input and output, all three streams together, in bounded memory."""

import errno
import io
import os
import select
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Literal

from sandbox.feed import Feed
from sandbox.process import Process

Stream = Literal["stdout", "stderr"]
_CHUNK = 1 << 16


class HeadAndTail:
    """Keeps the first and last bytes of a stream, `size` in all. The second half is a ring buffer."""

    def __init__(self, size: int) -> None:
        self._size, self._total = size, 0
        self._kept = io.BytesIO()  # It grows in place, and gives up its bytes without a copy.

    @property
    def cut(self) -> int:
        return max(self._total - self._size, 0)

    def add(self, data: bytes) -> None:
        kept, size, rest = self._kept, self._size, memoryview(data)
        self._total += len(data)
        rest = rest[kept.write(rest[: size - kept.tell()]) :]
        if rest and size:
            rest = rest[-(size - size // 2) :]
            kept.seek(size // 2)
            kept.write(rest)

    def __bytes__(self) -> bytes:
        if not self.cut:
            return self._kept.getvalue()
        kept, middle, oldest = self._kept.getbuffer(), self._size // 2, self._kept.tell()
        notice = b"\n[... %d bytes cut ...]\n" % self.cut
        return b"".join([kept[:middle], notice, kept[oldest:], kept[middle:oldest]])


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
