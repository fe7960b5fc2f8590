"""pydantic-ai: an agent's tools, or one toolset's, behind one tool that runs a script."""

# ruff: noqa: E402
from collections import OrderedDict
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

import anyio
from pydantic_core import SchemaValidator, core_schema

from codemode.facade import CodeMode
from codemode.integrations import journal
from codemode.integrations.journal import Attempt, Diverged, Entry
from codemode.integrations.specs import Spec, describe, refuse_own_tools
from codemode.model_tool import ModelTool
from codemode.model_tool.content import content_of
from codemode.tools.arguments import Arguments
from codemode.tools.extras import require
from codemode.tools.images import Image

require("pydantic_ai", extra="pydantic-ai")

from pydantic_ai import BinaryContent, RunContext, ToolDefinition, ToolDenied, ToolReturn, messages
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import (
    ApprovalRequired,
    CallDeferred,
    RunCancelled,
    ToolFailed,
    UsageLimitExceeded,
    UserError,
)
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

MAX_PAUSED = 256
_STOPS = (ApprovalRequired, CallDeferred, RunCancelled, UsageLimitExceeded, UserError)
_FORGOTTEN = (
    "This process has no record of where the script was paused, so nothing more was run. The calls before "
    "the one that needed approval were made. Go on from that one, and do not repeat them."
)
_VALIDATOR = SchemaValidator(
    core_schema.typed_dict_schema({"script": core_schema.typed_dict_field(core_schema.str_schema())})
)


@dataclass
class _Progress:
    """How far a script has come."""

    journal: list[Entry] = field(default_factory=list)
    waiting: int | None = None
    """The place in the journal of the call that needs approval."""
    content: list[messages.UserContent] = field(default_factory=list)
    """What its tools have sent to the model, beside their results."""


Paused = OrderedDict[object, _Progress]


@dataclass(kw_only=True)
class _ScriptTool(ToolsetTool[Any]):
    inner: dict[str, ToolsetTool[Any]]


@dataclass
class CodeModeToolset(WrapperToolset[Any]):
    """Offers the tools of `wrapped` to scripts. `mode` sets the policy, packages and limits."""

    mode: CodeMode = field(default_factory=CodeMode)
    paused: Paused = field(default_factory=OrderedDict, repr=False)

    def __post_init__(self) -> None:
        refuse_own_tools(self.mode)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self.wrapped.get_tools(ctx)
        if ModelTool.name in tools:
            raise UserError(f"a tool is already named {ModelTool.name!r}; rename it, or wrap the tools once")
        inner = {name: tool for name, tool in tools.items() if _suits_scripts(tool.tool_def)}
        definition = ToolDefinition(
            name=ModelTool.name,
            description=describe(self.mode, _specs(inner)),
            parameters_json_schema=self.mode.tool().input_schema,
            sequential=any(tool.tool_def.sequential for tool in inner.values()),
        )
        script_tool = _ScriptTool(
            toolset=self,
            tool_def=definition,
            max_retries=ctx.max_retries,
            args_validator=_VALIDATOR,
            args_validator_func=self._note_arrival,
            inner=inner,
        )
        # A direct call's approval needs no journal, and so outlasts this process. But it skips our gate.
        also = {
            name for name, tool in inner.items() if tool.tool_def.defer and not self.mode.gate.names(name)
        }
        direct = {name: tool for name, tool in tools.items() if name not in inner or name in also}
        return {**direct, ModelTool.name: script_tool}

    def _note_arrival(self, ctx: RunContext[Any], script: str) -> None:
        """Tells a script that is approved as a whole, before it starts, from one whose journal is lost."""
        if not ctx.tool_call_approved:
            self._keep(_identity(ctx, script), _Progress())

    def _keep(self, identity: object, progress: _Progress) -> None:
        self.paused[identity] = progress
        if len(self.paused) > MAX_PAUSED:
            self.paused.popitem(last=False)

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not isinstance(tool, _ScriptTool):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        script = tool_args["script"]
        identity = _identity(ctx, script)
        if ctx.tool_call_approved and identity not in self.paused:
            raise ToolFailed(_FORGOTTEN)
        progress = self.paused.pop(identity, _Progress())
        calls = _Calls(self.wrapped, tool, ctx, progress.content)
        if progress.waiting is not None and ctx.tool_call_approved:
            progress.journal[progress.waiting] = await calls.make_approved(progress.journal[progress.waiting])
        attempt = Attempt(self.mode, progress.journal, _STOPS)
        try:
            result = await attempt.run(script, _specs(tool.inner), calls.make)
        except ApprovalRequired as request:
            self._keep(identity, _Progress(attempt.journal, attempt.stopped_at, progress.content))
            entry = attempt.stopping_call
            asked = {"tool": entry["tool"], "arguments": journal.arguments_of(entry)}
            raise ApprovalRequired({**(request.metadata or {}), **asked}) from None
        except CallDeferred:
            raise _cannot_wait(attempt.stopping_call) from None
        except Diverged as error:
            raise ToolFailed(str(error)) from None
        if not result.ok:
            raise ToolFailed(result.text)
        text, shown = content_of(result)
        images = [BinaryContent(image.data, media_type=image.mime_type) for image in shown]
        return ToolReturn(text, content=[*progress.content, *images] or None)


