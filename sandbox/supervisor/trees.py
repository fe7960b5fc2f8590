"""What the supervisor watches: a command with all that it starts, or a fork server's worker."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import enum
import _socket
import os
import sys

from sandbox.init import cleanup, linux
from sandbox.supervisor import procfs, table
from sandbox.supervisor.meter import Meter, Sample, TreeMeter
from sandbox.supervisor.scratch import Scratch, gauge_for
from sandbox.supervisor.unmetered import Loopback, SharedMemory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from resource import struct_rusage

    from sandbox.supervisor.messages import Launch

TICK = 0.01
_WARNING_SECONDS, _CROWDED_WARNING_SECONDS = 0.02, 0.2  # It may have to wait for a core to answer.
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Tree:
    """Limits are enforced here, in one way for both kinds."""

    meter: Meter | None = None
    scratch = Scratch()
    shared_memory: SharedMemory | None = None

    def __init__(self, id: int, row: table.Row, launch: Launch) -> None:
        """A fork has its server's `launch`."""
        self.id, self.row, self.has_network = id, row, launch["has_network"]
        self._loopback = Loopback() if launch["has_own_sockets"] else None
        self.is_killed = False
        self._kill_at = self._deadline = table.NO_LIMIT
        self._waits_before: dict[str, float] | None = None

    def kill(self) -> None:
        raise NotImplementedError

    def send_signal(self, number: int) -> None:
        """To the command itself, and none of its children."""
        raise NotImplementedError

    def inspect(self, now: float) -> bool:
        """Takes a sample, and stops the tree if it has passed a limit. Says whether it has been at work."""
        row, meter = self.row, self.meter
        if self.is_killed or row[table.STATE] == table.UNWATCHED:
            return False
        if meter is None or row[table.PID] not in (0, meter.pid):
            pid, network = int(row[table.PID]), self.has_network
            meter = TreeMeter(pid, 1, network, TICK) if row[table.GENERATIONS] else Meter(pid, network)
            self.meter = meter
        cpu_time_before = meter.last.cpu_time
        sample = meter.sample(row[table.MOST_MEMORY], row[table.MOST_TASKS])
        room = row[table.MOST_MEMORY] - sample.memory
        unmetered = self.shared_memory.held(meter.pids, room) if self.shared_memory else 0
        unmetered += self._loopback.held(meter.pids, room - unmetered, now) if self._loopback else 0
        if unmetered > room:
            memory = sample.memory + unmetered
            sample = Sample(sample.cpu_time, memory, max(memory, sample.peak), sample.tasks)
        row[table.PEAK] = max(row[table.PEAK], table.peak_of(row, sample))
        row[table.DEPARTED_CPU_TIME] = meter.departed_cpu_time
        reason = table.breach(row, sample, now) or ("scratch" if self.scratch.is_full(meter.pids) else None)
        self._measure_starvation(meter.pids, reason == "timeout")
        table.record(row, reason)
        if now > self._kill_at or (reason and not (row[table.WARNING] and reason in ("timeout", "cpu_time"))):
            self.kill()
        elif reason and self._kill_at == table.NO_LIMIT:
            self._kill_at = now + (_CROWDED_WARNING_SECONDS if procfs.is_crowded() else _WARNING_SECONDS)
            self.send_signal(int(row[table.WARNING]))
        return row[table.STATE] == table.RUNNING or sample.cpu_time > cpu_time_before

    def _measure_starvation(self, pids: list[int], has_timed_out: bool) -> None:
        """The count starts at a run's second tick, which spares short runs the cost."""
        if self._deadline != self.row[table.DEADLINE]:
            self._deadline, self._waits_before = self.row[table.DEADLINE], None
        elif (before := self._waits_before) is None:
            self._waits_before = procfs.waits(pids)
        elif has_timed_out and not self.row[table.REASON]:
            waits = (seconds - before.get(task, 0) for task, seconds in procfs.waits(pids).items())
            self.row[table.STARVED] = max(waits, default=0)

    def settle(self, cpu_time: float, peak: int, now: float) -> tuple[float, int]:
        """Holds the kernel's final figures against the limits, and gives them with what the samples add."""
        row = self.row
        cpu_time = max(cpu_time, self.meter.last.cpu_time if self.meter else 0.0)
        final = Sample(cpu_time, peak=peak * _RSS_UNIT)
        if row[table.STATE] != table.UNWATCHED and not self.is_killed:
            table.record(row, table.breach(row, final, now))
        return cpu_time, max(table.peak_of(row, final), int(row[table.PEAK]))


