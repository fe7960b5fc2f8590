"""Work that ends when its client leaves, and work that outlasts the request that started it."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Generic, TypeVar

import anyio
from starlette.types import ASGIApp, Receive, Scope, Send

from codemode.runtime.concurrency.tasks import current_runner

T = TypeVar("T")
_log = logging.getLogger("codemode")


def cancelled_on_departure(respond: ASGIApp) -> ASGIApp:
    """`respond`, but cancelled if the client goes away first. It must not read the request's body."""
    return partial(_respond_while_connected, respond)


async def _respond_while_connected(respond: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    # A task group would cost more, and would wrap what `respond` raises.
    with anyio.CancelScope() as work:
        stop_watching = current_runner().start(
            contextvars.copy_context(), _await_departure, (receive,), lambda _: work.cancel()
        )
        try:
            await respond(scope, receive, send)
        finally:
            stop_watching()


async def _await_departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Background(Generic[T]):
    """Keeps a context manager entered, in a task of its own, from its first use until the event loop ends.

    An application that is mounted in another gets no lifespan events, so no task is there to be the parent.
    """

    def __init__(self, make: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        self._make = make
        self._entered: anyio.Event | None = None
        self._values: list[T] = []

    async def get(self) -> T:
        """What the context manager gave. It is entered anew if it has ended."""
        if self._entered is None:
            self._entered, self._stopping, self._ended = anyio.Event(), anyio.Event(), anyio.Event()
            self._task = _spawn(self._keep, self._entered)  # asyncio holds its tasks only weakly.
        await self._entered.wait()
        if not self._values:
            raise RuntimeError("a background task of the service has ended")
        return self._values[0]

    async def stop(self) -> None:
        if self._entered is not None:
            self._stopping.set()
            await self._ended.wait()

    async def _keep(self, entered: anyio.Event) -> None:
        try:
            async with self._make() as value:
                self._values.append(value)
                entered.set()
                await self._stopping.wait()
        except Exception:  # On trio it would end the host's whole program.
            _log.exception("a background task of the service failed")
        finally:
            self._entered, self._values = None, []
            entered.set()
            self._ended.set()


def _spawn(function: Callable[[anyio.Event], Awaitable[None]], entered: anyio.Event) -> object:
    """The task starts with no context variables, since the request's trace and user are not its own."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return contextvars.Context().run(asyncio.ensure_future, function(entered))
    import trio

    return trio.lowlevel.spawn_system_task(function, entered)
