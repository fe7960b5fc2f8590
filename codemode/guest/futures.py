"""Tool calls on an asyncio event loop. Imported only where scripts use asyncio."""

from __future__ import annotations

import asyncio

from .calls import Call
from .errors import as_exception

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any

    from .reader import Message


class CallFuture(asyncio.Future):  # type: ignore[type-arg]
    """A call that has been sent. It stands in for the task that would only wait on it, at half the cost."""

    _name = "tool call"

    def start(self, call: Call, loop: Any, flush: bool) -> CallFuture:
        caller = self._caller = call.caller
        bridge = caller.bridge
        if getattr(loop, "_bridge", None) is not bridge:
            loop._bridge, loop._flush_due = bridge, False
            loop.add_reader(bridge.fd, bridge.receive)
        self._number = 0
        self._number = bridge.request(call.message, self._deliver, flush)
        if self._number in bridge.waiting:
            caller.scheduled.add(self._number)
        if not flush and not loop._flush_due:
            loop._flush_due = True
            loop.call_soon(_flush, loop)
        return self

    def _deliver(self, reply: Message) -> None:
        self._caller.scheduled.discard(reply["id"])
        loop = self.get_loop()
        if loop is asyncio._get_running_loop():
            self._settle(reply)
        elif not loop.is_closed():
            loop.call_soon_threadsafe(self._settle, reply)

    def _settle(self, reply: Message) -> None:
        if self.done():
            return
        if "error" in reply:
            self.set_exception(as_exception(reply["error"]))
        else:
            self.set_result(reply["value"])

    def cancel(self, msg: Any = None) -> bool:
        if self._number in self._caller.scheduled:
            self._caller.scheduled.discard(self._number)
            self._caller.bridge.cancel(self._number)
        return super().cancel(msg)

    def get_name(self) -> str:
        return self._name

    def set_name(self, name: object) -> None:
        self._name = str(name)


def _flush(loop: Any) -> None:
    loop._flush_due = False
    loop._bridge.send()


def await_reply(call: Call, loop: Any) -> Generator[Any, Any, Any]:
    is_alone = not (getattr(loop, "_ready", True) or getattr(loop, "_scheduled", True))
    future = CallFuture(loop=loop).start(call, loop, flush=is_alone)
    if is_alone:  # nothing else could run meanwhile, so a quick reply need not go round the loop
        call.caller.bridge.receive(0, future.done, spin=True)
    return (yield from future)


_create_task = asyncio.BaseEventLoop.create_task


def _create_task_or_send(loop: Any, coroutine: Any, **options: Any) -> Any:
    if type(coroutine) is not Call:
        return _create_task(loop, coroutine, **options)
    coroutine.claim()
    future = CallFuture(loop=loop).start(coroutine, loop, flush=False)
    if options.get("name"):
        future.set_name(options["name"])
    return future


asyncio.BaseEventLoop.create_task = _create_task_or_send  # type: ignore[method-assign, assignment]
