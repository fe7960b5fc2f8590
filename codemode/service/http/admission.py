"""Bounds the runs that the server has taken on, and takes on none while it drains."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from starlette.exceptions import HTTPException

from codemode.service.http.messages import overloaded
from codemode.service.http.metrics import Metrics

POLL_SECONDS = 0.02


class Admission:
    """A request holds its place until its reply is sent."""

    def __init__(self, places: int, metrics: Metrics) -> None:
        self._places, self._metrics = places, metrics
        self._requests = self._unbounded = 0
        self._is_draining = False

    @property
    def _taken(self) -> int:
        return max(self._requests, self._metrics.active_runs)  # Not every run has taken a place.

    def check_open(self) -> None:
        if self._is_draining:
            raise HTTPException(503, "the server is shutting down", {"Retry-After": "1"})

    def __enter__(self) -> None:
        self.check_open()
        if self._taken >= self._places:
            raise overloaded("the queue of runs is full")
        self._requests += 1

    def __exit__(self, *_: object) -> None:
        self._requests -= 1

    @contextmanager
    def without_bound(self) -> Iterator[None]:
        """For a request that waits however long the queue is. The bound on connections limits those."""
        self.check_open()
        self._unbounded += 1
        try:
            yield
        finally:
            self._unbounded -= 1

    async def drain(self) -> None:
        self._is_draining = True
        while self._taken or self._unbounded:
            await anyio.sleep(POLL_SECONDS)
