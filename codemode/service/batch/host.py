"""A host: a warm pool that takes lines and gives outcomes. Other processes and Ray actors each wrap one."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

from codemode.facade import CodeMode
from codemode.service.batch.lines import Line, Outcome, run_line

PATIENCE_SECONDS = 0.05
# The host's share of a short run is about a fifth, and one GIL bounds it.
_CORES_PER_HOST = 4
_RUNS_PER_CORE = 2


class HostLost(Exception):
    """Its process died, and the lines that it held with it."""


class Host(Protocol):
    workers: int

    def is_ready(self) -> bool:
        """Waits a moment for it to start."""

    def exchange(self, lines: list[Line]) -> list[Outcome]:
        """Adds `lines` to its queue, and after a moment gives the outcomes that it has by then."""

    def close(self) -> None: ...


class Share(NamedTuple):
    cores: int
    workers: int


def shares(cores: int, workers: int | None, hosts: int | None) -> list[Share]:
    """Divides one machine among hosts."""
    workers = workers or _RUNS_PER_CORE * cores
    hosts = min(hosts or -(-cores // _CORES_PER_HOST), workers)
    return [Share((cores + index) // hosts, (workers + index) // hosts) for index in range(hosts)]


class LocalHost:
    def __init__(self, options: dict[str, Any], workers: int) -> None:
        self.workers = workers
        self._mode = CodeMode(**options, workers=workers)
        self._threads = ThreadPoolExecutor(workers, "codemode-batch")
        self._ended: SimpleQueue[Future[Outcome]] = SimpleQueue()
        self._held = 0

    def is_ready(self) -> bool:
        self._mode.__enter__()
        return True

    def exchange(self, lines: list[Line]) -> list[Outcome]:
        for line in lines:
            self._threads.submit(run_line, self._mode, line).add_done_callback(self._ended.put)
        self._held += len(lines)
        outcomes: list[Outcome] = []
        until = time.monotonic() + PATIENCE_SECONDS
        # Comes back early for more, before a worker has to idle.
        while not outcomes or self._held >= 2 * self.workers or not self._ended.empty():
            try:
                outcomes.append(self._ended.get(timeout=max(0, until - time.monotonic())).result())
            except Empty:
                break
            self._held -= 1
        return outcomes

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._mode.close()
