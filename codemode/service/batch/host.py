"""A host: a warm pool that takes lines and gives outcomes."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from codemode.runtime.calls.checkpoints import CheckpointFailed, Inline
from codemode.service.batch.lines import Checkpoint, Line, Outcome, Report
from codemode.service.batch.settings import Settings

PATIENCE_SECONDS = 0.05
# The host's share of a short run is about a fifth, and one GIL bounds it.
_CORES_PER_HOST = 4
Store = Callable[[int, str], None]
"""Takes a line's number, and the next piece of its ledger."""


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
    """A thread for each run at once. The caller of `exchange` sleeps until they are short of lines.

    It hands each checkpoint to `store`, and so reports none.
    """

    def __init__(self, work: Work, workers: int, store: Store) -> None:
        self.workers, self._store = workers, store
        self._runner = work.open(workers)
        self._waiting: SimpleQueue[Line | None] = SimpleQueue()
        self._reports: deque[Report] = deque()
        self._failure: BaseException | None = None
        self._wants_caller = threading.Event()
        self._threads = 0

    def is_ready(self) -> bool:
        return self._runner.is_ready()

    def exchange(self, lines: list[Line]) -> list[Report]:
        for line in lines:
            self._waiting.put(line)
            if self._threads < self.workers:
                self._threads += 1
                threading.Thread(target=self._work, name="codemode-batch", daemon=True).start()
        self._wants_caller.clear()
        if not (self._reports and self._is_urgent()):
            self._wants_caller.wait(PATIENCE_SECONDS)
        if self._failure and not self._reports:
            raise self._failure
        return [self._reports.popleft() for _ in range(len(self._reports))]

    def _is_urgent(self) -> bool:
        return self._waiting.qsize() < self.workers

    def _report(self, report: Report) -> None:
        self._reports.append(report)
        if self._is_urgent():
            self._wants_caller.set()

    def _checkpoint_for(self, line: Line) -> Callable[[str], None]:
        return Inline(self._store, line.number)

    def _work(self) -> None:
        try:
            while (line := self._waiting.get()) and not self._failure:
                self._report(self._runner.run(line, self._checkpoint_for(line)))
        except CheckpointFailed as error:
            self._failure = self._failure or error.__cause__
        except BaseException as error:  # such as the one for a run that starts after `close`
            self._failure = self._failure or error

    def close(self) -> None:
        self._runner.close()
        for _ in range(self._threads):
            self._waiting.put(None)


class RemoteHost(LocalHost):
    """A host in another process than the output's. Its checkpoints go among its reports.

    Its process ends with it, so a line that is still waiting then needs no answer.
    """

    def __init__(self, work: Work, workers: int) -> None:
        super().__init__(work, workers, self._send)
        self._unstored: dict[int, threading.Event] = {}  # by the checkpoint's identity
        self._sent: list[Report] = []

    def _checkpoint_for(self, line: Line) -> Callable[[str], None]:
        return partial(self._store, line.number)  # It waits for another process, so it is not inline.

    def _send(self, number: int, text: str) -> None:
        checkpoint = Checkpoint(number, text)
        stored = self._unstored[id(checkpoint)] = threading.Event()
        self._report(checkpoint)
        stored.wait()

    def _is_urgent(self) -> bool:
        return bool(self._unstored) or super()._is_urgent()

    def exchange(self, lines: list[Line]) -> list[Report]:
        for checkpoint in self._sent:
            self._unstored.pop(id(checkpoint)).set()
        reports = super().exchange(lines)
        self._sent = [report for report in reports if isinstance(report, Checkpoint)]
        return reports
