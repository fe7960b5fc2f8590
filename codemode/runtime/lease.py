"""A run's hold on a worker: a spare from the pool, or the one that its session keeps."""

from dataclasses import replace

import sandbox
from codemode.runtime.request import Request
from codemode.runtime.workers.pool import Pool
from codemode.runtime.workers.worker import Worker

_MAX_STARTS = 16  # more than a dead zygote takes with it: its spares, and those ordered as it died
_DYING_SECONDS = 0.05


class Lease:
    worker: Worker

    def __init__(self, request: Request, pool: Pool) -> None:
        self._request, self._seat, self._pool = request, request.seat, pool
        self._starts = 0
        if self._seat:
            self._seat.check(pool)
        if self._seat and self._seat.worker:
            self.worker = self._seat.worker
            pool.resume(self.worker)
            if (earlier := self.worker.limits) and earlier.memory != request.limits.memory:
                request.limits = replace(request.limits, memory=earlier.memory)  # the kernel's is already set
        else:
            self._take_spare()
        self._is_fresh = not self.worker.runs

    def _take_spare(self) -> None:
        self._starts += 1
        self.worker = self._pool.take(self._request.tier)
        if self._seat:
            self._seat.worker, self._seat.pool = self.worker, self._pool

    def renew(self, stderr: str) -> bool:
        """Replaces a worker that ended with the script unread. False if the run itself had it killed."""
        worker, seat = self.worker, self._seat
        if seat and not self._is_fresh:
            seat.lost = f"went past its {worker.verdict} limit between runs" if worker.verdict else "has died"
            seat.check(self._pool)
        if worker.verdict not in (None, "start"):
            return False
        if self._starts < _MAX_STARTS and not worker.verdict and not stderr:  # a spare died while it waited
            self._pool.release(worker)
            self._take_spare()
            return True
        cause = worker.why_unstarted()
        if isinstance(cause, BaseException):
            raise cause
        said = (stderr or cause or "it took too long").strip()
        raise sandbox.SandboxUnavailable(f"a worker failed to start: {said[-2000:]}")

    def end(self, is_done: bool) -> None:
        """Only a session's healthy worker lives on."""
        worker, seat = self.worker, self._seat
        if seat and seat.worker is worker:
            if is_done and not worker.verdict:
                return self._pool.park(worker)
            seat.worker = None
            if worker.runs and not seat.lost:
                seat.lost = "was killed during an earlier run"
        return self._pool.retire(worker) if is_done else self._pool.release(worker, wait=_DYING_SECONDS)
