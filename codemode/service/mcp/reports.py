"""What a client hears while its script runs: progress, and the script's output as log messages."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, get_args

import anyio
from mcp import types
from mcp.server import ServerRequestContext

from codemode import CallProgress, CallStarted, Event, Output, Result
from codemode.tools.declarations import one_line

Context = ServerRequestContext[Any]

_PROGRESS_PAUSE = 0.05
_HEARTBEAT = 5.0  # regular reports keep the client from timing a long run out
_LEVELS = get_args(types.LoggingLevel)
_LEVEL_OF: dict[str, types.LoggingLevel] = {"stdout": "info", "stderr": "warning"}


def streams_at(level: object) -> set[str]:
    """Those whose output a client gets, if it has asked for `level` and above."""
    wanted = _LEVELS[_LEVELS.index(level) :] if level in _LEVELS else ()
    return {stream for stream, its_level in _LEVEL_OF.items() if its_level in wanted}


class Reports:
    """Tells the client of the request in `context` of progress, and of output to `streams`."""

    def __init__(self, context: Context, streams: set[str], heard: dict[str, int]) -> None:
        """`heard` counts the characters of each stream that were sent. A replay prints them again."""
        self._context, self._streams, self._heard = context, streams, heard
        self._printed: dict[str, int] = defaultdict(int)
        self._output: dict[str, list[str]] = defaultdict(list)
        self._activity, self._count, self._reported_at = "", 0, anyio.current_time()
        self._news = anyio.Event()

    async def follow(self, start: Callable[..., Awaitable[Result]], **options: Any) -> Result:
        """Runs `start` with `options`, and reports to a client that has asked for it."""
        if not (self._streams or "progress_token" in (self._context.meta or {})):
            return await start(**options)
        self._printed.clear()
        outcome: list[Result | Exception] = []

        async def run() -> None:
            try:
                outcome.append(await start(on_event=self._on_event, **options))
            except Exception as error:  # A task group would wrap it.
                outcome.append(error)
            self._wake()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run)
            while not outcome:
                await self._send_progress()
                with anyio.CancelScope(deadline=self._progress_due):
                    await self._news.wait()
                self._news = anyio.Event()
                await self._send_output()
        await self._send_output()
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        if outcome[0].in_session:  # Its script goes on from where it was, and prints nothing twice.
            self._heard.clear()
        return outcome[0]

    def _wake(self) -> None:
        self._news.set()

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Output):
            stream, heard = event.stream, self._heard.get(event.stream, 0)
            if text := event.text[max(0, heard - self._printed[stream]) :]:
                self._heard[stream] = heard + len(text)
                self._output[stream].append(text)
                self._wake()
            self._printed[stream] += len(event.text)
        elif isinstance(event, CallStarted | CallProgress):
            if not self._activity:
                self._wake()
            self._activity = f"Calling {one_line(event.call.tool):.100}"
            if isinstance(event, CallProgress):  # Our own figure must grow, so the server's goes in the text.
                total = "" if event.total is None else f" of {event.total:g}"
                self._activity += f": {event.progress:g}{total} {one_line(event.message or ''):.200}".rstrip()

    @property
    def _progress_due(self) -> float:
        if not self._activity:
            return self._reported_at + _HEARTBEAT
        return self._reported_at + (_PROGRESS_PAUSE if self._count else 0)

    async def _send_progress(self) -> None:
        if anyio.current_time() >= self._progress_due:
            message, self._activity = self._activity or "Running", ""
            self._count += 1
            self._reported_at = anyio.current_time()
            await self._context.session.report_progress(self._count, message=message)

    async def _send_output(self) -> None:
        output, self._output = self._output, defaultdict(list)
        for stream, texts in output.items():
            if stream in self._streams:
                params = types.LoggingMessageNotificationParams(
                    level=_LEVEL_OF[stream], logger=stream, data="".join(texts)
                )
                message = types.LoggingMessageNotification(params=params)
                await self._context.session.send_notification(message, self._context.request_id)
