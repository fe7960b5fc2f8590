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
_NO_WAIT = 2  # SPLICE_F_NONBLOCK, which not every build of Python has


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
    can_peek = sys.platform == "linux" and (stat.S_ISFIFO(mode) or _is_stream_socket(source, mode))
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0), open(writing, "wb", buffering=0) as sink:
        if isinstance(source, bytes) or not (can_peek or stat.S_ISREG(mode)):
            yield reading, Feed(source, sink)
            return
        feed = (PeekingFeed if can_peek else FileFeed)(source, sink, reading)
        try:
            yield reading, feed
        finally:
            feed.settle()


def _is_stream_socket(source: bytes | int, mode: int) -> bool:
    """To read a part of a datagram would drop the rest of it."""
    if not stat.S_ISSOCK(mode):
        return False
    kind, size = ctypes.c_int(), ctypes.c_uint(4)
    linux.call(
        "getsockopt", source, socket.SOL_SOCKET, socket.SO_TYPE, ctypes.byref(kind), ctypes.byref(size)
    )
    return kind.value == socket.SOCK_STREAM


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


class FileFeed(Feed):
    """Reads ahead in a regular file. `reading` is the command's end of the pipe."""

    def __init__(self, source: int, sink: IO[bytes], reading: int) -> None:
        super().__init__(source, sink)
        self._file, self._reading, self._taken = source, reading, 0

    def _fetch(self, source: int) -> bytes:
        data = super()._fetch(source)
        self._taken += len(data)
        return data

    def settle(self) -> None:
        """Seeks back to just past what the command has read."""
        if self._taken:
            os.set_blocking(self._reading, False)
            unread = len(self._pending)
            with suppress(BlockingIOError):
                unread += len(os.read(self._reading, 1 << 20))
            os.lseek(self._file, -min(unread, self._taken), os.SEEK_CUR)  # It can write to its pipe too.


class PeekingFeed(Feed):
    """Copies from a socket or a named pipe, and takes from there only what the command has read.

    A pipe tells its writer when it is no longer full, but not when it is empty. So the pipe is sized to be
    full with each offer. Once the command has read some of that, the rest is withdrawn and offered anew.
    """

    def __init__(self, source: int, sink: IO[bytes], reading: int) -> None:
        super().__init__(source, sink)
        self._reading, self._writing, self._offered = reading, sink.fileno(), 0

    def awaited(self) -> tuple[int, int] | None:
        return (self._writing, select.POLLOUT) if self._offered else super().awaited()

    def advance(self) -> None:
        import fcntl

        if self._offered:
            return self.settle()
        with suppress(BlockingIOError):
            assert self._source is not None
            if not (data := _peek(self._source)):
                self._source = None
                return None
            with suppress(OSError):  # A pipe that may not grow is full all the sooner.
                fcntl.fcntl(self._writing, fcntl.F_SETPIPE_SZ, 1 << len(data).bit_length() - 1)
            self._offered = os.write(self._writing, data)
        return None

    def settle(self) -> None:
        """Withdraws what is left of the offer, and takes the rest from the source."""
        read, self._offered = self._offered, 0
        with suppress(BlockingIOError), open(os.devnull, "wb", buffering=0) as nowhere:
            read -= linux.call("splice", self._reading, None, nowhere.fileno(), None, _CHUNK, _NO_WAIT)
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
        size = linux.call("tee", source, writing, _CHUNK, _NO_WAIT)
        return os.read(reading, size)
