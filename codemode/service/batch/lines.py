"""What a line in and a line out hold."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from codemode.tools import pieces
from sandbox import lookalike_hint

if TYPE_CHECKING:
    from codemode.runtime.result import Result

MAX_LINE_BYTES = 64 * 2**20
_BEYOND_ASCII = re.compile(r"[^\0-~]+")


class Line(NamedTuple):
    number: int
    data: bytes | None
    """None if it is too long to read."""
    ledger: str = ""
    """What it did before it was cut off, if it has been."""


class Finished(NamedTuple):
    number: int
    status: str
    record: bytes | tuple[dict[str, Any], "Result"]
    """Its JSON, or where that could be many times larger, the labels and the result to make it from."""

    def members(self) -> Iterator[bytes]:
        """The record without its opening brace. It is ASCII, so no reader can find a line break inside it."""
        if isinstance(self.record, bytes):
            yield self.record[1:]
            return
        labels, result = self.record
        yield json.dumps(labels)[1:-1].encode() + b", "
        for place, text in enumerate(pieces.decode(result.to_json())):
            yield _BEYOND_ASCII.sub(
                lambda found: json.dumps(found[0])[1:-1], text if place else text[1:]
            ).encode()


class BadLine(NamedTuple):
    number: int
    problem: str


class Checkpoint(NamedTuple):
    """The next piece of a line's ledger."""

    number: int
    text: str


Outcome = Finished | BadLine
Report = Outcome | Checkpoint


def parse_line(data: bytes | None, shape: str) -> Any:
    """Its JSON. Raises ValueError, which may end with `shape`: what a line should be."""
    if data is None:
        raise ValueError(f"a line is at most {MAX_LINE_BYTES // 2**20} MiB; put less data in it")
    try:
        # The standard parser reads all that Python writes, such as NaN.
        return json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("this is not UTF-8 text; save the file as UTF-8, uncompressed") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON at column {error.colno} ({error.msg}){_remedy(error, shape)}"
        ) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _remedy(error: json.JSONDecodeError, shape: str) -> str:
    if error.doc.endswith("\r", 0, error.pos):
        return "; a carriage return alone ends no line, so save the file with LF or CRLF"
    if error.doc == "[":
        return "; this looks like a JSON array, which `jq -c '.[]'` turns into one object a line"
    return lookalike_hint(error, error.doc) or f"; {shape}"
