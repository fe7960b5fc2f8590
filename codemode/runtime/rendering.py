"""A result as text for a model: what the script gave, and after a failure all that a repair needs."""

import math
from collections import Counter
from collections.abc import Iterable
from copy import copy
from typing import Any

import msgspec

from codemode.runtime.result import PAST_LIMIT, Call, Result
from codemode.tools import encoding, pieces
from codemode.tools.elision import without_base64
from codemode.tools.large_values import Encoded
from codemode.tools.pieces import Bytes
from codemode.tools.shortening import shorten
from sandbox.limits import format_size

BYTES_PER_TOKEN = 4
_LISTED_CALLS = 12
_LISTED_GROUPS = 20
_COUNT_BYTES = 80  # for a heading, and the line that counts the files that are not named
_OUTCOMES = {
    "ok": "completed",
    "replayed": "completed earlier, and was not repeated",
    "denied": "was refused",
    "error": "failed",
    "pending": "is waiting for an answer, and has not been made",
}
_PAUSED = "The script is paused until the calls that wait are answered."
_DROPPED = "was dropped, and never started"
_UNREACHED = "waited for an answer, and was not made: the script did not come to it again"
_RUNNING = "was still running, so it may or may not have taken effect"
_OPEN = "failed, but may or may not have taken effect"


