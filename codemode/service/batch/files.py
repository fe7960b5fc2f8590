"""A batch's two files. Each line of the output says which input, line and settings it answers."""

import codecs
import fcntl
import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Self

import msgspec

from codemode.service.batch.ledgers import Ledgers
from codemode.service.batch.lines import MAX_LINE_BYTES, Finished, Line
from codemode.service.batch.settings import Settings, differences

FORMAT = 1
_GZIP = b"\x1f\x8b"


class Input:
    """Read twice: once to count and fingerprint it, and once to run it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path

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
            digest, self.total, self.last_number = hashlib.sha256(), 0, 0
            for number, data, _ in self:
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
    settings: Settings | None = None
    """Results from 0.1.0 have none."""


class Output:
    """The results, and beside them the ledgers of the lines that have none yet.

    Results of other `settings` are refused, unless it `may_mix` them. `on_record` gets the JSON of each
    result, earlier ones included.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        source: Input,
        settings: Settings,
        may_mix: bool,
        on_record: Callable[[bytes], object] | None = None,
    ) -> None:
        self.earlier: Counter[str] = Counter()
        """The statuses of the results that were there already."""
        self._path, self._source, self._on_record = path, source, on_record
        self._settings, self._may_mix = settings, may_mix
        self._opening = b'{"format": %d, "batch": "%b", "line": ' % (FORMAT, source.fingerprint.encode())
        self._closing = b', "settings": %b' % json.dumps(settings).encode()
        self._answered = bytearray(source.last_number // 8 + 1)  # a bit for each line

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            is_new = self._path != "-" and not os.path.exists(self._path)
            is_kept = is_new or (self._path != "-" and os.path.isfile(self._path))
            folder = Path(f"{os.path.realpath(self._path)}.ledgers") if is_kept else None
            self.ledgers = Ledgers(folder, lambda number: self._labels(number) + b"}\n")
            if is_new:  # To remove an output is to start again.
                self.ledgers.discard_all()
            self._file = stack.enter_context(open(os.dup(1) if self._path == "-" else self._path, "ab"))
            if _is_regular(self._file) and self._source.is_same_file(self._file):
                raise ValueError(f"{self._path} is the input; name another file for the output")
            if is_kept:
                try:
                    fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise ValueError(f"another batch is writing {self._path}; wait for it to end") from None
                self._recover()
                self.ledgers.recover(lambda name, heading: not self.has(self._checked(name, heading).line))
                stack.callback(self.ledgers.close)
                stack.callback(os.fsync, self._file)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._writing():
            self._stack.close()

    def has(self, number: int) -> bool:
        return bool(self._answered[number // 8] & 1 << number % 8)

    def _mark(self, number: int) -> None:
        self._answered[number // 8] |= 1 << number % 8

    def _labels(self, number: int) -> bytes:
        return b"%b%d%b" % (self._opening, number, self._closing)

    def write(self, results: Sequence[Finished]) -> None:
        with self._writing():
            for result in results:
                self._file.write(self._labels(result.number) + b", ")
                self._file.writelines(result.members())
                self._file.write(b"\n")
                if self._on_record and isinstance(result.record, bytes):
                    self._on_record(result.record)
            self._file.flush()
            for result in results:
                self._mark(result.number)
                self.ledgers.discard(result.number)

    def store(self, number: int, text: str) -> None:
        if not self.has(number):  # A run that times out does not wait for its checkpoint.
            with self._writing():
                self.ledgers.add(number, text)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Once that is mended, the same batch goes on where it stopped."
            problem = f"cannot write {error.filename or self._path}: {error.strerror}. {remedy}"
            raise OSError(error.errno, problem) from None

    def _recover(self) -> None:
        with open(self._path, "rb") as file:
            for number, data in enumerate(file, 1):
                if self._is_cut_short(data):
                    self._file.truncate(file.tell() - len(data))
                elif data.strip():
                    self._take_in(number, data)
                    if not data.endswith(b"\n"):
                        self._file.write(b"\n")

    def _is_cut_short(self, data: bytes) -> bool:
        """Whether a kill came as this was being written. An editor may take just the last line's end away."""
        if data.endswith(b"\n") or b"\r" in data or not self._opening.startswith(data[: len(self._opening)]):
            return False
        try:
            msgspec.json.decode(data, type=msgspec.Raw)
        except (ValueError, RecursionError):
            return True
        return False

    def _take_in(self, number: int, data: bytes) -> None:
        where = f"{self._path}, line {number},"
        record = self._checked(where, data)
        if self.has(record.line):
            raise ValueError(f"{where} is a second result for line {record.line} of the input; remove it")
        self._mark(record.line)
        self.earlier[record.status or record.verdict] += 1
        if self._on_record:
            self._on_record(data)

    def _checked(self, where: str, data: bytes) -> _Record:
        """Raises ValueError unless this batch could have written `data`."""
        remedy = f"Name another output, or remove {self._path} to start again."
        try:
            record = msgspec.json.decode(data.decode("utf-8-sig"), type=_Record)
        except (ValueError, RecursionError):
            raise ValueError(f"{where} is not a batch's result, so it is left alone. {remedy}") from None
        if record.format != FORMAT:
            raise ValueError(f"{where} has format {record.format}, and this writes {FORMAT}. {remedy}")
        if record.batch != self._source.fingerprint or not 0 < record.line <= self._source.last_number:
            raise ValueError(f"{where} is the result of a different input from {self._source.path}. {remedy}")
        if not (record.settings is None or record.settings == self._settings or self._may_mix):
            raise ValueError(
                f"{where} was made under other settings: {differences(record.settings, self._settings)}. "
                f"{remedy} To go on all the same, pass --mix-settings (in Python, mix_settings=True)."
            )
        return record


def _is_regular(file: IO[bytes]) -> bool:
    return stat.S_ISREG(os.fstat(file.fileno()).st_mode)
