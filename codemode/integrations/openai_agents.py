"""The OpenAI Agents SDK: an agent's function tools behind one tool that runs a script."""

# ruff: noqa: E402
import copy
import inspect
import json
from base64 import b64encode
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NoReturn
from uuid import uuid4
from weakref import WeakKeyDictionary

import msgspec

from codemode.facade import CodeMode
from codemode.integrations.scripts import Files, Scripts, Turn
from codemode.integrations.specs import Spec
from codemode.model_tool import ModelTool
from codemode.model_tool.content import content_of
from codemode.runtime.result import Result
from codemode.tools.arguments import Arguments
from codemode.tools.extras import require
from codemode.tools.functions import return_schema
from codemode.tools.gate import Refused
from codemode.tools.images import Image
from codemode.tools.tool import OutcomeUnknown

require("agents", extra="openai-agents")

import agents
from agents import FunctionTool, ToolOutputImage, ToolOutputText, UserError
from agents.tool import (
    default_tool_timeout_error_message,
    get_function_tool_origin,
    invoke_function_tool,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

__all__ = ["codemode_tools"]

Context = ToolContext[Any]


class _Input(msgspec.Struct, forbid_unknown_fields=True):
    script: str
    resume: str | None = None


def codemode_tools(
    tools: Iterable[agents.Tool],
    mode: CodeMode | None = None,
    *,
    sessions: Callable[[Context], Hashable] | None = None,
    files: Callable[[Context], Files] | None = None,
    on_event: Callable[[Context, dict[str, Any]], object] | None = None,
) -> list[agents.Tool]:
    """An agent's `tools`: one that runs a script, and after it those that only a direct call suits.

    `mode` sets the policy, packages and limits. The rest are functions of the script's `ToolContext`.
    `sessions` names its conversation, within which variables and files last. `files` returns the files that
    it is to find in its folder. `on_event` is told of its calls and output too, and may be async.
    """
    if not (sessions is None or callable(sessions)):
        raise TypeError("sessions must be a function that names the conversation, given the ToolContext")
    owner = mode or CodeMode()
    scripts = Scripts(owner, sessions is not None, (agents.AgentsException,))
    others = [tool for tool in tools if tool.name != ModelTool.name]  # A script must not start scripts.
    inner = {t.name: _Inner(t) for t in others if isinstance(t, FunctionTool) and _suits_scripts(t)}
    direct = [tool for tool in others if tool.name not in inner or inner[tool.name].original is not tool]
    for tool in direct:
        if owner.gate.names(tool.name):
            raise ValueError(f"{tool.name} stays a direct tool, so no deny or ask pattern can guard it")
    specs = [one.spec for one in inner.values()]
    written: WeakKeyDictionary[Context, dict[str, bytes]] = WeakKeyDictionary()

    async def run(context: Context, arguments: str) -> Any:
        try:
            given = msgspec.json.decode(arguments, type=_Input)
        except msgspec.DecodeError as error:
            return scripts.refusal(f'The arguments must be {{"script": "..."}}. {error}.').text
        turn = Turn(given.script, specs, given.resume, files=files(context) if files else None)
        if sessions:
            turn.conversation = sessions(context)
            if turn.conversation is None:
                raise UserError("`sessions` returned None; it must name the conversation")
        turn.step = context.tool_call_id
        turn.report = partial(on_event, context) if on_event else None
        result = await scripts.run(turn, lambda name, values: inner[name].call(context, values))
        if result.pending:
            name = result.pending[0].tool
            raise UserError(f"a script cannot pause at {name} in this SDK; give that tool needs_approval")
        written[context] = result.files
        return _output(result)

    def files_of(call: agents.FunctionToolCustomDataContext) -> dict[str, Any] | None:
        made = written.pop(call.tool_context, None)
        return {"files": {name: b64encode(data).decode() for name, data in made.items()}} if made else None

    definition = ModelTool.name, scripts.describe(specs), scripts.input_schema
    return [FunctionTool(*definition, run, strict_json_schema=False, custom_data_extractor=files_of), *direct]


class _Inner:
    """Makes calls to one tool as the runner would, with its validation, guardrails, timeout and hooks."""

    def __init__(self, tool: FunctionTool) -> None:
        self.original = tool
        # The SDK returns a failure as text, which a script would take for the result.
        self._raising = set_function_tool_failure_error_function(copy.copy(tool), self._fail)
        self._raising.timeout_error_function = self._time_out
        schema = tool.params_json_schema
        self._nones: Arguments = {}
        if tool.strict_json_schema:  # It lists every parameter as required, and drops a default of None.
            fields = schema.get("properties", {})
            self._nones = {n: None for n, field in fields.items() if _is_nullable(field)}
            required = [n for n, field in fields.items() if n not in self._nones and "default" not in field]
            schema = {**schema, "required": required}
        function = getattr(tool, "__wrapped__", None)
        returns = tool.output_json_schema or (return_schema(function) if function else None)
        returns = None if "ToolOutput" in json.dumps(returns) else returns  # `_for_script` changes those.
        self.spec = Spec(tool.name, tool.description, schema, returns, takes_json_only=True)

    async def call(self, outer: Context, arguments: Arguments) -> Any:
        tool, text = self.original, json.dumps(self._nones | arguments)
        call_id = f"{outer.tool_call_id}-{uuid4().hex[:8]}"
        context = ToolContext.from_agent_context(outer, call_id, tool_name=tool.name, tool_arguments=text)
        agent: Any = outer.agent
        hooks, config = getattr(agent, "hooks", None), outer.run_config
        with agents.function_span(tool.name) as span:
            for before in tool.tool_input_guardrails or ():
                verdict = await before.run(agents.ToolInputGuardrailData(context, agent))
                if verdict.behavior["type"] == "raise_exception":
                    raise agents.ToolInputGuardrailTripwireTriggered(before, verdict)
                if verdict.behavior["type"] == "reject_content":
                    raise Refused(verdict.behavior["message"])
            if hooks:
                await hooks.on_tool_start(context, agent, tool)
            output = await invoke_function_tool(function_tool=self._raising, context=context, arguments=text)
            await self._check_output(context, output)
            if hooks:
                await hooks.on_tool_end(context, agent, tool, output)
            if config and config.trace_include_sensitive_data:
                span.span_data.input, span.span_data.output = text, output
        return _for_script(output)

    async def _check_output(self, context: Any, output: Any) -> None:
        for after in self.original.tool_output_guardrails or ():
            verdict = await after.run(agents.ToolOutputGuardrailData(context, context.agent, output))
            if verdict.behavior["type"] == "raise_exception":
                raise agents.ToolOutputGuardrailTripwireTriggered(after, verdict)
            if verdict.behavior["type"] == "reject_content":  # The call was made, so it must not be repeated.
                raise Refused(verdict.behavior["message"]) from OutcomeUnknown()

    async def _fail(self, context: Any, error: Exception) -> NoReturn:
        """The script gets what the model would have read, since the SDK hides an error's details."""
        message = await maybe_invoke_function_tool_failure_error_function(
            function_tool=self.original, context=context, error=error
        )
        if message is not None:
            await self._check_output(context, message)
            raise RuntimeError(message) from error
        if isinstance(error, agents.AgentsException):
            raise error
        raise UserError(f"Error running tool {self.original.name}: {error}") from error

    async def _time_out(self, context: Any, error: Any) -> NoReturn:
        tool = self.original
        if not tool.timeout_error_function:
            seconds = error.timeout_seconds
            raise TimeoutError(
                default_tool_timeout_error_message(tool_name=tool.name, timeout_seconds=seconds)
            )
        message = tool.timeout_error_function(context, error)
        raise TimeoutError(await message if inspect.isawaitable(message) else message)


def _suits_scripts(tool: FunctionTool) -> bool:
    """The runner or the model's provider treats the others in ways that only a direct call allows."""
    origin = get_function_tool_origin(tool)
    is_plain = bool(origin and origin.type == agents.ToolOriginType.FUNCTION)
    is_special = tool.defer_loading or tool.allowed_callers or tool.qualified_name != tool.name
    return is_plain and not is_special and tool.needs_approval is False and tool.is_enabled is True


def _is_nullable(field: dict[str, Any]) -> bool:
    kinds = [option.get("type") for option in field.get("anyOf", [field])]
    return "default" not in field and any("null" in (k if isinstance(k, list) else [k]) for k in kinds)


def _for_script(output: Any) -> Any:
    if isinstance(output, list):
        return [*map(_for_script, output)]
    if isinstance(output, ToolOutputImage) and (output.image_url or "").startswith("data:"):
        return Image.parse(output.image_url)
    return output.text if isinstance(output, ToolOutputText) else output


def _output(result: Result) -> Any:
    text, shown = content_of(result, is_flagged=False)
    images = [ToolOutputImage(image_url=f"data:{one.mime_type};base64,{one.base64}") for one in shown]
    return [ToolOutputText(text=text), *images] if images else text