def render(result: Result) -> str:
    body, failure = without_base64(_body_of(result), result.images), _failure_of(result)
    if result.output_tokens is None:
        parts = [body.decode(errors="replace"), failure, _list_calls(result, math.inf)]
        parts.append(list_files(result))
    else:
        room = result.output_tokens * BYTES_PER_TOKEN
        calls = _list_calls(result, room // 2)
        files = list_files(result, room // 4)
        room = max(0, room - len(calls.encode()) - len(files.encode()) - len("".join(result.notes).encode()))
        failure = failure and shorten(bytearray(failure.encode()), max(room // 2, room - len(body)), "")
        remedy = " last_output() gives it all to this session's next script." if result.in_session else ""
        room = max(0, room - len(failure.encode()))
        parts = [shorten(body, room, remedy or " Print or return less."), failure, calls, files]
    return "\n\n".join(filter(None, (*parts, *result.notes)))


def is_cut(result: Result) -> bool:
    if result.output_tokens is None:
        return False
    return len(_body_of(result)) > result.output_tokens * BYTES_PER_TOKEN or not result.text.startswith(
        body_of(result)
    )


def body_of(result: Result) -> str:
    return _body_of(result).decode(errors="replace")


def _body_of(result: Result) -> bytearray:
    """The output and the value. It is built in one buffer, since each may be as large as a limit allows."""
    body = bytearray(_as_bytes(result.held("stdout")).rstrip(b"\n"))
    if stderr := result.held("stderr"):
        body += b"\n[stderr]\n" if body else b"[stderr]\n"
        body += _as_bytes(stderr).rstrip()
    if (value := result.held("value")) is not None:
        body += b"\n[value]\n" if body else b""
        for piece in show_in_pieces(value):
            body += piece
    if count := len(result.images):
        body += b"%b[%d image%b attached]" % (b"\n" if body else b"", count, b"s" * (count > 1))
    if result.ok and not body and (result.assigned or not result.files):
        lines = [f"{encoding.plain(name)} = {show(value)}" for name, value in result.assigned.items()]
        body += ("\n".join(lines) or "The script finished with no value and no output.").encode()
    return body


def _as_bytes(output: str | Bytes) -> Bytes:
    if not isinstance(output, str):
        return output
    encoded = bytearray()  # `encode` would set aside four bytes for each character.
    for start in range(0, len(output), pieces.PIECE):
        encoded += output[start : start + pieces.PIECE].encode()
    return encoded


def show(value: Any) -> str:
    """A string as it is, unless it is blank, and anything else as JSON."""
    if isinstance(value, str) and value.strip():
        return encoding.plain(value)  # type: ignore[no-any-return]
    return encoding.show(encoding.encode(value))


def show_in_pieces(value: Any) -> Iterable[Bytes]:
    """`show` in UTF-8, for a value that may be `Encoded`."""
    if not isinstance(value, Encoded):
        return (show(value).encode(),)
    is_text = value.data.startswith((b'"', b'{"$tag":"str"'))
    if is_text and not all(map(str.isspace, pieces.unquote(value.plain))):
        return map(str.encode, pieces.unquote(value.plain))
    return pieces.cut(msgspec.json.format(value.plain, indent=0))


def report_of(result: Result) -> str:
    """What went wrong and what became of the calls, without the output and the value."""
    return "\n\n".join(filter(None, (_failure_of(result), list_calls(result))))


def list_calls(result: Result) -> str:
    """What became of the calls, as `text` has it."""
    room = math.inf if result.output_tokens is None else result.output_tokens * BYTES_PER_TOKEN // 2
    return _list_calls(result, room)


def _failure_of(result: Result) -> str:
    if not (error := result.error):
        return _PAUSED if result.status == "paused" else ""
    where = f" (line {error.line})" if error.line and not error.traceback else ""
    text = error.traceback or f"{error.type}{where}: {error.message}"
    advice = error.message.rpartition("\n")[2]
    return (text if advice in text else f"{text}\n{advice}").strip("\n")


def list_files(result: Result, room: float = math.inf) -> str:
    """Names the files that reach the user and those that do not, while there is room, and then counts."""
    if not (result.files or result.files_left_out):
        return ""
    left_out = result.files_left_out
    kept = {name: why for name, why in left_out.items() if result.keeps_files and why.startswith(PAST_LIMIT)}
    sections = {
        "Files for the user:": {name: format_size(len(data)) for name, data in result.files.items()},
        "Not in this result, but the user can fetch them from the session:": kept,
        "Left out, so the user does not get them:": {
            name: why for name, why in left_out.items() if name not in kept
        },
    }
    lines = []
    for heading, files in sections.items():
        if files:
            lines.append(heading)
            left = room / sum(map(bool, sections.values()))
            for listed, (name, remark) in enumerate(files.items()):
                line = f"- {name if name.isprintable() else repr(name)} ({remark})"
                if (left := left - len(line.encode()) - 1) < _COUNT_BYTES:
                    lines.append(
                        f"- {len(files) - listed:,}{' more' * bool(listed)}, with no room to name them"
                    )
                    break
                lines.append(line)
    return "\n".join(lines)


def _list_calls(result: Result, room: float) -> str:
    """Accounts for each call that the reader must know of: by name while there is room, and then by count.

    After a failure that is every call. Else it is all but those that plainly completed, and those that
    failed if the script is known to have caught every error. A refusal is always named.
    """
    unsettled = [call for call in result.calls if call.status == "unknown"]
    unsettled += [call for call in result.calls if call.was_dropped]
    settled = [call for call in result.calls if call.status != "unknown" and not call.was_dropped]
    if result.ok:
        errors = sum(1 for call in result.calls if call.error and not call.was_dropped)
        implied = ("ok", "error") if errors <= result.errors_seen else ("ok",)
        settled = [call for call in settled if call.status not in implied]
        settled.sort(key=lambda call: (call.status == "denied", call.status == "error"))
    unsettled += _unreached(result)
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


def _unreached(result: Result) -> list[Call]:
    """If a resumed script missed a call that waited: that call, and the effects that it missed too."""
    if not any(call.status == "pending" for call in result.unused_calls):
        return []
    missed = [
        copy(call)
        for call in result.unused_calls
        if call.took_effect or call.status in ("pending", "unknown")
    ]
    for number, call in enumerate(missed, len(result.calls) + 1):
        call.id = number
        if call.status == "pending":
            call.status, call.error = "error", _UNREACHED
        elif call.took_effect:
            call.status = "replayed"
    return missed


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
    if call.error is _UNREACHED:
        return _UNREACHED
    return _DROPPED if call.was_dropped and call.status != "pending" else _OUTCOMES[call.status]
