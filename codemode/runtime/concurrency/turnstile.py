"""A first-come semaphore that threads and the tasks of any event loop can share."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import sandbox

T = TypeVar("T")


class Turnstile:
    def __init__(self, places: int) -> None:
        self._places = places
        self._visits: set[object] = set()
        self._awaited_visits: list[object] = []
        self._queue: OrderedDict[object, Future[None]] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def inside(self) -> int:
        return len(self._visits)

    def _join(self, visit: object) -> Future[None] | None:
        with self._lock:
            if len(self._visits) < self._places:
                self._visits.add(visit)
                return None
            ticket = self._queue[visit] = Future()
            return ticket

    def _leave(self, visit: object) -> None:
        """From inside or from the queue. It is safe to repeat, even after being cut short."""
        with self._lock:
            self._queue.pop(visit, None)
            self._visits.discard(visit)
            while self._queue:
                first, ticket = next(iter(self._queue.items()))
                if first not in self._visits and len(self._visits) >= self._places:
                    return
                self._visits.add(first)
                if not ticket.done():
                    ticket.set_result(None)
                del self._queue[first]

    def hold(self, work: Callable[..., T], *args: object) -> T:
        """Calls `work` inside. A `with` block would lose its place to a Ctrl-C on the way in or out."""
        visit = object()
        try:
            if ticket := self._join(visit):
                ticket.result()
            result = work(*args)
            self._leave(visit)
        except BaseException:
            self._leave(visit)
            raise
        return result

    async def __aenter__(self) -> None:
        visit = object()
        try:
            if ticket := self._join(visit):
                await sandbox.resolved(ticket)
        except BaseException:
            self._leave(visit)
            raise
        self._awaited_visits.append(visit)

    async def __aexit__(self, *_: object) -> None:
        self._leave(self._awaited_visits.pop())  # one place is as good as another
