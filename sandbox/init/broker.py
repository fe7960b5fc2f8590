"""Judges the calls that Landlock cannot: changes of mode, owner and time, and on older kernels, signals.

A caller's other threads can rewrite its memory after we have looked. So a call that names a path is never let
through: we open that path once, check where the open file is, and make the change ourselves.
"""

import _socket
import ctypes
import errno
import os
import struct

from . import linux
from .cleanup import ancestry

_STILL_WAITING = 0x80082102
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_PATH_MAX = 4096
_FILE_CALLS = {
    "chmod": "path mode",
    "fchmod": "fd mode",
    "fchmodat": "fd path mode",
    "chown": "path owner group",
    "lchown": "path owner group",
    "fchown": "fd owner group",
    "fchownat": "fd path owner group flags",
    "utimensat": "fd path times flags",
}


class Broker:
    def __init__(
        self, filter: bytes, calls: dict[str, int], writable: list[str], scratch: str | None
    ) -> None:
        """`filter` reports the `calls`. They may change files in `scratch` and in the `writable` folders."""
        self._filter, self._scratch = linux.Filter(filter, calls["seccomp"]), scratch
        self._writable = tuple(f"{folder}/" for folder in (*writable, scratch) if folder)
        self._listener = -1
        self._names = {number: name for name, number in calls.items()}
        self._ours, self._theirs = _socket.socketpair()
        self.descriptors = self._ours.fileno(), self._theirs.fileno()

    def attach(self) -> None:
        """In the command's process: starts reporting calls, and hands the init their descriptor."""
        listener = self._filter.load(listen=True)
        self._theirs.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", listener))])
        os.close(listener)

    def listen(self) -> int | None:
        """In the init: the descriptor that is readable when a call waits, unless the command has died."""
        self._theirs.close()
        if not (ancillary := self._ours.recvmsg(1, _socket.CMSG_LEN(4))[1]):
            return None
        self._listener = int.from_bytes(ancillary[0][2], "little")
        return self._listener

    def answer(self) -> None:
        try:
            ticket, caller, number, args = linux.next_notification(self._listener)
            error, go_on = 0, False
            try:
                go_on = self._judge(ticket, caller, self._names[number], args)
            except OSError as failure:
                error = failure.errno or errno.EPERM
            except OverflowError:  # no such address
                error = errno.EFAULT
            linux.answer_notification(self._listener, ticket, error, go_on)
        except (FileNotFoundError, InterruptedError):  # the caller was interrupted, or has died
            pass

    def _judge(self, ticket: int, caller: int, name: str, args: list[int]) -> bool:
        """Says whether the kernel is to go on with the call. If not, we have made it."""
        if name not in _FILE_CALLS:
            _check_signal(_int(args[0]))
            return True  # its target is in a register, which nothing can change meanwhile
        given = dict(zip(_FILE_CALLS[name].split(), args, strict=False))
        folder = _int(given.get("fd", _AT_FDCWD))
        path = _string(caller, given["path"]) if given.get("path") else None
        flags = _AT_SYMLINK_NOFOLLOW if name == "lchown" else given.get("flags", 0)
        target = _open(caller, folder, path, follow=not flags & _AT_SYMLINK_NOFOLLOW)
        try:
            times = _memory(caller, given["times"], 32).ljust(32, b"\xff") if given.get("times") else None
            # If the call still waits, the pid that we have just used was the caller's.
            linux.call("ioctl", self._listener, _STILL_WAITING, linux.pack(ticket))
            self._change(f"/proc/self/fd/{target}", given, times)
        finally:
            os.close(target)
        return False

    def _change(self, handle: str, given: dict[str, int], times: bytes | None) -> None:
        place = os.readlink(handle) + "/"
        if not place.startswith(self._writable):
            raise PermissionError(errno.EPERM, "not writable")
        if "times" in given:
            linux.call("utimensat", _AT_FDCWD, handle, times, 0)
        elif "owner" in given:
            linux.call("chown", handle, _int(given["owner"]), _int(given["group"]))
        elif place.startswith(f"{self._scratch}/") and os.path.isdir(handle):
            os.chmod(handle, given["mode"] & 0o1777 | 0o500)  # the supervisor must be able to measure it
        else:
            os.chmod(handle, given["mode"] & 0o1777)


def _int(register: int) -> int:
    return ctypes.c_int(register).value


def _memory(pid: int, address: int, size: int) -> bytes:
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, size, address)
    finally:
        os.close(memory)


def _string(pid: int, address: int) -> bytes:
    text, terminator, _ = _memory(pid, address, _PATH_MAX).partition(b"\0")
    if not terminator:
        raise OSError(errno.ENAMETOOLONG, "path too long")
    return text


def _open(pid: int, folder: int, path: bytes | None, follow: bool) -> int:
    """What `path`, relative to the descriptor `folder`, means to the process `pid`."""
    base = b"/proc/%d/cwd" % pid if folder == _AT_FDCWD else b"/proc/%d/fd/%d" % (pid, folder)
    if path is None:
        return os.open(base, os.O_PATH)
    if path.startswith(b"/proc/self/"):  # as libc's lchmod does
        path = b"/proc/%d/" % pid + path.removeprefix(b"/proc/self/")
    return os.open(path and os.path.join(base, path), os.O_PATH | (0 if follow else os.O_NOFOLLOW))


def _check_signal(target: int) -> None:
    """Raises unless `target`, as kill(2) reads it, is inside the tree."""
    if target == 0:  # the caller's group: the command has a session to itself, and groups stay in sessions
        return
    if target < -1:
        pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
        target = next((pid for pid in pids if ancestry(pid)[1] == -target), 0)
    if target != -1 and not os.path.exists(f"/proc/{target}"):
        raise ProcessLookupError(errno.ESRCH, "no such process")
    while target > 0:
        if (target := ancestry(target)[0]) == os.getpid():
            return
    raise PermissionError(errno.EPERM, "outside the sandbox")
