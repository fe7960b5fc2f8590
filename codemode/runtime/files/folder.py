"""A worker's working folder as the host sees it: files go in, and those that a run wrote come out."""

import errno
import io
import os
import stat
import threading
import zlib
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from codemode.guest.folder import WORK
from codemode.runtime.files import tree
from codemode.runtime.files.content import (
    PIECE,
    BadInput,
    NoRoom,
    check_room,
    parts_of,
    pieces_of,
    space_for,
    write_all,
)
from codemode.runtime.limits import Limits
from codemode.runtime.result import PAST_LIMIT
from codemode.tools.large_values import finish
from sandbox.backends.base import HOME

_ENTRIES_A_STEP = 64
_MAX_NAMED = 10_000
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EISDIR, errno.ENXIO)


class _Version(NamedTuple):
    """What the caller last knew of a file."""

    stamp: tuple[int, int, int]
    checksum: int | None
    """A write through `mmap`, or within one tick of the clock, may leave the stamp as it was."""


def _stamp(info: os.stat_result) -> tuple[int, int, int]:
    return info.st_ino, info.st_size, info.st_mtime_ns


@dataclass
class Written:
    """What a run made or changed."""

    files: dict[str, bytes] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    size: int = 0
    strays: list[str] = field(default_factory=list)
    """Files that may have been meant to come back, and lie elsewhere in scratch space."""

    def leave_out(self, path: str, reason: str) -> None:
        if len(self.left_out) < _MAX_NAMED:
            self.left_out[os.fsencode(path).decode(errors="backslashreplace")[:2000]] = reason
        else:
            self.left_out["./"] = f"it has more that was left out than these {_MAX_NAMED:,}"


class WorkingFolder:
    """Any thread may use it. It owns `scratch`, the descriptor of a scratch space of `size` bytes."""

    def __init__(self, scratch: int, size: int) -> None:
        self._scratch, self._size = scratch, size
        self._known: dict[str, _Version] = {}
        self._lock = threading.Lock()  # It keeps the descriptor from being closed as it is copied.
        self._strays: dict[str, tuple[int, int, int]] = {}  # with their stamps
        self.has_given_files = False

    @property
    def has_files(self) -> bool:
        """Whether it had any when it was last looked at."""
        return bool(self._known)

    @property
    def names(self) -> list[str]:
        """Of the files that it had when it was last looked at."""
        return list(self._known)

    def close(self) -> None:
        with self._lock:
            fd, self._scratch = self._scratch, -1
        if fd >= 0:
            os.close(fd)

    @contextmanager
    def _root(self) -> Iterator[int]:
        with self._lock:
            if self._scratch < 0:
                raise FileNotFoundError(errno.ENOENT, "the worker has ended, and its files are gone")
            fd = os.dup(self._scratch)
        try:
            yield fd
        finally:
            os.close(fd)

    def put_all(self, files: Mapping[str, bytes | str], is_fresh: bool) -> Iterator[None]:
        """Stores the files, in short steps. The caller has seen to it that they fit in a fresh folder."""
        room = self._size if is_fresh else (yield from self._measure_room())
        check_room(sum(map(space_for, files.values())), room)
        for name, content in files.items():
            with self.create(name, room) as file:
                for piece in pieces_of(content):
                    file.write(piece)
                    yield
            room -= file.size

    def _measure_room(self) -> Generator[None, None, int]:
        used = 0
        with self._root() as root:
            for count, entry in enumerate(tree.walk(root, "."), 1):
                used += entry.info.st_blocks * 512 if entry else 0
                if not count % _ENTRIES_A_STEP:
                    yield
        return self._size - used

    @contextmanager
    def create(self, name: str, room: int | None = None) -> Iterator["Upload"]:
        """A file to write, which takes its name once the block has ended with no error."""
        *folders, last = parts_of(name)
        if room is None:
            room = finish(self._measure_room())
        with self._root() as root, tree.draft(root) as (fd, draft):
            yield (upload := Upload(fd, room))
            version = _Version(_stamp(os.fstat(fd)), upload.checksum)
            try:
                with tree.folder_at(root, (WORK, *folders), create=True) as parent:
                    os.rename(draft, last, src_dir_fd=root, dst_dir_fd=parent)
            except OSError as error:
                if error.errno not in (*_NOT_THERE, errno.EACCES):
                    raise
                problem = f"cannot store {name!r}, since another file or folder is in the way"
                raise BadInput(f"{problem} ({error.strerror}); choose another name") from None
        self._known["/".join((*folders, last))] = version
        self.has_given_files = True

    @contextmanager
    def _parent_of(self, name: str) -> Iterator[tuple[int, str]]:
        *folders, last = parts_of(name)
        try:
            with self._root() as root, tree.folder_at(root, (WORK, *folders)) as parent:
                yield parent, last
        except OSError as error:
            if error.errno not in _NOT_THERE:
                raise
            raise no_such_file(name) from None

    def open(self, name: str) -> BinaryIO:
        with self._parent_of(name) as (parent, last):
            return open(tree.open_regular(parent, last)[0], "rb")

    def remove(self, name: str) -> None:
        with self._parent_of(name) as (parent, last):
            os.unlink(last, dir_fd=parent)

    def sizes(self) -> dict[str, int]:
        with self._root() as root:
            return {
                entry.path: entry.info.st_size
                for entry in tree.walk(root, WORK, skips_caches=True)
                if entry and not _why_unfit(entry)
            }

    def collect(self, limits: Limits) -> Generator[None, None, Written]:
        """Reads what is new or changed since the last time, in short steps."""
        written, gone = Written(), set(self._known)
        with ExitStack() as stack:
            try:
                root = stack.enter_context(self._root())
            except FileNotFoundError:
                return written
            for count, entry in enumerate(tree.walk(root, WORK, skips_caches=True), 1):
                if entry:
                    gone.discard(entry.path)
                    yield from self._consider(entry, written, limits)
                if not count % _ENTRIES_A_STEP:
                    yield
            if not _is_tidy(root):
                strays = yield from _find_strays(root)
                written.strays = sorted(path for path, _ in strays.items() - self._strays.items())
                self._strays = strays
        for path in gone:
            self._known.pop(path, None)
        return written

    def _consider(self, entry: tree.Entry, written: Written, limits: Limits) -> Iterator[None]:
        known, stamp, checksum = self._known.get(entry.path), _stamp(entry.info), None
        try:
            if known and known.stamp == stamp and (yield from _still_has(entry, known.checksum)):
                return
            if not (reason := _why_unfit(entry) or _why_too_much(entry, written, limits)):
                checksum = yield from _read(entry, data := io.BytesIO())
                written.files[entry.path] = data.getvalue()
                written.size += data.tell()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            reason = f"it could not be read ({error.strerror})"
        if reason:
            written.leave_out(entry.path, reason)
        if len(written.left_out) <= _MAX_NAMED:
            self._known[entry.path] = _Version(stamp, checksum)


