"""A batch whose lines are scripts."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from codemode.facade import CodeMode
from codemode.runtime.files.content import BadInput
from codemode.runtime.json_options import JsonOptions
from codemode.service.batch.lines import BadLine, Finished, Line, Outcome, parse_line
from codemode.tools import encoding

_SHAPE = (
    'a line is one JSON object with "id", "script", and perhaps inputs, files, stdin, plain, limits, metadata'
)
_CALLERS_CODE = ("tools", "mcp_servers", "approve", "before", "after")


@dataclass(frozen=True)
class Scripts:
    """The work of such a batch. `options` are `CodeMode`'s."""

    options: dict[str, Any]

    @property
    def shares_state(self) -> bool:
        return any(self.options.get(name) for name in _CALLERS_CODE)

    @property
    def runs_per_core(self) -> int:
        """Scripts that only compute get a core each, or they would time out. Others wait for tools."""
        return 2 if self.shares_state else 1

    def open(self, workers: int) -> "_Pool":
        return _Pool(CodeMode(**self.options, workers=workers))


class _Pool:
    def __init__(self, mode: CodeMode) -> None:
        self._mode = mode

    def is_ready(self) -> bool:
        return self._mode.isolation is not None  # this opens the pool, but starts only its smallest server

    def run(self, line: Line) -> Outcome:
        return run_line(self._mode, line)

    def close(self) -> None:
        self._mode.close()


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
    try:
        return msgspec.convert(parse_line(data, _SHAPE), _Task)
    except msgspec.ValidationError as error:
        raise ValueError(f"{error!s:.200}; {_SHAPE}") from None
