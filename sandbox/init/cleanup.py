"""What a PID namespace and a tmpfs would do by themselves: end the tree, and drop its scratch space."""

import os
import sys

_SIGKILL = 9


def kill_descendants() -> None:
    """Orphans come to us as their subreaper, so killing our children until none is left reaches them all."""
    while children := _children():
        for pid in children:  # not yet reaped, so neither number can have been reused
            for target in (-pid, pid):
                try:
                    os.kill(target, _SIGKILL)
                except (ProcessLookupError, PermissionError):
                    pass
        for pid in children:
            os.waitpid(pid, 0)


def parent_of(pid: int) -> int:
    """0 if there is no such process."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return 0


def _children() -> list[int]:
    if sys.platform != "linux":
        return []
    try:
        with open("/proc/thread-self/children") as file:
            return [int(pid) for pid in file.read().split()]
    except FileNotFoundError:
        return [int(pid) for pid in os.listdir("/proc") if pid.isdigit() and parent_of(int(pid)) == os.getpid()]


def remove_tree(root: str) -> None:
    """Removes a folder that no live process can write, however deep it is and whatever its modes."""
    if not os.path.isdir(root):
        return
    os.chmod(root, 0o700)
    pending, moved = [root], 0
    while pending:
        folder = pending.pop()
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                os.chmod(entry.path, 0o700)
                pending.append(f"{root}/{os.urandom(8).hex()}{(moved := moved + 1)}")  # so no path grows long
                os.rename(entry.path, pending[-1])
            else:
                os.unlink(entry.path)
        if folder != root:
            os.rmdir(folder)
    os.rmdir(root)
