"""Tools that a client runs itself: a call goes out in the stream, and its answer comes back in a request."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import trio
from starlette.exceptions import HTTPException

from codemode import CodeMode, ModelTool, Tool
from codemode.service.http.messages import Answer, ClientTool
from codemode.tools import encoding
from codemode.tools.catalogue import Catalogue

Emit = Callable[[dict[str, Any]], None]


class ClientToolFailed(Exception):
    """The script sees a ToolError with this message."""


@dataclass
class _Waiting:
    answered: trio.Event = field(default_factory=trio.Event)
    answer: Answer = field(default_factory=Answer)


class ClientTools:
    def __init__(self, cm: CodeMode) -> None:
        self._cm = cm
        self._waiting: dict[str, _Waiting] = {}

    def build(self, declared: Iterable[ClientTool], emit: Emit) -> list[Tool]:
        """Raises ValueError for a tool that is broken, or that would take a spelling from another."""
        tools: dict[str, Tool] = {}
        for one in declared:
            handler = partial(self._call, one.name, emit)
            tool = Tool(
                one.name, one.description, one.input_schema, handler, one.output_schema, one.read_only
            )
            spellings = tool.name, Catalogue([tool]).spelling(tool).removeprefix("tools.")
            if tool.name == ModelTool.name or any(map(self._cm.catalogue.knows, spellings)):
                raise ValueError(f"the name {tool.name!r} is taken by the server's tools; choose another")
            if tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"two tools are named {tool.name!r}; rename one")
            if fault := tool.parameters.fault():
                raise ValueError(f"the input_schema of {tool.name!r} is broken: {fault:.500}")
        return list(tools.values())

    async def _call(self, name: str, emit: Emit, arguments: dict[str, Any]) -> Any:
        id = secrets.token_hex(24)  # only the run's own stream shows it, so no other client can answer
        waiting = self._waiting[id] = _Waiting()
        try:
            emit({"type": "tool_call", "id": id, "tool": name, "arguments": encoding.plain(arguments)})
            await waiting.answered.wait()
        finally:
            self._waiting.pop(id, None)
        if waiting.answer.error is not None:
            raise ClientToolFailed(waiting.answer.error)
        return waiting.answer.value

    def answer(self, id: str, answer: Answer) -> None:
        if answer.error is not None and answer.value is not None:
            raise HTTPException(400, "an answer has a `value` or an `error`, not both")
        if not (waiting := self._waiting.pop(id, None)):
            raise HTTPException(
                404, "no such call is waiting: it was answered, its run ended, or it is on another replica"
            )
        waiting.answer = answer
        waiting.answered.set()
