"""The loop of a fork server: a warm Python in a sandbox, which forks workers when the host orders them.

It has one thread, and nothing that a worker is told passes through it. The host's first packet is a
`ForkSetup`. Each later one is an order: one byte, which each worker gets to see, and an id for each worker.
Three descriptors come for each: its socket, stdout and stderr. A worker's parent hands its pidfd to the
supervisor, then to the host on the worker's socket, and later tells the supervisor how it ended.

After a fork, either process pays for each page that it writes first, and to use an object is to write to it.
So an order's forks come in a row, and a worker does as little here as it can.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import enum
import _socket
import ctypes
import gc
import marshal
import os
import select
import struct
import sys
from os import closerange, dup2, fork, getpid
from resource import RLIMIT_NOFILE, RUSAGE_CHILDREN, getrusage, setrlimit

from . import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from resource import struct_rusage
    from typing import Any, NoReturn

    from .setup import ForkDomain, ForkNamespaces, ForkSetup, SharedForks

FORKED, EXITED, ENDING, LISTENER = 1, 2, 3, 4
EXIT = struct.Struct("Bqqdq?")
"""EXITED or ENDING, the worker's id, exit code, CPU time and peak memory, and whether its scratch space was
full. ENDING means that the kernel has yet to end the rest of its tree, and that EXITED will follow."""
MOST_FORKS = 64  # in one order
WORKER_SOCKET = 3
_WORKER_DESCRIPTORS = 64, 64  # Each can pin a socket's buffer, and only root can count those of a worker.
_ORDER_SPACE = _socket.CMSG_SPACE(3 * 4 * MOST_FORKS)
_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2


def serve(settings: dict[str, Any], work: Callable[[int], object]) -> NoReturn:
    """`settings` are those of `sandbox.ForkServer`. Each worker calls `work` with its order's byte."""
    orders, reports = (_adopt(settings[name], _socket.SOCK_SEQPACKET) for name in ("orders", "reports"))
    setup: ForkSetup = marshal.loads(orders.recv(1 << 20))
    if setup["kind"] == "shared":
        _SharingServer(orders, reports, work, setup).serve()
    _IsolatingServer(orders, reports, work, setup).serve()


class _Server:
    def __init__(
        self, orders: _socket.socket, reports: _socket.socket, work: Callable[[int], object]
    ) -> None:
        self._orders, self._reports, self._work = orders, reports, work
        self._children: dict[int, tuple[int, int]] = {}  # the pid and the worker's id, by pidfd
        self._highest_fd = max(fd for fd in range(1024) if _is_open(fd))
        self._events = select.poll()
        self._events.register(orders, select.POLLIN)
        self._takes_orders = True

    def serve(self) -> NoReturn:
        linux.prctl(linux.PR_SET_DUMPABLE, 0)  # Workers share our user, and must not be able to read us.
        gc.collect()
        gc.freeze()  # A collection in a worker would otherwise copy every page of ours.
        while self._takes_orders or self._children:
            for fd, _ in self._events.poll():
                if fd in self._children:
                    self._reap(fd)
                else:
                    self._fill_order()
        os._exit(0)

    def _fill_order(self) -> None:
        order, ancillary, _, _ = self._orders.recvmsg(1 + 8 * MOST_FORKS, _ORDER_SPACE)
        if not order:
            self._takes_orders = False
            return self._events.unregister(self._orders)
        fds = memoryview(ancillary[0][2] if ancillary else b"").cast("i").tolist()
        self._highest_fd = max([self._highest_fd, *fds])
        ids = memoryview(order[1:]).cast("q").tolist()
        wanted = list(zip(ids, fds[::3], fds[1::3], fds[2::3], strict=False))  # fewer if descriptors run out
        pids = []
        try:
            for id, socket, stdout, stderr in wanted:
                pids.append(self._fork() or self._become_child(id, socket, stdout, stderr, order[0]))
        except OSError:  # The host finds the sockets of the others closed.
            pass
        for fd in fds[1::3] + fds[2::3]:
            os.close(fd)
        pidfds = list(map(linux.pidfd_open, pids))
        self._highest_fd = max([self._highest_fd, *pidfds])
        self._announce(ids[: len(pids)], pidfds, fds[::3])
        for pid, id, pidfd in zip(pids, ids, pidfds, strict=False):
            self._children[pidfd] = pid, id
            self._events.register(pidfd, select.POLLIN)
        for fd in fds[::3]:
            os.close(fd)
        return None

    def _fork(self) -> int:
        return fork()

    def _become_child(self, id: int, socket: int, stdout: int, stderr: int, byte: int) -> NoReturn:
        """It never returns, so no socket object of the server's closes a reused number."""
        raise NotImplementedError

    def _announce(self, ids: list[int], pidfds: list[int], sockets: list[int]) -> None:
        """Called in the server, once it has forked for an order."""

    def _reap(self, pidfd: int) -> int:
        self._events.unregister(pidfd)
        os.close(pidfd)
        pid, id = self._children.pop(pidfd)
        _, status, usage = os.wait4(pid, 0)
        self._reports.send(_report(EXITED, id, os.waitstatus_to_exitcode(status), usage))
        return status


