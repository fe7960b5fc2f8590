"""Finds the line that a script is on, whether it is running or waiting."""

from __future__ import annotations

import sys

from .calls import running_loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def current_line(frame: Any, filename: str) -> int | None:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    if loop := running_loop():
        for task in sys.modules["asyncio"].all_tasks(loop):
            frames += reversed(_awaiting(task.get_coro()))
    return next((frame.f_lineno for frame in frames if frame.f_code.co_filename == filename), None)


def _awaiting(coroutine: Any) -> list[Any]:
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    return frames
