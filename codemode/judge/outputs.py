"""Compares what a program printed with what it should have, token by token."""

import re

from codemode.judge.guest.matching import is_close
from codemode.judge.task import Task

_NUMBER = re.compile(rb"[-+]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?+\d++)?+")
_SPACES = re.compile(rb"(\s+)")


def difference(expected: bytes, got: bytes, task: Task) -> str | None:
    """The first difference that counts, in words."""
    if expected == got:
        return None
    # Splitting stops where the expected output does, so a flood of tokens costs the host no memory.
    if task.exact_spacing:
        wanted = _SPACES.split(expected)
        found = _SPACES.split(got, len(wanted))
    else:
        wanted = expected.split()
        found = got.split(None, len(wanted))
    if wanted == found:
        return None
    for place, (ours, theirs) in enumerate(zip(wanted, found, strict=False)):
        if ours != theirs and not _is_near(ours, theirs, task):
            number = place // 2 + 1 if task.exact_spacing else place + 1
            return f"at token {number}, expected {_quoted(ours)} but got {_quoted(theirs)}"
    if len(found) < len(wanted):
        return f"the output ends where {_quoted(wanted[len(found)])} was expected"
    if len(found) > len(wanted):
        return f"the output goes on past its expected end, with {_quoted(found[len(wanted)])}"
    return None


def _is_near(expected: bytes, got: bytes, task: Task) -> bool:
    if task.tolerance is not None and _NUMBER.fullmatch(expected) and _NUMBER.fullmatch(got):
        return is_close(float(expected), float(got), task.tolerance)
    return task.ignore_case and expected.lower() == got.lower()


def _quoted(token: bytes) -> str:
    return repr(token[:60].decode(errors="replace")) + "..." * (len(token) > 60)
