"""Measures a process or a tree from outside, cheaply enough to ask every few milliseconds."""

from __future__ import annotations

import os
import sys
import time

from sandbox.supervisor import buffers, procfs
from sandbox.supervisor.procfs import cpu_clock, field

# A child of vfork shows all its parent's memory as its own until it execs. So a process's memory joins the
# sum only once it has used this much CPU time, or reached this age.
_NEWBORN_CPU_TIME, _NEWBORN_AGE = 0.005, 0.25
_NO_LIMIT = float("inf")


class Sample:
    """One reading: seconds of `cpu_time`, bytes of `memory` now and at its `peak`, and a count of `tasks`."""

    __slots__ = ("cpu_time", "memory", "peak", "tasks")

    def __init__(self, cpu_time: float = 0.0, memory: int = 0, peak: int = 0, tasks: int = 0) -> None:
        self.cpu_time = cpu_time
        self.memory = memory
        """Resident and swapped bytes and page tables, and near a limit the kernel's buffers too."""
        self.peak = peak
        """`memory`, or if that is more, the most that the kernel has seen any one process hold."""
        self.tasks = tasks
        """Threads, over all processes."""


class _Reading(Sample):
    """Of one process."""

    __slots__ = ("descriptors", "first_seen", "is_running", "reaped_cpu_time", "unseen_cpu_time")

    def __init__(self, cpu_time: float, memory: int, peak: int, tasks: int, descriptors: int) -> None:
        self.cpu_time, self.memory, self.peak, self.tasks = cpu_time, memory, peak, tasks
        self.descriptors = descriptors
        self.reaped_cpu_time = self.unseen_cpu_time = self.first_seen = 0.0
        self.is_running = False


class Meter:
    """Samples the process `pid`. Use it from one thread at a time, and close it.

    `has_network` says that the process may hold network sockets, whose buffers are larger.
    """

    def __init__(self, pid: int, has_network: bool = False) -> None:
        self.pid = pid
        self.departed_cpu_time = 0.0
        """What processes that have ended are known to have used, whether or not anyone waited for them."""
        self.is_gone = False
        self.last = Sample()
        self._buffer_bytes = buffers.NETWORK_SOCKET_BYTES if has_network else buffers.SOCKET_BYTES
        self._status = -1

    @property
    def pids(self) -> list[int]:
        """The processes in the last sample."""
        return [self.pid]

    def descendants(self) -> list[int]:
        """The living processes in the last sample, apart from the one that the sandbox was made for."""
        return []

    def open(self) -> None:
        """Keeps the kernel's file open, which makes each sample quicker."""
        try:
            self._status = os.open(f"/proc/{self.pid}/status", os.O_RDONLY)
        except (FileNotFoundError, ProcessLookupError):
            pass

    def close(self) -> None:
        """Gives back the descriptor that `open` took."""
        status, self._status = self._status, -1
        if status >= 0:
            os.close(status)

    def cpu_time(self) -> float:
        """As in a new sample, but quicker."""
        return cpu_clock(self.pid) or self.last.cpu_time

    def sample(self, memory_limit: float = _NO_LIMIT, task_limit: float = _NO_LIMIT) -> Sample:
        """The figures now, or the last ones once the process has gone.

        It looks harder at a process that is near `memory_limit` or `task_limit`.
        """
        reading = _read(self.pid, self._status)
        if reading is None or not reading.memory:
            self.is_gone = True
            return self.last
        if reading.memory + reading.descriptors * self._buffer_bytes > memory_limit:
            try:
                reading.memory += buffers.held_by(self.pid, set())
            except PermissionError:  # Only a fork server's worker is so, and it has few descriptors.
                pass
            reading.peak = max(reading.peak, reading.memory)
        self.last = reading
        return reading

    def forget_peak(self) -> bool:
        """Has the kernel start its record of the peak anew. False if it will not."""
        try:
            for pid in self.pids:
                with open(f"/proc/{pid}/clear_refs", "wb", buffering=0) as file:
                    file.write(b"5")
        except OSError:
            return False
        return True


