"""Reaches files in a folder that a sandbox may be changing. No link is followed, and no open blocks.

What a policy grants under /tmp is mounted inside scratch space, so no other file system is entered either.
"""

import errno
import os
import stat
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import NamedTuple

from codemode.runtime.files.content import MAX_DEPTH
from sandbox.init.cleanup import MAX_FILES

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_NONBLOCK
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
Skips = Callable[[str, os.stat_result], bool]


class Entry(NamedTuple):
    """Anything but a folder that could be searched."""

    path: str
    parent: int
    """A descriptor of its folder, which is open until the next entry is asked for."""
    name: str
    info: os.stat_result


@contextmanager
def folder_at(root: int, parts: Sequence[str], create: bool = False) -> Iterator[int]:
    fd = os.dup(root)
    try:
        for part in parts:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(part, dir_fd=fd)
            outer, fd = fd, open_folder(fd, part)
            os.close(outer)
        yield fd
    finally:
        os.close(fd)


@contextmanager
def draft(parent: int) -> Iterator[tuple[int, str]]:
    """A new file and its name, to write and then rename. It is removed if the block fails."""
    name = f".draft-{os.urandom(8).hex()}"
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent)
    try:
        yield fd, name
    except BaseException:
        with suppress(OSError):
            os.unlink(name, dir_fd=parent)
        raise
    finally:
        os.close(fd)


def open_folder(parent: int, name: str) -> int:
    return _open_inside(parent, name, _FOLDER)[0]


def open_regular(parent: int, name: str) -> tuple[int, os.stat_result]:
    fd, info = _open_inside(parent, name, _FILE)
    if not stat.S_ISREG(info.st_mode):
        os.close(fd)
        raise FileNotFoundError(errno.ENOENT, "it is not a regular file", name)
    return fd, info


def _open_inside(parent: int, name: str, flags: int) -> tuple[int, os.stat_result]:
    fd = os.open(name, flags, dir_fd=parent)
    if stat.S_ISDIR((info := os.fstat(fd)).st_mode) and info.st_dev != os.fstat(parent).st_dev:
        os.close(fd)
        raise FileNotFoundError(errno.ENOENT, "it is outside scratch space", name)
    return fd, info


def walk(
    parent: int, name: str, skips_caches: bool = False, skips: Skips | None = None
) -> Iterator[Entry | None]:
    """All that is under `name`, a folder's own files first. None marks a step that found nothing.

    A folder is an entry only if it could not be searched to its end. What `skips` is true of, given its path
    and its status, is passed over with all that it holds.
    """
    return _Walk(skips_caches, skips).search(parent, name, "", 0)


class _Walk:
    def __init__(self, skips_caches: bool, skips: Skips | None) -> None:
        self._skips_caches, self._skips = skips_caches, skips
        self._left = MAX_FILES  # A process could make new ones for as long as we look.

    def search(self, parent: int, name: str, path: str, depth: int) -> Iterator[Entry | None]:
        try:
            fd = open_folder(parent, name)
        except FileNotFoundError:
            return
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.ENOTDIR, errno.ELOOP):
                raise
            yield from _unsearched(parent, name, path)
            return
        try:
            is_whole = depth < MAX_DEPTH and (yield from self._search_open(fd, path, depth))
        finally:
            os.close(fd)
        if not is_whole:
            yield from _unsearched(parent, name, path)

    def _search_open(self, fd: int, path: str, depth: int) -> Generator[Entry | None, None, bool]:
        with os.scandir(fd) as listing:
            names = sorted(entry.name for entry in islice(listing, self._left))
        self._left -= len(names)
        is_whole = self._left > 0
        if self._skips_caches and depth and "CACHEDIR.TAG" in names:  # See https://bford.info/cachedir/.
            return True
        folders = []
        for name in names:
            try:
                info = os.stat(name, dir_fd=fd, follow_symlinks=False)
            except FileNotFoundError:
                continue
            except PermissionError:
                return False
            if self._skips and self._skips(path + name, info):
                yield None
            elif not stat.S_ISDIR(info.st_mode):
                yield Entry(path + name, fd, name, info)
            elif not (self._skips_caches and name == "__pycache__"):
                folders.append(name)
                yield None
        for name in folders:
            yield from self.search(fd, name, f"{path}{name}/", depth + 1)
            yield None
        return is_whole


def _unsearched(parent: int, name: str, path: str) -> Iterator[Entry]:
    with suppress(FileNotFoundError, PermissionError):
        yield Entry(path or "./", parent, name, os.stat(name, dir_fd=parent, follow_symlinks=False))
