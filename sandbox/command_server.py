"""Starts a command as a fork of a warm sandbox, where that is quicker or gives it more than a whole one.

A command server is our own init, which has entered a sandbox and then forks as any fork server does. It lasts
while commands with the same plan and layout keep coming.
"""

import marshal
import os
import select
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from subprocess import STDOUT
from typing import TYPE_CHECKING

from sandbox.backends.base import Backend, Job
from sandbox.forks import Forked, Server
from sandbox.limits import Limits
from sandbox.process import TERMINAL, Process, inheritance
from sandbox.supervisor import client

if TYPE_CHECKING:
    from sandbox.init.setup import Request

_LINGER_SECONDS = 0.5
_REFUSAL_SECONDS = 60  # The cause may have been a passing one, such as a lack of memory.
_START_SECONDS = 120
_FORK_SECONDS = 5  # A server that has served before and takes longer is replaced, which is always safe.


class ForkedCommand(Forked):
    """A fork that waits, confined, for the command that it is to execute."""

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(_START_SECONDS)
        with theirs:
            theirs.setblocking(True)  # whatever the program's default timeout is
            try:
                server.order([self], [[theirs.fileno()] * 3])
            except BaseException:
                self.hear("lost")
                raise

    def complaint(self, seconds: float) -> str | None:
        """Waits until it is ready. Gives the reason if it is not, after so many `seconds` at most."""
        said = ""
        with self._lock, suppress(ConnectionError, TimeoutError):
            if not self.exited.done():
                greeting = select.poll()
                greeting.register(self._channel, select.POLLIN)
                if not greeting.poll(1000):  # Someone may have stopped its server.
                    self.send_signal(signal.SIGCONT)
                    if not greeting.poll(seconds * 1000):
                        return "it did not start in time"
                if self.attach(self._channel):
                    return None
                said = self._answer()
        return (said or self.server.last_words()).strip().rpartition("\n")[2] or "it did not start"

    def execute(self, job: Job, streams: Sequence[int], limits: Limits | None, size: tuple[int, int]) -> None:
        self._job, scratch = job, self.server.process.scratch_space
        with self._lock, ExitStack() as descriptors:
            if scratch and scratch.kind == "folder":
                scratch = scratch._replace(path=os.readlink(f"/proc/self/fd/{self._scratch_fd}"))
            terminal = None
            if TERMINAL in streams:
                wanted = [streams[1] if each == STDOUT else each for each in streams]
                terminal = [at for at in range(3) if wanted[at] == TERMINAL], struct.pack("4H", *size, 0, 0)
                own = self._open_terminal(terminal[1], descriptors)
                streams = [own if each == TERMINAL else each for each in streams]
            request: Request = {
                **inheritance(job.pass_fds, limits),
                "command": list(job.command),
                "env": self.backend.environment(job, scratch),
                "terminal": terminal,
            }
            descriptors.callback(os.close, file := client.anonymous_file(marshal.dumps(dict(request))))
            fds = [file, *self._open_streams(streams, descriptors), *job.pass_fds]
            self._watch()
            if limits:
                self.begin_run(limits)
            self.expect_exit()
            socket.send_fds(self._channel, [b"!"], fds)
            if terminal and (better := socket.recv_fds(self._channel, 1, 1)[1]):
                assert self.terminal
                os.dup2(better[0], self.terminal.fileno(), inheritable=False)
                os.close(better[0])

    def _open_terminal(self, size: bytes, descriptors: ExitStack) -> int:
        import fcntl
        import termios

        ours, theirs = os.openpty()
        self.terminal = open(ours, "r+b", buffering=0)  # noqa: SIM115
        descriptors.callback(os.close, theirs)
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, size)
        return theirs

    def mark_ready(self) -> None:
        self._baseline = self._meter.sample()

    def _answer(self) -> str:
        try:
            return self._channel.recv(1 << 16).decode(errors="replace")
        except (BlockingIOError, ConnectionError):
            return ""

    def _finish(self, code: int | str, cpu_time: float, peak_memory: int, ended: float) -> None:
        with self._lock:
            if self.exited.done():
                return
            self._channel.setblocking(False)
            code = self._answer() or code
            self._channel.close()
            self._let_go()
            super()._finish(code, cpu_time, peak_memory, ended)


