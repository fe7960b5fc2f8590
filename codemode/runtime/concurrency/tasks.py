"""Awaits a user's function on trio or asyncio, at less than the cost of a task for each call."""

import sys
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import Context
from typing import Any

Outcome = tuple[Any, BaseException | None]
SLICE_SECONDS = 0.002  # of work before other tasks get a turn


@types.coroutine
def attempt(
    context: Context,
    function: Callable[..., Awaitable[Any]],
    args: Any,
    on_suspend: Callable[[], object],
) -> Generator[Any, Any, Outcome]:
    """Awaits `function(*args)` in `context` with no task of its own, and tells when it first has to wait."""
    try:
        steps = context.run(function, *args).__await__()
        signal = context.run(steps.send, None)
        on_suspend()
        while True:
            try:
                received = yield signal
            except BaseException as error:
                signal = context.run(steps.throw, error)
            else:
                signal = context.run(steps.send, received)
    except StopIteration as stop:
        return stop.value, None
    except BaseException as error:
        return None, error


def spawn(
    loop: Any, function: Callable[[], Coroutine[Any, Any, None]], context: Context, keep: set[object]
) -> None:
    """Starts a task with no parent. `keep` holds it while it lasts, since asyncio does not."""
    if (asyncio := sys.modules.get("asyncio")) and isinstance(loop, asyncio.AbstractEventLoop):
        keep.add(task := asyncio.Task(function(), loop=loop, context=context))
        task.add_done_callback(keep.discard)
    else:
        import trio

        trio.lowlevel.spawn_system_task(function, context=context)
