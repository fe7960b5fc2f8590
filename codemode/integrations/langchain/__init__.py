"""LangChain and LangGraph: many tools in, one tool out."""

# ruff: noqa: E402
import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from codemode.facade import CodeMode
from codemode.integrations.specs import Spec, describe, refuse_own_tools
from codemode.model_tool import ModelTool
from codemode.tools.extras import require

require("langchain", extra="langchain")

from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode

from codemode.integrations.langchain.calls import Calls, Middleware, UnsuitableTool, guards_among, watched
from codemode.integrations.langchain.internals import Runtime, agent_has_guards
from codemode.integrations.langchain.script import Script

__all__ = ["UnsuitableTool", "codemode_tool"]


def codemode_tool(
    tools: Iterable[BaseTool | Callable[..., Any]],
    mode: CodeMode | None = None,
    *,
    middleware: Sequence[Middleware] | None = None,
) -> BaseTool:
    """One tool that runs a script with `tools`. Each call in the script passes through `middleware`."""
    owner = mode or CodeMode()
    refuse_own_tools(owner)
    # A script must not start scripts.
    originals = [tool for tool in ToolNode(list(tools)).tools_by_name.values() if tool.name != ModelTool.name]
    inner, specs = [*map(watched, originals)], [*map(_spec, originals)]
    guards = guards_among(middleware or ())
    under_way: dict[object, set[asyncio.Event]] = {}

    def prepare(script: str, runtime: Runtime | None) -> Script:
        if runtime and middleware is None and agent_has_guards(runtime):
            raise ValueError(
                "this agent's middleware may guard tool calls, but does not see those inside a script. Pass "
                "it to codemode_tool(middleware=[...]) too, or pass middleware=[] if none of it must apply"
            )
        return Script(script, owner, specs, Calls(inner, guards, runtime))

    # LangGraph fills in `runtime` by its annotation. Outside a graph there is none.
    def run(script: str, runtime: Runtime = None) -> Any:  # type: ignore[assignment]
        return prepare(script, runtime).run(runtime)

    async def run_async(script: str, runtime: Runtime = None) -> Any:  # type: ignore[assignment]
        async with _pausing_together(under_way):
            return await prepare(script, runtime).run_async(runtime)

    return StructuredTool.from_function(
        run, run_async, ModelTool.name, describe(owner, specs), handle_tool_error=True
    )


def _spec(tool: BaseTool) -> Spec:
    schema: Any = tool.tool_call_schema
    if not isinstance(schema, dict):
        schema = schema.model_json_schema()
    return Spec(tool.name, tool.description, schema if "properties" in schema else {"properties": tool.args})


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
