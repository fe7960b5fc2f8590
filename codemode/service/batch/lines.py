"""What a line in and a line out hold."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from codemode.facade import CodeMode
from codemode.runtime.files.content import BadInput
from codemode.runtime.json_options import JsonOptions
from codemode.runtime.result import Result
from codemode.tools import encoding, pieces
from sandbox import lookalike_hint

MAX_LINE_BYTES = 64 * 2**20
_BEYOND_ASCII = re.compile(r"[^\0-~]+")
_SHAPE = (
    'a line is one JSON object with "id", "script", and perhaps inputs, files, stdin, plain, limits, metadata'
)


class Line(NamedTuple):
    number: int
    data: bytes | None
    """None if it is too long to read."""


class Finished(NamedTuple):
    number: int
    status: str
    record: bytes | tuple[dict[str, Any], Result]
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


Outcome = Finished | BadLine


class _Task(JsonOptions):
    id: Any
    script: str
    inputs: dict[str, Any] | None = None
    metadata: Any = None


def run_line(mode: CodeMode, line: Line) -> Outcome:
    try:
        task = _parse(line.data)
        labels = {"id": task.id} if task.metadata is None else {"id": task.id, "metadata": task.metadata}
        labels = encoding.plain(labels)
        if task.inputs:
            encoding.encode_inputs(task.inputs)
        options = task.run_options(mode.limits, only_named=True)
    except RecursionError:
        return BadLine(line.number, "it is nested too deeply")
    except ValueError as error:
        return BadLine(line.number, f"{error!s:.500}")
    options["inputs"] = task.inputs
    try:
        result = mode.run_sync(task.script, **options)
    except BadInput as error:  # Whatever else it raises is no fault of the line.
        return BadLine(line.number, f"{error!s:.500}")
    if result.is_large:
        return Finished(line.number, result.status, (labels, result))
    return Finished(line.number, result.status, json.dumps(labels | result.to_dict()).encode())


def _parse(data: bytes | None) -> _Task:
    if data is None:
        raise ValueError(f"a line is at most {MAX_LINE_BYTES // 2**20} MiB; let a tool hand over the data")
    try:
        # The standard parser reads all that Python writes, such as NaN.
        return msgspec.convert(json.loads(data.decode("utf-8-sig")), _Task)
    except UnicodeDecodeError:
        raise ValueError("this is not UTF-8 text; save the file as UTF-8, uncompressed") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON at column {error.colno} ({error.msg}){_remedy(error)}") from None
    except msgspec.ValidationError as error:
        raise ValueError(f"{error!s:.200}; {_SHAPE}") from None


def _remedy(error: json.JSONDecodeError) -> str:
    if error.doc.endswith("\r", 0, error.pos):
        return "; a carriage return alone ends no line, so save the file with LF or CRLF"
    if error.doc == "[":
        return "; this looks like a JSON array, which `jq -c '.[]'` turns into one object a line"
    return lookalike_hint(error, error.doc) or f"; {_SHAPE}"
