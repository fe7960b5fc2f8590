"""How many cores there are, and whether one is free."""

import os
from io import FileIO


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Load:
    def __init__(self) -> None:
        self._most_runs = cores() // 2
        self._machine_cores = os.cpu_count() or 1
        try:
            self._file: FileIO | None = FileIO("/proc/loadavg")
        except OSError:
            self._file = None

    def leaves_a_core(self, runs: int) -> bool:
        """Whether both sides of each run can have a core, so that polling takes nobody's turn."""
        return runs <= self._most_runs and 0 < self._runnable() <= self._machine_cores

    def is_crowded(self) -> bool:
        return self._runnable() > self._machine_cores

    def _runnable(self) -> int:
        """The threads that want a core right now, or 0 if that is not known."""
        try:
            return (
                int(os.pread(self._file.fileno(), 64, 0).split()[3].partition(b"/")[0]) if self._file else 0
            )
        except (OSError, ValueError, IndexError):  # closed meanwhile
            return 0

    def close(self) -> None:
        if self._file:
            self._file.close()
