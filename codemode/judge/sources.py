"""Where the judge's workers come from: a fork server, or else a whole sandbox for each.

A fork server never learns of a job. Each worker is handed its own, after the fork.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import sandbox
from codemode.judge.worker import Worker

_BATCH = 4


class _NotStarted(Exception):
    """Its text is what the worker said."""


class Source:
    """Starts a whole sandbox for each worker."""

    def __init__(self, command: Callable[[dict[str, Any]], list[str]], options: dict[str, Any]) -> None:
        self._command, self._options = command, options
        self._is_closed = False

    def prepare(self) -> None:
        """Begins what the next worker will need, without waiting."""

    def ready_worker(self, descriptors: Sequence[int]) -> Worker:
        """A worker that waits for `begin`, with the same `descriptors`."""
        try:
            return self._greeted(self._take(descriptors))
        except _NotStarted:  # A spare may have died with its server, and then so have the others.
            self._drop_spares()
        try:
            return self._greeted(self._take(descriptors))
        except _NotStarted as error:
            raise sandbox.SandboxUnavailable(f"a worker failed to start: {error}") from None

    def _greeted(self, worker: Worker) -> Worker:
        try:
            if not worker.greet():
                self._check_open()
                raise _NotStarted(worker.last_words())
        except BaseException:
            worker.close()
            raise
        return worker

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("this judge is closed")

    def _drop_spares(self) -> None:
        pass

    def _take(self, descriptors: Sequence[int]) -> Worker:
        self._check_open()
        worker = Worker()
        socket, stdout, stderr = worker.far_ends
        try:
            worker.process = sandbox.spawn(
                self._command({"descriptors": [socket, *descriptors]}), **self._options, limits=None,
                inherit_env=False, pass_fds=[socket, *descriptors], stdout=stdout, stderr=stderr,
            )  # fmt: skip
        except BaseException:
            worker.close()
            raise
        worker.close_far_ends()
        return worker

    def close(self) -> None:
        self._is_closed = True


class Forks(Source):
    """Keeps a few forks ready."""

    def __init__(self, command: Callable[[dict[str, Any]], list[str]], options: dict[str, Any]) -> None:
        super().__init__(command, options)
        start = partial(sandbox.ForkServer, lambda server: command({"fork_server": server}), **options)
        self._forker = sandbox.Forker(start)
        self._spares: deque[Worker] = deque()
        self._lock = threading.RLock()

    def prepare(self) -> None:
        with self._lock:
            self._top_up()

    def _take(self, descriptors: Sequence[int]) -> Worker:
        with self._lock:
            self._top_up()
            return self._spares.popleft()

    def _top_up(self) -> None:
        self._check_open()
        if self._forker.refresh():
            self._drop_spares()
        if len(self._spares) >= _BATCH // 2:
            return
        with ExitStack() as on_failure:
            workers = [on_failure.enter_context(Worker()) for _ in range(_BATCH)]
            forks = self._forker.fork([worker.far_ends for worker in workers])
            on_failure.pop_all()
        for worker, fork in zip(workers, forks, strict=True):
            worker.process = fork
            worker.close_far_ends()
        self._spares += workers

    def _drop_spares(self) -> None:
        with self._lock:
            while self._spares:
                self._spares.pop().close()

    def close(self) -> None:
        with self._lock:
            super().close()
            self._drop_spares()
            self._forker.close()
