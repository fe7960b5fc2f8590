"""Replies to a request for a run, whole or as a stream. The run is cancelled if the client goes away."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import msgspec
from starlette.types import Receive, Scope, Send

from codemode import CallEnded, Event, Output, Result
from codemode.service.http.guard import ClientGone, as_refusal
from codemode.service.http.messages import JSON_LINES, describe, reply

HEARTBEAT_SECONDS = 15
_STREAM_HEADERS = [
    (b"content-type", JSON_LINES.encode()),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold calls back from the client that must answer them
]
Start = Callable[[], Awaitable[Result]]


async def send_whole(start: Start, scope: Scope, receive: Receive, send: Send) -> None:
    outcome = await _while_connected(start, receive)
    if isinstance(outcome, Exception):
        raise outcome
    await reply(outcome.to_dict())(scope, receive, send)


async def _while_connected(start: Start, receive: Receive) -> Result | Exception:
    outcome: Result | Exception = ClientGone()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
        try:
            outcome = await start()
        except Exception as error:
            outcome = error
        tasks.cancel_scope.cancel()
    return outcome


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    await receive()  # the body has been read, so there is nothing else to hear
    scope.cancel()


class Stream:
    """A slow reader holds no worker: lines wait here, and the run's own limits bound them."""

    def __init__(self) -> None:
        self._lines = bytearray()
        self._news = anyio.Event()
        self._has_begun = self._has_ended = False

    def emit(self, line: dict[str, Any]) -> None:
        self._has_begun = True
        self._lines += msgspec.json.encode(line) + b"\n"
        self._news.set()

    def on_event(self, event: Event) -> None:
        if isinstance(event, Output):
            return self.emit({"type": event.type, "stream": event.stream, "text": event.text})
        call = event.call.to_dict()
        if not isinstance(event, CallEnded):
            del call["status"], call["error"]
        return self.emit({"type": event.type, "call": call})

    async def send(self, start: Start, receive: Receive, send: Send) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._write, send)
            outcome = await _while_connected(start, receive)
            # Until the first line is out, a refusal can still have a status of its own.
            if isinstance(outcome, ClientGone) or (isinstance(outcome, Exception) and not self._has_begun):
                tasks.cancel_scope.cancel()
            elif isinstance(outcome, Exception):
                self._end({"type": "error", **describe(as_refusal(outcome))})
            else:
                self._end({"type": "result", "result": outcome.to_dict()})
        if isinstance(outcome, Exception) and not self._has_ended:
            raise outcome

    def _end(self, line: dict[str, Any]) -> None:
        self.emit(line)
        self._has_ended = True

    async def _write(self, send: Send) -> None:
        await self._await_lines()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while True:
            lines, self._lines, self._news = bytes(self._lines), bytearray(), anyio.Event()
            is_last = self._has_ended
            await send({"type": "http.response.body", "body": lines, "more_body": not is_last})
            if is_last:
                return
            await self._await_lines()

    async def _await_lines(self) -> None:
        with anyio.move_on_after(HEARTBEAT_SECONDS):
            await self._news.wait()
        if not self._lines:
            self.emit({"type": "heartbeat"})
