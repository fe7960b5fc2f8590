"""The loop of a fork server: a warm Python in a sandbox, which forks workers when the host orders them.

It has one thread, and nothing that a worker is told passes through it. An order is one byte, which each
worker gets to see, and an id for each worker. Three descriptors come for each: its socket, stdout and
stderr. The server hands each worker's pidfd to the supervisor, then to the host on the worker's socket, and
later tells the supervisor how the worker ended.

After a fork, either process pays for each page that it writes first, and to use an object is to write to it.
So an order's forks come in a row, and a worker does as little here as it can.
"""

from __future__ import annotations

import _socket
import ctypes
import gc
import os
import select
import struct
import sys
from os import closerange, dup2, fork, getpid
from resource import RLIMIT_NOFILE, setrlimit

from . import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

FORKED, EXITED = 1, 2
EXIT = struct.Struct("Bqqdq")
"""EXITED, the worker's id, its exit code, its CPU time and its peak memory."""
MOST_FORKS = 64  # in one order
WORKER_SOCKET = 3
_WORKER_DESCRIPTORS = 64, 64  # Each can pin a socket's buffer, and only root can count those of a worker.
_ORDER_SPACE = _socket.CMSG_SPACE(3 * 4 * MOST_FORKS)
_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2


class _WorkerFilter:
    """The second seccomp filter, which takes from a worker what only the server needs."""

    def __init__(self, program: bytes, placeholder: bytes) -> None:
        self._instructions = ctypes.create_string_buffer(program, len(program))
        self._words = memoryview(self._instructions).cast("B").cast("I")
        self._pid_at = [at // 4 for at in range(0, len(program), 4) if program[at : at + 4] == placeholder]
        self._header = linux.pack(len(program) // 8, ctypes.addressof(self._instructions))
        option, mode, zero = map(ctypes.c_ulong, (_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, 0))
        self._arguments = option, mode, self._header, zero, zero
        self._prctl = ctypes.CDLL(None).prctl

    def load(self) -> None:
        for index in self._pid_at:  # A worker may signal itself, and nothing else.
            self._words[index] = getpid()
        if self._prctl(*self._arguments):
            raise OSError("the kernel refused the worker's seccomp filter")


class ForkServer:
    def __init__(self, settings: dict[str, Any], work: Callable[[int], object]) -> None:
        """`settings` are those of `sandbox.ForkServer`. Each worker calls `work` with its order's byte."""
        self._work = work
        self._filter = _WorkerFilter(*settings["filter"])
        self._orders, self._reports = (
            _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, settings[name])
            for name in ("orders", "reports")
        )
        self._workers: dict[int, tuple[int, int]] = {}  # the pid and the id, by pidfd
        self._highest_fd = max(self._orders.fileno(), self._reports.fileno())
        self._events = select.poll()
        self._events.register(self._orders, select.POLLIN)

    def serve(self) -> NoReturn:
        linux.prctl(linux.PR_SET_DUMPABLE, 0)  # Workers share our user, and must not be able to read us.
        gc.collect()
        gc.freeze()  # A collection in a worker would otherwise copy every page of ours.
        while True:
            for fd, _ in self._events.poll():
                if fd in self._workers:
                    self._reap(fd)
                else:
                    self._fill_order()

    def _fill_order(self) -> None:
        order, ancillary, _, _ = self._orders.recvmsg(1 + 8 * MOST_FORKS, _ORDER_SPACE)
        if not order:
            os._exit(0)  # The host is gone, and the sandbox ends with us.
        fds = memoryview(ancillary[0][2] if ancillary else b"").cast("i").tolist()
        self._highest_fd = max([self._highest_fd, *fds])
        wanted = list(zip(fds[::3], fds[1::3], fds[2::3], strict=False))  # fewer when descriptors run out
        pids = []
        try:
            for socket, stdout, stderr in wanted:
                pids.append(fork() or self._become_worker(socket, stdout, stderr, order[0]))
        except OSError:  # The host finds the sockets of the others closed.
            pass
        sockets = fds[: 3 * len(pids) : 3]
        for fd in fds:
            if fd not in sockets:
                os.close(fd)
        self._announce(pids, order[1 : 1 + 8 * len(pids)], sockets)

    def _become_worker(self, socket: int, stdout: int, stderr: int, byte: int) -> NoReturn:
        """Runs in the child. It never returns, so no socket object of the server's closes a reused number."""
        try:
            dup2(stdout, 1)
            dup2(stderr, 2)
            dup2(socket, WORKER_SOCKET)
            # The rest are the server's sockets and other workers', through which this one could be them.
            closerange(WORKER_SOCKET + 1, self._highest_fd + 1)
            setrlimit(RLIMIT_NOFILE, _WORKER_DESCRIPTORS)
            self._filter.load()  # It comes last, since it forbids `prctl`, and before any untrusted code.
            self._work(byte)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _announce(self, pids: list[int], ids: bytes, sockets: list[int]) -> None:
        """The supervisor hears first, so the host never has a worker that nobody watches."""
        pidfds = list(map(linux.pidfd_open, pids))
        self._highest_fd = max([self._highest_fd, *pidfds])
        self._reports.sendmsg([bytes([FORKED]), ids], _rights(pidfds))
        for pid, id, pidfd, fd in zip(pids, memoryview(ids).cast("q"), pidfds, sockets, strict=True):
            self._workers[pidfd] = pid, id
            self._events.register(pidfd, select.POLLIN)
            socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)
            try:
                socket.sendmsg([b"\n"], _rights([pidfd]), _socket.MSG_DONTWAIT)
            except OSError:  # The host has hung up.
                pass
            socket.close()

    def _reap(self, pidfd: int) -> None:
        self._events.unregister(pidfd)
        os.close(pidfd)
        pid, id = self._workers.pop(pidfd)
        _, status, usage = os.wait4(pid, 0)
        code, cpu_time = os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
        self._reports.send(EXIT.pack(EXITED, id, code, cpu_time, usage.ru_maxrss))


def _rights(fds: list[int]) -> list[tuple[int, int, bytes]]:
    return [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
