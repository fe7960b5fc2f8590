"""A batch's two files. The output is its only record: each line says which input and line it answers."""

import codecs
import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Self

import msgspec

from codemode.service.batch.lines import MAX_LINE_BYTES, Finished, Line

FORMAT = 1
_GZIP = b"\x1f\x8b"
_REMEDY = "Name another output, or remove this one to start again."


class Input:
    """Read twice: once to count and fingerprint it, and once to run it."""

    def __init__(self, path: str | os.PathLike[str], context: str = "") -> None:
        """The fingerprint covers `context` too."""
        self.path, self.context = path, context

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._file: IO[bytes] = stack.enter_context(
                open(os.dup(0) if self.path == "-" else self.path, "rb")
            )
            if not _is_regular(self._file):
                pipe, self._file = self._file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, self._file)
                self._file.flush()
            self._original = self._file
            if os.pread(self._file.fileno(), 2, 0) == _GZIP:
                self._file = stack.enter_context(tempfile.TemporaryFile())
                self._unzip()
            self._first_stamp = self._stamp()
            digest, self.total, self.last_number = hashlib.sha256(self.context.encode()), 0, 0
            for number, data in self:
                digest.update(b"%d %b\n" % (number, data or b""))
                self.total, self.last_number = self.total + 1, number
            self.fingerprint = digest.hexdigest()[:16]
            self._stack = stack.pop_all()
        return self

    def _unzip(self) -> None:
        import gzip
        import zlib

        self._original.seek(0)
        try:
            shutil.copyfileobj(gzip.GzipFile(fileobj=self._original), self._file)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(
                f"{self.path} is a damaged gzip file ({error}); make or fetch it again"
            ) from None
        self._file.flush()

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __iter__(self) -> Iterator[Line]:
        self._file.seek(0)
        number = 0
        while data := self._file.readline(MAX_LINE_BYTES + 1):
            number += 1
            if len(data) > MAX_LINE_BYTES:
                while data and not data.endswith(b"\n"):
                    data = self._file.readline(2**20)
                yield Line(number, None)
            elif data := data.removeprefix(codecs.BOM_UTF8).strip():
                yield Line(number, data)

    def is_same_file(self, other: IO[bytes]) -> bool:
        return os.path.sameopenfile(self._original.fileno(), other.fileno())

    def check_unchanged(self) -> None:
        if self._stamp() != self._first_stamp:
            raise ValueError(f"{self.path} changed while the batch ran. Restore it to go on.")

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


class _Record(msgspec.Struct):
    format: int
    batch: str = ""
    line: int = 0
    status: str = ""
    verdict: str = ""


class Output:
    def __init__(
        self, path: str | os.PathLike[str], source: Input, on_record: Callable[[bytes], object] | None = None
    ) -> None:
        self._on_record = on_record
        self.earlier: Counter[str] = Counter()
        """The statuses of the results that were there already."""
        self._path, self._source = path, source
        self._opening = b'{"format": %d, "batch": "%b", "line": ' % (FORMAT, source.fingerprint.encode())
        self._answered = bytearray(source.last_number // 8 + 1)  # a bit for each line

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._file = stack.enter_context(open(os.dup(1) if self._path == "-" else self._path, "ab"))
            is_regular = _is_regular(self._file)
            if is_regular and self._source.is_same_file(self._file):
                raise ValueError(f"{self._path} is the input; name another file for the output")
            if is_regular and self._path != "-":
                try:
                    fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise ValueError(f"another batch is writing {self._path}; wait for it to end") from None
                self._recover()
                stack.callback(os.fsync, self._file)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._writing():
            self._stack.close()

    def had(self, number: int) -> bool:
        return bool(self._answered[number // 8] & 1 << number % 8)

    def write(self, results: Iterable[Finished]) -> None:
        with self._writing():
            for result in results:
                self._file.write(b"%b%d, " % (self._opening, result.number))
                self._file.writelines(result.members())
                self._file.write(b"\n")
                if self._on_record and isinstance(result.record, bytes):
                    self._on_record(result.record)
            self._file.flush()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Once that is mended, the same batch goes on where it stopped."
            raise OSError(error.errno, f"cannot write {self._path}: {error.strerror}. {remedy}") from None

    def _recover(self) -> None:
        with open(self._path, "rb") as file:
            for number, data in enumerate(file, 1):
                start = data[: len(self._opening)]
                if not data.endswith(b"\n") and self._opening.startswith(start):  # a kill cut it short
                    self._file.truncate(file.tell() - len(data))
                elif data.strip():
                    self._take_in(number, data)
                    if not data.endswith(b"\n"):
                        self._file.write(b"\n")

    def _take_in(self, number: int, data: bytes) -> None:
        where = f"{self._path}, line {number},"
        try:
            record = msgspec.json.decode(data.decode("utf-8-sig"), type=_Record)
        except (ValueError, RecursionError):
            raise ValueError(
                f"{where} is not a batch's result, so the file is left alone. {_REMEDY}"
            ) from None
        if record.format != FORMAT:
            raise ValueError(f"{where} has format {record.format}, and this writes {FORMAT}. {_REMEDY}")
        if record.batch != self._source.fingerprint or not 0 < record.line <= self._source.last_number:
            raise ValueError(
                f"{where} is the result of a different input from {self._source.path}"
                f"{', or of other problems or options' * bool(self._source.context)}. {_REMEDY}"
            )
        if self.had(record.line):
            raise ValueError(f"{where} is a second result for line {record.line} of the input; remove it")
        self._answered[record.line // 8] |= 1 << record.line % 8
        self.earlier[record.status or record.verdict] += 1
        if self._on_record:
            self._on_record(data)


def _is_regular(file: IO[bytes]) -> bool:
    return stat.S_ISREG(os.fstat(file.fileno()).st_mode)
