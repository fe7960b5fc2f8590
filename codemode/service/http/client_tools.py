"""Tools that a client runs itself: a call goes out in the stream, and its answer comes back in a request."""

import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
import msgspec
from starlette.exceptions import HTTPException

from codemode import CodeMode, ModelTool, Tool
from codemode.service.http.client_schemas import Checker, make_sandbox
from codemode.service.http.messages import Answer, ClientTool, blaming_the_client
from codemode.tools import large_values
from codemode.tools.catalogue import Catalogue

# Tools are described and searched on the event loop.
_MAX_TOOL_BYTES = 2**17
_MAX_BYTES = 2**21

Emit = Callable[[dict[str, Any]], None]


class ClientToolFailed(Exception):
    """The script sees a ToolError with this message."""


@dataclass
class _Waiting:
    answered: anyio.Event = field(default_factory=anyio.Event)
    answer: Answer = field(default_factory=Answer)


class ClientTools:
    def __init__(self, cm: CodeMode) -> None:
        self._cm = cm
        self._sandbox: CodeMode | None = None
        self._waiting: dict[str, _Waiting] = {}

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()
            self._sandbox = None

    @asynccontextmanager
    async def adopt(self, declared: Sequence[ClientTool], emit: Emit) -> AsyncIterator[list[Tool]]:
        """Refuses the request for a tool that is broken, or that would take a spelling from another."""
        if not declared:
            yield []
            return
        own = self._cm.catalogue
        self._sandbox = self._sandbox or make_sandbox(self._cm)
        with self._sandbox.session() as session:
            checker, tools = Checker(session), dict[str, Tool]()
            with blaming_the_client():
                _check_size(declared)
                for one in declared:
                    tool = _build(one, partial(self._call, one.name, checker, emit), own)
                    if tools.setdefault(tool.name, tool) is not tool:
                        raise ValueError(f"two tools are named {tool.name!r}; rename one")
            schemas = {name: tool.input_schema for name, tool in tools.items()}
            for name, parameters in (await checker.compile(schemas)).items():
                tools[name].parameters = parameters
            yield list(tools.values())

    async def _call(self, name: str, checker: Checker, emit: Emit, given: dict[str, Any]) -> Any:
        arguments = large_values.plain_pieces(await checker.check(name, given))
        id = secrets.token_hex(24)  # only the run's own stream shows it, so no other client can answer
        waiting = self._waiting[id] = _Waiting()
        try:
            emit({"type": "tool_call", "id": id, "tool": name, "arguments": arguments})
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


def _build(one: ClientTool, handler: Callable[..., Any], own: Catalogue) -> Tool:
    tool = Tool(one.name, one.description, one.input_schema, handler, one.output_schema, one.read_only)
    spellings = tool.name, Catalogue([tool]).spelling(tool).removeprefix("tools.")
    if tool.name == ModelTool.name or any(map(own.knows, spellings)):
        raise ValueError(f"the name {tool.name!r} is taken by the server's tools; choose another")
    return tool


def _check_size(declared: Sequence[ClientTool]) -> None:
    sizes = [len(msgspec.json.encode(one)) for one in declared]
    if sum(sizes) > _MAX_BYTES or max(sizes, default=0) > _MAX_TOOL_BYTES:
        raise ValueError(
            "a tool is at most 128 KiB of JSON, and all together 2 MiB; declare fewer or smaller"
        )
