"""Counts the memory that the kernel holds in a process's pipes and sockets."""

from __future__ import annotations

import _socket
import os
import select
import stat
import struct

from sandbox.init import linux
from sandbox.supervisor import procfs

_PIPE_BYTES = 1 << 16
_FIONREAD, _SO_MEMINFO = 0x541B, 55
# A socket takes one more write once it is nearly full, so it can hold about a fifth over its size.
SOCKET_BYTES = int(procfs.read("sys/net/core/wmem_default") or 212992) * 5 // 4
NETWORK_SOCKET_BYTES = 64 << 20
"""More than a TCP socket's buffers grow to."""


def sockets_of(pids: list[int]) -> set[str]:
    """Those that these processes hold open."""
    found = set()
    for pid in pids:
        try:
            for name in os.listdir(f"/proc/{pid}/fd"):
                try:
                    found.add(os.readlink(f"/proc/{pid}/fd/{name}"))
                except FileNotFoundError:
                    pass
        except OSError:
            pass
    return {name for name in found if name.startswith("socket:")}


def held_by(pid: int, seen: set[tuple[int, int]]) -> int:
    """Leaves out those in `seen`, and adds to it. Raises PermissionError if the process cannot be read."""
    held = 0
    try:
        pidfd = linux.pidfd_open(pid)
    except ProcessLookupError:
        return 0
    try:
        for name in os.listdir(f"/proc/{pid}/fd"):
            try:
                info = os.stat(f"/proc/{pid}/fd/{name}")
            except FileNotFoundError:
                continue
            is_pipe, identity = stat.S_ISFIFO(info.st_mode), (info.st_dev, info.st_ino)
            if (is_pipe or stat.S_ISSOCK(info.st_mode)) and identity not in seen:
                seen.add(identity)
                held += _held_in(pidfd, int(name), is_pipe)
    except (FileNotFoundError, ProcessLookupError):
        pass
    finally:
        os.close(pidfd)
    return held


def _held_in(pidfd: int, number: int, is_pipe: bool) -> int:
    capacity = _PIPE_BYTES if is_pipe else SOCKET_BYTES
    try:
        fd = linux.pidfd_getfd(pidfd, number)
    except PermissionError:  # Docker refuses the call, so the buffer is taken to be full.
        return capacity
    except OSError:  # It has just been closed.
        return 0
    try:
        return (capacity if _has_unread_data(fd) else 0) if is_pipe else _held_in_socket(fd)
    except OSError:  # The number has just gone to another kind of file.
        return 0
    finally:
        os.close(fd)


def _held_in_socket(fd: int) -> int:
    socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)
    try:
        received, _, sent, _, _, queued = struct.unpack("6I", socket.getsockopt(1, _SO_MEMINFO, 24))
    finally:
        socket.detach()
    # A Unix socket's data is charged to its sender, which may have been closed since.
    hang_ups = select.poll()
    hang_ups.register(fd, select.POLLHUP)
    orphaned = SOCKET_BYTES if hang_ups.poll(0) and _has_unread_data(fd) else 0
    return int(received + max(sent, queued) + orphaned)


def _has_unread_data(fd: int) -> bool:
    import fcntl  # Windows lacks it, and must be able to import the package.

    return any(fcntl.ioctl(fd, _FIONREAD, bytes(4)))
