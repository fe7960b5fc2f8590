"""FastMCP: a sandbox provider for its CodeMode transform."""

# ruff: noqa: E402
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from codemode.facade import CodeMode
from codemode.integrations.errors import built_in_kind
from codemode.model_tool.content import content_of, remarks_on
from codemode.tools import encoding
from codemode.tools.arguments import Arguments
from codemode.tools.extras import require
from codemode.tools.tool import Tool

require("fastmcp", extra="fastmcp")

from fastmcp.exceptions import ToolError
from fastmcp.server.dependencies import get_context
from fastmcp.utilities.types import Image

_PLAIN_CALL = "tools"
# A run of its own, so that the script keeps its line numbers. The class has `async`, so calls are awaited.
_SET_UP = """
class _Tools:
    def __init__(self, call):
        self.__call = call

    def __getitem__(self, name):
        async def call(**arguments):
            return await self.__call(name, arguments)
        return call

    __getattr__ = __getitem__

_host = __import__("builtins").tools
globals().update({name: _host[name] for name in _names})
if "tools" in _names:
    tools = _Tools(_host["tools"])
"""


class CodeModeSandbox:
    """Runs each script in a fresh worker. `mode` sets the policy, packages and limits."""

    def __init__(self, mode: CodeMode | None = None) -> None:
        self._mode = mode or CodeMode()
        if self._mode.gate.deny or self._mode.gate.ask:
            raise ValueError(
                "deny and ask patterns cannot name FastMCP's tools, which scripts reach through call_tool. "
                "Guard them with the server's own visibility rules or middleware"
            )

    async def run(
        self,
        code: str,
        *,
        inputs: dict[str, Any] | None = None,
        external_functions: dict[str, Callable[..., Any]] | None = None,
    ) -> Any:
        functions = dict(external_functions or {})
        if call_tool := functions.get("call_tool"):
            functions.setdefault(_PLAIN_CALL, partial(_call_plainly, call_tool))
        tools = [_tool(name, function) for name, function in functions.items()]
        async with self._mode.session() as session:
            result = await session.run(_SET_UP, inputs={"_names": list(functions)}, tools=tools)
            if result.ok:
                result = await session.run(code, inputs=inputs, tools=tools)
        result.in_session = False  # the model gets no next run in it
        if not result.ok:
            raise ToolError(result.text)
        if result.images:
            text, shown = content_of(result)
            return [text, *(Image(data=one.data, format=one.mime_type.partition("/")[2]) for one in shown)]
        if remarks_on(result) or (result.value is None and result.stdout):
            return result.text
        return encoding.plain(result.value)


def _tool(name: str, function: Callable[..., Any]) -> Tool:
    parameters = inspect.signature(function).parameters.values()
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    schema = {
        "properties": {one.name: {} for one in named},
        "required": [one.name for one in named if one.default is one.empty],
        "additionalProperties": any(one.kind is one.VAR_KEYWORD for one in parameters),
    }

    async def awaited(arguments: Arguments) -> Any:
        try:
            return await function(**arguments)
        except ToolError as error:
            raise _as_first_raised(error) from error

    is_async = inspect.iscoroutinefunction(function)
    return Tool(name, "", schema, awaited if is_async else lambda arguments: function(**arguments))


def _as_first_raised(error: ToolError) -> BaseException:
    """So that `except ValueError` works in a script, unless the server hides its errors' details."""
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
    is_shown = str(cause) and str(cause) in str(error)
    return built_in_kind(cause if is_shown else error)(str(error))


async def _call_plainly(call_tool: Callable[..., Any], name: str, arguments: Arguments) -> Any:
    """For `tools.name(...)`, which gives the tool's own value where `call_tool` gives {"result": value}."""
    value = await call_tool(name, arguments)
    tool = await get_context().fastmcp.get_tool(name)
    return value["result"] if tool and (tool.output_schema or {}).get("x-fastmcp-wrap-result") else value
