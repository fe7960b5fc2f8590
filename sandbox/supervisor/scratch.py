"""Tells whether a sandbox's scratch space has reached its cap."""

from __future__ import annotations

import os
import time

from sandbox.init.cleanup import MAX_FILES
from sandbox.supervisor import procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator

_SLICE_SECONDS = 0.001


class Scratch:
    """None at all."""

    def is_full(self, pids: list[int], at_once: bool = False) -> bool:
        """`pids` are the sandbox's processes. Unless asked `at_once`, a long count is spread over calls."""
        return False

    def close(self) -> None:
        pass


def gauge_for(scratch: tuple[str, str, int] | None, fd: int = -1) -> Scratch:
    """A fork's is like its server's `scratch`, and is known by a descriptor, which the caller closes last."""
    if scratch is None:
        return Scratch()
    kind, path, size = scratch
    if kind == "tmpfs":
        return Tmpfs(path, fd)
    return Folder(os.readlink(f"/proc/self/fd/{fd}") if fd >= 0 else path, size)


class Tmpfs(Scratch):
    """A mount inside the sandbox. The kernel caps its bytes, but not its files."""

    def __init__(self, path: str, borrowed_fd: int) -> None:
        self._path, self._fd, self._is_borrowed = path, borrowed_fd, borrowed_fd >= 0

    def is_full(self, pids: list[int], at_once: bool = False) -> bool:
        if self._fd < 0 and pids:
            try:
                self._fd = os.open(f"/proc/{pids[0]}/root{self._path}", os.O_PATH)
            except (FileNotFoundError, ProcessLookupError, PermissionError):  # It is gone, or before exec.
                pass
        if self._fd < 0:
            return False
        usage = os.fstatvfs(self._fd)
        return usage.f_bavail == 0 or usage.f_files - usage.f_ffree > MAX_FILES

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0 and not self._is_borrowed:
            os.close(fd)


class Folder(Scratch):
    """A folder on the host, for a backend with no mounts of its own. It has to be added up."""

    def __init__(self, path: str, size: int) -> None:
        self._path, self._size = path, size
        self._free_at_start = self._free_space()
        self._count: Generator[None, None, bool] | None = None

    def is_full(self, pids: list[int], at_once: bool = False) -> bool:
        self._count = self._count or self._add_up(pids)
        until = time.monotonic() + _SLICE_SECONDS
        try:
            while at_once or time.monotonic() < until:
                next(self._count)
        except StopIteration as end:
            self._count = None
            return bool(end.value)
        return False

    def close(self) -> None:
        self._count = None

    def _add_up(self, pids: list[int]) -> Generator[None, None, bool]:
        sizes: dict[int, int] = {}  # by inode
        unmeasured: set[int] = set()
        for pid in pids:
            yield from self._find_nameless(pid, sizes, unmeasured)
        pending = [self._path]
        while pending and len(sizes) <= MAX_FILES:
            try:
                with os.scandir(pending.pop()) as entries:
                    for entry in entries:
                        _note_size(entry.path, sizes, follow=False)
                        yield
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(entry.path)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:  # It was made unreadable, or nested too deep, to escape being measured.
                return True
        size = sum(sizes.values())
        if unmeasured - sizes.keys():  # They can hold no more than the disk has lost.
            size = max(size, self._free_at_start - self._free_space())
        return size >= self._size or len(sizes) > MAX_FILES

    def _find_nameless(self, pid: int, sizes: dict[int, int], unmeasured: set[int]) -> Generator[None]:
        """A file that has been unlinked keeps its space while a process holds it open or mapped."""
        try:
            for name in os.listdir(f"/proc/{pid}/fd"):
                try:
                    if os.readlink(link := f"/proc/{pid}/fd/{name}").startswith(self._path + "/"):
                        _note_size(link, sizes, follow=True)
                except FileNotFoundError:
                    pass
                yield
        except OSError:
            pass
        maps, inside = procfs.read(f"{pid}/maps"), os.fsencode(f" {self._path}/")
        for line in maps.splitlines() if inside in maps else ():
            if inside in line and line.endswith(b" (deleted)"):
                span, _, _, _, inode, _ = line.split(None, 5)
                start, end = (int(address, 16) for address in span.split(b"-"))
                try:
                    _note_size(f"/proc/{pid}/map_files/{start:x}-{end:x}", sizes, follow=True)
                except PermissionError:  # Only root may follow these links.
                    unmeasured.add(int(inode))
                yield

    def _free_space(self) -> int:
        usage = os.statvfs(os.path.dirname(self._path))
        return usage.f_bfree * usage.f_frsize


def _note_size(path: str, sizes: dict[int, int], follow: bool) -> None:
    try:
        info = os.stat(path, follow_symlinks=follow)
    except (FileNotFoundError, ProcessLookupError):
        return
    sizes[info.st_ino] = info.st_blocks * 512
