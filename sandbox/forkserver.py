"""The host's side of a fork server: a sandboxed Python that forks a warm worker for each order."""

import errno
import os
import signal as signals
import socket
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from subprocess import DEVNULL, PIPE
from typing import Any

from sandbox import seccomp
from sandbox.backends.base import Backend
from sandbox.init import linux
from sandbox.launcher import prepare
from sandbox.needs import Needs
from sandbox.plan import Plan
from sandbox.policy import Policy, StrPath
from sandbox.process import Process
from sandbox.supervisor import client, messages, procfs
from sandbox.supervisor.meter import Meter, Sample

_FOLDER = os.path.dirname(os.path.realpath(linux.__file__))


def can_fork(backend: Backend, policy: Policy) -> bool:
    return backend.can_fork and Plan.of(policy).can_fork


class ForkServer:
    def __init__(
        self,
        command: Callable[[dict[str, Any]], Sequence[str]],
        *,
        policy: Policy,
        backend: Backend,
        needs: Needs,
        env: Mapping[str, str],
        cwd: StrPath | None = None,
    ) -> None:
        """Starts the Python that `command` gives for some settings, and does not wait for it to be ready.

        That is to import `forkserver` from the package in `settings["package"]`, and serve with the settings.
        """
        if not can_fork(backend, policy):
            raise ValueError(f"forks would not be isolated under {backend.name} with policy {policy.name!r}")
        self.baseline: Sample | None = None
        """What each fork holds at its start."""
        self._said = b""
        with ExitStack() as passed, ExitStack() as undo:
            self._orders, orders = socket.socketpair(type=socket.SOCK_SEQPACKET)
            undo.enter_context(self._orders)
            passed.enter_context(orders)
            supervisors, reports = map(passed.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
            for end in (self._orders, orders, reports):
                end.setblocking(True)  # whatever the program's default timeout is
            fds = {"orders": orders.fileno(), "reports": reports.fileno()}
            settings = {"package": _FOLDER, "filter": seccomp.worker_filter(), **fds}
            needs |= Needs(read=(_FOLDER,))
            backend, self.job = prepare(
                command(settings), policy, backend, cwd, env, needs, fds.values(), fork_server=True
            )
            self.process = Process(backend, self.job)
            self.process.launch((DEVNULL, DEVNULL, PIPE), None, supervisors.fileno())
            undo.pop_all()
        self.supervisor = client.current()
        self.process.exited.add_done_callback(self._fail_orders)

    def fork(self, descriptors: Sequence[Sequence[int]], byte: int = 0) -> list["Fork"]:
        """Orders a worker for each socket, stdout and stderr. A dead server raises ConnectionError."""
        forks: list[Fork] = []
        try:
            for _ in descriptors:
                forks.append(Fork(self))
            order = struct.pack(f"=B{len(forks)}q", byte, *(fork.id for fork in forks))
            socket.send_fds(self._orders, [order], [fd for three in descriptors for fd in three])
        except BaseException:
            for fork in forks:
                fork.abandon()
            raise
        return forks

    def last_words(self) -> str:
        """What it has written to stderr, if it has ended or does so within a second."""
        assert self.process.stderr
        with suppress(TimeoutError, ValueError):
            self.process.exited.exception(1)
            os.set_blocking(self.process.stderr.fileno(), False)  # A fork of the host may hold it open.
            self._said += self.process.stderr.read() or b""
        return self._said.decode(errors="replace")

    def close(self) -> None:
        """Kills it with all its workers, and waits."""
        with self._orders, self.process:
            self.process.kill()
            self.last_words()

    def _fail_orders(self, _: object) -> None:
        """The supervisor has reported each worker that it knew of, so any other was never forked."""
        for listener in self.supervisor.listeners():
            if isinstance(listener, Fork) and listener.server is self:
                listener.hear("lost")


class Fork(Process):
    """It exists as soon as it has been ordered. Call `attach` once its socket is readable."""

    _pidfd: int | None = None

    def __init__(self, server: ForkServer) -> None:
        self.server = server
        self._lock = threading.RLock()  # It keeps the pidfd from being closed under a signal.
        super().__init__(server.process.backend, server.job)
        self.id = self._id

    def _supervisor(self) -> client.Client:
        if not self.server.supervisor.is_open:
            raise ConnectionResetError("the fork server's supervisor has ended")
        return self.server.supervisor

    def attach(self, channel: socket.socket) -> bool:
        """Reads the server's greeting from our end of the worker's socket. False if there is no worker."""
        with self._lock:
            greeting, ancillary, _, _ = channel.recvmsg(1, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
            if not greeting:
                return False
            if not (ancillary and ancillary[0][2]):  # A worker that we cannot kill must get no work.
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            self._pidfd = memoryview(ancillary[0][2]).cast("i")[0]
            # The server's own number for it belongs to another namespace.
            self.pid = procfs.field(procfs.read(f"self/fdinfo/{self._pidfd}"), b"\nPid:")
        return self.pid > 0

    def meter(self) -> Meter:
        return Meter(self.pid, self._job.plan.network)

    def mark_ready(self) -> None:
        self._follow(self.pid)
        if not self.server.baseline and (sample := self._meter.sample()).memory:
            self.server.baseline = sample
        self._baseline = self.server.baseline or self._baseline

    def expect_exit(self) -> None:
        self._client.send(messages.AWAIT, self._id)

    def abandon(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._lock:
            self._send_signal(signals.SIGKILL)
            pidfd, self._pidfd = self._pidfd, None
            if pidfd is not None:
                os.close(pidfd)
            self._meter.close()
            self._leave_table()  # The supervisor then kills it too, in case we never had hold of it.

    def _finish(self, code: int | str, cpu_time: float, peak_memory: int, ended: float) -> None:
        with self._lock:
            self._send_signal(signals.SIGKILL)  # If the supervisor was lost, it may still be running.
            if not self.exited.done():
                super()._finish(code, cpu_time, peak_memory, ended)

    def send_signal(self, signal: int) -> None:
        """A SIGCONT for one that is still on its way goes to its server."""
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
