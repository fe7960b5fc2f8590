"""How many cores there are, and whether one is free."""

import os


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Load:
    def __init__(self) -> None:
        self._most_runs = cores() // 2
        self._machine_cores = os.cpu_count() or 1
        try:
            self._file = open("/proc/loadavg", "rb", buffering=0)  # noqa: SIM115
        except OSError:
            self._most_runs = 0

    def leaves_a_core(self, runs: int) -> bool:
        """Whether both sides of each run can have a core, so that polling takes nobody's turn."""
        if runs > self._most_runs:
            return False
        try:
            running = os.pread(self._file.fileno(), 64, 0).split()[3].partition(b"/")[0]
            return int(running) <= self._machine_cores
        except (OSError, ValueError, IndexError):  # closed meanwhile
            return False

    def close(self) -> None:
        if self._most_runs:
            self._file.close()
