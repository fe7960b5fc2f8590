"""Awaits work done on another thread, from trio or asyncio, without tying up a thread to wait."""

from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def resolved(future: Future[T]) -> T:
    """The result of `future`. Cancelling the wait leaves the future as it is."""
    if not future.done():
        import anyio
        import anyio.lowlevel

        event = anyio.Event()
        loop = anyio.lowlevel.current_token().native_token
        call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon  # type: ignore[attr-defined]

        def wake(_: object) -> None:
            try:
                call_soon(event.set)
            except RuntimeError:  # the waiter was cancelled and its loop has since closed
                pass

        future.add_done_callback(wake)
        await event.wait()
    return future.result()
