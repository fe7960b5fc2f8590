"""A run's events and result, sent as JSON lines."""

from collections import deque
from collections.abc import Awaitable, Callable
from itertools import chain
from typing import Any

import anyio
import anyio.lowlevel
import msgspec
from starlette.requests import ClientDisconnect
from starlette.types import Send

from codemode import CallEnded, CallProgress, Event, Output
from codemode.service.http.guard import as_refusal
from codemode.service.http.messages import JSON_LINES, describe
from codemode.service.http.resuming import Outcome
from codemode.tools import pieces
from codemode.tools.pieces import PIECE, Pieces

HEARTBEAT_SECONDS = 15
_LONG_QUEUE = 1000
_STREAM_HEADERS = [
    (b"content-type", JSON_LINES.encode()),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold calls back from the client that must answer them
]


class Stream:
    """A slow reader holds no worker: lines wait here, and become JSON only as they are written."""

    def __init__(self) -> None:
        self._queue: deque[Pieces] = deque()
        self._output: dict[str, bytearray] = {}
        """For each stream, the output in the queue that more can still be added to."""
        self._news = anyio.Event()
        self._has_begun = self._has_ended = False

    def emit(self, line: dict[str, Any]) -> None:
        """`line` is anything that `pieces.dump` takes."""
        self._output.clear()
        self._add(chain(pieces.dump(line), (b"\n",)))

    def _add(self, lines: Pieces) -> None:
        self._has_begun = True
        self._queue.append(lines)
        self._news.set()

    def on_event(self, event: Event) -> None:
        if isinstance(event, CallProgress):
            report = {"progress": event.progress, "total": event.total, "message": event.message}
            self.emit({"type": event.type, "call_id": event.call.id, **report})
        elif not isinstance(event, Output):
            call = event.call.outline()
            if not isinstance(event, CallEnded):
                del call["status"], call["error"]
            self.emit({"type": event.type, "call": call})
        elif len(self._queue) > _LONG_QUEUE and event.stream in self._output:
            self._output[event.stream] += event.text.encode()  # A line for each byte would cost too much.
        else:
            output = self._output[event.stream] = bytearray(event.text.encode())
            self._add(self._output_lines(event.stream, output))

    def _output_lines(self, stream: str, output: bytearray) -> Pieces:
        if self._output.get(stream) is output:
            del self._output[stream]
        for text in pieces.decode(pieces.cut(output)):
            yield msgspec.json.encode({"type": Output.type, "stream": stream, "text": text}) + b"\n"

    async def send(self, start: Callable[[], Awaitable[Outcome]], send: Send) -> None:
        refusal = None
        async with anyio.create_task_group() as writer:
            writer.start_soon(self._write_or_stop, send, writer.cancel_scope)
            try:
                result, extra = await start()
                self._end({"type": "result", "result": result.to_json(**extra)})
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

    async def _write_or_stop(self, send: Send, scope: anyio.CancelScope) -> None:
        try:
            await self._write(send)
        except ClientDisconnect:
            scope.cancel()

    async def _write(self, send: Send) -> None:
        await self._await_lines()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while True:
            body = self._take()
            is_last = self._has_ended and not self._queue
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})
            if is_last:
                return
            await self._await_lines()

    def _take(self) -> bytes:
        """About a piece of what waits."""
        taken = bytearray()
        while self._queue:
            for piece in self._queue[0]:
                taken += piece
                if len(taken) >= PIECE or not piece:
                    return bytes(taken)
            self._queue.popleft()
        return bytes(taken)

    async def _await_lines(self) -> None:
        if self._queue:
            await anyio.lowlevel.checkpoint()
            return
        self._news = anyio.Event()
        with anyio.move_on_after(HEARTBEAT_SECONDS):
            await self._news.wait()
        if not self._queue:
            self.emit({"type": "heartbeat"})
