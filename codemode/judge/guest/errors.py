"""Exceptions as they cross between processes, and as a grade tells of them."""

from __future__ import annotations

import sys
from typing import Any

SOLUTION = "<solution>"
"""The file name of the solution's code."""
_MOST_CHARACTERS = 1000
# Both sides have the exceptions of these modules. None of them ends or skips a test.
_SHARED = frozenset({
    "builtins", "binascii", "csv", "_csv", "dataclasses", "decimal", "graphlib", "io", "json.decoder",
    "queue", "_queue", "re", "statistics", "struct", "zlib",
})  # fmt: skip


class TaskFault(Exception):
    """Code of the task's own has failed in a way that no solution can have caused."""


def is_shared(kind: type) -> bool:
    return kind.__module__ in _SHARED and shared(kind.__module__, kind.__name__) is kind


def shared(module: str, name: str) -> type[Exception] | None:
    """The exception class that both sides know by this name, if it is an ordinary error."""
    if module not in _SHARED:
        return None
    __import__(module)
    kind = vars(sys.modules[module]).get(name)
    return kind if isinstance(kind, type) and issubclass(kind, Exception) else None


def mirror(name: str, bases: list[Any]) -> type[Exception]:
    """A class of ours, with no behaviour of the other side's, that stands for one of its exceptions."""
    ordinary = tuple(base for base in bases if isinstance(base, type) and issubclass(base, Exception))
    return type(name, ordinary or (Exception,), {"__str__": _text_of, "__module__": "solution"})


def _text_of(error: Exception) -> str:
    return str(vars(error).get("__text__", Exception.__str__(error)))


def rebuild(kind: type[Exception], args: tuple[Any, ...], text: str, attributes: dict[str, Any]) -> Exception:
    if not issubclass(kind, Exception):
        raise TypeError("an exception must be an ordinary error")
    try:
        error = kind(*args)
    except Exception:  # Its arguments are not those that it was made from.
        error = kind.__new__(kind, *args)
        error.args = args
    public = {name: value for name, value in attributes.items() if name[0] != "_" and not hasattr(kind, name)}
    vars(error).update(public, __text__=text)
    return error


def as_ordinary(error: Exception, may_stop: bool) -> Exception:
    """What to raise in place of an error that would quietly end a loop over `map`, or skip a test."""
    unittest = sys.modules.get("unittest")
    stops = isinstance(error, StopIteration | StopAsyncIteration) and not may_stop
    if stops or (unittest and isinstance(error, unittest.SkipTest)):
        return RuntimeError(f"the solution raised {type(error).__name__}")
    return error


def text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def last_line(error: BaseException, *files: str) -> tuple[str, int] | None:
    """The innermost place in one of `files` that `error` passed through."""
    place, traceback = None, error.__traceback__
    while traceback:
        if (file := traceback.tb_frame.f_code.co_filename) in files:
            place = file, traceback.tb_lineno
        traceback = traceback.tb_next
    return place


def describe(error: BaseException) -> str:
    """Its type and message, with the line of the solution that raised it."""
    said = f"{type(error).__name__}: {text(error)[:_MOST_CHARACTERS]}".removesuffix(": ")
    place = last_line(error, SOLUTION)
    return f"{said} (line {place[1]} of the solution)" if place else said
