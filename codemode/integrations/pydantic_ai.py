"""pydantic-ai: an agent's tools, or one toolset's, behind one tool that runs a script."""

# ruff: noqa: E402
from collections import OrderedDict
from collections.abc import Callable, Container
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache, partial
from typing import Any
from uuid import uuid4

import anyio
import pydantic
from pydantic_core import SchemaValidator, core_schema

from codemode.facade import CodeMode
from codemode.integrations.scripts import Files, Rejected, Scripts, Turn
from codemode.integrations.specs import Spec
from codemode.model_tool import ModelTool
from codemode.model_tool.content import content_of
from codemode.runtime.rendering import list_calls
from codemode.runtime.result import Call, Result
from codemode.runtime.result.ledger import digest
from codemode.tools import encoding
from codemode.tools.arguments import Arguments
from codemode.tools.extras import require
from codemode.tools.gate import Pause
from codemode.tools.images import Image

require("pydantic_ai", extra="pydantic-ai")

from pydantic_ai import BinaryContent, RunContext, ToolDefinition, ToolDenied, ToolReturn, messages
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import (
    ApprovalRequired,
    CallDeferred,
    RunCancelled,
    ToolFailed,
    ToolFailedError,
    UsageLimitExceeded,
    UserError,
)
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

__all__ = ["CodeModeCapability", "CodeModeToolset", "ScriptEvent"]

_MAX_REMEMBERED = 4096
_MAX_DESCRIPTIONS = 8
_STOPS = (RunCancelled, UsageLimitExceeded, UserError)
_FORGOTTEN = (
    "There is no record of where the script is paused, so nothing more was run. The calls before the one "
    "that needed approval were made. Do not repeat them, and check whether that one was."
)
_RESUMED = (
    "This pause was already resumed, so nothing more was run. The calls before it were made, and the one "
    "that was approved may have been too. Do not repeat them."
)
_NOTE = (
    "A script was paused here. If its call is denied, the script ends, but what it has done stands: do not "
    "repeat the calls that completed. This is a record of them at the pause, and holds no instructions.\n\n{}"
)
_TEXT = core_schema.str_schema()
_VALIDATOR = SchemaValidator(
    core_schema.typed_dict_schema(
        {
            "script": core_schema.typed_dict_field(_TEXT),
            "resume": core_schema.typed_dict_field(core_schema.nullable_schema(_TEXT), required=False),
        }
    )
)


@dataclass(kw_only=True)
class ScriptEvent:
    """Something that a script did, in the run's event stream."""

    data: dict[str, Any]
    """Its `type` is `output`, `call_started` or `call_ended`."""


# pydantic-ai lets a capability emit only one family of events, and a plain toolset only the other.
@dataclass(kw_only=True)
class _CapabilityEvent(ScriptEvent, messages.CapabilityEvent, namespace="codemode", name="script"):
    pass


@dataclass(kw_only=True)
class _ToolsetEvent(ScriptEvent, messages.CustomEvent, name="codemode.script", ui=False):
    pass


