"""A run's events and result, sent as JSON lines."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import trio
from starlette.types import Send

from codemode import CallEnded, Event, Output, Result
from codemode.service.http.guard import as_refusal
from codemode.service.http.messages import JSON_LINES, describe

HEARTBEAT_SECONDS = 15
_STREAM_HEADERS = [
    (b"content-type", JSON_LINES.encode()),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold calls back from the client that must answer them
]


class Stream:
    """A slow reader holds no worker: lines wait here, and the run's own limits bound them."""

    def __init__(self) -> None:
        self._lines = bytearray()
        self._news = trio.Event()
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

    async def send(self, start: Callable[[], Awaitable[Result]], send: Send) -> None:
        refusal = None
        async with trio.open_nursery() as writer:
            writer.start_soon(self._write, send)
            try:
                self._end({"type": "result", "result": (await start()).to_dict()})
            except Exception as error:
                if self._has_begun:
                    self._end({"type": "error", **describe(as_refusal(error))})
                else:  # it can still have a status of its own
                    refusal = error
                    writer.cancel_scope.cancel()
        if refusal:
            raise refusal

    def _end(self, line: dict[str, Any]) -> None:
        self.emit(line)
        self._has_ended = True

    async def _write(self, send: Send) -> None:
        await self._await_lines()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while True:
            lines, self._lines, self._news = bytes(self._lines), bytearray(), trio.Event()
            is_last = self._has_ended
            await send({"type": "http.response.body", "body": lines, "more_body": not is_last})
            if is_last:
                return
            await self._await_lines()

    async def _await_lines(self) -> None:
        with trio.move_on_after(HEARTBEAT_SECONDS):
            await self._news.wait()
        if not self._lines:
            self.emit({"type": "heartbeat"})
