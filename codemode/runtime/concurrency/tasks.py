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
SLICE_SECONDS = 0.002  # of work before other tasks get a turn


class TaskRunner(ABC):
    """Use it only on its event loop's thread."""

    unstarted = 0
    unfinished = 0

    @abstractmethod
    def start(
        self,
        context: Context,
        function: Callable[..., Awaitable[Any]],
        args: tuple[Any, ...],
        on_outcome: Callable[[Outcome], object],
    ) -> Cancel: ...

    @abstractmethod
    def checkpoint(self) -> Awaitable[None]:
        """Gives the loop's other tasks a turn."""

    async def _attempt(
        self, function: Callable[..., Awaitable[Any]], args: Any, on_outcome: Callable[[Outcome], object]
    ) -> None:
        self.unstarted -= 1
        self.unfinished += 1
        try:
            outcome: Outcome = await function(*args), None
        except BaseException as error:
            outcome = None, error
        self.unfinished -= 1
        on_outcome(outcome)


class _AsyncioRunner(TaskRunner):
    def __init__(self, loop: Any) -> None:
        self._loop, self._task_class = loop, sys.modules["asyncio"].Task

    def start(self, context: Context, function: Any, args: Any, on_outcome: Any) -> Cancel:
        self.unstarted += 1
        # The loop holds a task only weakly. Its starter holds it through what we return.
        task = self._task_class(self._attempt(function, args, on_outcome), loop=self._loop, context=context)
        return task.cancel  # type: ignore[no-any-return]

    @types.coroutine
    def checkpoint(self) -> Generator[None, None, None]:
        yield  # This is all that `asyncio.sleep(0)` does.


class _TrioRunner(TaskRunner):
    def __init__(self) -> None:
        self._trio = sys.modules["trio"]

    def start(self, context: Context, function: Any, args: Any, on_outcome: Any) -> Cancel:
        self.unstarted += 1
        scope = self._trio.CancelScope()

        async def attempt_unless_cancelled() -> None:
            if not scope.cancel_called:
                with scope:
                    await self._attempt(function, args, on_outcome)

        self._trio.lowlevel.spawn_system_task(attempt_unless_cancelled, context=context)
        return scope.cancel  # type: ignore[no-any-return]

    def checkpoint(self) -> Awaitable[None]:
        return self._trio.lowlevel.checkpoint()  # type: ignore[no-any-return]


def current_runner() -> TaskRunner:
    """A new runner, on the event loop of the task that calls this."""
    if (trio := sys.modules.get("trio")) and hasattr(trio, "lowlevel") and trio.lowlevel.in_trio_task():
        return _TrioRunner()
    return _AsyncioRunner(sys.modules["asyncio"].get_running_loop())
