"""What a failed run can teach the next script: how a tool is called, and what its results look like."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from codemode.runtime.endings.touched import tools_behind
from codemode.runtime.request import Request
from codemode.runtime.result import Call
from codemode.runtime.workers.protocol import Raised
from codemode.tools import shapes
from codemode.tools.catalogue import Catalogue
from codemode.tools.declarations import declare, type_text
from codemode.tools.tool import Tool

_MOST_CHARACTERS = 4000
_MOST_TOOLS = 3
_MOST_CALLS = 50  # of one tool, that are looked at
_MOST_BYTES = 2**20  # of one tool's results, that are decoded
_SAMPLE = 200
# These come of taking a value for what it is not.
_MISREADINGS = ("TypeError", "KeyError", "IndexError", "AttributeError", "ValueError", "JSONDecodeError")


def lessons(error: Raised, request: Request, calls: Sequence[Call], language: str) -> list[str]:
    """Notes for the result. They take at most a quarter of its text."""
    room = min(_MOST_CHARACTERS, request.limits.output_tokens or _MOST_CHARACTERS)
    catalogue = request.catalogue
    if misused := _misused(error, catalogue, calls):
        notes = [declare(tool, catalogue.spelling(tool), language) for tool in misused]
    else:
        notes = [] if error.from_tool else list(_shapes(error, request, calls, language))
    share = room // max(1, len(notes))
    return [note if len(note) <= share else f"{note[:share]}..." for note in notes if share >= _SAMPLE]


def _misused(error: Raised, catalogue: Catalogue, calls: Sequence[Call]) -> list[Tool]:
    """The tools whose failures ended the script, or that it was refused for calling wrongly."""
    told = error.traceback[-20_000:] + error.message[:2000]
    failed = (
        call for call in reversed(calls) if call.error and call.status != "denied" and not call.was_dropped
    )
    names = [call.tool for call in islice(failed, _MOST_CALLS) if call.error and call.error in told]
    if refusal := re.match(
        r"(.{1,300}?)\(\) has no parameter|.*Did you mean tools\.(\S+)\?$", error.message[:1000]
    ):
        names.append(refusal[1] or refusal[2])
    tools = filter(None, map(catalogue.get, dict.fromkeys(names)))
    return [tool for tool in tools if tool.parameters.names and not catalogue.hides(tool)][:_MOST_TOOLS]


def _shapes(error: Raised, request: Request, calls: Sequence[Call], language: str) -> Iterator[str]:
    recent = tuple(request.session.recent) if request.session else ()
    answered: dict[str, list[Call]] = {}
    for call in reversed([*(call for _, earlier in recent for call in earlier), *calls]):
        if call.status in ("ok", "replayed"):
            answered.setdefault(call.tool, []).append(call)
    if not answered or not error.line:
        return
    lines = [line for script, _ in recent for line in script.split("\n")] + request.script.split("\n")[
        : error.line
    ]
    names = [name for name in tools_behind(lines, request.catalogue) if name in answered]
    if not names and error.type in _MISREADINGS:  # The value may have come through a function's parameter.
        names = list(dict.fromkeys(call.tool for call in reversed(calls) if call.tool in answered))
    for name in names[:_MOST_TOOLS]:
        told: dict[str, str] = {}
        room = _MOST_BYTES
        for call in answered[name][:_MOST_CALLS]:
            if call.encoded_result is not None and (room := room - len(call.encoded_result)) >= 0:
                shape, text = _describe(call.result, language)
                told.setdefault(shape, f"{call} gave {shape}{text}")
        if told:
            yield "\n".join(islice(told.values(), _MOST_TOOLS))
        elif (tool := request.catalogue.get(name)) and tool.output_schema:
            declared = shapes.signature({}, tool.output_schema).returns
            yield f"{name} is declared to give {type_text(declared, language)}"


def _describe(value: Any, language: str) -> tuple[str, str]:
    """A result's shape. If it holds only text, also how that begins, since nothing else shows its form."""
    shape, subject = type_text(shapes.of_values([value]), language), "It"
    if isinstance(value, dict) and len(value) == 1:
        [(key, value)] = value.items()
        subject = f"Its {json.dumps(str(key), ensure_ascii=False)}"
    if not isinstance(value, str):
        return shape, ""
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(value), dict | list):
            return (
                f"{shape}. {subject} is JSON text for {type_text(shapes.of_values([parsed]), language)}",
                "",
            )
    start = json.dumps(value[:_SAMPLE], ensure_ascii=False).encode(errors="replace").decode()
    return shape, f". {subject} {'begins' if len(value) > _SAMPLE else 'is'} {start}"
