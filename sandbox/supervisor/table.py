"""Limits and stop reasons, in memory that the host and the supervisor share.

A message for each run would cost more than a short run does. Each cell is one double, written in one store
and meaningful by itself, so neither side takes a lock. No sandbox can reach the table.
"""

from __future__ import annotations

import mmap
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import MutableSequence

    from sandbox.limits import StopReason
    from sandbox.supervisor.meter import Sample

    Row = MutableSequence[float]

_MOST_ROWS, _COLUMNS = 16384, 16
NO_LIMIT = float("inf")
REASONS: tuple[StopReason | None, ...] = (
    None, "timeout", "cpu_time", "memory", "processes", "scratch", "output",
)  # fmt: skip

# The host writes these cells of a process's row.
ID = 0  # zero once the host has let the process go
STATE = 1
PID = 2  # of the process to meter, where that is not the whole tree
DEADLINE, MOST_CPU_TIME, MOST_MEMORY, MOST_TASKS = 3, 4, 5, 6
OLD_PEAK = 7  # a peak that the kernel remembers from an earlier run
WARNING = 8  # a signal to send shortly before a kill for time
GENERATIONS = 9  # 1 if PID is a fork's init, whose descendants are the ones to meter
# The supervisor writes these.
REASON = 10  # an index into REASONS; the host may be the first to set it
PEAK = 11
DEPARTED_CPU_TIME = 12
STARVED = 13  # after a timeout, the seconds for which it wanted a core and had none

# The values of STATE. Between runs a process is RESTING, and is looked at less often.
UNWATCHED, RESTING, RUNNING = 0, 1, 2
# The cells of the header.
LATEST_START, IS_DOZING = 0, 1

_LIMITS = DEADLINE, MOST_CPU_TIME, MOST_MEMORY, MOST_TASKS
_BLANK = struct.pack(f"{_COLUMNS}d", *(NO_LIMIT if cell in _LIMITS else 0 for cell in range(_COLUMNS)))
BLANK_ROW = memoryview(_BLANK).cast("d")


def size() -> int:
    """The bytes for a new table. The kernel counts it as a file, so `ulimit -f` can make it smaller."""
    import resource

    most, rows = resource.getrlimit(resource.RLIMIT_FSIZE)[0], _MOST_ROWS + 1
    if most != resource.RLIM_INFINITY:
        rows = min(rows, most // len(_BLANK))
    return max(rows, 2) * len(_BLANK)


class Table:
    def __init__(self, fd: int) -> None:
        self._cells = memoryview(mmap.mmap(fd, 0)).cast("d")
        self.rows = len(self._cells) // _COLUMNS - 1
        self.header: Row = self._cells[self.rows * _COLUMNS :]  # type: ignore[assignment]

    def row(self, id: int) -> Row:
        start = id % self.rows * _COLUMNS
        return self._cells[start : start + _COLUMNS]  # type: ignore[return-value]


def peak_of(row: Row, sample: Sample) -> int:
    """The most memory that `sample` shows to have been held in this run."""
    return sample.peak if sample.peak > row[OLD_PEAK] else sample.memory


def breach(row: Row, sample: Sample, now: float) -> StopReason | None:
    """The limit that has been passed, if any."""
    if peak_of(row, sample) > row[MOST_MEMORY]:
        return "memory"
    if sample.tasks > row[MOST_TASKS]:
        return "processes"
    if now > row[DEADLINE]:
        return "timeout"
    return "cpu_time" if sample.cpu_time > row[MOST_CPU_TIME] else None


def record(row: Row, reason: StopReason | None) -> None:
    """The first reason stands."""
    if reason and not row[REASON]:
        row[REASON] = REASONS.index(reason)
