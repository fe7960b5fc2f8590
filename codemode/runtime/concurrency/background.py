"""Event loops of our own, for async tools when the caller has none to offer."""

import threading
import types
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from codemode.tools.tool import underlying

if TYPE_CHECKING:
    from codemode.runtime.concurrency.loop_thread import LoopThread


class Background:
    """One lasting loop of each kind, so that what a tool ties to its loop, such as a client, stays usable."""

    def __init__(self) -> None:
        self._loops: dict[str, LoopThread] = {}
        self._lock = threading.Lock()

    def loop_for(self, function: Callable[..., Any]) -> "LoopThread":
        kind = _loop_kind(underlying(function))
        with self._lock:
            if kind not in self._loops:
                from codemode.runtime.concurrency.loop_thread import LoopThread

                self._loops[kind] = LoopThread(kind)
        return self._loops[kind]

    def close(self) -> None:
        """Does not wait: a tool may be slow to give up, or be the one that is closing us."""
        with self._lock:
            for loop in self._loops.values():
                loop.stop()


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
