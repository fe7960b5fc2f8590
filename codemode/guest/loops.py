"""Tool calls on asyncio's event loops, and the loop for top-level `await`. Imported only with asyncio."""

from __future__ import annotations

import asyncio
from asyncio import _get_running_loop

from .calls import Call
from .errors import as_exception
from .position import line_of_task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextvars import Context
    from typing import Any

    from .calls import Caller
    from .reader import Message


class Link:
    """Sends the calls that are made on one event loop, and has that loop read the replies."""

    def __init__(self, caller: Caller, loop: Any) -> None:
        self.caller, self.loop = caller, loop
        self._is_look_due = False
        loop.add_reader(caller.bridge.fd, caller.bridge.receive)

    def send(self, message: bytes) -> Reply:
        bridge, reply = self.caller.bridge, Reply(loop=self.loop)
        reply.link = self
        number = reply.number = bridge.request(message, reply.deliver)
        self.caller.scheduled.add(number)
        if not self._is_look_due:
            self._is_look_due = True
            self.loop.call_soon(self._look_for_reply)
        return reply

    def _look_for_reply(self) -> None:
        self._is_look_due = False
        bridge = self.caller.bridge
        if len(bridge.waiting) == 1:  # a quick reply comes sooner than a sleeping loop would wake for it
            bridge.receive(0, spin=True)


class Reply(asyncio.Future):  # type: ignore[type-arg]
    """The outcome of a call that has been sent."""

    __slots__ = ("link", "number")
    link: Link
    number: int

    def deliver(self, reply: Message) -> None:
        loop = self.link.loop
        if loop is not _get_running_loop():
            try:
                loop.call_soon_threadsafe(self.deliver, reply)
            except RuntimeError:  # the loop is closed, so nobody waits
                pass
        elif self.done():
            pass
        elif "error" in reply:
            if task := _task_awaiting(self):
                task.add_done_callback(self._count_if_caught)
            self.set_exception(as_exception(reply["error"]))
        else:
            self.set_result(reply["value"])

    def _count_if_caught(self, task: Any) -> None:
        if not task.cancelled() and task._exception is None:  # `exception()` would mark it as retrieved.
            self.link.caller.errors_seen += 1

    def cancel(self, msg: Any = None) -> bool:
        # `asyncio.run` cancels what is left once its loop has stopped. That is not the script's wish.
        if _get_running_loop() is self.link.loop and not self.link.caller.is_ending:
            self.link.caller.withdraw(self.number)
        return super().cancel(msg)


class ScriptLoop:
    """The event loop of scripts that have a top-level `await`. A session keeps it from run to run."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._loop = asyncio.new_event_loop()
        self._main: Any = None

    def run(self, coroutine: Any, context: Context) -> None:
        self._main = self._loop.create_task(coroutine, context=context)
        self._loop.run_until_complete(self._main)

    def adopt(self, coroutine: Any, context: Context) -> None:
        """Makes a coroutine that is running now the loop's current task."""
        self._main = self._loop.create_task(coroutine, context=context)
        asyncio._set_running_loop(self._loop)
        asyncio._enter_task(self._loop, self._main)

    def run_adopted(self) -> None:
        asyncio._leave_task(self._loop, self._main)
        asyncio._set_running_loop(None)
        self._loop.run_until_complete(self._main)

    def finish(self, has_failed: bool) -> None:
        """Cancels the pending tasks, as `asyncio.run` does. After success, calls are left to finish."""
        loop, main, self._main = self._loop, self._main, None
        if not main:
            return
        if main.done() and not main.cancelled():
            main.exception()  # it is reported as the script's error, so asyncio need not log it
        for _ in range(2):  # a task may start others as it is cancelled
            if not (tasks := asyncio.all_tasks(loop)):
                break
            for task in sorted(tasks, key=_creation_order):
                is_call = type(task.get_coro()) is Call
                if not is_call and task is not main and not task.cancelling():
                    self._note_cancelled(task)
                if has_failed or not is_call:
                    task.cancel()
            loop.run_until_complete(asyncio.wait(tasks))

    def close(self) -> None:
        if not self._loop.is_closed():
            self._loop.run_until_complete(self._shut_down())
            self._loop.close()

    async def _shut_down(self) -> None:
        await self._loop.shutdown_asyncgens()
        await self._loop.shutdown_default_executor()

    def _note_cancelled(self, task: Any) -> None:
        name = getattr(task.get_coro(), "__qualname__", "a coroutine")
        line = line_of_task(task, self._caller.is_async)
        self._caller.note(
            f"The task running {name:.200}(){f' at line {line}' if line else ''} was still pending when the "
            "script ended, and was cancelled. Await it to let it finish."
        )


def _task_awaiting(future: Any) -> Any:
    """The task of the script's own into which this future's error will be thrown, if that is sure."""
    for callback, _ in future._callbacks or ():
        if isinstance(task := getattr(callback, "__self__", None), asyncio.Task):
            return _task_awaiting(task) if type(task.get_coro()) is Call else task
        if getattr(callback, "func", None) is getattr(asyncio.tasks, "_release_waiter", False):
            return _task_awaiting(callback.args[0])  # This is how `wait_for` waits before Python 3.12.
    return None


def _creation_order(task: Any) -> tuple[int, str]:
    """asyncio numbers its tasks in their names. Sorting them keeps a run's output the same each time."""
    return len(task.get_name()), task.get_name()
