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

ROWS, _COLUMNS = 16384, 16
BYTES = (ROWS + 1) * _COLUMNS * 8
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
# The supervisor writes these.
REASON = 9  # an index into REASONS; the host may be the first to set it
PEAK = 10
DEPARTED_CPU_TIME = 11

# The values of STATE. Between runs a process is RESTING, and is looked at less often.
UNWATCHED, RESTING, RUNNING = 0, 1, 2
# The cells of the header.
LATEST_START, IS_DOZING = 0, 1

_LIMITS = DEADLINE, MOST_CPU_TIME, MOST_MEMORY, MOST_TASKS
_BLANK = struct.pack(f"{_COLUMNS}d", *(NO_LIMIT if cell in _LIMITS else 0 for cell in range(_COLUMNS)))
BLANK_ROW = memoryview(_BLANK).cast("d")


class Table:
    def __init__(self, fd: int) -> None:
        self._cells = memoryview(mmap.mmap(fd, BYTES)).cast("d")
        self.header: Row = self._cells[ROWS * _COLUMNS :]  # type: ignore[assignment]

    def row(self, id: int) -> Row:
        start = id % ROWS * _COLUMNS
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
