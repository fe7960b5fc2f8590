"""A batch whose lines are scripts."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from codemode.facade import CodeMode
from codemode.runtime.files.content import BadInput
from codemode.runtime.json_options import JsonOptions
from codemode.runtime.result import Failure
from codemode.runtime.result.ledger import BadLedger
from codemode.service.batch import settings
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

    def settings(self) -> settings.Settings:
        return settings.of_scripts(self.options)

    def open(self, workers: int) -> "_Pool":
        return _Pool(CodeMode(**self.options, workers=workers), has_tools=self.shares_state)


class _Task(JsonOptions):
    id: Any
    script: str
    inputs: dict[str, Any] | None = None
    plain: bool = False
    metadata: Any = None


class _Pool:
    def __init__(self, mode: CodeMode, has_tools: bool) -> None:
        self._mode, self._has_tools = mode, has_tools

    def is_ready(self) -> bool:
        return self._mode.isolation is not None  # This opens the pool, but starts only its smallest server.

    def close(self) -> None:
        self._mode.close()

    def run(self, line: Line, checkpoint: Callable[[str], None]) -> Outcome:
        try:
            task = _parse(line.data)
            labels = {"id": task.id} if task.metadata is None else {"id": task.id, "metadata": task.metadata}
            labels = encoding.plain(labels)
            if task.inputs:
                encoding.encode_inputs(task.inputs)
            options = task.run_options(self._mode.limits, only_named=True)
        except RecursionError:
            return BadLine(line.number, "it is nested too deeply")
        except ValueError as error:
            return BadLine(line.number, f"{error!s:.500}")
        options["inputs"], options["plain"] = task.inputs, task.plain
        if self._has_tools and not task.plain:
            options["resume"], options["checkpoint"] = line.ledger or None, checkpoint
        try:
            result = self._mode.run_sync(task.script, **options)
        except BadLedger as error:
            remedy = "To run it from its start, remove its file from the folder of ledgers beside the output"
            return BadLine(line.number, f"it was cut off, and cannot go on: {error!s:.300}. {remedy}")
        except BadInput as error:  # Whatever else it raises is no fault of the line.
            return BadLine(line.number, f"{error!s:.500}")
        if result.ok and (open_calls := [call for call in result.unused_calls if call.status == "unknown"]):
            message = (
                f"The batch was cut off during {open_calls[0]}, so this script's work may be incomplete."
            )
            result.status, result.value, result.error = "error", None, Failure("OutcomeUnknown", message)
        if result.is_large:
            return Finished(line.number, result.status, (labels, result))
        return Finished(line.number, result.status, json.dumps(labels | result.to_dict()).encode())


def _parse(data: bytes | None) -> _Task:
    try:
        return msgspec.convert(parse_line(data, _SHAPE), _Task)
    except msgspec.ValidationError as error:
        raise ValueError(f"{error!s:.200}; {_SHAPE}") from None
