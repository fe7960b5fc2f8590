"""A result as text for a model: what the script gave, and after a failure all that a repair needs."""

from collections import Counter
from itertools import groupby
from typing import Any

from codemode.runtime.result import Call, Result
from codemode.tools import encoding

BYTES_PER_TOKEN = 4
_LISTED_CALLS = 12
_OUTCOMES = {
    "ok": "completed",
    "replayed": "completed earlier, and was not repeated",
    "unknown": "was still running, so it may or may not have taken effect",
    "denied": "was refused",
    "error": "failed",
}


def render(result: Result) -> str:
    body, report = body_of(result), report_of(result)
    if result.output_tokens is not None:
        room = result.output_tokens * BYTES_PER_TOKEN
        report = _cut(report, max(room // 2, room - len(body)), "")
        remedy = " last_output() gives it all to this session's next script." if result.in_session else ""
        body = _fit(body, room - len(report.encode()), remedy or " Print or return less.")
    return "\n\n".join(filter(None, (body, report, *result.notes)))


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
    parts = []
    if error := result.error:
        where = f" (line {error.line})" if error.line and not error.traceback else ""
        parts.append(error.traceback or f"{error.type}{where}: {error.message}")
        advice = error.message.rpartition("\n")[2]
        if advice not in parts[0]:
            parts.append(advice)
    calls = result.calls if error else [call for call in result.calls if call.status == "unknown"]
    if calls:
        parts += ["", "Tool calls:", *_list_calls(calls)]
    return "\n".join(parts).strip("\n")


def _list_calls(calls: list[Call]) -> list[str]:
    # Calls of unknown outcome matter most, and then the latest.
    listed = sorted(calls, key=lambda call: call.status == "unknown")[-_LISTED_CALLS:]
    others = Counter((call.tool, call.status) for call in calls) - Counter((c.tool, c.status) for c in listed)
    lines = [
        f"- {tool:.100}, {count} more: {_OUTCOMES[status]}"
        for (tool, status), count in others.most_common(20)
    ]
    for call in sorted(listed, key=lambda call: call.id):
        lines.append(f"- {call} {_OUTCOMES[call.status]}" + (f": {call.error:.200}" if call.error else ""))
    return lines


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
