"""Passes work between threads and event loops, trio or asyncio, without tying up a thread to wait."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def loop_inbox() -> Callable[[Callable[[], object]], None]:
    """A function by which any thread can have the running loop call something, unless it has closed."""
    import anyio.lowlevel

    loop: Any = anyio.lowlevel.current_token().native_token
    call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon

    def post(callback: Callable[[], object]) -> None:
        try:
            call_soon(callback)
        except RuntimeError:
            pass

    return post


async def resolved(future: Future[T]) -> T:
    """The result of `future`. Cancelling the wait leaves the future as it is."""
    if not future.done():
        import anyio

        event, post = anyio.Event(), loop_inbox()
        future.add_done_callback(lambda _: post(event.set))
        await event.wait()
    return future.result()
