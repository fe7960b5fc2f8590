"""What a client hears while its script runs: progress, and the script's output as log messages."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, get_args

import anyio
from mcp import types
from mcp.server import ServerRequestContext

from codemode import CallProgress, CallStarted, Event, Output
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
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._output: dict[str, list[str]] = defaultdict(list)
        self._activity, self._count, self._reported_at = "", 0, anyio.current_time()

    def on_event(self, event: Event) -> None:
        if isinstance(event, Output):
            self._output[event.stream].append(event.text)
            self._wake()
        elif isinstance(event, CallStarted | CallProgress):
            if not self._activity:
                self._wake()
            self._activity = f"Calling {one_line(event.call.tool):.100}"
            if isinstance(event, CallProgress):  # Our own figure must grow, so the server's goes in the text.
                total = "" if event.total is None else f" of {event.total:g}"
                self._activity += f": {event.progress:g}{total} {one_line(event.message or ''):.200}".rstrip()

    @property
    def progress_due(self) -> float:
        if not self._activity:
            return self._reported_at + _HEARTBEAT
        return self._reported_at + (_PROGRESS_PAUSE if self._count else 0)

    async def send_progress(self, context: Context) -> None:
        if anyio.current_time() >= self.progress_due:
            message, self._activity = self._activity or "Running", ""
            self._count += 1
            self._reported_at = anyio.current_time()
            await context.session.report_progress(self._count, message=message)

    async def send_output(self, context: Context, streams: set[str]) -> None:
        output, self._output = self._output, defaultdict(list)
        for stream, texts in output.items():
            if stream in streams:
                params = types.LoggingMessageNotificationParams(
                    level=_LEVEL_OF[stream], logger=stream, data="".join(texts)
                )
                message = types.LoggingMessageNotification(params=params)
                await context.session.send_notification(message, context.request_id)
