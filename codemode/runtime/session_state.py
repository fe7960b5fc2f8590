"""What the host keeps for a session: its worker, and what outlasts that."""

from collections import deque
from typing import Protocol

from codemode.runtime.concurrency.semaphore import FifoSemaphore
from codemode.runtime.files.folder import WorkingFolder
from codemode.runtime.limits import Limits
from codemode.runtime.result import Call, Result
from codemode.runtime.result.ledger import BadLedger, Ledger
from codemode.runtime.workers.pool import Pool
from codemode.runtime.workers.preloads import FULL
from codemode.runtime.workers.worker import Worker

_CLOSED = "this session is closed; open a new one"
_RECENT_RUNS, _RECENT_CALLS, _RECENT_BYTES = 3, 10, 2**16


class SessionLost(RuntimeError):
    """The session's worker was killed, and its variables and files with it. `reset()` starts afresh."""


class SessionPaused(RuntimeError):
    """A script of this session is paused, so no other can run until that is resumed or the session reset."""


class ParkedRun(Protocol):
    def result(self) -> Result: ...

    def discard(self) -> None: ...


class SessionState:
    """It owns its worker between runs, and lends it to one run at a time."""

    def __init__(self) -> None:
        self.turn = FifoSemaphore(1)
        self.store: dict[str, bytes] = {}
        self.last_cut: Result | None = None
        """The latest result whose text was cut."""
        self.recent: deque[tuple[str, list[Call]]] = deque(maxlen=_RECENT_RUNS)
        """The latest scripts that made calls, whose results its variables may still hold."""
        self.limits: Limits | None = None
        """The usual ones for its runs, once one of those has changed the limit on memory."""
        self.lost: str | None = None
        """How its worker ended, if it has."""
        self.parked: ParkedRun | None = None
        """The run that is paused. Its script is still alive in the worker."""
        self._pause_ids: set[str] = set()  # all that this worker has been paused with
        self._worker: Worker | None = None
        self._pool: Pool | None = None
        self._is_closed = False

    def park(self, run: ParkedRun) -> None:
        self.parked = run
        self._pause_ids |= run.result().record.pause_ids

    def run_to_resume(self, script: str, ledger: Ledger | None) -> ParkedRun | None:
        """The parked run, if this is its ledger. To run its script again would change variables twice."""
        paused = self.parked.result() if self.parked else None
        ids = ledger.pause_ids if ledger else set()
        if paused and ids == paused.record.pause_ids and script == paused.script:
            return self.parked
        if ids & self._pause_ids and not (paused and ids == paused.record.pause_ids):
            raise BadLedger(
                "this session has already gone on from this ledger. Use the ledger of its latest result. "
                "Nothing was run"
            )
        if paused:
            raise SessionPaused(
                f"a script of this session is paused at {paused.pending[0]}, so nothing was run. First "
                "resume that script, unchanged, with an approval or a refusal, or else reset the session"
            )
        return None

    def lend_worker(self, pool: Pool) -> Worker:
        if self._is_closed:
            raise RuntimeError(_CLOSED)
        if self._worker and self._pool is not pool:
            self.lost = "belongs to the process that this one was forked from"
        if self.lost:
            raise self.lose(self.lost)
        if worker := self._worker:
            pool.resume(worker)
            return worker
        # Nobody knows what its later scripts will import.
        self._worker, self._pool = (worker := pool.take(FULL)), pool
        return worker

    def take_back(self, worker: Worker, is_healthy: bool) -> bool:
        """Says whether it keeps the worker. It does not if that is ending, or was reset during the run."""
        if worker is not self._worker:
            return False
        if not is_healthy:
            self._worker = None
            if worker.runs and not self.lost:
                self.lost = "was killed during an earlier run"
        return is_healthy

    def remember(self, script: str, calls: list[Call]) -> None:
        """Keeps a little of a run, so that a later error can show the shape of its results."""
        small = [
            call
            for call in calls[-_RECENT_CALLS:]
            if not call.images
            and len(call.encoded_arguments) + len(call.encoded_result or b"") <= _RECENT_BYTES
        ]
        self.recent.append((script[-_RECENT_BYTES:], small))

    def lose(self, how: str) -> SessionLost:
        self.lost = how
        what = "variables and files" if self._pool and self._pool.policy.scratch else "variables"
        return SessionLost(
            f"this session's worker {how}, so its {what} are gone. Call reset() to start afresh"
        )

    @property
    def folder(self) -> WorkingFolder | None:
        """Where its files are, once it has had a run."""
        if self._is_closed:
            raise RuntimeError(_CLOSED)
        if self.lost:
            raise self.lose(self.lost)
        worker = self._worker
        return worker.folder if worker else None

    def reset(self) -> None:
        worker, self._worker, self.lost, self.limits = self._worker, None, None, None
        self.recent.clear()
        parked, self.parked, self._pause_ids = self.parked, None, set()
        if parked:
            parked.discard()
        if worker and self._pool:
            self._pool.dismiss(worker)

    def close(self) -> None:
        self._is_closed = True
        self.reset()
