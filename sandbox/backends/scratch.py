"""A sandbox's private temporary space: where it is, and whether it has grown past its cap."""

import os
import time
from contextlib import ExitStack, suppress

from sandbox.backends.base import Job, Scratch
from sandbox.init.cleanup import remove_tree
from sandbox.meter import children

_MAX_FILES = 200_000


def tmpfs_path(job: Job) -> str | None:
    if not job.policy.scratch:
        return None
    return "/dev/shm" if job.layout.shows("/tmp") else "/tmp"


class Tmpfs(Scratch):
    """A mount inside the sandbox, watched from outside. The kernel caps its bytes, but not its files."""

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self.path = tmpfs_path(job)
        self._cleanup = cleanup.enter_context(ExitStack())  # so that it closes after all that comes later
        self._fd: int | None = None

    def is_full(self, top: int) -> bool:
        if self.path and self._fd is None:
            self._attach(top)
        if self._fd is None:
            return False
        usage = os.fstatvfs(self._fd)
        return usage.f_bavail == 0 or usage.f_files - usage.f_ffree > _MAX_FILES

    def _attach(self, top: int) -> None:
        """Takes hold of the tmpfs through a process that has entered the sandbox's root."""
        for command in (pid for init in children(top) for pid in children(init)):
            # It may be gone, or not yet past exec.
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                self._fd = os.open(f"/proc/{command}/root{self.path}", os.O_PATH)
                self._cleanup.callback(os.close, self._fd)
                return


class Folder(Scratch):
    """A folder on the host, for a backend with no mounts of its own.

    The init makes and removes it, so that none is left however the host ends.
    """

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self.path, self._size, self._due = None, job.policy.scratch, 0.0
        if self._size:
            import tempfile

            self.path = f"{os.path.realpath(tempfile.gettempdir())}/sandbox-{os.urandom(8).hex()}"
            cleanup.callback(remove_tree, self.path)  # in case the init is killed

    def is_full(self, top: int) -> bool:
        """Adds the folder up, spending at most a tenth of the time on that."""
        if self.path is None or (started := time.monotonic()) < self._due:
            return False
        pending, sizes = [self.path], _unlinked_files(top, self.path)
        while pending and len(sizes) <= _MAX_FILES:
            try:
                with os.scandir(pending.pop()) as entries:
                    for entry in entries:
                        with suppress(FileNotFoundError):
                            sizes[entry.inode()] = entry.stat(follow_symlinks=False).st_blocks * 512
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(entry.path)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:  # made unreadable, or nested too deep, to escape being measured
                return True
        self._due = started + 10 * (time.monotonic() - started)
        return sum(sizes.values()) >= self._size or len(sizes) > _MAX_FILES


def _unlinked_files(top: int, folder: str) -> dict[int, int]:
    """Sizes, by inode, of the files in `folder` that the tree holds open: these may have no name."""
    sizes, pending = {}, children(top)
    for pid in pending:
        pending += children(pid)
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
            for entry in entries:
                with suppress(OSError):
                    if os.readlink(entry.path).startswith(folder + "/"):
                        sizes[entry.stat().st_ino] = entry.stat().st_blocks * 512
    return sizes