class TreeMeter(Meter):
    """Samples all that descends from `pid`. The first `generations` are the sandbox's own, and do not count.

    A caller that samples every `tick` seconds also gets an estimate for the children that came and went in
    between, if nobody waited for them: the kernel keeps no account of those.
    """

    def __init__(self, pid: int, generations: int, has_network: bool = False, tick: float = 0) -> None:
        super().__init__(pid, has_network)
        self._generations, self._tick = generations, tick
        self._launchers: dict[int, _Reading] = {}
        self._counted: dict[int, _Reading] = {}
        self._is_settled = False
        self._seen_cpu_time = self._unseen_cpu_time = 0.0

    @property
    def pids(self) -> list[int]:
        return list(self._counted)

    def descendants(self) -> list[int]:
        if len(self._counted) < 2:
            return []
        first = procfs.descend(self.pid, self._generations)[-1]
        return [pid for pid, reading in self._counted.items() if reading.memory and pid != first]

    def open(self) -> None:
        pass

    def cpu_time(self) -> float:
        since = ((cpu_clock(pid) or old.cpu_time) - old.cpu_time for pid, old in self._counted.items())
        return self.last.cpu_time + sum(since)

    def sample(self, memory_limit: float = _NO_LIMIT, task_limit: float = _NO_LIMIT) -> Sample:
        known = (*self._launchers.items(), *self._counted.items())
        if self._is_settled and all(cpu_clock(pid) == old.cpu_time for pid, old in known):
            return self.last  # Nothing has run, so nothing has changed.
        before, now = self._counted, time.monotonic()
        self._walk(task_limit)
        counted = self._counted
        for pid, reading in counted.items():
            if old := before.get(pid):
                reading.first_seen, reading.unseen_cpu_time = old.first_seen, old.unseen_cpu_time
            else:
                reading.first_seen, reading.unseen_cpu_time = now, self._stands_for(pid, reading)
        cpu_time = self._add_up_cpu_time(before)
        grown = {
            pid: reading
            for pid, reading in counted.items()
            if reading.cpu_time > _NEWBORN_CPU_TIME or now - reading.first_seen > _NEWBORN_AGE
        }
        self._is_settled = bool(counted) and len(grown) == len(counted)
        memory = self._add_up_memory(grown, memory_limit)
        self.is_gone = not memory
        self.last = Sample(
            max(cpu_time, self.last.cpu_time),
            memory or self.last.memory,
            max([memory or self.last.peak, *(reading.peak for reading in counted.values())]),
            sum(reading.tasks for reading in counted.values()) or self.last.tasks,
        )
        return self.last

    def _walk(self, task_limit: float) -> None:
        """Parents come first, or a child that is reaped meanwhile would count in its parent's total too."""
        self._launchers, self._counted = {}, {}
        pending, tasks = [(self.pid, 0)], 0
        while pending and tasks <= task_limit:  # A fork bomb grows faster than it can be walked.
            pid, depth = pending.pop()
            if pid in self._counted or (reading := _read(pid)) is None:
                continue
            if figures := procfs.read(f"{pid}/stat").rpartition(b")")[2].split():
                reading.is_running = figures[0] == b"R"
                reading.reaped_cpu_time = sum(map(int, figures[13:15])) / os.sysconf("SC_CLK_TCK")
            if depth < self._generations:
                self._launchers[pid] = reading
            else:
                self._counted[pid] = reading
                tasks += reading.tasks
            pending += [(child, depth + 1) for child in procfs.children(pid)]

    def _stands_for(self, pid: int, newcomer: _Reading) -> float:
        """A child that lives a fifth of a tick is seen one time in five, so it stands for a whole tick."""
        if not (self._tick and newcomer.is_running):
            return 0.0
        running, waiting = map(int, procfs.read(f"{pid}/schedstat").split()[:2] or (0, 0))
        return max(0.0, self._tick * running / (running + waiting or 1) - newcomer.cpu_time)

    def _add_up_cpu_time(self, before: dict[int, _Reading]) -> float:
        counted = self._counted
        for pid in before.keys() - counted.keys():
            if cpu_clock(pid) is None:
                self._seen_cpu_time += before[pid].cpu_time
                self._unseen_cpu_time += before[pid].unseen_cpu_time
            elif sys.platform == "linux":  # The walk missed it as it passed to another parent.
                counted[pid] = before[pid]
        reaped = sum(each.reaped_cpu_time for each in (*self._launchers.values(), *counted.values()))
        departed, estimate = self._seen_cpu_time, self._seen_cpu_time + self._unseen_cpu_time
        if estimate > 1.5 * reaped + 0.1:  # Chance cannot explain so much, so children are going unwaited.
            departed = estimate
        self.departed_cpu_time = max(self.departed_cpu_time, departed)
        return sum(each.cpu_time for each in counted.values()) + max(reaped, self.departed_cpu_time)

    def _add_up_memory(self, grown: dict[int, _Reading], limit: float) -> int:
        counted = self._counted
        memory, in_buffers = sum(each.memory for each in grown.values()), 0
        if memory + sum(each.descriptors for each in counted.values()) * self._buffer_bytes > limit:
            seen: set[tuple[int, int]] = set()
            for pid, reading in counted.items():
                try:
                    in_buffers += buffers.held_by(pid, seen) if reading.descriptors else 0
                except PermissionError:  # It has made itself unreadable, so it is charged for the worst.
                    in_buffers += reading.descriptors * buffers.SOCKET_BYTES
        if memory + in_buffers > limit and len(grown) > 1:  # Forks share pages, which must count once.
            memory = sum(map(_own_share, grown))
        return max([memory, *(each.memory for each in counted.values())]) + in_buffers


def _read(pid: int, status_fd: int = -1) -> _Reading | None:
    if sys.platform != "linux":
        return _read_on_macos(pid)
    try:
        status = os.pread(status_fd, 4096, 0) if status_fd >= 0 else b""
    except ProcessLookupError:
        return None
    if not 0 < len(status) < 4096:
        status = procfs.read(f"{pid}/status")
    if not status or (cpu_time := cpu_clock(pid)) is None:
        return None
    tasks = field(status, b"\nThreads:")
    if tasks > 1 and b"\nVmRSS:" not in status:  # The main thread has exited, and the others hold the memory.
        others = (procfs.read(f"{pid}/task/{task}/status") for task in procfs.threads(pid))
        status = max(others, key=len, default=b"")
    memory = (field(status, b"\nVmRSS:") + field(status, b"\nVmPTE:") + field(status, b"\nVmSwap:")) << 10
    peak = max(memory, field(status, b"\nVmHWM:") << 10)
    return _Reading(cpu_time, memory, peak, tasks, field(status, b"\nFDSize:"))


def _read_on_macos(pid: int) -> _Reading | None:
    from sandbox.supervisor import libproc

    if not (usage := libproc.usage(pid)):
        return None
    cpu_time, reaped_cpu_time, memory, tasks = usage
    reading = _Reading(cpu_time, memory, memory, tasks, 0)
    reading.reaped_cpu_time = reaped_cpu_time
    return reading


def _own_share(pid: int) -> int:
    """The memory of `pid`, with each shared page divided among its users."""
    rollup = procfs.read(f"{pid}/smaps_rollup")
    reading = _read(pid)
    others_share = (field(rollup, b"\nRss:") - field(rollup, b"\nPss:")) << 10
    return max(reading.memory - others_share, 0) if reading else 0
