"""What a PID namespace and a tmpfs would do by themselves: end the tree, and drop its scratch space."""

import os
import sys

_SIGKILL = 9
MAX_FILES = 200_000
"""In scratch space."""


def kill_descendants() -> None:
    """Orphans come to us as their subreaper, so killing our children until none is left reaches them all."""
    while children := _children():
        for pid in children:  # not yet reaped, so neither number can have been reused
            kill(-pid)
            kill(pid)
        for pid in children:
            os.waitpid(pid, 0)


def kill(target: int) -> None:
    try:
        os.kill(target, _SIGKILL)
    except (ProcessLookupError, PermissionError):
        pass


def ancestry(pid: int) -> tuple[int, int]:
    """A process's parent and group; zeros if there is no such process."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            _, parent, group, *_ = file.read().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return 0, 0
    return int(parent), int(group)


def _children() -> list[int]:
    if sys.platform != "linux":
        return []
    try:
        with open("/proc/thread-self/children") as file:
            return [int(pid) for pid in file.read().split()]
    except FileNotFoundError:
        return [
            int(pid) for pid in os.listdir("/proc") if pid.isdigit() and ancestry(int(pid))[0] == os.getpid()
        ]


def remove_tree(root: str) -> tuple[int, int]:
    """Removes a folder that no live process can write, however deep it is and whatever its modes.

    Gives the number of bytes and of files that it held.
    """
    size = files = 0
    if not os.path.isdir(root):
        return size, files
    os.chmod(root, 0o700)
    pending = [root]
    while pending:
        folder = pending.pop()
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                os.chmod(entry.path, 0o700)
                pending.append(f"{root}/{os.urandom(8).hex()}")  # so no path grows long
                os.rename(entry.path, pending[-1])
            else:
                if (info := entry.stat(follow_symlinks=False)).st_nlink == 1:
                    size, files = size + info.st_blocks * 512, files + 1
                os.unlink(entry.path)
        if folder != root:
            os.rmdir(folder)
    os.rmdir(root)
    return size, files
