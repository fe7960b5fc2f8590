"""LangChain and LangGraph: many tools in, one tool out."""

# ruff: noqa: E402
import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any

from codemode.facade import CodeMode
from codemode.integrations.scripts import Files, Scripts, Turn
from codemode.integrations.specs import Spec
from codemode.model_tool import ModelTool
from codemode.tools.extras import require
from codemode.tools.functions import return_schema

require("langchain", extra="langchain")

from langchain_core.messages import ToolMessage
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool, StructuredTool, ToolException
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode

from codemode.integrations.langchain.calls import Calls, Middleware, UnsuitableTool, guards_among, node_for
from codemode.integrations.langchain.internals import Runtime, agent_has_guards
from codemode.integrations.langchain.script import STOPS, Reply, Script

__all__ = ["UnsuitableTool", "codemode_tool"]

_Resume = Annotated[str | None, "The resume id of a failed run, when this script is its corrected version"]
_UNGUARDED = (
    "this agent's middleware may guard tool calls, but does not see those inside a script. Pass what must "
    "apply to them to codemode_tool(middleware=[...]) too: that may be HumanInTheLoopMiddleware, or any with "
    "wrap_tool_call. Pass middleware=[] if none must"
)


def codemode_tool(
    tools: Iterable[BaseTool | Callable[..., Any]],
    mode: CodeMode | None = None,
    *,
    middleware: Sequence[Middleware] | None = None,
    sessions: bool = False,
    files: Callable[[Runtime], Files] | None = None,
) -> BaseTool:
    """One tool that runs a script with `tools`. `mode` sets the policy, packages and limits.

    Each call in the script passes through `middleware`.
    With `sessions`, variables and files last from script to script within a thread.
    `files` is given the `ToolRuntime`, and returns the files that a script is to find in its folder.
    """
    scripts = Scripts(mode or CodeMode(), sessions, STOPS)
    # A script must not start scripts.
    originals = [tool for tool in ToolNode(list(tools)).tools_by_name.values() if tool.name != ModelTool.name]
    node, specs = node_for(originals), [*map(_spec, originals)]
    guards = guards_among(middleware or ())
    under_way: dict[object, set[asyncio.Event]] = {}

    def prepare(script: str, resume: str | None, runtime: Runtime) -> Script:
        if runtime and middleware is None and agent_has_guards(runtime):
            raise ValueError(_UNGUARDED)
        calls, config = Calls(node, guards, runtime), ensure_config()
        turn = Turn(script, specs, resume, files=files(runtime) if files else None)
        if sessions:
            if (thread := config["configurable"].get("thread_id")) is None:
                raise ValueError('a session needs a thread; pass config={"configurable": {"thread_id": ...}}')
            turn.conversation, turn.step = str(thread), config["metadata"].get("langgraph_step")
        if runtime:
            turn.report = lambda data: calls.write({"codemode": data, "tool_call_id": runtime.tool_call_id})
        return Script(scripts, turn, calls)

    # LangGraph fills in `runtime` by its annotation. Outside a graph there is none.
    def run(script: str, resume: _Resume = None, runtime: Runtime = None) -> Any:  # type: ignore[assignment]
        return _message(prepare(script, resume, runtime).run(runtime), runtime)

    async def run_async(script: str, resume: _Resume = None, runtime: Runtime = None) -> Any:  # type: ignore[assignment]
        async with _pausing_together(under_way):
            return _message(await prepare(script, resume, runtime).run_async(runtime), runtime)

    return StructuredTool.from_function(
        run,
        run_async,
        ModelTool.name,
        scripts.describe(specs),
        response_format="content_and_artifact",
        handle_tool_error=True,
    )


def _message(reply: Reply, runtime: Runtime | None) -> tuple[Any, Any]:
    artifact = {key: held for key in ("files", "calls") if (held := reply.get(key))} or None
    if reply["ok"]:
        return reply["content"], artifact
    if not (artifact and runtime):
        raise ToolException(reply["content"])
    details = {"tool_call_id": runtime.tool_call_id, "name": ModelTool.name, "artifact": artifact}
    return ToolMessage(reply["content"], status="error", **details), None


def _spec(tool: BaseTool) -> Spec:
    schema: Any = tool.tool_call_schema
    if not isinstance(schema, dict):
        schema = schema.model_json_schema()
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
    returns = return_schema(function) if function else None
    if returns and returns.get("title") == "ToolMessage":  # A script gets its content.
        returns = None
    if returns and tool.response_format == "content_and_artifact":  # A script gets only the content.
        content = returns.get("prefixItems", [None])[0]
        returns = content and {**content, "$defs": returns.get("$defs", {})}
    inputs = schema if "properties" in schema else {"properties": tool.args}
    return Spec(tool.name, tool.description, inputs, returns)


@asynccontextmanager
async def _pausing_together(under_way: dict[object, set[asyncio.Event]]) -> AsyncIterator[None]:
    """Holds an interrupt back until the node's other scripts have their checkpoints, or they would rerun."""
    node, ended = ensure_config()["configurable"].get("checkpoint_ns") or object(), asyncio.Event()
    scripts = under_way.setdefault(node, set())
    scripts.add(ended)
    try:
        yield
    except GraphBubbleUp:
        ended.set()
        for other in list(scripts):
            await other.wait()
        raise
    finally:
        ended.set()
        scripts.remove(ended)
        if not scripts:
            del under_way[node]
