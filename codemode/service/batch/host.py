"""A host: a warm pool that takes lines and gives outcomes. Other processes and Ray actors each wrap one."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from codemode.service.batch.lines import Checkpoint, Line, Outcome, Report
from codemode.service.batch.settings import Settings

PATIENCE_SECONDS = 0.05
# The host's share of a short run is about a fifth, and one GIL bounds it.
_CORES_PER_HOST = 4


class HostLost(Exception):
    """Its process died, and the lines that it held with it."""


class Host(Protocol):
    workers: int

    def is_ready(self) -> bool:
        """Waits a moment for it to start."""

    def exchange(self, lines: list[Line]) -> list[Report]:
        """Adds `lines` to its queue, and after a moment gives what it has to report by then.

        The caller stores each checkpoint before it calls this again. Only then does that line go on.
        """

    def close(self) -> None: ...


class Runner(Protocol):
    """What a host runs lines with, on many threads at once."""

    def is_ready(self) -> bool:
        """Starts what every line will need. A fault of the machine is raised here, before any line runs."""

    def run(self, line: Line, checkpoint: Callable[[str], None]) -> Outcome:
        """`checkpoint` returns once it has stored a piece of the line's ledger."""

    def close(self) -> None: ...


class Work(Protocol):
    """What the lines of a batch are. It is pickled for each host in another process."""

    @property
    def runs_per_core(self) -> int: ...

    @property
    def shares_state(self) -> bool:
        """Whether lines may share state through the caller's code, so that one host is the default."""

    def settings(self) -> Settings:
        """All that its results depend on, besides the lines."""

    def open(self, workers: int) -> Runner: ...


class Share(NamedTuple):
    cores: int
    workers: int


def shares(cores: int, workers: int | None, hosts: int | None, runs_per_core: int = 1) -> list[Share]:
    """Divides one machine among hosts."""
    workers = workers or cores * runs_per_core
    hosts = min(hosts or -(-cores // _CORES_PER_HOST), workers)
    return [Share((cores + index) // hosts, (workers + index) // hosts) for index in range(hosts)]


class LocalHost:
    """A thread for each run at once. The caller of `exchange` sleeps until they are short of lines."""

    def __init__(self, work: Work, workers: int) -> None:
        self.workers = workers
        self._runner = work.open(workers)
        self._waiting: SimpleQueue[Line | None] = SimpleQueue()
        self._ended: deque[Outcome] = deque()
        self._checkpoints: deque[tuple[Checkpoint, Future[None]]] = deque()
        self._being_stored: list[Future[None]] = []
        self._is_closed = False
        self._failure: BaseException | None = None
        self._wants_caller = threading.Event()
        self._threads = 0

    def is_ready(self) -> bool:
        return self._runner.is_ready()

    def exchange(self, lines: list[Line]) -> list[Report]:
        while self._being_stored:
            self._being_stored.pop().set_result(None)
        for line in lines:
            self._waiting.put(line)
            if self._threads < self.workers:
                self._threads += 1
                threading.Thread(target=self._work, name="codemode-batch", daemon=True).start()
        self._wants_caller.clear()
        if not (self._checkpoints or (self._ended and self._is_short())):
            self._wants_caller.wait(PATIENCE_SECONDS)
        if self._failure and not self._ended:
            raise self._failure
        reports: list[Report] = []
        for _ in range(len(self._checkpoints)):
            checkpoint, stored = self._checkpoints.popleft()
            reports.append(checkpoint)
            self._being_stored.append(stored)
        return reports + [self._ended.popleft() for _ in range(len(self._ended))]

    def _checkpoint(self, number: int, text: str) -> None:
        self._checkpoints.append((Checkpoint(number, text), stored := Future[None]()))
        self._wants_caller.set()
        if self._is_closed:
            stored.cancel()
        stored.result()

    def _is_short(self) -> bool:
        return self._waiting.qsize() < self.workers

    def _work(self) -> None:
        try:
            while (line := self._waiting.get()) and not self._failure:
                self._ended.append(self._runner.run(line, partial(self._checkpoint, line.number)))
                if self._is_short():
                    self._wants_caller.set()
        except BaseException as error:  # such as the one for a run that starts after `close`
            self._failure = self._failure or error

    def close(self) -> None:
        self._is_closed = True
        for stored in (*self._being_stored, *(stored for _, stored in self._checkpoints.copy())):
            stored.cancel()
        self._runner.close()
        for _ in range(self._threads):
            self._waiting.put(None)