@dataclass
class CodeModeCapability(AbstractCapability[Any]):
    """Offers all of an agent's tools to scripts."""

    mode: CodeMode = field(default_factory=CodeMode)
    paused: Paused = field(default_factory=OrderedDict, repr=False)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")  # so that others' guards still see each call

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return CodeModeToolset(toolset, self.mode, self.paused)


class _Calls:
    """Makes one script's calls as the agent would: with its validation, hooks, context and limits."""

    def __init__(
        self,
        toolset: AbstractToolset[Any],
        tool: _ScriptTool,
        ctx: RunContext[Any],
        content: list[messages.UserContent],
    ) -> None:
        assert ctx.tool_manager
        self._ctx, self._content, self._under_way = ctx, content, 0
        self._manager = replace(ctx.tool_manager, toolset=toolset, tools=tool.inner)
        in_turn = tool.tool_def.sequential or self._manager.get_parallel_execution_mode() == "sequential"
        self._turn = anyio.Lock() if in_turn else nullcontext()

    async def make(self, name: str, arguments: Arguments, approved: bool = False) -> Any:
        ctx = self._ctx
        async with self._turn:
            self._under_way += 1
            try:
                if ctx.usage_limits:  # the script itself is one more
                    projected = replace(ctx.usage, tool_calls=ctx.usage.tool_calls + self._under_way + 1)
                    ctx.usage_limits.check_before_tool_call(projected)
                result = await self._manager.handle_call(
                    messages.ToolCallPart(name, arguments, f"{ctx.tool_call_id}-{uuid4().hex[:8]}"),
                    approved=approved,
                    metadata=ctx.tool_call_metadata if approved else None,
                    wrap_validation_errors=False,
                )
            finally:
                self._under_way -= 1
        if isinstance(result, ToolDenied):
            raise PermissionError(result.message)
        if isinstance(result, ToolReturn):
            self._content += [result.content] if isinstance(result.content, str) else result.content or ()
            result = result.return_value
        if isinstance(result, BinaryContent) and result.is_image:
            return Image(result.data, result.media_type)
        return result

    async def make_approved(self, entry: Entry) -> Entry:
        """The very call that the person saw, whatever the script does when it runs again."""
        try:
            outcome = await self.make(entry["tool"], journal.arguments_of(entry), approved=True)
        except ApprovalRequired:  # it wants another, and will say so when the script reaches it
            return entry
        except CallDeferred:
            raise _cannot_wait(entry) from None
        except _STOPS:
            raise
        except Exception as error:
            outcome = error
        return journal.settled(entry, outcome)


def _cannot_wait(call: Entry) -> UserError:
    return UserError(f"a script cannot wait for {call['tool']}; keep that tool out of code mode")


def _suits_scripts(tool: ToolDefinition) -> bool:
    """The framework or the model's provider treats the others in ways that only a direct call allows."""
    is_special = tool.defer_loading or tool.tool_kind or tool.unless_tool_kind
    is_native = tool.unless_native or tool.with_native
    is_public = tool.ui_visibility in (None, "public")
    return tool.kind in ("function", "unapproved") and is_public and not is_special and not is_native


def _specs(tools: dict[str, ToolsetTool[Any]]) -> list[Spec]:
    definitions = (tool.tool_def for tool in tools.values())
    return [Spec(d.name, d.description or "", d.parameters_json_schema, d.return_schema) for d in definitions]


def _identity(ctx: RunContext[Any], script: str) -> object:
    """Some providers number their calls from zero, so an id alone could be another conversation's."""
    responses = (message for message in reversed(ctx.messages) if isinstance(message, messages.ModelResponse))
    return next((response.timestamp for response in responses), None), ctx.tool_call_id, script
