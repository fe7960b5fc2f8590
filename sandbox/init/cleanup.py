"""What a PID namespace and a tmpfs would do by themselves: end the tree, and drop its scratch space."""

import os
import sys

_SIGKILL = 9
MAX_FILES = 200_000
"""In scratch space."""


def has_children() -> bool:
    """Reaps those that have ended."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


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


def make_folder(path: str, home: str) -> None:
    os.mkdir(path, 0o700)
    os.mkdir(f"{path}/{home}")


def is_full(kind: str, path: str, size: int) -> bool:
    """Whether scratch space, which no live process can write, has reached its cap."""
    if kind == "tmpfs":
        return os.path.isdir(path) and not os.statvfs(path).f_bavail
    sizes, pending = {}, [path]
    try:
        while pending:
            for entry in list(os.scandir(pending.pop())):
                info = entry.stat(follow_symlinks=False)
                sizes[info.st_ino] = info.st_blocks * 512
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
    except FileNotFoundError:
        return False
    except OSError:  # It was made unreadable, or nested too deep, to escape being measured.
        return True
    return sum(sizes.values()) >= size or len(sizes) > MAX_FILES


def remove_unless_held(root: str, wait: bool = False) -> bool:
    """The host locks a scratch folder for as long as it wants the files. Says whether the folder has gone."""
    import fcntl  # Windows lacks it, and must be able to import the package.

    try:
        os.chmod(root, 0o700)
        fd = os.open(root, os.O_RDONLY)
    except FileNotFoundError:
        return True
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        remove_tree(root)
    except BlockingIOError:
        return False
    finally:
        os.close(fd)
    return True


def remove_tree(root: str) -> None:
    """Removes a folder that no live process can write, however deep it is and whatever its modes."""
    if not os.path.isdir(root):
        return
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
                os.unlink(entry.path)
        if folder != root:
            os.rmdir(folder)
    os.rmdir(root)