class _CommandServer(Server):
    def __init__(self, backend: Backend, job: Job) -> None:
        plan = replace(job.plan, role="isolating_server")
        super().__init__(lambda *sockets: (backend, replace(job, plan=plan, pass_fds=sockets, serves=True)))
        self.uses = 0
        self.has_served = False
        self._spare: ForkedCommand | None = None
        self._running: set[ForkedCommand] = set()
        self._last_used = time.monotonic()

    def take(self) -> ForkedCommand:
        self.uses += 1
        fork, self._spare = self._spare or ForkedCommand(self), None
        self._running.add(fork)
        fork.exited.add_done_callback(lambda _: self._note_end(fork))
        return fork

    def restock(self) -> None:
        with suppress(OSError):  # The next command will meet the error again.
            self._spare = self._spare or ForkedCommand(self)

    def _note_end(self, fork: ForkedCommand) -> None:
        self._last_used = time.monotonic()
        self._running.remove(fork)

    def is_idle(self, seconds: float) -> bool:
        return not self._running and time.monotonic() >= self._last_used + seconds


class _Servers:
    """Those of one program. A thread closes each once it has been idle for a while."""

    def __init__(self) -> None:
        self._all: list[_CommandServer] = []
        self._current: dict[Hashable, _CommandServer] = {}
        self._refusals: dict[Hashable, tuple[float, str]] = {}
        self._latest: tuple[Hashable, float] = None, 0.0
        self._lock = threading.RLock()
        self._closing = threading.RLock()  # It makes `close_idle` wait for what the thread is closing.

    def launch(self, backend: Backend, job: Job, execute: Callable[[ForkedCommand], None]) -> Process | str:
        """The command, or why it has not been forked."""
        now = time.monotonic()
        key = backend, job.plan, backend.contents(job)
        until, refusal = self._refusals.get(key, (0.0, ""))
        if now < until:
            return refusal
        (latest, at), self._latest = self._latest, (key, now)
        is_repeated = key in self._current or (key == latest and now < at + _LINGER_SECONDS)
        if not (is_repeated or backend.needs_fork(job.plan)):
            return "a whole sandbox starts sooner"
        while True:
            server = self._server(key, backend, job)
            complaint = self._try(server, execute)
            if not isinstance(complaint, str):
                return complaint
            with self._lock:
                if self._current.get(key) is server:  # Its other commands, if it has any, run on.
                    del self._current[key]
            if not server.has_served:  # Another would fail as it did.
                recent = {other: kept for other, kept in self._refusals.items() if now < kept[0]}
                self._refusals = recent | {key: (now + _REFUSAL_SECONDS, complaint)}
                return complaint

    def _server(self, key: Hashable, backend: Backend, job: Job) -> _CommandServer:
        with self._lock:
            if key not in self._current:
                self._current[key] = _CommandServer(backend, job)
                self._all.append(self._current[key])
                if len(self._all) == 1:
                    threading.Thread(target=self._keep_up, name="sandbox-servers", daemon=True).start()
            return self._current[key]

    def _try(self, server: _CommandServer, execute: Callable[[ForkedCommand], None]) -> Process | str:
        try:
            with self._lock:
                fork, seconds = server.take(), _FORK_SECONDS if server.has_served else _START_SECONDS
            try:
                if complaint := fork.complaint(seconds):
                    fork.abandon()
                    return complaint
                server.has_served = True
                execute(fork)
            except BaseException:
                fork.abandon()
                raise
        except ConnectionError:
            return server.last_words() or "its server died"
        if server.uses > 1:
            with self._lock:
                server.restock()
        return fork

    def _keep_up(self) -> None:
        while self.close_idle(_LINGER_SECONDS):
            time.sleep(_LINGER_SECONDS / 5)

    def close_idle(self, seconds: float) -> bool:
        """Says whether any is left."""
        with self._closing:
            with self._lock:
                idle = [server for server in self._all if server.is_idle(seconds)]
                left = self._all = [server for server in self._all if server not in idle]
                self._current = {key: server for key, server in self._current.items() if server in left}
            for server in idle:
                server.close()
        return bool(left)


# By process and user, since a fork must not speak for its parent, nor a user for the one that it was.
_servers: dict[tuple[int, int], _Servers] = {}


def fork(
    backend: Backend, job: Job, streams: Sequence[int], limits: Limits | None, size: tuple[int, int]
) -> Process | str:
    """The running command, or why it is not a fork. `size` is the rows and columns of its terminal."""
    if not backend.can_fork(replace(job.plan, role="isolating_server")):
        return f"{backend.name} cannot isolate forks here"
    servers = _servers.setdefault((os.getpid(), os.geteuid()), _Servers())
    return servers.launch(backend, job, lambda fork: fork.execute(job, streams, limits, size))


def stop_idle_supervisor() -> None:
    """Ends our own idle processes now, which they would otherwise do within two seconds."""
    if servers := _servers.get((os.getpid(), os.geteuid())):
        servers.close_idle(0)
    client.stop_idle_supervisor()
