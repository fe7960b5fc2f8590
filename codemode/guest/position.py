"""Finds the line that a script is on, whether it is running or waiting."""

from __future__ import annotations

import sys

from .calls import running_loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container
    from typing import Any


def current_line(frame: Any, filename: str) -> int | None:
    """Looks in the main thread, then in the tasks that it runs, then in the threads that it may wait for."""
    frames = _stack(frame)
    if loop := running_loop():
        for task in sys.modules["asyncio"].all_tasks(loop):
            frames += _awaiting(task)
    for top in sys._current_frames().values():
        frames += _stack(top)
    return _first_line(frames, (filename,))


def line_of_task(task: Any, filenames: Container[str]) -> int | None:
    return _first_line(_awaiting(task), filenames)


def _first_line(frames: list[Any], filenames: Container[str]) -> int | None:
    return next((frame.f_lineno for frame in frames if frame.f_code.co_filename in filenames), None)


def _stack(frame: Any) -> list[Any]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _awaiting(task: Any) -> list[Any]:
    """The task's frames, innermost first."""
    frames, coroutine = [], task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    return frames[::-1]
