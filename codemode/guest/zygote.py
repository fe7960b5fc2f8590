"""Forks the workers that the host orders. It has one thread, and never sees a script.

An order is one byte, the milliseconds that a worker waits for a script before it rehearses, and three
descriptors for each worker: its socket, stdout and stderr. On that socket the zygote says `ready`, passing
a pidfd, and says `exit` once it has reaped the worker.

After a fork, either process pays for each page that it writes first, and to use an object is to write to it.
So an order's forks come in a row, and a worker does as little as it can.
"""

from __future__ import annotations

import _socket
import ctypes
import gc
import os
import resource
import select
import sys
from os import closerange, dup2, fork, getpid
from resource import RLIMIT_NOFILE, setrlimit

from .bridge import Bridge
from .rehearsal import rehearse
from .worker import Worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

PR_SET_DUMPABLE, PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 4, 22, 2
SYS_PIDFD_OPEN = 434  # `os` lacks the call in builds for old systems, such as conda's
WORKER_SOCKET = 3
WORKER_DESCRIPTORS = 64, 64  # each can pin socket buffers, which no memory limit counts
_ORDER_SPACE = _socket.CMSG_SPACE(253 * 4)  # as many descriptors as one message can carry
_libc = ctypes.CDLL(None)
_prctl = _libc.prctl


def _words(*numbers: int) -> tuple[ctypes.c_ulong, ...]:
    return tuple(map(ctypes.c_ulong, numbers))


class Seal:
    """The filter that takes from a worker what only the zygote needs."""

    def __init__(self, program: bytes, placeholder: bytes) -> None:
        class Program(ctypes.Structure):
            _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_void_p))

        self._instructions = ctypes.create_string_buffer(program, len(program))
        self._fields = memoryview(self._instructions).cast("B").cast("I")
        self._pid_at = [at // 4 for at in range(0, len(program), 4) if program[at : at + 4] == placeholder]
        self._header = Program(len(program) // 8, ctypes.addressof(self._instructions))
        self._arguments = _words(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(self._header), 0, 0)

    def apply(self) -> None:
        for index in self._pid_at:
            self._fields[index] = getpid()
        if _prctl(*self._arguments):
            raise OSError("the kernel refused the worker's seccomp filter")


class Zygote:
    def __init__(self, settings: dict[str, Any]) -> None:
        for _ in range(9):  # so that the interpreter specialises our bytecode once, not in each fork
            rehearse(settings)
        self._settings = settings
        self._worker = Worker(Bridge(WORKER_SOCKET), settings)
        self._seal = Seal(*settings["seal"])
        self._control = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, settings["socket"])
        self._children: dict[int, tuple[int, _socket.socket]] = {}  # by pidfd
        self._highest_fd = self._control.fileno()
        self._events = select.poll()
        self._events.register(self._control, select.POLLIN)

    def serve(self) -> NoReturn:
        if _prctl(*_words(PR_SET_DUMPABLE, 0, 0, 0, 0)):
            raise OSError("the kernel refused to make the zygote undumpable")
        most_descriptors = resource.getrlimit(RLIMIT_NOFILE)[1]
        setrlimit(RLIMIT_NOFILE, (most_descriptors, most_descriptors))
        gc.collect()
        gc.freeze()
        while True:
            for fd, _ in self._events.poll():
                if fd in self._children:
                    self._reap(fd)
                else:
                    self._fill_order()

    def _fill_order(self) -> None:
        order, ancillary, _, _ = self._control.recvmsg(1, _ORDER_SPACE)
        if not order:
            os._exit(0)  # the host is gone, and the sandbox ends with us
        fds = memoryview(ancillary[0][2] if ancillary else b"").cast("i").tolist()
        self._highest_fd = max([self._highest_fd, *fds])
        wanted = list(zip(fds[::3], fds[1::3], fds[2::3], strict=False))  # fewer when descriptors run out
        pids = {}
        try:
            for socket, stdout, stderr in wanted:
                pids[socket] = fork() or self._become_worker(socket, stdout, stderr, order[0])
        except OSError:  # the host finds the sockets of the others closed
            pass
        for fd in fds:
            if fd not in pids:
                os.close(fd)
        for socket, pid in pids.items():
            self._announce(pid, _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, socket))

    def _become_worker(self, socket: int, stdout: int, stderr: int, patience: int) -> NoReturn:
        """Runs in the child. It never returns, so no socket object of the zygote's closes a reused number."""
        try:
            dup2(stdout, 1)
            dup2(stderr, 2)
            dup2(socket, WORKER_SOCKET)
            closerange(WORKER_SOCKET + 1, self._highest_fd + 1)
            setrlimit(RLIMIT_NOFILE, WORKER_DESCRIPTORS)
            self._seal.apply()
            for reseed in self._settings["reseeding"]:
                reseed()
            worker = self._worker
            if not worker.bridge.poll(patience):
                rehearse(self._settings, lambda: worker.bridge.poll(0))
                worker = Worker(Bridge(WORKER_SOCKET), self._settings)
            worker.serve()
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _announce(self, pid: int, channel: _socket.socket) -> None:
        pidfd = _libc.syscall(SYS_PIDFD_OPEN, pid, 0)
        self._highest_fd = max(self._highest_fd, pidfd)
        self._children[pidfd] = pid, channel
        self._events.register(pidfd, select.POLLIN)
        rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, pidfd.to_bytes(4, sys.byteorder)
        _tell(channel, b'{"type":"ready"}\n', [rights])

    def _reap(self, pidfd: int) -> None:
        self._events.unregister(pidfd)
        pid, channel = self._children.pop(pidfd)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        _tell(channel, b'\n{"type":"exit","status":%d}\n' % status, [])
        channel.close()
        os.close(pidfd)


def _tell(channel: _socket.socket, message: bytes, ancillary: list[Any]) -> None:
    try:
        channel.sendmsg([message], ancillary, _socket.MSG_DONTWAIT)
    except OSError:  # the host has hung up, or the worker has filled the socket
        pass
