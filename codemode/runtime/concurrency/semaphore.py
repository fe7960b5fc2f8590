"""A first-come semaphore that threads and the tasks of any event loop can share."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import sandbox

T = TypeVar("T")
Waiter = tuple[object, Future[None]]


class FifoSemaphore:
    """Each holder has a token of its own, so that giving up twice, as after a Ctrl-C, is harmless."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._holders: set[object] = set()
        self._task_tokens: list[object] = []
        self._queue: OrderedDict[object, Future[None]] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def places(self) -> int:
        return self._places

    @property
    def held(self) -> int:
        return len(self._holders)

    def hold(self, work: Callable[..., T], *args: object) -> T:
        """For a thread: calls `work` with a place. A `with` block would lose it to an ill-timed Ctrl-C."""
        token = object()
        try:
            if ticket := self._join(token):
                ticket.result()
            result = work(*args)
            self._leave(token)
        except BaseException:
            self._leave(token)
            raise
        return result

    def try_acquire(self) -> Waiter | None:
        """For a task: takes a place at once, or else joins the queue and gives what to `wait` with."""
        if ticket := self._join(token := object()):
            return token, ticket
        self._task_tokens.append(token)
        return None

    async def wait(self, waiter: Waiter) -> None:
        token, ticket = waiter
        try:
            await sandbox.resolved(ticket)
        except BaseException:
            self._leave(token)
            raise
        self._task_tokens.append(token)

    def release(self) -> None:
        self._leave(self._task_tokens.pop())  # One task's place is as good as another's.

    def resize(self, change: int) -> None:
        """Whoever holds a place keeps it, even if there are now too few."""
        with self._lock:
            self._places += change
        self._leave(None)

    def _join(self, token: object) -> Future[None] | None:
        with self._lock:
            if len(self._holders) < self._places:
                self._holders.add(token)
                return None
            ticket = self._queue[token] = Future()
            return ticket

    def _leave(self, token: object) -> None:
        """From a place or from the queue. It is safe to repeat, even after being cut short."""
        with self._lock:
            self._holders.discard(token)
            if self._queue:
                self._queue.pop(token, None)
            while self._queue:
                first, ticket = next(iter(self._queue.items()))
                if first not in self._holders and len(self._holders) >= self._places:
                    return
                self._holders.add(first)
                if not ticket.done():
                    ticket.set_result(None)
                del self._queue[first]