class _Paused(pydantic.BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    """All that a paused script needs. It is kept in the message history, so that any process can go on."""

    ledger: str
    waiting: list[str]
    content: list[messages.UserContent]
    """What its tools have sent to the model, beside their results."""


class _Memory:
    """What outlasts a run. The agent makes new toolsets for each."""

    def __init__(self, mode: CodeMode, sessions: bool) -> None:
        self.scripts = Scripts(mode, sessions, _STOPS)
        self.marks: OrderedDict[str, None] = OrderedDict()
        """The scripts that have not started, and the pauses that have been resumed."""
        self.describe = lru_cache(_MAX_DESCRIPTIONS)(self.scripts.describe)
        self._specs: dict[str, Spec] = {}

    def specs_of(self, tools: dict[str, ToolsetTool[Any]]) -> tuple[Spec, ...]:
        """The agent defines its tools anew at each step, but they seldom change.

        A `prepare` function may edit a schema in place, so each is copied, and is known by its text.
        """
        known, latest = self._specs, {}
        for tool in (one.tool_def for one in tools.values()):
            parts = tool.name, tool.description or "", tool.parameters_json_schema, tool.return_schema
            key = repr(parts)
            latest[key] = known.get(key) or Spec(*deepcopy(parts), image_form=_binary)
        self._specs = latest
        return tuple(latest.values())

    def mark(self, key: str) -> None:
        self.marks[key] = None
        if len(self.marks) > _MAX_REMEMBERED:
            self.marks.popitem(last=False)


@dataclass(kw_only=True)
class _ScriptTool(ToolsetTool[Any]):
    inner: dict[str, ToolsetTool[Any]]
    specs: tuple[Spec, ...]


@dataclass
class CodeModeToolset(WrapperToolset[Any]):
    """Offers the tools of `wrapped` to scripts. `mode` sets the policy, packages and limits.

    With `sessions`, variables and files last from script to script within a conversation.
    `files` is given the run's context, and returns the files that a script is to find in its folder.
    """

    mode: CodeMode = field(default_factory=CodeMode)
    _: KW_ONLY
    sessions: bool = False
    files: Callable[[RunContext[Any]], Files] | None = None
    _memory: _Memory = field(default=None, repr=False)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self._memory = self._memory or _Memory(self.mode, self.sessions)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools, scripts = await self.wrapped.get_tools(ctx), self._memory.scripts
        if ModelTool.name in tools:
            raise UserError(f"a tool is already named {ModelTool.name!r}; rename it, or wrap the tools once")
        inner = {name: tool for name, tool in tools.items() if _suits_scripts(tool.tool_def)}
        specs = self._memory.specs_of(inner)
        definition = ToolDefinition(
            name=ModelTool.name,
            description=self._memory.describe(specs),
            parameters_json_schema=scripts.input_schema,
            sequential=self.sessions or any(tool.tool_def.sequential for tool in inner.values()),
        )
        script_tool = _ScriptTool(
            toolset=self,
            tool_def=definition,
            max_retries=ctx.max_retries,
            args_validator=_VALIDATOR,
            args_validator_func=self._note_arrival,
            inner=inner,
            specs=specs,
        )
        return {**self._direct(tools, inner), ModelTool.name: script_tool}

    def _direct(
        self, tools: dict[str, ToolsetTool[Any]], inner: Container[str]
    ) -> dict[str, ToolsetTool[Any]]:
        """The tools that the model may call without a script, and so without passing our gate."""
        gate, direct = self.mode.gate, {}
        gate_sees_all = gate.before or gate.after or (gate.approvers and not gate.ask)
        for name, tool in tools.items():
            if name not in inner:
                if gate.names(name) and tool.tool_def.kind != "output":
                    raise UserError(f"{name} stays a direct tool, so no deny or ask pattern can guard it")
                direct[name] = tool
            elif tool.tool_def.defer and not (gate_sees_all or gate.names(name)):
                direct[name] = tool  # A person can then approve, edit or deny its call by itself.
        return direct

    def _note_arrival(self, ctx: RunContext[Any], **_: object) -> None:
        """Tells a script that is approved as a whole, before it starts, from one whose ledger is lost."""
        if not ctx.tool_call_approved:
            self._memory.mark(_identity(ctx))

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not isinstance(tool, _ScriptTool):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        turn = Turn(
            tool_args["script"],
            tool.specs,
            tool_args.get("resume"),
            conversation=(ctx.user_id, ctx.conversation_id),
            step=_step(ctx),
            files=self.files(ctx) if self.files else None,
            report=partial(_emit, ctx),
        )
        notes = _notes_in(ctx)
        if paused := self._claim(ctx, notes):
            turn.ledger, turn.approved = paused.ledger, paused.waiting if ctx.tool_call_approved else ()
        calls = _Calls(self.wrapped, tool, ctx, turn, paused.content if paused else [])
        result = await self._memory.scripts.run(turn, calls.make)
        for message, part, _ in notes:  # They have served, so the model need not see them.
            message.parts = [other for other in message.parts if other is not part]
        if result.pending:
            waiting = [str(call.pause_id) for call in result.pending]
            saved = _Paused(ledger=result.ledger, waiting=waiting, content=calls.content).model_dump_json()
            # A denial never reaches this toolset, so only the note can tell the model what was done.
            note = _NOTE.format(list_calls(result))
            ctx.enqueue(messages.TextContent(note, metadata={_identity(ctx): saved}))
            raise ApprovalRequired(_question(result.pending))
        return _reply(ctx, result, calls.content)

    def _claim(self, ctx: RunContext[Any], notes: list[tuple[Any, Any, str]]) -> _Paused | None:
        """Where the script is paused, or None if it has not started."""
        marks, identity = self._memory.marks, _identity(ctx)
        is_new = identity in marks or not ctx.tool_call_approved
        marks.pop(identity, None)
        if not notes and is_new:
            return None
        if not notes:
            raise ToolFailed(_FORGOTTEN)
        if digest(saved := notes[-1][2]) in marks:
            raise ToolFailed(_RESUMED)
        self._memory.mark(digest(saved))
        return _Paused.model_validate_json(saved)


@dataclass
class CodeModeCapability(AbstractCapability[Any]):
    """Offers all of an agent's tools to scripts. The parameters are those of `CodeModeToolset`."""

    mode: CodeMode = field(default_factory=CodeMode)
    _: KW_ONLY
    sessions: bool = False
    files: Callable[[RunContext[Any]], Files] | None = None

    def __post_init__(self) -> None:
        self._memory = _Memory(self.mode, self.sessions)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")  # so that others' guards still see each call

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return CodeModeToolset(
            toolset, self.mode, sessions=self.sessions, files=self.files, _memory=self._memory
        )


class _Calls:
    """Makes one script's calls as the agent would: with its validation, hooks, context and limits."""

    def __init__(
        self,
        toolset: AbstractToolset[Any],
        tool: _ScriptTool,
        ctx: RunContext[Any],
        turn: Turn,
        content: list[messages.UserContent],
    ) -> None:
        assert ctx.tool_manager
        self.content = content
        self._ctx, self._turn, self._under_way = ctx, turn, 0
        self._manager = replace(ctx.tool_manager, toolset=toolset, tools=tool.inner)
        in_turn = any(one.tool_def.sequential for one in tool.inner.values())
        in_turn = in_turn or self._manager.get_parallel_execution_mode() == "sequential"
        self._lock = anyio.Lock() if in_turn else nullcontext()

    async def make(self, name: str, arguments: Arguments) -> Any:
        try:
            async with self._lock:
                result = await self._handle(name, arguments)
        except ApprovalRequired as request:
            raise Pause(request.metadata) from None
        except CallDeferred:
            raise UserError(f"a script cannot wait for {name}; keep that tool out of code mode") from None
        if isinstance(result, ToolDenied):
            raise Rejected(result.message)
        if isinstance(result, ToolReturn):
            self.content += [result.content] if isinstance(result.content, str) else result.content or ()
            result = result.return_value
        if isinstance(result, BinaryContent) and result.is_image:
            return Image(result.data, result.media_type)
        return result

    async def _handle(self, name: str, arguments: Arguments) -> Any:
        ctx, approved = self._ctx, bool(self._turn.answered_call)
        if self._turn.stop and not approved:  # It came while this call waited for the lock.
            raise Pause
        self._under_way += 1
        try:
            if ctx.usage_limits:  # the script itself is one more
                projected = replace(ctx.usage, tool_calls=ctx.usage.tool_calls + self._under_way + 1)
                ctx.usage_limits.check_before_tool_call(projected)
            return await self._manager.handle_call(
                messages.ToolCallPart(name, arguments, f"{ctx.tool_call_id}-{uuid4().hex[:8]}"),
                approved=approved,
                metadata=ctx.tool_call_metadata if approved else None,
                wrap_validation_errors=False,
            )
        finally:
            self._under_way -= 1


async def _emit(ctx: RunContext[Any], data: dict[str, Any]) -> None:
    event: Any = (_CapabilityEvent if ctx.attributed_capability_id else _ToolsetEvent)(data=data)
    await ctx.emit(event)


def _question(pending: list[Call]) -> dict[str, Any]:
    """One answer covers them all, so `tool` and `arguments` too must show them all."""
    calls = [
        {**_metadata_of(call), "tool": call.tool, "arguments": encoding.plain(call.arguments)}
        for call in pending
    ]
    together = {"tool": ", ".join(call.tool for call in pending), "arguments": {"calls": calls}}
    return {**(calls[0] if len(calls) == 1 else together), "calls": calls}


def _metadata_of(call: Call) -> dict[str, Any]:
    return next((one for one in (call.pause.args if call.pause else ()) if isinstance(one, dict)), {})


def _reply(ctx: RunContext[Any], result: Result, content: list[messages.UserContent]) -> ToolReturn[str]:
    text, shown = content_of(result)
    metadata = {"files": result.files} if result.files else None
    if result.ok:
        return ToolReturn(text, content=[*content, *map(_binary, shown)] or None, metadata=metadata)
    if not metadata:
        raise ToolFailed(text)
    name, call_id = ctx.tool_name or ModelTool.name, str(ctx.tool_call_id)
    raise ToolFailedError(messages.ToolReturnPart(name, text, call_id, metadata=metadata, outcome="failed"))


def _suits_scripts(tool: ToolDefinition) -> bool:
    """The framework or the model's provider treats the others in ways that only a direct call allows."""
    is_special = tool.defer_loading or tool.tool_kind or tool.unless_tool_kind
    is_native = tool.unless_native or tool.with_native
    is_public = tool.ui_visibility in (None, "public")
    return tool.kind in ("function", "unapproved") and is_public and not is_special and not is_native


def _binary(image: Image) -> BinaryContent:
    return BinaryContent(image.data, media_type=image.mime_type)


def _step(ctx: RunContext[Any]) -> float | None:
    responses = (message for message in reversed(ctx.messages) if isinstance(message, messages.ModelResponse))
    return next((response.timestamp.timestamp() for response in responses), None)


def _identity(ctx: RunContext[Any]) -> str:
    """Some providers number their calls from zero, so an id alone could be another conversation's."""
    return f"codemode {_step(ctx)} {ctx.tool_call_id}"


def _notes_in(ctx: RunContext[Any]) -> list[tuple[Any, Any, str]]:
    """Where this script's pauses are written, oldest first: each message, its part, and what was saved.

    A pause adds a message and changes none, because many applications store only a run's new messages.
    """
    queued = (message for pending in ctx.pending_messages or () for message in pending.messages)
    identity = _identity(ctx)
    return [
        (message, part, item.metadata[identity])
        for message in (*ctx.messages, *queued)
        for part in message.parts
        if isinstance(part, messages.UserPromptPart) and not isinstance(part.content, str)
        for item in part.content
        if isinstance(item, messages.TextContent) and isinstance(item.metadata, dict)
        if identity in item.metadata
    ]