class Fork(Tree):
    """Its parent, which is its fork server or its own init, reaps it, ends its tree and reports."""

    ending: tuple[int, float, int] | None = None
    """What its init has reported, while the kernel is still ending the rest of its tree."""

    def __init__(self, id: int, row: table.Row, fds: list[int], server: Command) -> None:
        """`fds` are its pidfd and, if it has them, its scratch space and its table of System V memory."""
        super().__init__(id, row, server.launch)
        self.server, self._fds, self._pidfd = server, fds, fds[0]
        if server.scratch_space:
            self.scratch = gauge_for(server.scratch_space, fds[1])
        if server.has_shared_memory:
            self.shared_memory = SharedMemory(fds[-1])

    def inspect(self, now: float) -> bool:
        if self.is_killed:  # A server that someone has stopped would never report it.
            self.server.send_signal(_signal.SIGCONT)
        return super().inspect(now) or self.is_killed

    def kill(self) -> None:
        self.is_killed = True
        self.send_signal(_signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        try:
            linux.pidfd_send_signal(self._pidfd, number)
        except ProcessLookupError:
            pass

    def close(self) -> None:
        for fd in self._fds:
            os.close(fd)


class Command(Tree):
    """Its launcher is the supervisor's child, so the launcher's pid cannot be reused before it is reaped."""

    meter: Meter
    is_fork_server = False
    has_shared_memory = False
    """Whether it is a fork server whose forks may make some."""

    def __init__(self, id: int, row: table.Row, launch: Launch, pid: int, reports: int) -> None:
        super().__init__(id, row, launch)
        self.meter = TreeMeter(pid, launch["generations"], self.has_network, TICK)
        self.scratch = gauge_for(launch["scratch"])
        self.scratch_space = scratch = launch["scratch"]
        self.folder = scratch[1] if scratch and scratch[0] == "folder" else None
        self.children = {pid}
        """Those of its processes that the supervisor is to reap."""
        self._unsent_signals: list[int] = []  # These wait for the command to exist.
        self.reports = reports
        self.launch, self._pid = launch, pid
        self.launcher_code = 0
        os.set_blocking(reports, False)

    def inspect(self, now: float) -> bool:
        signals, self._unsent_signals = self._unsent_signals, []
        for number in signals:
            self.send_signal(number)
        return super().inspect(now) or bool(signals)

    def kill(self) -> None:
        self.is_killed = True

    def send_signal(self, number: int) -> None:
        if self._pid not in self.children:
            return
        line = procfs.descend(self._pid, self.launch["generations"])
        has_started = len(line) > self.launch["generations"]
        if not has_started and number != _signal.SIGCONT:
            self._unsent_signals.append(number)
            return
        if number == _signal.SIGCONT and has_started and self.is_fork_server:
            line += procfs.children(line[-1])  # A fork's init must run too, to report for it.
        for pid in line if number == _signal.SIGCONT else line[-1:]:
            try:
                os.kill(pid, number)
            except ProcessLookupError:
                pass

    def note_exit(self, pid: int, status: int, usage: struct_rusage) -> None:
        self.children.remove(pid)
        if pid == self._pid:
            self.launcher_code = os.waitstatus_to_exitcode(status)

    def outcome(self) -> tuple[int | str, float, int] | None:
        """The exit code (negative for a signal) or why nothing started, with the CPU time and the peak.

        None if the launcher died without seeing the tree to its end.
        """
        raise NotImplementedError

    def finish(self, now: float) -> tuple[int | str, float, int]:
        """Once every process has gone."""
        outcome = self.outcome()
        if self.row[table.STATE] != table.UNWATCHED and not self.folder and self.scratch.is_full([]):
            table.record(self.row, "scratch")
        self.scratch.close()
        os.close(self.reports)
        if self.folder and not outcome:  # The init was killed before it could do so.
            cleanup.remove_tree(self.folder)
        code, cpu_time, peak = outcome or (self.launcher_code, 0.0, 0)
        if not outcome and not self.launcher_code < 0:
            code = f"{self.launch['launcher']} ended before it could start the command"
        if isinstance(code, str) and self.is_killed:
            code = -_signal.SIGKILL
        return (code, *self.settle(cpu_time, peak, now))

    def _read_reports(self) -> bytes:
        try:
            return os.read(self.reports, 8192)
        except (BlockingIOError, ConnectionError):
            return b""


class Bubblewrap(Command):
    """Bubblewrap's monitor exits with the command. It leaves PID 1 to us, with the whole tree's usage."""

    _said = b""
    _cpu_time = 0.0
    _peak = 0

    def kill(self) -> None:
        super().kill()
        for pid in self.children:
            os.kill(pid, _signal.SIGKILL)

    def note_exit(self, pid: int, status: int, usage: struct_rusage) -> None:
        super().note_exit(pid, status, usage)
        if pid == self._pid:
            self._said = self._read_reports()
            init = procfs.field(self._said.replace(b",", b" "), b'"child-pid":')
            if init in procfs.children(os.getpid()):
                self.children.add(init)
                os.kill(init, _signal.SIGKILL)
                self._cpu_time -= procfs.cpu_clock(init) or 0.0  # It spent that on mounting.
                return
        self._cpu_time += usage.ru_utime + usage.ru_stime
        self._peak = usage.ru_maxrss

    def outcome(self) -> tuple[int | str, float, int] | None:
        if b'"exit-code"' in self._said:  # It reports one only if it executed the command.
            code = procfs.field(self._said, b'"exit-code":')
        elif self.launcher_code > 128:  # PID 1 was killed.
            code = self.launcher_code
        else:
            return None
        return 128 - code if 128 < code <= 128 + _signal.SIGRTMAX else code, self._cpu_time, self._peak


class Init(Command):
    """Our own init ends the tree when its socket does, and then reports."""

    _said = b""

    def kill(self) -> None:
        super().kill()
        if self._pid not in self.children:
            return
        if sys.platform != "linux":  # With no subreaper, descendants are found while their parents live.
            self.meter.sample()
            for pid in self.meter.pids:
                cleanup.kill(pid)
        channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, self.reports)
        try:
            channel.shutdown(_socket.SHUT_WR)
        except OSError:  # macOS refuses where the other end has gone.
            pass
        finally:
            channel.detach()
        self.send_signal(_signal.SIGCONT)

    def note_exit(self, pid: int, status: int, usage: struct_rusage) -> None:
        super().note_exit(pid, status, usage)
        self._said += self._read_reports()

    def hear(self) -> bool:
        """Says whether the tree has ended and the init stays on, for a folder that the host holds."""
        self._said += self._read_reports()
        return self._said.startswith(b"held ")

    def outcome(self) -> tuple[int | str, float, int] | None:
        kind, _, detail = os.fsdecode(self._said).partition(" ")
        if kind not in ("exit", "held"):
            return (detail, 0.0, 0) if detail else None
        code, cpu_time, peak, is_full = detail.split()
        if int(is_full) and self.row[table.STATE] != table.UNWATCHED:
            table.record(self.row, "scratch")
        return int(code), float(cpu_time), int(peak)
