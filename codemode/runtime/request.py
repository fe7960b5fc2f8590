"""All that one run is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from codemode.runtime.helpers import Memory
from codemode.runtime.limits import Limits
from codemode.runtime.pool import Pool
from codemode.runtime.preloads import Modules
from codemode.runtime.result import Event, Result
from codemode.runtime.script import mentioned_tools
from codemode.runtime.turnstile import Turnstile
from codemode.runtime.witness import Witness
from codemode.runtime.worker import Worker
from codemode.tools.catalogue import Catalogue
from codemode.tools.gate import Gate


class SessionLost(RuntimeError):
    """The session's worker was killed, and its variables with it. `reset()` starts afresh."""


class Seat(Memory):
    """A session's place in the pool."""

    def __init__(self) -> None:
        super().__init__()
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


@dataclass(slots=True)
class Request:
    script: str
    inputs: bytes
    catalogue: Catalogue
    gate: Gate
    limits: Limits
    resume: Result | None
    on_event: Callable[[Event], object] | None
    seat: Seat | None
    tier: Modules
    witnesses: Sequence[Witness] = ()
    mentions: list[str] = field(init=False)
    """The tools, and groups of them, that the script's text names."""

    def __post_init__(self) -> None:
        self.mentions = mentioned_tools(self.script, self.catalogue)
