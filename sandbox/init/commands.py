"""Turns a forked process into a command. The supervisor's children and a command server's forks use it."""

from __future__ import annotations

import _socket
import fcntl
import marshal
import os
import resource

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .setup import Inheritance, Request

_TIOCSCTTY, _TIOCSWINSZ = 0x540E, 0x5414
_MOST_DESCRIPTORS = 253


def moved_aside(inheritance: Inheritance, fd: int) -> int:
    """A copy of `fd` that `inherit` will not overwrite."""
    return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, max(inheritance["descriptors"]) + 1)


def inherit(inheritance: Inheritance, descriptors: list[int]) -> None:
    """Gives each descriptor its number, and sets the kernel's limits."""
    moved = [moved_aside(inheritance, fd) for fd in descriptors]
    for fd, number in zip(moved, inheritance["descriptors"], strict=True):
        os.dup2(fd, number)
    for limit, value in inheritance["rlimits"]:
        resource.setrlimit(limit, (value, value))
    if inheritance["umask"] is not None:
        os.umask(inheritance["umask"])


def execute(channel: int) -> None:
    """Waits, already confined, for one `Request`. It answers only to fail, since exec closes the channel."""
    socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, channel)
    space = _socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS)
    if not (ancillary := socket.recvmsg(1, space, _socket.MSG_CMSG_CLOEXEC)[1]):
        return
    try:
        file, *descriptors = memoryview(ancillary[0][2]).cast("i")
        request: Request = marshal.loads(os.pread(file, os.fstat(file).st_size, 0))
        if terminal := request["terminal"]:
            _take_terminal(socket, descriptors, *terminal)
        channel = moved_aside(request, socket.detach())
        inherit(request, descriptors)
        os.execve(request["command"][0], request["command"], request["env"])
    except (OSError, ValueError) as error:
        os.write(channel, os.fsencode(str(error)))


def _take_terminal(socket: _socket.socket, descriptors: list[int], streams: list[int], size: bytes) -> None:
    """The host has put a terminal on `streams`. One that is made here is better, as it has a name here."""
    try:
        hosts, ours = os.openpty()
    except OSError:
        socket.send(b"\0")
    else:
        fcntl.ioctl(ours, _TIOCSWINSZ, size)
        socket.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, hosts.to_bytes(4, "little"))])
        for stream in streams:
            descriptors[stream] = ours
    fcntl.ioctl(descriptors[streams[0]], _TIOCSCTTY, 0)