class _SharingServer(_Server):
    """Its forks are the workers. With no files or processes to meet through, they can share its sandbox."""

    def __init__(
        self,
        orders: _socket.socket,
        reports: _socket.socket,
        work: Callable[[int], object],
        setup: SharedForks,
    ) -> None:
        super().__init__(orders, reports, work)
        program, placeholder = setup["filter"], setup["own_pid"]
        self._instructions = ctypes.create_string_buffer(program, len(program))
        self._words = memoryview(self._instructions).cast("B").cast("I")
        self._pid_at = [at // 4 for at in range(0, len(program), 4) if program[at : at + 4] == placeholder]
        header = linux.pack(len(program) // 8, ctypes.addressof(self._instructions))
        option, mode, zero = map(ctypes.c_ulong, (_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, 0))
        self._prctl, self._arguments = ctypes.CDLL(None).prctl, (option, mode, header, zero, zero)

    def _become_child(self, id: int, socket: int, stdout: int, stderr: int, byte: int) -> NoReturn:
        try:
            dup2(stdout, 1)
            dup2(stderr, 2)
            dup2(socket, WORKER_SOCKET)
            # The rest are the server's sockets and other workers', through which this one could be them.
            closerange(WORKER_SOCKET + 1, self._highest_fd + 1)
            setrlimit(RLIMIT_NOFILE, _WORKER_DESCRIPTORS)
            for index in self._pid_at:  # A worker may signal itself, and nothing else.
                self._words[index] = getpid()
            # The second filter takes away what only the server needs. It forbids `prctl`, so it comes last.
            if self._prctl(*self._arguments):
                raise OSError("the kernel refused the worker's seccomp filter")
            self._work(byte)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _announce(self, ids: list[int], pidfds: list[int], sockets: list[int]) -> None:
        _tell_supervisor(self._reports, ids, pidfds)
        for pidfd, socket in zip(pidfds, sockets, strict=False):
            _greet(socket, [pidfd])


class _IsolatingServer(_Server):
    """Its forks are inits. Each makes a sandbox of its own, forks one worker in it, and speaks for that."""

    def __init__(
        self,
        orders: _socket.socket,
        reports: _socket.socket,
        work: Callable[[int], object],
        setup: ForkNamespaces | ForkDomain,
    ) -> None:
        from . import attend, cleanup, isolation

        self._isolation, self._attend, self._cleanup = isolation.for_setup(setup), attend.attend, cleanup
        self._fork = self._isolation.fork  # type: ignore[method-assign]
        self._signals = _signal.valid_signals() - {_signal.SIGCHLD}
        if (listener := self._isolation.listener) is not None:
            reports.sendmsg([bytes([LISTENER])], _rights([listener]))
            os.close(listener)
        super().__init__(orders, reports, work)

    def _become_child(self, id: int, socket: int, stdout: int, stderr: int, byte: int) -> NoReturn:
        isolation, reports, status = self._isolation, self._reports.fileno(), 0
        try:
            dup2(stdout, 1)
            dup2(stderr, 2)
            isolation.enter()
            kept = [socket, reports, *isolation.for_host, *isolation.for_supervisor]
            kept = sorted([*kept, *(isolation.broker.descriptors if isolation.broker else ())])
            _close_all_but(kept, self._highest_fd)
            if not (worker := fork()):
                self._become_worker(socket, byte, kept[-1])
            status = 1  # From here on, a failure of ours could leave the worker's tree behind.
            _signal.pthread_sigmask(
                _signal.SIG_BLOCK, self._signals
            )  # Our handlers are not the worker's to run.
            handles = [linux.pidfd_open(worker)]
            handles += [os.open(isolation.scratch[1], os.O_PATH)] if isolation.scratch else []
            _tell_supervisor(self._reports, [id], handles + isolation.for_supervisor)
            _greet(socket, handles + isolation.for_host)
            for fd in (1, 2, socket, *handles, *isolation.for_host, *isolation.for_supervisor):
                os.close(fd)
            self._finish(id, self._attend(worker, isolation.broker))
            status = 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(status)

    def _become_worker(self, socket: int, byte: int, highest_fd: int) -> NoReturn:
        try:
            self._isolation.confine()
            dup2(socket, WORKER_SOCKET)
            os.set_inheritable(WORKER_SOCKET, False)
            closerange(WORKER_SOCKET + 1, highest_fd + 1)
            self._work(byte)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _finish(self, id: int, code: int) -> None:
        cleanup, scratch, kind = self._cleanup, self._isolation.scratch, EXITED
        if cleanup.has_children():
            if self._isolation.has_pid_namespace:
                kind = ENDING  # The kernel ends them all at once, when we exit.
            else:
                cleanup.kill_descendants()
        is_full = bool(scratch and cleanup.is_full(*scratch))
        is_held = scratch and scratch[0] == "folder" and not cleanup.remove_unless_held(scratch[1])
        self._reports.send(_report(kind, id, code, getrusage(RUSAGE_CHILDREN), is_full))
        if scratch and is_held:
            cleanup.remove_unless_held(scratch[1], wait=True)

    def _reap(self, pidfd: int) -> int:
        if (status := super()._reap(pidfd)) and not self._isolation.has_pid_namespace:
            os._exit(1)  # Nobody is left to end that worker's tree, unless the whole sandbox ends.
        return status


def _tell_supervisor(reports: _socket.socket, ids: list[int], fds: list[int]) -> None:
    """It hears before the host does, so the host never has a worker that nobody watches."""
    reports.sendmsg([struct.pack(f"=B{len(ids)}q", FORKED, *ids)], _rights(fds))


def _greet(fd: int, handles: list[int]) -> None:
    socket = _adopt(fd, _socket.SOCK_STREAM)
    try:
        socket.sendmsg([b"\n"], _rights(handles), _socket.MSG_DONTWAIT)
    except OSError:  # The host has hung up.
        pass
    socket.detach()


def _report(kind: int, id: int, code: int, usage: struct_rusage, is_full: bool = False) -> bytes:
    return EXIT.pack(kind, id, code, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, is_full)


def _adopt(fd: int, kind: int) -> _socket.socket:
    return _socket.socket(_socket.AF_UNIX, kind, 0, fd)


def _rights(fds: list[int]) -> list[tuple[int, int, bytes]]:
    return [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []


def _is_open(fd: int) -> bool:
    try:
        os.get_inheritable(fd)
    except OSError:
        return False
    return True


def _close_all_but(kept: list[int], highest: int) -> None:
    for below, above in zip([2, *kept], [*kept, highest + 1], strict=True):
        closerange(below + 1, above)
