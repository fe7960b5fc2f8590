"""A result as text for a model: what the script gave, and after a failure all that a repair needs."""

import math
from collections import Counter
from itertools import groupby
from typing import Any

from codemode.runtime.result import Call, Result
from codemode.tools import encoding

BYTES_PER_TOKEN = 4
_LISTED_CALLS = 12
_LISTED_GROUPS = 20
_OUTCOMES = {
    "ok": "completed",
    "replayed": "completed earlier, and was not repeated",
    "denied": "was refused",
    "error": "failed",
}
_DROPPED = "was dropped, and never started"
_RUNNING = "was still running, so it may or may not have taken effect"
_OPEN = "failed, but may or may not have taken effect"


def render(result: Result) -> str:
    body, failure = body_of(result), _failure_of(result)
    if result.output_tokens is None:
        calls = _list_calls(result, math.inf)
    else:
        room = result.output_tokens * BYTES_PER_TOKEN
        calls = _list_calls(result, room // 2)
        room = max(0, room - len(calls.encode()))
        failure = _cut(failure, max(room // 2, room - len(body)), "")
        remedy = " last_output() gives it all to this session's next script." if result.in_session else ""
        body = _fit(body, max(0, room - len(failure.encode())), remedy or " Print or return less.")
    return "\n\n".join(filter(None, (body, failure, calls, *result.notes)))


def is_cut(result: Result) -> bool:
    return not result.text.startswith(body_of(result))


def body_of(result: Result) -> str:
    parts = [result.stdout.rstrip("\n")]
    if result.stderr:
        parts.append(f"[stderr]\n{result.stderr.rstrip()}")
    if result.value is not None:
        parts.append(f"[value]\n{show(result.value)}" if any(parts) else show(result.value))
    if result.images:
        parts.append(f"[{len(result.images)} image{'s' * (len(result.images) > 1)} attached]")
    if result.ok and not any(parts):
        parts += [f"{name} = {show(value)}" for name, value in result.assigned.items()]
        return "\n".join(parts[1:]) or "The script finished with no value and no output."
    return "\n".join(filter(None, parts))


def show(value: Any) -> str:
    if isinstance(value, str) and value.strip():
        return encoding.plain(value)  # type: ignore[no-any-return]
    return encoding.show(encoding.encode(value))


def report_of(result: Result) -> str:
    """What went wrong and what became of the calls, without the output and the value."""
    room = math.inf if result.output_tokens is None else result.output_tokens * BYTES_PER_TOKEN // 2
    return "\n\n".join(filter(None, (_failure_of(result), _list_calls(result, room))))


def _failure_of(result: Result) -> str:
    if not (error := result.error):
        return ""
    where = f" (line {error.line})" if error.line and not error.traceback else ""
    text = error.traceback or f"{error.type}{where}: {error.message}"
    advice = error.message.rpartition("\n")[2]
    return (text if advice in text else f"{text}\n{advice}").strip("\n")


def _list_calls(result: Result, room: float) -> str:
    """Accounts for each call that the reader must know of: by name while there is room, and then by count.

    After a failure that is every call. Else it is those whose fate the script's own ending does not imply.
    """
    unsettled = [call for call in result.calls if call.status == "unknown"]
    unsettled += [call for call in result.calls if call.was_dropped]
    settled = [
        call
        for call in result.calls
        if (result.error or call.status == "replayed") and call.status != "unknown" and not call.was_dropped
    ]
    calls = unsettled + settled[::-1]  # Those that matter most come first.
    if not calls:
        return ""
    lines, size = [], 0
    for call in calls[: len(unsettled) + _LISTED_CALLS]:
        reason = f": {call.error:.200}" if call.error and not call.was_dropped else ""
        lines.append(f"- {call} {_outcome_of(call)}{reason}")
        size += len(lines[-1].encode()) + 1
        if size > room:
            break
    while True:
        named = [line for _, line in sorted(zip((call.id for call in calls), lines, strict=False))]
        for groups in (_LISTED_GROUPS,) if lines else (_LISTED_GROUPS, 0):
            text = "\n".join(("Tool calls:", *_count_calls(calls[len(lines) :], groups), *named))
            if len(text.encode()) <= room or not groups:  # The totals are never left out.
                return text
        del lines[len(lines) * 7 // 8 :]


def _count_calls(calls: list[Call], groups: int) -> list[str]:
    """Counts by tool for the largest `groups`, and by outcome alone for the rest."""
    counts = Counter((call.tool, _outcome_of(call)) for call in calls).most_common()
    rest: Counter[str] = Counter()
    for (_, outcome), count in counts[groups:]:
        rest[outcome] += count
    lines = [f"- {tool:.100}, {count} more: {outcome}" for (tool, outcome), count in counts[:groups]]
    return lines + [f"- {count} more: {outcome}" for outcome, count in rest.items()]


def _outcome_of(call: Call) -> str:
    if call.status == "unknown":
        return _OPEN if call.error else _RUNNING
    return _DROPPED if call.was_dropped else _OUTCOMES[call.status]


def _fit(text: str, room: int, remedy: str) -> str:
    if len(text) <= room and len(text.encode()) <= room:
        return text
    folded = []
    for line, repeats in groupby(text.split("\n")):
        count = sum(1 for _ in repeats)
        note = f"[the line above came {count:,} times]"
        folded += [line, note] if (count - 1) * (len(line) + 1) > len(note) else [line] * count
    return _cut("\n".join(folded), room, remedy)


def _cut(text: str, room: int, remedy: str) -> str:
    """Its head and its tail in `room` bytes, with no character broken."""
    encoded = text.encode()
    if len(encoded) <= room:
        return text
    half = max(room - len(remedy) - 50, room // 2) // 2
    head, tail = (part.decode(errors="ignore") for part in (encoded[:half], encoded[len(encoded) - half :]))
    return f"{head}\n[{len(text) - len(head) - len(tail):,} characters were cut here.{remedy}]\n{tail}"
