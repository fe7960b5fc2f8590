"""The host's side of a fork server, whatever its forks go on to do."""

import errno
import marshal
import os
import signal as signals
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from subprocess import DEVNULL, PIPE
from typing import TYPE_CHECKING

from sandbox.backends.base import Backend, Job
from sandbox.errors import PolicyError
from sandbox.init import linux
from sandbox.process import Process, hold
from sandbox.supervisor import client, messages, procfs, table
from sandbox.supervisor.meter import Meter, TreeMeter
from sandbox.supervisor.scratch import Scratch, gauge_for

if TYPE_CHECKING:
    from sandbox.network.proxy import Proxy

_MOST_SETUP_BYTES = 1 << 17  # A socket takes a packet of this size.
_NEWS_SECONDS = 0.25  # The news of a server's end comes just after that of its workers'.
_GREETING_SPACE = 4 * messages.MOST_DESCRIPTORS + 64


class Server:
    def __init__(self, prepare: Callable[[int, int], tuple[Backend, Job]]) -> None:
        """`prepare` is given the server's sockets, for its orders and its reports. Nothing waits for it."""
        self._said = b""
        with ExitStack() as passed, ExitStack() as undo:
            self._orders, orders = socket.socketpair(type=socket.SOCK_SEQPACKET)
            undo.enter_context(self._orders)
            passed.enter_context(orders)
            supervisors, reports = map(passed.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
            for end in (self._orders, orders, reports):
                end.setblocking(True)  # whatever the program's default timeout is
            backend, self.job = prepare(orders.fileno(), reports.fileno())
            self.process = Process(backend, self.job)
            self.process.launch((DEVNULL, DEVNULL, PIPE), None, supervisors.fileno())
            undo.enter_context(self.process)
            # Every Python that can be a guest reads version 4.
            setup = marshal.dumps(dict(backend.fork_setup(self.job, self.process.scratch_space)), 4)
            if len(setup) > _MOST_SETUP_BYTES:
                raise PolicyError("the policy grants too many paths: grant their folders instead")
            self._orders.send(setup)
            undo.pop_all()
        self.supervisor = client.current()
        self.process.exited.add_done_callback(self._fail_orders)

    def order(self, forks: Sequence["Forked"], descriptors: Sequence[Sequence[int]], byte: int = 0) -> None:
        """Asks for `forks`. For each, `descriptors` has a socket, a stdout and a stderr.

        `byte` is passed on to the server with the order. A dead server raises ConnectionError.
        """
        order = struct.pack(f"=B{len(forks)}q", byte, *(fork.id for fork in forks))
        socket.send_fds(self._orders, [order], [fd for three in descriptors for fd in three])

    def retire(self) -> None:
        """It takes no more orders, and ends with its last worker. It must still be closed."""
        self._orders.shutdown(socket.SHUT_WR)

    def last_words(self) -> str:
        """What it has written to stderr, if it has ended or does so within a second."""
        assert self.process.stderr
        with suppress(TimeoutError, ValueError):
            exit = self.process.exited.result(1)
            os.set_blocking(self.process.stderr.fileno(), False)  # A fork of the host may hold it open.
            self._said += self.process.stderr.read() or b""
            self._said = self._said or (exit.error or "").encode(errors="replace")
        return self._said.decode(errors="replace")

    def close(self) -> None:
        """Kills it with all its workers, and waits."""
        with self._orders, self.process:
            self.process.kill()
            self.last_words()

    def _fail_orders(self, _: object) -> None:
        """The supervisor has reported each worker that it knew of, so any other was never forked."""
        for listener in self.supervisor.listeners():
            if isinstance(listener, Forked) and listener.server is self:
                listener.hear("lost")


class Forked(Process):
    """It exists as soon as it has been ordered. Call `attach` once its socket is readable."""

    _pidfd: int | None = None
    _scratch_fd: int | None = None
    _proxy: "Proxy | None" = None

    def __init__(self, server: Server) -> None:
        self.server = server
        self._lock = threading.RLock()  # It keeps the pidfd from being closed under a signal.
        super().__init__(server.process.backend, server.job)
        self.id = self._id

    def _supervisor(self) -> client.Client:
        if not self.server.supervisor.is_open:
            raise ConnectionResetError("the fork server's supervisor has ended")
        return self.server.supervisor

    def attach(self, channel: socket.socket) -> bool:
        """Reads the server's greeting from `channel`, our end of the worker's socket. False if none came."""
        with self._lock:
            greeting, ancillary, flags, _ = channel.recvmsg(1, _GREETING_SPACE, socket.MSG_CMSG_CLOEXEC)
            if greeting != b"\n":
                return False
            fds = memoryview(ancillary[0][2] if ancillary else b"").cast("i").tolist()
            if flags & socket.MSG_CTRUNC:  # A worker that we cannot kill must get no work.
                for fd in fds:
                    os.close(fd)
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            self._pidfd = fds.pop(0)
            if self._job.plan.scratch:
                self._scratch_fd = fds.pop(0)
            if self._job.plan.hosts:
                from sandbox.network import route

                self._proxy = route.serve(self._job.plan.hosts, fds)
            # The server's own number for it belongs to another namespace.
            self.pid = procfs.field(procfs.read(f"self/fdinfo/{self._pidfd}"), b"\nPid:")
            if self._job.plan.processes:
                self._init = procfs.field(procfs.read(f"{self.pid}/status"), b"\nPPid:")
                return self._init > 0
        return self.pid > 0

    def meter(self) -> Meter:
        plan = self._job.plan
        return TreeMeter(self._init, 1, plan.network) if plan.processes else Meter(self.pid, plan.network)

    def _watch(self) -> None:
        """Tells the supervisor, and our own meter, what to look at."""
        if self._job.plan.processes:
            self._meter, self._row[table.GENERATIONS], self._row[table.PID] = self.meter(), 1, self._init
        else:
            self._follow(self.pid)
        if self._scratch_fd is not None:
            self._scratch = gauge_for(self.server.process.scratch_space, self._scratch_fd)

    def open_scratch(self) -> int | None:
        with self._lock:
            if self._job.plan.scratch and self._scratch_fd is None:
                raise ProcessLookupError("the sandbox's command is not running")
            return None if self._scratch_fd is None else hold(".", self._scratch_fd)

    def _command_pid(self) -> int:
        return self.pid

    def was_lost(self) -> bool:
        with suppress(TimeoutError):
            self.server.process.exited.result(_NEWS_SECONDS)
        return self._is_lost or self.server.process.exited.done()

    def expect_exit(self) -> None:
        self._client.send(messages.AWAIT, self._id)

    def _let_go(self) -> None:
        """Kills it, and gives back the descriptors that came with it."""
        with self._lock:
            self._send_signal(signals.SIGKILL)
            fds, self._pidfd, self._scratch_fd = (self._pidfd, self._scratch_fd), None, None
            self._scratch = Scratch()
            for fd in fds:
                if fd is not None:
                    os.close(fd)
            self._meter.close()
            if self._proxy and fds[0] is not None:
                self._proxy.close()

    def take_refused_hosts(self) -> list[str]:
        return self._proxy.take_refused() if self._proxy else []

    def _finish(self, code: int | str, cpu_time: float, peak_memory: int, ended: float) -> None:
        with self._lock:
            self._send_signal(signals.SIGKILL)  # If the supervisor was lost, it may still be running.
            if not self.exited.done():
                super()._finish(code, cpu_time, peak_memory, ended)

    def send_signal(self, signal: int) -> None:
        """Sends it `signal`. A SIGCONT for one that is still on its way goes to its server."""
        if self._pidfd is None and signal == signals.SIGCONT:
            self.server.process.send_signal(signal)
        super().send_signal(signal)

    def _kill(self) -> None:
        self._send_signal(signals.SIGKILL)
        self._client.send(messages.KILL, self._id)

    def _send_signal(self, signal: int) -> None:
        with self._lock:
            if self._pidfd is not None:
                try:
                    linux.pidfd_send_signal(self._pidfd, signal)
                except ProcessLookupError:
                    pass
