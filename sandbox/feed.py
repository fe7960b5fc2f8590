"""A command's standard input. What the command does not read is left for the caller's next reader."""

import ctypes
import io
import os
import select
import socket
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import DEVNULL
from typing import IO, Any

from sandbox.init import linux

Stdin = bytes | str | int | IO[Any] | None
_CHUNK = 1 << 16


def source_of(stdin: Stdin) -> bytes | int:
    """The data, or the descriptor, that a caller's `stdin` stands for."""
    if stdin is None or stdin == DEVNULL:
        return b""
    if isinstance(stdin, str):
        return stdin.encode()
    if isinstance(stdin, bytes | bytearray | memoryview):
        return bytes(stdin)
    if isinstance(stdin, io.BytesIO | io.StringIO):
        return source_of(stdin.read())
    if not isinstance(stdin, int) and not hasattr(stdin, "fileno"):
        raise TypeError(f"stdin must be bytes, text, an open file or a descriptor, not {stdin!r}")
    fd = stdin if isinstance(stdin, int) else stdin.fileno()
    if fd < 0:
        raise ValueError("to write to a running command, use `spawn(..., stdin=PIPE)`")
    if isinstance(stdin, int | socket.socket) or not stdin.seekable():
        return fd
    os.lseek(fd, stdin.tell(), os.SEEK_SET)  # Its buffer may have read ahead.
    return fd


@contextmanager
def stdin_for(source: bytes | int) -> Iterator[tuple[int, "Feed"]]:
    """The command's standard input, and what feeds it from `source`.

    Only an anonymous pipe is handed over as it is. Through any other descriptor, a command could reach the
    file or the network behind it.
    """
    mode = os.fstat(source).st_mode if isinstance(source, int) else 0
    if stat.S_ISFIFO(mode) and "/pipe:[" in os.path.realpath(f"/proc/self/fd/{int(source)}"):
        yield int(source), Feed(b"", None)
        return
    kind = FileFeed if stat.S_ISREG(mode) else Feed
    if sys.platform == "linux" and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        kind = PeekingFeed
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0), open(writing, "wb", buffering=0) as sink:
        feed = kind(source, sink)
        try:
            yield reading, feed
        finally:
            if kind is not Feed:
                feed.settle(_waiting(reading))


def _waiting(pipe: int) -> int:
    """The bytes that have been written to it and not read."""
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


class Feed:
    """Writes data, or what a descriptor gives, to a pipe without ever blocking."""

    patience: int | None = None
    """The most milliseconds between two calls of `awaited`."""

    def __init__(self, source: bytes | int, sink: IO[bytes] | None) -> None:
        self._source = source if isinstance(source, int) else None
        self._pending = memoryview(b"" if isinstance(source, int) else source)
        self._sink = sink
        if sink:
            os.set_blocking(sink.fileno(), False)

    def awaited(self) -> tuple[int, int] | None:
        """The descriptor and the event that it takes to go on. Closes the sink once all is written."""
        if self._sink is None or self._sink.closed:
            return None
        if self._pending:
            return self._sink.fileno(), select.POLLOUT
        if self._source is not None:
            return self._source, select.POLLIN
        self._sink.close()
        return None

    def advance(self) -> None:
        """Takes one step, once the awaited event has come."""
        assert self._sink
        with suppress(BlockingIOError):
            if self._pending:
                self._pending = self._pending[os.write(self._sink.fileno(), self._pending) :]
            elif self._source is not None:
                self._pending = memoryview(self._fetch(self._source))
                self._source = self._source if self._pending else None

    def _fetch(self, source: int) -> bytes:
        return os.read(source, _CHUNK)

    def settle(self, unread: int) -> None:
        """Leaves the source just past what the command has read, which is all but `unread` of its pipe."""


class FileFeed(Feed):
    """Reads ahead in a regular file, and seeks back at the end."""

    _file = _taken = 0

    def _fetch(self, source: int) -> bytes:
        data = super()._fetch(source)
        self._file, self._taken = source, self._taken + len(data)
        return data

    def settle(self, unread: int) -> None:
        if self._taken:  # The command can write to its pipe too, so `unread` may be too large.
            os.lseek(self._file, -min(unread + len(self._pending), self._taken), os.SEEK_CUR)


class PeekingFeed(Feed):
    """Copies from a socket or a named pipe, and takes each piece from there once the command has read it.

    A pipe tells its writer only when it has room. So this one holds a single page, and room means empty.
    The system-call filter keeps the command from making it larger.
    """

    _lent = 0
    """The bytes that have been copied, and are still in the source."""

    def __init__(self, source: bytes | int, sink: IO[bytes] | None) -> None:
        import fcntl

        super().__init__(source, sink)
        assert sink
        self._pipe = sink.fileno()
        fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, 1)

    def awaited(self) -> tuple[int, int] | None:
        return (self._pipe, select.POLLOUT) if self._lent else super().awaited()

    def advance(self) -> None:
        if self._pending or not self._lent:
            super().advance()
        else:
            self.settle(0)

    def _fetch(self, source: int) -> bytes:
        data = _peek(source)
        self._lent = len(data)
        return data

    def settle(self, unread: int) -> None:
        read, self._lent = self._lent - len(self._pending) - unread, 0
        if read > 0 and self._source is not None:
            ready = select.poll()
            ready.register(self._source, select.POLLIN)
            if ready.poll(0):  # Another reader may have taken it.
                os.read(self._source, read)


def _peek(source: int) -> bytes:
    """What a read would give, without taking it. A `socket` object could change the caller's flags."""
    if stat.S_ISSOCK(os.fstat(source).st_mode):
        buffer = ctypes.create_string_buffer(_CHUNK)
        size = linux.call("recv", source, buffer, _CHUNK, int(socket.MSG_PEEK | socket.MSG_DONTWAIT))
        return ctypes.string_at(buffer, size)
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0), open(writing, "wb", buffering=0):
        size = linux.call("tee", source, writing, _CHUNK, os.SPLICE_F_NONBLOCK)
        return os.read(reading, size)
