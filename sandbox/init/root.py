"""Builds the sandbox's file system. Runs as PID 1, with every capability in its own user namespace."""

import os

from .linux import MS_MOVE, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, call, pack

_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, MNT_DETACH = 442, -100, 0x8000, 2
_OPEN_TREE, _MOVE_MOUNT, _OPENAT2 = 428, 429, 437
_RESOLVE_NO_SYMLINKS, _AT_EMPTY_PATH, _OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH = 4, 0x1000, 1, 4
# mount_setattr(2) numbers these attributes as mount(2) does.
_BIND_FLAGS = {"read": MS_RDONLY | MS_NODEV, "write": MS_NODEV, "device": MS_RDONLY}


def enter(steps: list[tuple[str, str, str]]) -> None:
    """Makes a root from `steps` (see `backends.mounts`), and leaves no way back to the host's."""
    null = os.stat("/dev/null").st_rdev
    # A first pivot moves the host to /old, where even what the staging tmpfs covered is reachable.
    _tmpfs("/dev", "1g")  # It holds the content of each `file`.
    os.mkdir("/dev/old")
    os.mkdir("/dev/new")
    call("pivot_root", "/dev", "/dev/old")
    os.chdir("/")
    _tmpfs("/new", "")
    for kind, path, detail in steps:
        _apply(kind, "/new" + path, detail)
    os.chdir("/new")
    call("pivot_root", ".", ".")
    call("umount2", ".", MNT_DETACH)
    os.chdir("/")
    call("sethostname", b"sandbox", 7)
    for stream in range(3):  # through the host's own /dev/null, root could change that file's mode
        if os.fstat(stream).st_rdev == null:
            os.dup2(fd := os.open("/dev/null", os.O_RDWR), stream)
            os.close(fd)


def renew_scratch(path: str, size: int, steps: list[tuple[str, str, str]]) -> None:
    """Covers scratch space with an empty one. `steps` put back the links and the grants that lie in it."""
    os.chdir(path)  # The old one stays within reach of relative paths.
    _tmpfs(path, str(size))
    for kind, target, detail in steps:
        if kind in ("link", "folder"):
            _apply(kind, target, detail)
        else:
            source = os.path.relpath(target, path)
            _make_mount_point(source, target)
            call("mount", source, target, None, MS_MOVE, None)
    os.chdir("/")


def stand_in_for_proc(executable: str) -> None:
    """A loader finds a relocatable program's libraries through this one link."""
    for step in (("tmpfs", "/proc", ""), ("link", "/proc/self/exe", executable), ("remount", "/proc", "")):
        _apply(*step)


def mount_ptys() -> None:
    call("mount", b"devpts", "/dev/pts", b"devpts", MS_NOSUID | MS_NOEXEC, b"mode=620,ptmxmode=666,max=128")


def mount_proc(target: str, flags: int = 0) -> None:
    call("mount", b"proc", target, b"proc", MS_NOSUID | MS_NODEV | MS_NOEXEC | flags, None)


def _apply(kind: str, target: str, detail: str) -> None:
    if kind == "remount":
        _restrict(target, MS_RDONLY, 0)
        return
    _make_folder(os.path.dirname(target))
    if kind == "link":
        os.symlink(detail, target)
    elif kind == "file":
        with open(source := f"/{os.urandom(8).hex()}", "xb") as file:
            file.write(detail.encode("latin-1"))
        _bind(source, target, _BIND_FLAGS["read"])
    elif kind in _BIND_FLAGS:
        _bind("/old" + detail, target, _BIND_FLAGS[kind])
    else:
        _make_folder(target)
        if kind == "tmpfs":
            _tmpfs(target, detail)
        elif kind == "closed":
            _tmpfs(target, "")
            os.chmod(target, 0o111)
        elif kind == "proc":
            mount_proc(target)


def _bind(source: str, target: str, attributes: int) -> None:
    """`source` was a real path, so a link on the way is one that another sandbox has just put there."""
    _make_mount_point(source, target)
    fd = call("syscall", _OPENAT2, _AT_FDCWD, source, pack(os.O_PATH, 0, _RESOLVE_NO_SYMLINKS), 24)
    tree = call("syscall", _OPEN_TREE, fd, b"", _OPEN_TREE_CLONE | _AT_EMPTY_PATH | _AT_RECURSIVE)
    call("syscall", _MOVE_MOUNT, tree, b"", _AT_FDCWD, target, _MOVE_MOUNT_F_EMPTY_PATH)
    os.close(tree)
    os.close(fd)
    _restrict(target, attributes | MS_NOSUID, _AT_RECURSIVE)


def _make_folder(path: str) -> None:
    if not os.access(path, os.F_OK):  # Most are there already, and this raises no exception to say so.
        os.makedirs(path)


def _make_mount_point(source: str, target: str) -> None:
    if os.path.isdir(source):
        _make_folder(target)
    elif not os.path.lexists(target):
        _make_folder(os.path.dirname(target))
        os.close(os.open(target, os.O_CREAT | os.O_EXCL, 0o444))


def _tmpfs(target: str, size: str) -> None:
    call("mount", b"tmpfs", target, b"tmpfs", MS_NOSUID | MS_NODEV, f"mode=755,size={size or '16m'}".encode())


def _restrict(target: str, attributes: int, flags: int) -> None:
    call("syscall", _MOUNT_SETATTR, _AT_FDCWD, target, flags, pack(attributes, 0, 0, 0), 32)
