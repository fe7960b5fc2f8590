"""Moves a command's input and output, all three streams together, in bounded memory."""

import errno
import io
import os
import select
import stat
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from subprocess import DEVNULL
from typing import IO, Any, Literal

from sandbox.process import Process

Stdin = bytes | str | int | IO[Any] | None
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


def source_of(stdin: Stdin) -> bytes | int:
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
    if not isinstance(stdin, int) and stdin.seekable():  # its buffer may have read ahead
        os.lseek(fd, stdin.tell(), os.SEEK_SET)
    return fd


@contextmanager
def stdin_for(source: bytes | int) -> Iterator[tuple[int, "Feed"]]:
    """The command's standard input, and what feeds it from `source`: data, or a descriptor.

    Once the block ends, a file's position is just past what the command has read.
    """
    if isinstance(source, int) and _is_anonymous_pipe(source):
        yield source, Feed(b"", None)
        return
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as unread, open(writing, "wb", buffering=0) as sink:
        feed = Feed(source, sink)
        try:
            yield reading, feed
        finally:
            feed.give_back(unread)


def _is_anonymous_pipe(fd: int) -> bool:
    """Only such a descriptor is handed over as it is. Through any other, a command could reach its file."""
    return stat.S_ISFIFO(os.fstat(fd).st_mode) and "/pipe:[" in os.path.realpath(f"/proc/self/fd/{fd}")


def pump(process: Process, feed: "Feed", deliver: Callable[[Stream, bytes], None]) -> None:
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


class Feed:
    """Writes data, or what a descriptor gives, to a pipe without ever blocking."""

    patience: int | None = None
    """The most milliseconds between two calls of `awaited`."""

    def __init__(self, source: bytes | int, sink: IO[bytes] | None) -> None:
        self._source = source if isinstance(source, int) else None
        self._pending = memoryview(b"" if isinstance(source, int) else source)
        self._sink = sink
        self._file, self._taken = self._source, 0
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
        assert self._sink
        try:
            if self._pending:
                self._pending = self._pending[os.write(self._sink.fileno(), self._pending[:_CHUNK]) :]
            elif self._source is not None:
                self._pending = memoryview(os.read(self._source, _CHUNK))
                self._taken += len(self._pending)
                self._source = self._source if self._pending else None
        except BlockingIOError:
            pass

    def give_back(self, pipe: IO[bytes]) -> None:
        """Returns to a file what was taken from it but not read from `pipe`, for the caller's next reader."""
        if self._file is not None and self._taken and stat.S_ISREG(os.fstat(self._file).st_mode):
            os.set_blocking(pipe.fileno(), False)
            unread = len(self._pending) + len(pipe.read(1 << 20) or b"")
            os.lseek(
                self._file, -min(unread, self._taken), os.SEEK_CUR
            )  # The command can write to its pipe too.
