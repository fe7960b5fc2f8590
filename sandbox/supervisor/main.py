"""The supervisor's loop. It has one thread, and never waits for the host or for a sandbox."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import enum
import _socket
import errno
import marshal
import os
import resource
import select
import sys
import time

from sandbox.init import cleanup, forkserver, linux
from sandbox.supervisor import launch, messages, procfs, table
from sandbox.supervisor.trees import TICK, Bubblewrap, Command, Fork, Init, Tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_LINGER_SECONDS = 0.3  # It goes on ticking this long after a run, so that the next need not wake it.
_RESTING_TICK = 0.2  # This is for while no run lasts, but a session's threads may wake.
_DESCRIPTOR_SPACE = _socket.CMSG_SPACE(4 * messages.MOST_DESCRIPTORS)
_OPEN_MAX = 10_240  # macOS starts at 256, and may refuse more than this whatever the hard limit says.


def main() -> NoReturn:
    link, shared, *host = map(int, sys.argv[2].split())
    for fd in (link, *host):
        os.set_inheritable(fd, False)
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP, _signal.SIGPIPE}:
        _signal.signal(number, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    if sys.platform == "linux":
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    soft = min(hard, _OPEN_MAX) if sys.platform == "darwin" else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    supervisor = Supervisor(_socket.socket(fileno=link), table.Table(shared), host)
    os.close(shared)
    supervisor.serve()
    os._exit(0)


class Supervisor:
    def __init__(self, link: _socket.socket, shared: table.Table, host: list[int]) -> None:
        """`host` may hold a pidfd of the host, since a fork of the host can keep the link open."""
        self._link, self._table, self._host = link, shared, host
        self._has_host = True
        self._outbox = bytearray()
        self._commands: dict[int, Command] = {}
        self._forks: dict[int, Fork] = {}
        self._servers: dict[Command, _socket.socket] = {}
        self._awaited: set[int] = set()
        self._listeners: dict[int, Command] = {}  # the servers, by where they report new shared memory
        self._unheard: dict[int, Init] = {}  # the inits that have a scratch folder, by their sockets
        self._lingering: dict[int, str] = {}  # those that wait to remove it, by their pids
        self._next_tick = self._busy_at = 0.0
        link.setblocking(False)
        self._exits, on_exit = os.pipe()
        os.set_blocking(on_exit, False)
        _signal.set_wakeup_fd(on_exit, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        while self._has_host or self._commands:
            ready = self._wait()
            if self._link.fileno() in ready:
                self._take_requests()
            if self._has_host and not ready.isdisjoint(self._host):
                self._lose_host()
            is_due = time.monotonic() >= self._next_tick
            for server, reports in list(self._servers.items()):
                if is_due or reports.fileno() in ready:
                    self._hear_of_forks(server)
            for fd in ready & self._listeners.keys():
                self._hear_of_shared_memory(fd)
            for fd in ready & self._unheard.keys():
                if (init := self._unheard.pop(fd)).hear() and init.folder:
                    self._lingering |= dict.fromkeys(init.children, init.folder)
                    self._end_command(init)
            if self._exits in ready:
                os.read(self._exits, 4096)
                self._reap()
            if is_due:
                self._tick()
            self._flush()
        for pid, folder in self._lingering.items():  # A fork of the host may hold the lock for ever.
            cleanup.kill(pid)
            os.waitpid(pid, 0)
            cleanup.remove_tree(folder)

    def _wait(self) -> set[int]:
        poll = select.poll()
        for fd in (self._exits, *self._unheard, *self._listeners):
            poll.register(fd, select.POLLIN)
        if self._has_host:
            poll.register(self._link, select.POLLIN | (select.POLLOUT if self._outbox else 0))
            for fd in self._host:
                poll.register(fd, select.POLLIN)
        # To wake for each fork that comes and goes would slow a busy pool, so their reports wait for a tick.
        if self._awaited or self._table.header[table.IS_DOZING]:
            for reports in self._servers.values():
                poll.register(reports, select.POLLIN)
        seconds = max(0, self._next_tick - time.monotonic())
        return {fd for fd, _ in poll.poll(None if seconds == table.NO_LIMIT else seconds * 1000)}

    def _take_requests(self) -> None:
        while self._has_host:
            try:
                request, fds = _receive(self._link, messages.REQUEST.size)
            except BlockingIOError:
                return
            if not request:
                self._lose_host()
                return
            operation, id, argument = messages.REQUEST.unpack(request)
            self._busy_at = time.monotonic()
            self._next_tick = min(self._next_tick, self._busy_at + TICK)
            if operation == messages.LAUNCH:
                self._launch(id, fds, argument)
            elif operation == messages.AWAIT:
                self._awaited.add(id)
            elif operation == messages.KILL:
                self._kill(id)
            elif operation == messages.SIGNAL and id in self._commands:
                self._commands[id].send_signal(argument)

    def _kill(self, id: int) -> None:
        if id not in self._commands:
            for server in list(self._servers):
                self._hear_of_forks(server)
        if tree := self._commands.get(id) or self._forks.get(id):
            self._awaited.add(id)
            tree.kill()
        else:  # It has ended, which the host will hear first, or else it has not begun and never may.
            self._tell("refused", id, None, "it was killed before it started")

    def _launch(self, id: int, fds: list[int], count: int) -> None:
        try:
            if len(fds) < count:
                raise OSError(errno.EMFILE, "the supervisor has too many open files; raise `ulimit -n`")
            plan: messages.Launch = marshal.loads(os.pread(fds[0], os.fstat(fds[0]).st_size, 0))
            own = 1 + len(plan["descriptors"])
            started = time.monotonic()
            pid = launch.start(plan, fds[1:own])
        except OSError as error:
            self._tell("refused", id, error.errno, error.strerror)
        else:
            row = self._table.row(id)
            row[table.DEADLINE] = started + plan["timeout"]
            kind = Bubblewrap if plan["launcher"] == "bubblewrap" else Init
            command = self._commands[id] = kind(id, row, plan, pid, fds.pop(own))
            if isinstance(command, Init) and command.folder:
                self._unheard[command.reports] = command
            if fds[own:]:
                command.is_fork_server = True
                self._servers[command] = _socket.socket(fileno=fds.pop(own))
                self._servers[command].setblocking(False)
            self._tell("started", id, pid, started)
        for fd in fds:
            os.close(fd)

    def _hear_of_forks(self, server: Command) -> None:
        while True:
            try:
                report, fds = _receive(self._servers[server], 4096)
            except BlockingIOError:
                return None
            if not report:
                return self._servers.pop(server).close()
            if report[0] == forkserver.LISTENER:
                server.has_shared_memory = True
                self._listeners |= dict.fromkeys(fds, server)
                continue
            if report[0] == forkserver.FORKED:
                ids = memoryview(report[1:]).cast("q")
                each = 1 + bool(server.scratch_space) + server.has_shared_memory
                for id, at in zip(ids, range(0, len(fds) - each + 1, each), strict=False):
                    self._forks[id] = Fork(id, self._table.row(id), fds[at : at + each], server)
                if len(fds) < each * len(ids):  # We have run out of descriptors, so some cannot be watched.
                    server.kill()
                continue
            kind, id, code, cpu_time, peak, is_full = forkserver.EXIT.unpack(report)
            if fork := self._forks.get(id):
                if is_full and fork.row[table.ID] == id and fork.row[table.STATE] != table.UNWATCHED:
                    table.record(fork.row, "scratch")
                fork.ending = fork.ending or (code, cpu_time, peak)
                if kind == forkserver.EXITED:
                    self._end_fork(fork, *fork.ending)

    def _hear_of_shared_memory(self, listener: int) -> None:
        events = select.poll()
        events.register(listener, select.POLLIN)
        if not (happened := events.poll(0)):
            return None
        if not happened[0][1] & select.POLLIN:  # The server and all its forks have gone.
            del self._listeners[listener]
            return os.close(listener)
        if (server := self._listeners[listener]) in self._servers:
            self._hear_of_forks(server)
        try:
            ticket, pid, _, arguments = linux.next_notification(listener)
            forks = {int(fork.row[table.PID]): fork for fork in self._forks.values() if fork.server is server}
            while pid > 1 and pid not in forks:
                pid = cleanup.ancestry(pid)[0]
            # Any other caller is a fork that has yet to be given work, or one that is being killed.
            if pid > 1 and (memory := forks[pid].shared_memory):
                memory.note(arguments[1])  # Both `mmap` and `shmget` have the size there.
            linux.answer_notification(listener, ticket, go_on=True)
        except (FileNotFoundError, InterruptedError):
            pass
        return None

    def _end_fork(self, fork: Fork, code: int, cpu_time: float, peak: int) -> None:
        if fork.row[table.ID] == fork.id:
            now = time.monotonic()
            self._tell("ended", fork.id, code, *fork.settle(cpu_time, peak, now), now)
        self._awaited.discard(fork.id)
        self._forks.pop(fork.id).close()

    def _reap(self) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if not pid:
                break
            self._lingering.pop(pid, None)
            for command in self._commands.values():
                if pid in command.children:
                    command.note_exit(pid, status, usage)
        ended = [command for command in self._commands.values() if not command.children]
        # A launcher that was killed leaves its processes to us, and nothing says whose each one is.
        has_strays = not all(command.outcome() for command in ended) and self._kill_strays()
        for command in ended:
            if command.outcome() or not has_strays:
                self._end_command(command)

    def _kill_strays(self) -> bool:
        strays = set(procfs.children(os.getpid())) - self._lingering.keys()
        for command in self._commands.values():
            strays -= command.children
        for pid in strays:
            cleanup.kill(pid)
        return bool(strays)

    def _end_command(self, command: Command) -> None:
        if command in self._servers:
            self._hear_of_forks(command)
        if reports := self._servers.pop(command, None):  # A fork of the host holds the other end.
            reports.close()
        for fork in [fork for fork in self._forks.values() if fork.server is command]:
            self._end_fork(fork, -_signal.SIGKILL, 0.0, 0)
        del self._commands[command.id]
        self._unheard.pop(command.reports, None)
        now = time.monotonic()
        self._tell("ended", command.id, *command.finish(now), now)

    def _tick(self) -> None:
        now, header = time.monotonic(), self._table.header
        was_dozing = header[table.IS_DOZING]
        for fork in [fork for fork in self._forks.values() if fork.row[table.ID] != fork.id]:
            fork.kill()
            self._end_fork(fork, 0, 0.0, 0)
        self._awaited.intersection_update(self._forks)
        deadline, is_resting = table.NO_LIMIT, False
        trees: list[Tree] = [*self._commands.values(), *self._forks.values()]
        for tree in trees:
            try:
                if tree.inspect(now):
                    self._busy_at = now
            except OSError:  # What cannot be watched must not run on.
                tree.kill()
            is_resting |= tree.row[table.STATE] == table.RESTING
            if tree.row[table.DEADLINE] > now:
                deadline = min(deadline, tree.row[table.DEADLINE])
        is_idle = now > max(self._busy_at, header[table.LATEST_START]) + _LINGER_SECONDS
        header[table.IS_DOZING] = is_idle
        # A run may begin just before the flag shows, so one more tick comes before any sleep.
        if is_idle and was_dozing:
            self._next_tick = now + (_RESTING_TICK if is_resting else table.NO_LIMIT)
        else:
            self._next_tick = min(time.monotonic() + TICK, deadline)

    def _lose_host(self) -> None:
        self._has_host = False
        for command in self._commands.values():
            command.kill()

    def _tell(self, *message: object) -> None:
        data = marshal.dumps(message)  # type: ignore[arg-type]
        self._outbox += len(data).to_bytes(4, "little") + data

    def _flush(self) -> None:
        try:
            if self._outbox and self._has_host:
                del self._outbox[: self._link.send(self._outbox)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._lose_host()


def _receive(socket: _socket.socket, size: int) -> tuple[bytes, list[int]]:
    """One message and its descriptors. It is empty once the other end has gone."""
    try:
        data, ancillary, _, _ = socket.recvmsg(size, _DESCRIPTOR_SPACE)
    except ConnectionError:
        return b"", []
    fds = memoryview(ancillary[0][2] if ancillary else b"").cast("i").tolist()
    for fd in fds:
        os.set_inheritable(fd, False)
    return data, fds
