"""The host's side of a fork server: a sandboxed Python that forks a warm worker for each order."""

import errno
import marshal
import os
import signal as signals
import socket
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from subprocess import DEVNULL, PIPE
from typing import Any

from sandbox.backends.base import Backend
from sandbox.errors import PolicyError
from sandbox.init import linux
from sandbox.launcher import prepare
from sandbox.layout import resolve
from sandbox.needs import Needs
from sandbox.paths import within
from sandbox.plan import Plan
from sandbox.policy import Policy, StrPath
from sandbox.process import Process, hold
from sandbox.supervisor import client, messages, procfs, table
from sandbox.supervisor.meter import Meter, Sample, TreeMeter
from sandbox.supervisor.scratch import Scratch, gauge_for

_MOST_SETUP_BYTES = 1 << 17  # A socket takes a packet of this size.
_FOLDER = os.path.dirname(os.path.realpath(linux.__file__))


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
        if not backend.can_fork(Plan.of(policy, fork_server=True)):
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
            settings = {"package": _FOLDER, **fds}
            needs |= Needs(read=(_FOLDER,))
            backend, self.job = prepare(
                command(settings), policy, backend, cwd, env, needs, fds.values(), fork_server=True
            )
            self._resolve = partial(resolve, policy, needs, self.job.layout.cwd)
            self._may_write = bool(self.job.layout.having("write"))
            granted = [*policy.read, *policy.write]
            granted += [] if policy.working_directory == "none" else [os.path.abspath(cwd or ".")]
            self._granted = granted + [path for path in self.job.layout.paths if within(path, granted)]
            self._files = _identify(self._granted)
            self.process = Process(backend, self.job)
            self.process.launch((DEVNULL, DEVNULL, PIPE), None, supervisors.fileno())
            undo.enter_context(self.process)
            # Every Python that can be a guest reads version 4.
            setup = marshal.dumps(dict(backend.fork_setup(self.job, self.process.scratch_space)), 4)
            if len(setup) > _MOST_SETUP_BYTES:
                raise PolicyError(
                    f"policy {policy.name!r} grants too many paths: grant their folders instead"
                )
            self._orders.send(setup)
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

    def is_outdated(self) -> bool:
        """Whether a new sandbox would differ from its own, which is what its forks get.

        A granted file may have been replaced, or a writable folder may have gained something to protect.
        """
        if not self._granted:
            return False
        try:
            return _identify(self._granted) != self._files or (
                self._may_write and self._resolve().paths != self.job.layout.paths
            )
        except (OSError, PolicyError):
            return True

    def retire(self) -> None:
        """It takes no more orders, and ends with its last worker. It must still be closed."""
        self._orders.shutdown(socket.SHUT_WR)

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


def _identify(paths: list[str]) -> list[tuple[int, int]]:
    return [(info.st_dev, info.st_ino) for info in map(os.stat, paths)]


class Fork(Process):
    """It exists as soon as it has been ordered. Call `attach` once its socket is readable."""

    _pidfd: int | None = None
    _scratch_fd: int | None = None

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
            greeting, ancillary, flags, _ = channel.recvmsg(1, socket.CMSG_SPACE(8), socket.MSG_CMSG_CLOEXEC)
            if not greeting:
                return False
            fds = memoryview(ancillary[0][2] if ancillary else b"").cast("i").tolist()
            self._pidfd, self._scratch_fd, *_ = *fds, None, None
            if flags & socket.MSG_CTRUNC:  # A worker that we cannot kill must get no work.
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            # The server's own number for it belongs to another namespace.
            self.pid = procfs.field(procfs.read(f"self/fdinfo/{self._pidfd}"), b"\nPid:")
            if self._job.plan.processes:
                self._init = procfs.field(procfs.read(f"{self.pid}/status"), b"\nPPid:")
                return self._init > 0
        return self.pid > 0

    def meter(self) -> Meter:
        plan = self._job.plan
        return TreeMeter(self._init, 1, plan.network) if plan.processes else Meter(self.pid, plan.network)

    def mark_ready(self) -> None:
        if self._job.plan.processes:
            self._meter, self._row[table.GENERATIONS], self._row[table.PID] = self.meter(), 1, self._init
        else:
            self._follow(self.pid)
        if self._scratch_fd is not None:
            self._scratch = gauge_for(self.server.process.scratch_space, self._scratch_fd)
        if not self.server.baseline and (sample := self._meter.sample()).memory:
            self.server.baseline = sample
        self._baseline = self.server.baseline or self._baseline

    def open_scratch(self) -> int | None:
        return None if self._scratch_fd is None else hold(".", self._scratch_fd)

    def _command_pid(self) -> int:
        return self.pid

    def expect_exit(self) -> None:
        self._client.send(messages.AWAIT, self._id)

    def abandon(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._lock:
            self._send_signal(signals.SIGKILL)
            fds, self._pidfd, self._scratch_fd = (self._pidfd, self._scratch_fd), None, None
            self._scratch = Scratch()
            for fd in fds:
                if fd is not None:
                    os.close(fd)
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
