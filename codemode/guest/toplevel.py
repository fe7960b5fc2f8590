"""Runs a script that has a top-level `await`, as `asyncio.run` would run it.

asyncio is slow to import and makes every fork slower, and most scripts await only tools. So until asyncio is
imported, the script runs with no event loop and its calls simply block. It cannot tell: the moment that it
imports asyncio, by whatever means, it is made the running task of a real loop.
"""

from __future__ import annotations

from _contextvars import copy_context
from _thread import get_ident
from sys import modules

from .imports import AfterImport

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextvars import Context
    from typing import Any

    from .calls import Caller
    from .loops import ScriptLoop


class TopLevel:
    def __init__(self, caller: Caller) -> None:
        self.loop: ScriptLoop | None = None
        self._caller = caller

    def run(self, coroutine: Any, names_asyncio: bool) -> None:
        context = copy_context()
        try:
            if names_asyncio or "asyncio" in modules:
                self._get_loop().run(coroutine, context)
            else:
                self._run_without_a_loop(coroutine, context)
        finally:
            for variable, value in context.items():  # such as decimal's precision, for a session's next run
                variable.set(value)

    def _get_loop(self) -> ScriptLoop:
        if not self.loop:
            from .loops import ScriptLoop

            self.loop = ScriptLoop(self._caller)
        return self.loop

    def _run_without_a_loop(self, coroutine: Any, context: Context) -> None:
        thread, begun = get_ident(), Begun(coroutine)

        def adopt(_: object = None) -> None:
            if get_ident() == thread:
                self._get_loop().adopt(begun, context)

        watch = AfterImport("asyncio", adopt)
        try:
            begun.yielded = context.run(coroutine.send, None)
        except BaseException as end:
            if not self.loop:
                if type(end) is StopIteration:
                    return
                raise
            begun.raised = end
        finally:
            watch.cancel()
        if not self.loop:  # it yielded something of its own making, and only a loop can judge that
            adopt()
        self._get_loop().run_adopted()


class Begun:
    """A coroutine whose first step was taken outside its task. The task is given that step's outcome."""

    def __init__(self, coroutine: Any) -> None:
        self._coroutine, self._is_first = coroutine, True
        self.yielded: Any = None
        self.raised: BaseException | None = None

    def send(self, value: Any) -> Any:
        if not self._is_first:
            return self._coroutine.send(value)
        self._is_first = False
        try:
            if self.raised:
                raise self.raised
            return self.yielded
        finally:
            self.yielded = self.raised = None

    def throw(self, *error: Any) -> Any:
        if self._is_first:
            self.send(None)
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Any:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)
