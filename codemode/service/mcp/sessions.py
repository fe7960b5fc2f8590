"""Sessions over MCP. Before 2026-07-28 a connection has one. From then on a request must name its own."""

import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from codemode import ModelTool, Session

NEW = "new"
PAUSED_IN_THE_WAY_FOR = 30.0
"""Seconds that a script waits behind one that is paused. By then the question was most likely dismissed."""
_LOOK_AGAIN = 0.05  # seconds


class CannotRun(Exception):
    """The message is for the model."""


class Conversation:
    """A session, and the requests that take turns in it."""

    def __init__(self, session: Session, tool: ModelTool) -> None:
        self.session, self.tool = session, tool
        self.was_abandoned = False
        """Whether it was reset to be rid of a paused script, and the model has yet to be told."""
        self.users, self.last_used = 0, time.monotonic()
        self._lock = anyio.Lock(fast_acquire=True)

    @asynccontextmanager
    async def turn(self, is_resuming: bool) -> AsyncIterator[None]:
        self.users += 1
        try:
            waited = 0.0
            while True:
                async with self._lock:
                    if waited >= PAUSED_IN_THE_WAY_FOR:
                        self.abandon_paused()
                    if is_resuming or not self.session.paused:
                        yield
                        return
                await anyio.sleep(_LOOK_AGAIN)
                waited += _LOOK_AGAIN
        finally:
            self.users -= 1
            self.last_used = time.monotonic()

    def abandon_paused(self) -> None:
        if self.session.paused:
            self.session.reset()
            self.was_abandoned = True


class Handles:
    """The sessions that requests have opened, by handles that cannot be guessed."""

    def __init__(self, start: Callable[[], Conversation], most: int, idle_timeout: float) -> None:
        self._start, self._most, self._idle_timeout = start, most, idle_timeout
        self._open: dict[str, Conversation] = {}

    def open(self) -> str:
        if len(self._open) >= self._most:
            raise CannotRun(f"All {self._most} sessions are in use. Use one that you have, or none.")
        handle = secrets.token_hex(16)
        self._open[handle] = self._start()
        return handle

    def get(self, handle: str) -> Conversation | None:
        return self._open.get(handle)

    async def expire(self) -> None:
        """Closes those that stay idle, and when it is cancelled, all."""
        try:
            while True:
                await anyio.sleep(min(10, self._idle_timeout / 4))
                for handle, one in list(self._open.items()):
                    if not one.users and time.monotonic() - one.last_used > self._idle_timeout:
                        self._open.pop(handle).session.close()
        finally:
            while self._open:
                self._open.popitem()[1].session.close()
