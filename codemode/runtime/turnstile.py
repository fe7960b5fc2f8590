"""A first-come semaphore that threads and the tasks of any event loop can share."""

import threading
from collections import OrderedDict
from concurrent.futures import Future

import sandbox


class Turnstile:
    def __init__(self, places: int) -> None:
        self.inside = 0
        self._places = places
        self._queue: OrderedDict[Future[None], None] = OrderedDict()
        self._lock = threading.Lock()

    def _join(self) -> Future[None] | None:
        with self._lock:
            if self.inside < self._places:
                self.inside += 1
                return None
            ticket: Future[None] = Future()
            self._queue[ticket] = None
            return ticket

    def _give_up(self, ticket: Future[None]) -> None:
        with self._lock:
            was_admitted = self._queue.pop(ticket, True)
        if was_admitted:
            self.__exit__()

    def __enter__(self) -> None:
        if ticket := self._join():
            try:
                ticket.result()
            except BaseException:
                self._give_up(ticket)
                raise

    async def __aenter__(self) -> None:
        if ticket := self._join():
            try:
                await sandbox.resolved(ticket)
            except BaseException:
                self._give_up(ticket)
                raise

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if not self._queue:
                self.inside -= 1
                return
            ticket = self._queue.popitem(last=False)[0]
        ticket.set_result(None)

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
