"""A run's standard input. Python is handed a sealed file. Node can be handed nothing, so it has a pipe."""

import fcntl
import io
import os
import select
import stat
import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import BinaryIO

from codemode.runtime.files import content
from codemode.runtime.files.content import PIECE, BadInput, Content, checked, pieces_of, write_all

Source = bytes | str | io.FileIO
"""Bytes, the path of a file, or an open file."""

_LOOK_UP_MILLISECONDS = 100


def checked_stdin(stdin: Content | BinaryIO) -> Source:
    if isinstance(stdin, io.BytesIO):
        return stdin.read()
    raw = getattr(stdin, "raw", stdin)
    if not isinstance(raw, io.FileIO):
        return checked(stdin, "stdin")
    if not raw.readable():
        raise BadInput("stdin is a file that is not open for reading; open it with mode 'rb'")
    if raw.seekable():  # Its buffer may have read ahead, or have more to write.
        stdin.flush()  # type: ignore[union-attr]
        raw.seek(stdin.tell())  # type: ignore[union-attr]
    return raw


def is_stream(source: Source) -> bool:
    """Whether it may never end, as a pipe or a terminal."""
    return isinstance(source, io.FileIO) and not stat.S_ISREG(os.fstat(source.fileno()).st_mode)


def size_of(source: Source) -> int | None:
    """How many bytes there are to read, unless it is a stream."""
    if not isinstance(source, io.FileIO):
        return content.size_of(source)
    return None if is_stream(source) else max(0, os.fstat(source.fileno()).st_size - source.tell())


def _pieces(source: Source) -> Iterator[bytes | memoryview]:
    return iter(lambda: source.read(PIECE), b"") if isinstance(source, io.FileIO) else pieces_of(source)


def sealed_copy(source: Source) -> Generator[None, None, int]:
    """Makes, in short steps, a file that a sandbox can only read. It is never the caller's own file."""
    if sys.platform == "linux":
        writer = os.memfd_create("stdin", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        reader = os.dup(writer)
    else:
        import tempfile

        writer, path = tempfile.mkstemp()
        reader = os.open(path, os.O_RDONLY)
        os.unlink(path)
    try:
        for piece in _pieces(source):
            write_all(writer, piece)
            if len(piece) == PIECE:
                yield
        if sys.platform == "linux":
            seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL
            fcntl.fcntl(writer, fcntl.F_ADD_SEALS, seals)
        os.lseek(reader, 0, os.SEEK_SET)
        return reader
    except BaseException:
        os.close(reader)
        raise
    finally:
        os.close(writer)


class Feed:
    """Copies a source into a pipe, as fast as the sandbox reads it. It owns `writer`."""

    def __init__(self, source: Source, writer: int) -> None:
        self.failure: OSError | None = None
        """Why the source could not be read to its end."""
        self._source, self._writer = source, writer
        self._lock = threading.Lock()  # It keeps the descriptor from being closed under a write.
        os.set_blocking(writer, False)
        if isinstance(source, bytes) and len(source) <= select.PIPE_BUF:
            self._copy()
        else:
            threading.Thread(target=self._copy, name="codemode-stdin", daemon=True).start()

    def _copy(self) -> None:
        source = self._source
        try:
            pieces = _pieces(source)
            while not isinstance(source, io.FileIO) or self._wait(source.fileno(), select.POLLIN):
                if not (rest := memoryview(next(pieces, b""))):
                    return
                while rest:
                    if not self._wait(self._writer, select.POLLOUT):
                        return
                    with self._lock, suppress(BlockingIOError):
                        rest = rest[os.write(self._writer, rest) if self._writer >= 0 else 0 :]
        except BrokenPipeError:  # The program has read all that it wants.
            pass
        except (OSError, ValueError) as error:
            self.failure = error if isinstance(error, OSError) else OSError(f"stdin: {error}")
        finally:
            self.close()

    def _wait(self, fd: int, event: int) -> bool:
        """False if the feed was closed meanwhile."""
        events = select.poll()
        events.register(max(fd, 0), event)
        while self._writer >= 0:
            if events.poll(_LOOK_UP_MILLISECONDS):
                return self._writer >= 0
        return False

    def close(self) -> None:
        with self._lock:
            fd, self._writer = self._writer, -1
        if fd >= 0:
            os.close(fd)


class StdinPipe:
    """The host's hold on a pipe that is a worker's descriptor 0 from its launch."""

    def __init__(self) -> None:
        self.reader, self._writer = os.pipe()

    def open_writer(self) -> int:
        """The caller closes it, which the worker reads as the end. A later one starts the input anew."""
        fd, self._writer = self._writer, -1
        if fd >= 0:
            return fd
        if sys.platform != "linux":
            raise BadInput("here a JavaScript session takes stdin only for its first run; use files")
        return os.open(f"/proc/self/fd/{self.reader}", os.O_WRONLY | os.O_NONBLOCK)

    def empty(self) -> None:
        """Drops what an earlier run left unread. The next finds the end at once."""
        if self._writer >= 0:
            os.close(self.open_writer())
        elif sys.platform == "linux":  # Opened anew, since a script can make its own descriptor block.
            fd = os.open(f"/proc/self/fd/{self.reader}", os.O_RDONLY | os.O_NONBLOCK)
            try:
                with suppress(BlockingIOError):
                    os.read(fd, PIECE)
            finally:
                os.close(fd)

    def close(self) -> None:
        for fd in (self.reader, self._writer):
            if fd >= 0:
                os.close(fd)
        self.reader = self._writer = -1