class Upload:
    """A file on its way into scratch space."""

    def __init__(self, fd: int, room: int) -> None:
        self._fd, self._room = fd, room
        self.size = self.checksum = 0

    def write(self, data: bytes | memoryview) -> int:
        """Adds `data`. Raises NoRoom, a ValueError, if scratch space cannot hold it."""
        check_room(self.size + len(data), self._room)
        try:
            write_all(self._fd, data)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise NoRoom("scratch space is full: pass less, or raise the policy's `scratch`") from None
        self.size, self.checksum = self.size + len(data), zlib.crc32(data, self.checksum)
        return len(data)


def _is_tidy(root: int) -> bool:
    """Whether all that is outside the folder is hidden. It is so after most runs, and is quick to see."""
    try:
        if any(name != WORK and name[0] != "." for name in os.listdir(root)):
            return False
        home = tree.open_folder(root, HOME)
        try:
            return all(name[0] == "." for name in os.listdir(home))
        finally:
            os.close(home)
    except OSError:
        return False


def _find_strays(root: int) -> Generator[None, None, dict[str, tuple[int, int, int]]]:
    """The stamps of the files outside the folder, but not of hidden ones, or private temporary ones."""
    try:  # The working folder's own mode shows what the umask lets others do.
        folder = os.stat(WORK, dir_fd=root, follow_symlinks=False)
    except OSError:
        return {}

    def is_no_stray(path: str, info: os.stat_result) -> bool:
        is_hidden = path.rpartition("/")[2].startswith(".")
        is_private = bool(folder.st_mode & ~info.st_mode & 0o044)
        is_granted = info.st_dev != folder.st_dev
        return path != HOME and (path == WORK or is_hidden or is_private or is_granted)

    found: dict[str, tuple[int, int, int]] = {}
    for count, entry in enumerate(tree.walk(root, ".", skips_caches=True, skips=is_no_stray), 1):
        if entry and stat.S_ISREG(entry.info.st_mode) and len(found) < _MAX_NAMED:
            top, _, rest = entry.path.partition("/")
            found[f"~/{rest}" if top == HOME else f"../{entry.path}"] = _stamp(entry.info)
        if not count % _ENTRIES_A_STEP:
            yield
    return found


def no_such_file(name: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "the session has no such file", name)


def _why_unfit(entry: tree.Entry) -> str | None:
    mode = entry.info.st_mode
    if stat.S_ISDIR(mode):
        return "it is a folder that is unreadable, too deep or too full to search"
    if not stat.S_ISREG(mode):
        return f"it is {'a link' if stat.S_ISLNK(mode) else 'a pipe or a socket'}, and not a regular file"
    try:
        parts_of(entry.path)
    except ValueError:
        return "its name is too long, or is not UTF-8"
    return None


def _why_too_much(entry: tree.Entry, written: Written, limits: Limits) -> str | None:
    if limits.files is not None and len(written.files) >= limits.files:
        return f"{PAST_LIMIT} files limit of {limits.describe('files')}"
    if limits.file_bytes is not None and written.size + entry.info.st_size > limits.file_bytes:
        return f"{PAST_LIMIT} file_bytes limit of {limits.describe('file_bytes')}"
    return None


def _still_has(entry: tree.Entry, checksum: int | None) -> Generator[None, None, bool]:
    return checksum is None or checksum == (yield from _read(entry, None))


def _read(entry: tree.Entry, into: io.BytesIO | None) -> Generator[None, None, int]:
    """Gives the checksum. It reads no more than the size that was checked, whatever is there now."""
    fd, info = tree.open_regular(entry.parent, entry.name)
    try:
        left, checksum = entry.info.st_size, 0
        while left and (piece := os.read(fd, min(left, PIECE))):
            left, checksum = left - len(piece), zlib.crc32(piece, checksum)
            if into:
                into.write(piece)
            if left or len(piece) > PIECE // _ENTRIES_A_STEP:
                yield
        if left or info.st_ino != entry.info.st_ino:
            raise OSError(errno.EBUSY, "a process was still changing it")
        return checksum
    finally:
        os.close(fd)
