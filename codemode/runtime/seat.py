"""What the host keeps for a session: its worker, and what outlasts that."""

from codemode.runtime.concurrency.turnstile import Turnstile
from codemode.runtime.result import Result
from codemode.runtime.workers.pool import Pool
from codemode.runtime.workers.worker import Worker


class SessionLost(RuntimeError):
    """The session's worker was killed, and its variables with it. `reset()` starts afresh."""


class Seat:
    def __init__(self) -> None:
        self.store: dict[str, bytes] = {}
        self.last_cut: Result | None = None
        self.turnstile = Turnstile(1)
        self.pool: Pool | None = None
        self.worker: Worker | None = None
        self.is_closed = False
        self.lost: str | None = None
        """How its worker ended, if it has."""

    def vacate(self) -> None:
        worker, self.worker, self.lost = self.worker, None, None
        if worker and self.pool:
            self.pool.dismiss(worker)

    def check(self, pool: Pool) -> None:
        if self.is_closed:
            raise RuntimeError("this session is closed; open a new one")
        if self.worker and self.pool is not pool:
            self.lost = "belongs to the process that this one was forked from"
        if self.lost:
            raise SessionLost(
                f"this session's worker {self.lost}, so its variables are gone. Call reset() to start afresh"
            )
