"""Runs a user's async function as a task of its own, on trio or asyncio.

The tasks have no parent, since a tool that is slow to give up must not hold back its run's timeout. Each
reports its outcome through a callback, and whoever started it cancels it.
"""

import sys
import types
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context
from typing import Any

Outcome = tuple[Any, BaseException | None]
"""What a function returned, or else what it raised."""
Cancel = Callable[[], object]
_Work = tuple[Callable[..., Awaitable[Any]], tuple[Any, ...], Callable[[Outcome], object]]
SLICE_SECONDS = 0.002  # of work before other tasks get a turn


class TaskRunner(ABC):
    """Use it only on its event loop's thread."""

    unstarted = 0
    unfinished = 0
    finished = 0
    has_started_one = False
    _vacancy: Cancel | None = None
    """Set while a task that was made ahead is running, and has no function yet."""
    _taken: _Work | None = None

    def start(
        self,
        context: Context,
        function: Callable[..., Awaitable[Any]],
        args: tuple[Any, ...],
        on_outcome: Callable[[Outcome], object],
    ) -> Cancel:
        self.has_started_one = True
        if cancel := self._vacancy:
            self._vacancy, self._taken = None, (function, args, on_outcome)
            return cancel
        self.unstarted += 1
        return self._spawn(context, self._attempt, (function, args, on_outcome))

    def start_ahead(self, context: Context, find_work: Callable[[], object]) -> None:
        """Makes a task before there is a function for it, so that the function need not wait for the loop.

        The task calls `find_work`, which must not raise. The first function that this starts gets the task,
        and so runs in `context`.
        """

        def look() -> _Work | None:
            self._vacancy = cancel
            find_work()
            work, self._vacancy, self._taken = self._taken, None, None
            return work

        self.unstarted += 1
        cancel = self._spawn(context, self._attempt, look)

    async def _attempt(self, work: _Work | Callable[[], _Work | None]) -> None:
        self.unstarted -= 1
        if not (found := work if isinstance(work, tuple) else work()):
            return
        function, args, on_outcome = found
        self.unfinished += 1
        try:
            outcome: Outcome = await function(*args), None
        except BaseException as error:
            outcome = None, error
        self.unfinished -= 1
        self.finished += 1
        on_outcome(outcome)

    @abstractmethod
    def _spawn(self, context: Context, function: Callable[[Any], Any], argument: Any) -> Cancel: ...

    @abstractmethod
    def checkpoint(self) -> Awaitable[None]:
        """Gives the loop's other tasks a turn."""


class _AsyncioRunner(TaskRunner):
    def __init__(self, loop: Any) -> None:
        self._loop, self._task_class = loop, sys.modules["asyncio"].Task

    def _spawn(self, context: Context, function: Callable[[Any], Any], argument: Any) -> Cancel:
        # The loop holds a task only weakly. Its starter holds it through what we return.
        return self._task_class(function(argument), loop=self._loop, context=context).cancel  # type: ignore[no-any-return]

    @types.coroutine
    def checkpoint(self) -> Generator[None, None, None]:
        yield  # This is all that `asyncio.sleep(0)` does.


class _TrioRunner(TaskRunner):
    def __init__(self) -> None:
        self._trio = sys.modules["trio"]

    def _spawn(self, context: Context, function: Callable[[Any], Any], argument: Any) -> Cancel:
        scope = self._trio.CancelScope()

        async def run_unless_cancelled() -> None:
            if not scope.cancel_called:
                with scope:
                    await function(argument)

        self._trio.lowlevel.spawn_system_task(run_unless_cancelled, context=context)
        return scope.cancel  # type: ignore[no-any-return]

    def checkpoint(self) -> Awaitable[None]:
        return self._trio.lowlevel.checkpoint()  # type: ignore[no-any-return]


def current_runner() -> TaskRunner:
    """A new runner, on the event loop of the task that calls this."""
    if (trio := sys.modules.get("trio")) and hasattr(trio, "lowlevel") and trio.lowlevel.in_trio_task():
        return _TrioRunner()
    return _AsyncioRunner(sys.modules["asyncio"].get_running_loop())
