"""Event loops on threads of our own, for async tools when the caller has no loop to offer."""

import threading
import types
import weakref
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextvars import Context
from typing import Any

import anyio

import sandbox
from codemode.runtime.concurrency.tasks import Cancel, Outcome, current_runner
from codemode.tools.tool import underlying


class LoopThread:
    def __init__(self, kind: str) -> None:
        self._running: Future[None] = Future()
        threading.Thread(target=self._live, args=(kind,), name=f"codemode-{kind}", daemon=True).start()
        self._running.result()

    def start(
        self,
        context: Context,
        function: Callable[..., Awaitable[Any]],
        args: tuple[Any, ...],
        on_outcome: Callable[[Outcome], object],
    ) -> Cancel:
        """As `TaskRunner.start`, but from any thread."""
        cancels: list[Cancel] = []
        self._post(lambda: cancels.append(self._runner.start(context, function, args, on_outcome)))
        return lambda: self._post(lambda: cancels[0]())

    def stop(self) -> None:
        self._post(self._stopped.set)

    def _live(self, kind: str) -> None:
        try:
            anyio.run(self._serve, backend=kind)
        except BaseException as error:
            if self._running.done():
                raise
            self._running.set_exception(error)  # no descriptor for the loop, say

    async def _serve(self) -> None:
        self._post, self._runner, self._stopped = sandbox.loop_inbox(), current_runner(), anyio.Event()
        self._running.set_result(None)
        await self._stopped.wait()


class Loops:
    """One lasting loop of each kind, so that what a tool ties to its loop, such as a client, stays usable."""

    def __init__(self) -> None:
        self._loops: dict[str, LoopThread] = {}
        self._kinds: weakref.WeakKeyDictionary[types.FunctionType, str] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def loop_for(self, function: Callable[..., Any]) -> LoopThread:
        plain = underlying(function)
        plain, kind = getattr(plain, "__func__", plain), "asyncio"
        with self._lock:
            if isinstance(plain, types.FunctionType):
                kind = self._kinds.get(plain) or self._kinds.setdefault(plain, _loop_kind(plain))
            if kind not in self._loops:
                self._loops[kind] = LoopThread(kind)
        return self._loops[kind]

    def close(self) -> None:
        """Does not wait: a tool may be slow to give up, or be the one that is closing us."""
        with self._lock:
            for loop in self._loops.values():
                loop.stop()


def _loop_kind(function: types.FunctionType) -> str:
    """trio for a function that uses only trio or, if it uses neither, whose module does. Else asyncio."""
    namespace, names = function.__globals__, function.__code__.co_names
    kinds = {"trio", "asyncio"} & {*names, *_packages(namespace.get(name) for name in names)}
    kinds = kinds or {"trio", "asyncio"} & _packages(namespace.copy().values())
    return "trio" if kinds == {"trio"} else "asyncio"


def _packages(values: Iterable[Any]) -> set[str]:
    return {
        str(value.__name__ if isinstance(value, types.ModuleType) else value.__module__).partition(".")[0]
        for value in values
        if isinstance(value, types.ModuleType | types.FunctionType | type)
    }
