"""Forks one worker for each order from the host. It has one thread, and never sees a script.

An order is three descriptors, the worker's socket, stdout and stderr, and one byte: the milliseconds that
the worker waits for a script before it rehearses. On that socket the zygote says `ready`, passing a pidfd,
and says `exit` once it has reaped the worker.
"""

from __future__ import annotations

import _socket
import ctypes
import os
import resource
import select
import sys

from . import rehearsal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from .worker import Worker

PR_SET_DUMPABLE, PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 4, 22, 2
SYS_PIDFD_OPEN = 434  # `os` lacks the call in builds for old systems, such as conda's
WORKER_DESCRIPTORS = 64  # each can pin socket buffers, which no memory limit counts
_ORDER_SPACE = _socket.CMSG_SPACE(3 * 4)
_libc = ctypes.CDLL(None)


class Seal:
    """The filter that takes from a worker what only the zygote needs."""

    def __init__(self, program: bytes, placeholder: bytes) -> None:
        class Program(ctypes.Structure):
            _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_void_p))

        self._program, self._placeholder = program, placeholder
        self._buffer = bytearray(program)
        self._view = ctypes.c_char.from_buffer(self._buffer)
        self._header = Program(len(program) // 8, ctypes.addressof(self._view))
        self._address = ctypes.addressof(self._header)
        self.prctl = _libc.prctl
        self.prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)

    def apply(self) -> None:
        self._buffer[:] = self._program.replace(self._placeholder, os.getpid().to_bytes(4, sys.byteorder))
        if self.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, self._address, 0, 0):
            raise OSError("the kernel refused the worker's seccomp filter")


def serve(worker: Worker, settings: dict[str, Any]) -> NoReturn:
    seal = Seal(*settings["seal"])
    if seal.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("the kernel refused to make the zygote undumpable")
    most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))

    control = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, settings["socket"])
    children: dict[int, tuple[int, _socket.socket]] = {}
    highest = control.fileno()
    events = select.poll()
    events.register(control, select.POLLIN)
    while True:
        for fd, _ in events.poll():
            if fd in children:
                events.unregister(fd)
                _reap(fd, *children.pop(fd))
                continue
            order, ancillary, _, _ = control.recvmsg(1, _ORDER_SPACE)
            if not order:
                os._exit(0)  # the host is gone, and the sandbox ends with us
            fds = memoryview(ancillary[0][2] if ancillary else b"").cast("i").tolist()
            highest = max([highest, *fds])
            try:
                _, stdout, stderr = fds  # fewer arrive when our descriptors run out
                pid = os.fork()
            except (OSError, ValueError):
                for received in fds:
                    os.close(received)
                continue
            if not pid:
                _become_worker(worker, settings, seal, fds, highest, order[0])
            os.close(stdout)
            os.close(stderr)
            pidfd = _libc.syscall(SYS_PIDFD_OPEN, pid, 0)
            highest = max(highest, pidfd)
            channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fds[0])
            children[pidfd] = pid, channel
            events.register(pidfd, select.POLLIN)
            rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, pidfd.to_bytes(4, sys.byteorder)
            _tell(channel, b'{"type":"ready"}\n', [rights])


def _reap(pidfd: int, pid: int, channel: _socket.socket) -> None:
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    _tell(channel, b'\n{"type":"exit","status":%d}\n' % status, [])
    channel.close()
    os.close(pidfd)


def _tell(channel: _socket.socket, message: bytes, ancillary: list[Any]) -> None:
    try:
        channel.sendmsg([message], ancillary, _socket.MSG_DONTWAIT)
    except OSError:  # the host has hung up, or the worker has filled the socket
        pass


def _become_worker(
    worker: Worker, settings: dict[str, Any], seal: Seal, fds: list[int], highest: int, patience: int
) -> NoReturn:
    """Runs in the child. It never returns, so no socket object of the zygote's closes a reused number."""
    try:
        os.dup2(fds[0], 3)
        os.dup2(fds[1], 1)
        os.dup2(fds[2], 2)
        os.closerange(4, highest + 1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (WORKER_DESCRIPTORS, WORKER_DESCRIPTORS))
        seal.apply()
        if "numpy.random" in sys.modules:  # `random` reseeds itself at a fork
            sys.modules["numpy.random"].seed()
        worker.bridge.attach(3)
        if not worker.bridge.is_readable(patience):
            rehearsal.rehearse(settings)
        worker.serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)
