"""Deals lines to hosts as they have room, records each outcome once, and deals a lost host's again."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

from codemode.service.batch.files import Input, Output
from codemode.service.batch.host import PATIENCE_SECONDS, Host, HostLost
from codemode.service.batch.lines import BadLine, Checkpoint, Finished, Line, Outcome

_MAX_LOSSES = 4


@dataclass
class Summary:
    total: int
    """Lines in the input that are not blank."""
    statuses: Counter[str] = field(default_factory=Counter)
    """Of every result in the output."""
    resumed: int = 0
    """Results that the output held at the start."""
    bad_lines: int = 0
    hosts_lost: int = 0
    seconds: float = 0.0

    @property
    def finished(self) -> int:
        return self.statuses.total() + self.bad_lines


class Dispatcher:
    def __init__(
        self,
        source: Input,
        output: Output,
        on_progress: Callable[[Summary], object] | None,
        on_bad_line: Callable[[BadLine], object] | None,
    ) -> None:
        self.summary = Summary(source.total, output.earlier.copy(), output.earlier.total())
        self._source, self._output = source, output
        self._on_progress, self._on_bad_line = on_progress, on_bad_line
        self._unread = iter(source)
        self._returned: deque[Line] = deque()
        self._losses: Counter[int] = Counter()
        self._lock = threading.Lock()
        self._over = threading.Event()
        self._began = time.monotonic()

    def run(self, starters: Sequence[Callable[[], Host]]) -> None:
        self._record([])
        with ThreadPoolExecutor(len(starters), "codemode-dispatch") as threads:
            try:
                tended = [threads.submit(self._tend, start) for start in starters]
                self._over.wait()
            finally:
                self._over.set()
        for future in tended:
            future.result()

    def store(self, number: int, text: str) -> None:
        with self._lock:
            self._output.store(number, text)

    def _tend(self, start: Callable[[], Host]) -> None:
        """Keeps one host at work, and replaces it when it is lost."""
        failed_starts = 0
        try:
            while not self._over.is_set():
                held: dict[int, Line] = {}
                try:
                    with closing(start()) as host:
                        while not host.is_ready():
                            if self._over.is_set():
                                return
                        failed_starts = 0
                        self._feed(host, held)
                except HostLost as error:
                    if (failed_starts := failed_starts + 1) > _MAX_LOSSES:
                        raise ChildProcessError(f"a host keeps dying as it starts: {error}") from None
                    self._take_back(held, error)
        finally:
            self._over.set()

    def _feed(self, host: Host, held: dict[int, Line]) -> None:
        outcomes: list[Outcome] = []
        while not self._over.is_set():
            # A queue as long as the host is fast: short runs never wait for lines, nor long ones hoard them.
            lines = self._deal(2 * (host.workers + len(outcomes)) - len(held))
            held.update((line.number, line) for line in lines)
            if not held:
                self._over.wait(PATIENCE_SECONDS)
                continue
            outcomes = []
            for report in host.exchange(lines):
                if isinstance(report, Checkpoint):
                    self.store(*report)
                else:
                    outcomes.append(report)
            self._record(outcomes)
            for outcome in outcomes:
                del held[outcome.number]

    def _deal(self, room: int) -> list[Line]:
        with self._lock:
            lines = [self._returned.popleft() for _ in range(min(room, len(self._returned)))]
            unanswered = (line for line in self._unread if not self._output.has(line.number))
            try:
                lines += islice(unanswered, max(0, room - len(lines)))
            finally:
                self._source.check_unchanged()
            return [Line(number, data, self._output.ledgers.text_of(number)) for number, data, _ in lines]

    def _record(self, outcomes: list[Outcome]) -> None:
        summary = self.summary
        with self._lock:
            self._output.write([outcome for outcome in outcomes if isinstance(outcome, Finished)])
            for outcome in outcomes:
                if isinstance(outcome, Finished):
                    summary.statuses[outcome.status] += 1
                else:
                    summary.bad_lines += 1
                    if self._on_bad_line:
                        self._on_bad_line(outcome)
            summary.seconds = time.monotonic() - self._began
            if self._on_progress:
                self._on_progress(summary)
            if summary.finished == summary.total:
                self._over.set()

    def _take_back(self, held: dict[int, Line], error: HostLost) -> None:
        with self._lock:
            self.summary.hosts_lost += 1
            self._returned.extend(held.values())
            self._losses.update(held.keys())
            if suspects := sorted(number for number in held if self._losses[number] >= _MAX_LOSSES):
                raise ChildProcessError(
                    f"{_MAX_LOSSES} hosts died while they held line {', '.join(map(str, suspects[:20]))}. "
                    f"Check the tools that are called there, and the machine's memory. The last: {error}"
                )
