"""Does what depends on how long a run's calls have waited: for a person, or for their turn in a replay."""

import sys
import time
from collections.abc import Callable

import sandbox
from codemode.runtime.calls.calls import Calls
from codemode.runtime.calls.scheduler import Scheduler
from codemode.runtime.workers.pool import Pool
from codemode.runtime.workers.worker import Worker
from sandbox.supervisor import procfs

_PAUSING_SECONDS = 1  # A script's other tasks may start calls for this long after its latest was paused.
_BRIEF_APPROVAL_SECONDS = 0.05  # A run that waits no longer than this keeps its place among the workers.
# Only Linux tells a thread that is asleep from one that waits for a core.
_IDLE_SECONDS = 0.001 if sys.platform == "linux" else 0.025


class Waits:
    def __init__(self, calls: Calls, scheduler: Scheduler, worker: Worker, pool: Pool) -> None:
        self.patience: float | None = None
        """The most seconds that may pass before the next `review`."""
        self._calls, self._scheduler, self._worker, self._pool = calls, scheduler, worker, pool
        self._idle: tuple[float, float] | None = None
        """The worker's CPU time when it was first seen asleep, and when that was."""
        self._asking_since: float | None = None
        self._has_stepped_aside = False

    def review(self, is_served: bool, has_work: Callable[[], bool]) -> bool:
        """Says whether to pause the run. It `is_served` while it is free to answer its script."""
        calls, scheduler, now = self._calls, self._scheduler, time.monotonic()
        waits, is_due = [self._count_among_workers(scheduler.approvals, now)], False
        if is_served and calls.replay and (left := calls.replay.patience) is not None:
            if left <= 0:
                calls.replay.stop_catching_up()
            waits.append(left)
        if is_served and calls.pending:
            scheduler.is_frozen |= now > calls.paused_at + _PAUSING_SECONDS
            if scheduler.is_at_rest:
                waits.append(_IDLE_SECONDS)
                is_due = scheduler.is_frozen or self._is_idle(now, has_work)
        self.patience = min((max(wait, 0) for wait in waits if wait is not None), default=None)
        return is_due

    def close(self) -> None:
        self._count_among_workers(0, 0)

    def _count_among_workers(self, approvals: int, now: float) -> float | None:
        """Lets another run in while an approver takes long. Gives the seconds until that is due."""
        if not approvals:
            self._asking_since = None
            if self._has_stepped_aside:
                self._has_stepped_aside = False
                self._pool.places.resize(-1)
        elif not self._has_stepped_aside:
            self._asking_since = self._asking_since or now
            if (left := self._asking_since + _BRIEF_APPROVAL_SECONDS - now) > 0:
                return left
            self._has_stepped_aside = self._pool.add_place()
        return None

    def _is_idle(self, now: float, has_work: Callable[[], bool]) -> bool:
        """Whether the script has sent all the calls that it can without an answer."""
        process, channel = self._worker.process, self._worker.channel
        assert process
        cpu_time = _cpu_time_if_asleep(process)
        if cpu_time is None or channel.backlog or has_work() or channel.poll(0):
            self._idle = None
            return False
        if not self._idle or self._idle[0] != cpu_time:
            self._idle = cpu_time, now
        return now >= self._idle[1] + _IDLE_SECONDS


def _cpu_time_if_asleep(process: sandbox.Process) -> float | None:
    """None if the kernel says that any thread is at work, or waits for a core or a disk."""
    meter = process.meter()
    try:
        cpu_time, pids = meter.sample().cpu_time, meter.pids
    finally:
        meter.close()
    stats = (procfs.read(f"{pid}/task/{task}/stat") for pid in pids for task in procfs.threads(pid))
    return None if any(stat.rpartition(b") ")[2][:1] in (b"R", b"D") for stat in stats) else cpu_time
