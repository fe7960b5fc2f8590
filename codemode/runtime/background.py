"""Event loops of our own, for async tools when the caller has none to offer."""

import threading
import types
from collections.abc import Awaitable, Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from contextvars import Context
from typing import Any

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


class Background:
    """One lasting loop of each kind, so that what a tool ties to its loop, such as a client, stays usable."""

    def __init__(self) -> None:
        self._portals: dict[str, Any] = {}
        self._stack = ExitStack()
        self._lock = threading.Lock()

    def start(
        self, written: Any, context: Context, function: Callable[..., Any], args: Any
    ) -> Future[Outcome]:
        """Runs `function(*args)` on the loop that the function `written` is for."""
        import anyio.from_thread

        async def run() -> Outcome:
            return await attempt(context, function, args)

        kind = _loop_kind(written)
        with self._lock:
            if kind not in self._portals:
                self._portals[kind] = self._stack.enter_context(anyio.from_thread.start_blocking_portal(kind))
        return self._portals[kind].start_task_soon(run)  # type: ignore[no-any-return]

    def close(self) -> None:
        if (
            self._portals
        ):  # on a thread, since a tool may be slow to give up, or be the one that is closing us
            threading.Thread(target=self._stack.close, name="codemode-stop", daemon=True).start()


def _loop_kind(function: Any) -> str:
    """trio for a function that uses only trio or, if it uses neither, whose module does. Else asyncio."""
    from codemode.tools.functions import underlying

    function = underlying(function)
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
