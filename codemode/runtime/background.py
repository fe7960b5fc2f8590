"""Event loops of our own, for async tools when the caller has none to offer."""

import asyncio
import threading
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future
from contextvars import Context
from functools import lru_cache
from typing import Any

import anyio
import anyio.lowlevel

import sandbox
from codemode.tools.tool import underlying

Outcome = tuple[Any, BaseException | None]


@types.coroutine
def attempt(
    context: Context,
    function: Callable[..., Awaitable[Any]],
    args: Any,
    on_suspend: Callable[[], object] = bool,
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
    if isinstance(loop, asyncio.AbstractEventLoop):
        keep.add(task := asyncio.Task(function(), loop=loop, context=context))
        task.add_done_callback(keep.discard)
    else:
        import trio

        trio.lowlevel.spawn_system_task(function, context=context)


class Background:
    """One lasting loop of each kind, so that what a tool ties to its loop, such as a client, stays usable."""

    def __init__(self) -> None:
        self._loops: dict[str, _Loop] = {}
        self._lock = threading.Lock()

    def start(
        self, written: Any, context: Context, function: Callable[..., Any], args: Any
    ) -> Future[Outcome]:
        """Runs `function(*args)` on the loop that the function `written` is for. Cancelling stops it."""
        kind = _loop_kind(underlying(written))
        with self._lock:
            if kind not in self._loops:
                self._loops[kind] = _Loop(kind)
        return self._loops[kind].start(context, function, args)

    def close(self) -> None:
        """Does not wait: a tool may be slow to give up, or be the one that is closing us."""
        with self._lock:
            for loop in self._loops.values():
                loop.stop()


class _Loop:
    def __init__(self, kind: str) -> None:
        self._running: Future[None] = Future()
        self._tasks: set[object] = set()
        threading.Thread(target=self._live, args=(kind,), name=f"codemode-{kind}", daemon=True).start()
        self._running.result()

    def _live(self, kind: str) -> None:
        try:
            anyio.run(self._serve, backend=kind)
        except BaseException as error:
            if self._running.done():
                raise
            self._running.set_exception(error)  # no descriptor for the loop, say

    async def _serve(self) -> None:
        self._post = sandbox.loop_inbox()
        self._loop = anyio.lowlevel.current_token().native_token
        self._stopped = anyio.Event()
        self._running.set_result(None)
        await self._stopped.wait()

    def start(self, context: Context, function: Callable[..., Any], args: Any) -> Future[Outcome]:
        future: Future[Outcome] = Future()

        async def run() -> None:
            with anyio.CancelScope() as scope:
                future.add_done_callback(lambda _: future.cancelled() and self._post(scope.cancel))
                if not future.cancelled():
                    outcome = await attempt(context, function, args)
                    if future.set_running_or_notify_cancel():
                        future.set_result(outcome)

        self._post(lambda: spawn(self._loop, run, Context(), self._tasks))
        return future

    def stop(self) -> None:
        self._post(self._stopped.set)


@lru_cache(1024)
def _loop_kind(function: Any) -> str:
    """trio for a function that uses only trio or, if it uses neither, whose module does. Else asyncio."""
    namespace = getattr(function, "__globals__", {})
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    kinds = {"trio", "asyncio"} & {*names, *_packages(namespace.get(name) for name in names)}
    kinds = kinds or {"trio", "asyncio"} & _packages(namespace.copy().values())
    return "trio" if kinds == {"trio"} else "asyncio"


def _packages(values: Iterable[Any]) -> set[str]:
    return {
        str(value.__name__ if isinstance(value, types.ModuleType) else value.__module__).partition(".")[0]
        for value in values
        if isinstance(value, types.ModuleType | types.FunctionType | type)
    }
