"""Measures a process or a tree from outside, cheaply enough to ask every few milliseconds."""

import os
import sys
import time
from functools import cache
from typing import NamedTuple

# A child of vfork shows all its parent's memory as its own until it execs. So a process's memory joins the
# sum only once it has used this much CPU time, or reached this age.
_NEWBORN_CPU_TIME, _NEWBORN_AGE = 0.005, 0.25


class Sample(NamedTuple):
    cpu_time: float = 0.0
    memory: int = 0
    """Resident bytes and page tables."""
    tasks: int = 0
    """Threads, over all processes."""


class _Reading(NamedTuple):
    cpu_time: float
    reaped_cpu_time: float
    memory: int
    tasks: int
    children: list[int]


class Meter:
    """Samples `pid`, or with `tree` all its descendants too. Use it from one thread at a time.

    The first `launchers` generations are the sandbox's own processes, and are not counted.
    """

    def __init__(self, pid: int, tree: bool = False, *, launchers: int = 0) -> None:
        self._root, self._tree, self._launchers = pid, tree, launchers
        self._readings: dict[int, _Reading] = {}
        self._first_seen: dict[int, float] = {}
        self._settled = False
        self._departed_cpu_time = 0.0
        self._last = Sample()

    def sample(self, memory_limit: int | None = None, task_limit: int | None = None) -> Sample:
        """The figures now, or the last ones once the process has gone.

        Forks share pages, so a sum over `memory_limit` is measured again with each page counted once.
        Counting stops past `task_limit`, because a fork bomb grows faster than it can be walked.
        """
        if self._settled and all(_cpu_clock(pid) == old.cpu_time for pid, old in self._readings.items()):
            return self._last  # nothing has run, so nothing has changed
        readings, counted = self._walk(task_limit or sys.maxsize)
        self._departed_cpu_time += sum(
            self._readings[p].cpu_time for p in self._first_seen if p not in readings
        )
        now = time.monotonic()
        self._readings, self._first_seen = readings, {pid: self._first_seen.get(pid, now) for pid in counted}
        # Parents account for the children that they wait for; we remember those that nobody waits for.
        reaped = sum(each.reaped_cpu_time for each in readings.values())
        cpu_time = sum(readings[pid].cpu_time for pid in counted) + max(reaped, self._departed_cpu_time)
        grown = [
            pid
            for pid, seen in self._first_seen.items()
            if readings[pid].cpu_time > _NEWBORN_CPU_TIME or now - seen > _NEWBORN_AGE or len(counted) == 1
        ]
        self._settled = bool(readings) and len(grown) == len(counted)
        memory = sum(readings[pid].memory for pid in grown)
        if memory_limit is not None and memory > memory_limit and len(grown) > 1:
            memory = sum(map(_own_share, grown))
        memory = max([memory, *(readings[pid].memory for pid in counted)])
        tasks = sum(readings[pid].tasks for pid in counted)
        last = self._last
        self._last = Sample(max(cpu_time, last.cpu_time), memory or last.memory, tasks or last.tasks)
        return self._last

    def _walk(self, task_limit: int) -> tuple[dict[int, _Reading], list[int]]:
        readings, counted = {}, []
        pending = [(self._root, 0)]
        tasks = 0
        while pending and tasks <= task_limit:
            pid, depth = pending.pop()
            if pid in readings or (reading := _read(pid, self._tree)) is None:
                continue
            readings[pid] = reading
            if depth >= self._launchers:
                counted.append(pid)
                tasks += reading.tasks
            pending += [(child, depth + 1) for child in reading.children]
        return readings, counted


def children(pid: int) -> list[int]:
    """The children of `pid`, oldest first."""
    if not _lists_children():
        import psutil

        try:
            return [child.pid for child in psutil.Process(pid).children()]
        except psutil.Error:
            return []
    return [int(child) for task in _tasks(pid) for child in _proc(f"{pid}/task/{task}/children").split()]


@cache
def _lists_children() -> bool:
    return os.path.exists("/proc/thread-self/children")


def _tasks(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")
    except (FileNotFoundError, ProcessLookupError):
        return []


def _proc(name: str) -> bytes:
    try:
        with open(f"/proc/{name}", "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def _field(text: bytes, name: bytes) -> int:
    start = text.find(b"\n" + name + b":")
    return int(text[start + len(name) + 2 : start + len(name) + 32].split()[0]) if start >= 0 else 0


def _cpu_clock(pid: int) -> float | None:
    try:
        return time.clock_gettime((~pid << 3) | 2)  # what clock_getcpuclockid(3) computes on Linux
    except OSError:
        return None


def _read(pid: int, tree: bool) -> _Reading | None:
    if sys.platform != "linux":
        return _read_portably(pid, tree)
    cpu_time, status = _cpu_clock(pid), _proc(f"{pid}/status")
    if cpu_time is None or not status:
        return None
    tasks = _field(status, b"Threads")
    if tasks > 1 and b"\nVmRSS:" not in status:  # the main thread has exited, and the others hold the memory
        status = max((_proc(f"{pid}/task/{task}/status") for task in _tasks(pid)), key=len, default=b"")
    memory = sum(_field(status, name) for name in (b"VmRSS", b"VmPTE", b"VmSwap")) << 10
    if not tree:
        return _Reading(cpu_time, 0.0, memory, tasks, [])
    reaped_ticks = sum(map(int, _proc(f"{pid}/stat").rpartition(b")")[2].split()[13:15]))
    return _Reading(cpu_time, reaped_ticks / os.sysconf("SC_CLK_TCK"), memory, tasks, children(pid))


def _read_portably(pid: int, tree: bool) -> _Reading | None:
    import psutil

    try:
        process = psutil.Process(pid)
        with process.oneshot():
            times, memory, tasks = process.cpu_times(), process.memory_info().rss, process.num_threads()
    except psutil.Error:
        return None
    return _Reading(times.user + times.system, 0.0, memory, tasks, children(pid) if tree else [])


def _own_share(pid: int) -> int:
    """The memory of `pid`, with each shared page divided among its users."""
    rollup = _proc(f"{pid}/smaps_rollup")
    reading = _read(pid, tree=False)
    others_share = (_field(rollup, b"Rss") - _field(rollup, b"Pss")) << 10
    return max(reading.memory - others_share, 0) if reading else 0
