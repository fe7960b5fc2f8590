"""The words in which a call is put to a person. They show all of it, and only as text."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from codemode.tools.gate import Refused

MOST_CHARACTERS = 20_000

# Unicode's default-ignorable characters that Python counts as printable, and the blank ones.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U0001d159\U000e0100-\U000e01ef]"
)
_LONG_GAP = re.compile(" {17,}")  # more than code is usually indented by
# What Markdown or HTML would act on: marks, escapes, underscores outside words, emoji codes, and gaps.
_MARKUP = re.compile(r"[`*\[<&~$|]|\\\W|\\_|(?<![^\W_])_|_(?![^\W_])|:[\w+-]+:|://|  ")


def approval_text(tool: str, arguments: Mapping[Any, Any]) -> str:
    """Reads the same as plain text and as Markdown. Refuses a call that is too long to be read."""
    lines, room = [f"A script wants to call {_inert(_name(tool))}"], MOST_CHARACTERS
    for name, value in arguments.items():
        line = f"{_name(name)}: "
        room -= len(line)
        for piece in _pieces(value):
            line += piece
            if (room := room - len(piece)) < 0:
                raise Refused(
                    f"the call to {tool} was not put to the user, who must see all that they approve: its "
                    f"arguments take more than {MOST_CHARACTERS:,} characters to show. Make smaller calls"
                )
        lines.append(_inert(line))
    return "\n".join(lines)


def _name(name: Any) -> str:
    is_plain = isinstance(name, str) and re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII)
    return name if is_plain else "".join(_pieces(name))


def _pieces(value: Any) -> Iterator[str]:
    """`value` as JSON where it is that, in pieces, so that a huge one need not be written out."""
    if isinstance(value, dict | list | tuple):
        is_object = isinstance(value, dict)
        yield "{" if is_object else "["
        for number, item in enumerate(value):
            yield ", " if number else ""
            yield from _pieces(item)
            if isinstance(value, dict):
                yield ": "
                yield from _pieces(value[item])
        yield "}" if is_object else "]"
    elif isinstance(value, str):
        yield _string(value)
    elif isinstance(value, bytes):
        yield repr(value[: MOST_CHARACTERS + 1]).replace("  ", r" \x20")
    elif isinstance(value, int) and value.bit_length() > 10_000:  # Python would not write it in decimal
        yield hex(value)
    else:
        yield json.dumps(value)


def _string(text: str) -> str:
    """Each quote within the string is escaped, so the note on a gap cannot be forged."""
    if len(text) - text.count(" ") > MOST_CHARACTERS:  # it will be refused
        return text
    quoted = _LONG_GAP.sub(
        lambda gap: f'" + {len(gap[0]):,} spaces + "', json.dumps(text, ensure_ascii=False)
    )
    if len(quoted) > MOST_CHARACTERS:
        return quoted
    return "".join(
        char if char.isprintable() and not _BLANK.match(char) else json.dumps(char)[1:-1] for char in quoted
    )


def _inert(line: str) -> str:
    """A code span rather than a block, since viewers wrap a span and let a block run off the screen."""
    if not _MARKUP.search(line):
        return line
    ticks = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{ticks}{line}{ticks}"
