"""Describes what went wrong in a script, with its own lines and none of ours."""

from __future__ import annotations

import os

from .errors import ToolError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Frame = tuple[str, int, str]

_OURS = (os.path.dirname(__file__) + "/", os.path.dirname(os.__file__) + "/asyncio/", "<frozen importlib")
_MAX_MESSAGE = 20_000
_MAX_RELATED = 8
_EDGE_FRAMES = 10


class Slip(Exception):
    """A fault that no running line raised, such as a call that was never awaited."""

    def __init__(self, kind: str, message: str, filename: str, line: int | None) -> None:
        super().__init__(message)
        self.kind, self.filename, self.lineno = kind, filename, line


def describe(error: BaseException, sources: dict[str, str], current: str) -> dict[str, Any]:
    frames = _frames(error)
    own = [frame for frame in frames if frame[0] == current] or [
        frame for frame in frames if frame[0] in sources
    ]
    if not own and isinstance(error, BaseExceptionGroup):
        own = [frame for frame in _frames(error.exceptions[0]) if frame[0] == current]
    return {
        "type": _kind(error),
        "message": _message(error),
        "line": own[-1][1] if own else None,
        "traceback": "\n".join(_format(error, sources, set())),
        "from_tool": isinstance(error, ToolError),
    }


def _kind(error: BaseException) -> str:
    return error.kind if isinstance(error, Slip) else type(error).__name__


def _message(error: BaseException) -> str:
    try:
        message = str(error.msg if isinstance(error, SyntaxError) else error)
    except Exception:
        message = "<the exception could not be shown>"
    if len(message) > _MAX_MESSAGE:
        message = f"{message[:_MAX_MESSAGE]}... ({len(message) - _MAX_MESSAGE} more characters)"
    return message.encode(errors="backslashreplace").decode()


def _frames(error: BaseException) -> list[Frame]:
    frames: list[Frame] = []
    entry = error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        if not code.co_filename.startswith(_OURS):
            if frames and frames[-1][::2] == (code.co_filename, "<module>") and code.co_name == "<module>":
                frames.pop()  # the compiler's call to the part of the script that returns
            frames.append((code.co_filename, entry.tb_lineno or 0, code.co_name))
        entry = entry.tb_next
    if isinstance(error, (SyntaxError, Slip)) and type(error.lineno) is int:
        frames.append((str(error.filename), error.lineno, "<module>"))
    return frames


def _format(error: BaseException, sources: dict[str, str], seen: set[int]) -> list[str]:
    if id(error) in seen or len(seen) > _MAX_RELATED:
        return []
    seen.add(id(error))
    lines = []
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier and (told := _format(earlier, sources, seen)):
        link = "That caused this one:" if error.__cause__ else "While that was handled, this was raised:"
        lines += [*told, "", link, ""]

    frames = _frames(error)
    if frames:
        lines.append("Traceback (most recent call last):")
    for index, (filename, line, name) in enumerate(frames):
        if _EDGE_FRAMES <= index < len(frames) - _EDGE_FRAMES:
            if index == _EDGE_FRAMES:
                lines.append(f"  ... {len(frames) - 2 * _EDGE_FRAMES} more frames ...")
            continue
        lines.append(f'  File "{filename}", line {line}, in {name}')
        if filename in sources:
            lines += [f"    {text.strip()[:300]}" for text in sources[filename].split("\n")[line - 1 : line]]
    message = _message(error)
    lines.append(f"{_kind(error)}: {message}" if message else _kind(error))
    lines += [str(note)[:_MAX_MESSAGE] for note in getattr(error, "__notes__", [])[:_MAX_RELATED]]
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            lines += [f"  | {line}" for line in _format(member, sources, seen)]
    return [line.encode(errors="backslashreplace").decode() for line in lines]
