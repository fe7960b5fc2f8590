"""LangChain and LangGraph: many tools in, one tool out."""

# ruff: noqa: E402
import asyncio
import copy
import hashlib
import inspect
import traceback
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypedDict
from uuid import uuid4

from codemode.facade import CodeMode
from codemode.integrations import journal
from codemode.integrations.journal import Attempt, Diverged, Entry, Spec
from codemode.runtime.result import Result
from codemode.tools.arguments import Arguments
from codemode.tools.extras import require

require("langchain", extra="langchain")

from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda, ensure_config
from langchain_core.tools import BaseTool, StructuredTool, ToolException
from langgraph.errors import GraphBubbleUp, GraphInterrupt, is_invalid_resume
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime

Middleware = AgentMiddleware[Any, Any, Any]
Runtime = ToolRuntime[Any, Any]
_seen: ContextVar[dict[str, Any]] = ContextVar("seen")
"""What the tool being called returned (`_run`), and the message content that was made of that (`run`)."""


class UnsuitableTool(TypeError):
    """It needs something of the graph that it cannot have inside a script."""


def codemode_tool(
    tools: Iterable[BaseTool | Callable[..., Any]],
    mode: CodeMode | None = None,
    *,
    middleware: Sequence[Middleware] | None = None,
) -> BaseTool:
    """One tool that runs a script with `tools`. Each call in the script passes through `middleware`."""
    owner = journal.checked(mode)
    originals = ToolNode(list(tools)).tools_by_name.values()
    watched, specs = [*map(_watched, originals)], [*map(_spec, originals)]
    guards = [_for_each_call(one) for one in middleware or ()]
    under_way: dict[object, set[asyncio.Event]] = {}

    def start(script: str, runtime: Runtime | None) -> "_Script":
        if runtime and middleware is None and _agent_has_guards(runtime):
            raise ValueError(
                "this agent's middleware may guard tool calls, but does not see those inside a script. Pass "
                "it to codemode_tool(middleware=[...]) too, or pass middleware=[] if none of it must apply"
            )
        return _Script(script, runtime, owner, specs, watched, guards)

    # LangGraph fills in `runtime` by its annotation. Outside a graph there is none.
    def run(script: str, runtime: Runtime = None) -> Any:  # type: ignore[assignment]
        job = start(script, runtime)
        return _reply(job.graph.invoke({"journal": []}, _own_checkpoints(runtime)))

    async def run_async(script: str, runtime: Runtime = None) -> Any:  # type: ignore[assignment]
        job = start(script, runtime)
        async with _pausing_together(under_way):
            return _reply(await job.graph.ainvoke({"journal": []}, _own_checkpoints(runtime)))

    description = journal.describe(owner, specs)
    return StructuredTool.from_function(
        run, run_async, owner.tool().name, description, handle_tool_error=True
    )


class _State(TypedDict, total=False):
    journal: list[Entry]
    waiting: int | None
    ok: bool
    content: Any


class _Script:
    """A subgraph, so that the agent's checkpointer keeps the journal. A call that interrupts is made
    again in a step of its own, where the person's answer can reach no other call."""

    def __init__(
        self,
        script: str,
        runtime: Runtime | None,
        mode: CodeMode,
        specs: list[Spec],
        tools: list[BaseTool],
        guards: list[Middleware],
    ) -> None:
        self._script, self._runtime, self._mode, self._specs = script, runtime, mode, specs
        self._node = ToolNode(
            tools,
            handle_tool_errors=False,
            wrap_tool_call=partial(self._guard, _hooks(guards, "wrap_tool_call")),
            awrap_tool_call=partial(self._guard, _hooks(guards, "awrap_tool_call")),
        )
        graph = StateGraph(_State)
        graph.add_node("script", RunnableLambda(self._run, self._run_async))
        graph.add_node("call", RunnableLambda(self._ask, self._ask_async))
        graph.add_edge(START, "script").add_edge("call", "script")
        graph.add_conditional_edges("script", lambda state: END if state["waiting"] is None else "call")
        self.graph = graph.compile(name="codemode")

    def _run(self, state: _State) -> _State:
        attempt = Attempt(self._mode, state["journal"], (GraphBubbleUp, UnsuitableTool))
        try:
            return _ended(attempt.run_sync(self._script, self._specs, self._call))
        except (GraphInterrupt, Diverged) as stop:
            return _stopped(attempt, stop)

    async def _run_async(self, state: _State) -> _State:
        attempt = Attempt(self._mode, state["journal"], (GraphBubbleUp, UnsuitableTool))
        try:
            return _ended(await attempt.run(self._script, self._specs, self._call_async))
        except (GraphInterrupt, Diverged) as stop:
            return _stopped(attempt, stop)

    def _ask(self, state: _State) -> _State:
        try:
            return _answered(state, self._call(*_waiting_call(state)))
        except Exception as error:
            return _answered(state, error)

    async def _ask_async(self, state: _State) -> _State:
        try:
            return _answered(state, await self._call_async(*_waiting_call(state)))
        except Exception as error:
            return _answered(state, error)

    def _call(self, name: str, arguments: Arguments) -> Any:
        return self._value(name, self._node.invoke(_request(name, arguments)))

    async def _call_async(self, name: str, arguments: Arguments) -> Any:
        return self._value(name, await self._node.ainvoke(_request(name, arguments)))

    def _guard(self, hooks: list[Callable[..., Any]], request: Any, handler: Callable[[Any], Any]) -> Any:
        if outer := self._runtime:  # tools expect the agent's state, not this subgraph's
            runtime = replace(outer, config=request.runtime.config, tool_call_id=request.runtime.tool_call_id)
            request = replace(request, state=outer.state, runtime=runtime)
        for hook in reversed(hooks):
            handler = partial(lambda hook, inner, request: hook(request, inner), hook, handler)
        return handler(request)

    def _value(self, name: str, output: Any) -> Any:
        if not isinstance(output, dict):
            raise UnsuitableTool(f"{name} returns a Command; give it to the agent, not to codemode_tool")
        message, seen = output["messages"][-1], _seen.get()
        if message.status == "error":
            raise RuntimeError(message.text)
        # What middleware has rewritten, perhaps to hide something, must not arrive in its first form.
        return seen["_run"] if "_run" in seen and seen["run"] == message.content else message.content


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


def _own_checkpoints(runtime: Runtime | None) -> RunnableConfig:
    """LangGraph numbers a node's subgraphs as they start, so two scripts in one node could swap journals."""
    config = ensure_config()
    if runtime and (pad := config["configurable"].get("__pregel_scratchpad")):
        number = int.from_bytes(hashlib.sha256(str(runtime.tool_call_id).encode()).digest()[:8])
        config["configurable"]["__pregel_scratchpad"] = replace(pad, subgraph_counter=lambda: number)
    return config


def _reply(state: Any) -> Any:
    if "content" not in state:
        raise UnsuitableTool("a tool interrupted, but this script is not inside a graph")
    if not state["ok"]:
        raise ToolException(state["content"])
    return state["content"]


def _request(name: str, arguments: Arguments) -> list[Any]:
    _seen.set({})  # each call has a context of its own
    return [{"type": "tool_call", "name": name, "args": arguments, "id": uuid4().hex}]


def _ended(result: Result) -> _State:
    images = [{"type": "image", "base64": one.base64, "mime_type": one.mime_type} for one in result.images]
    content = [{"type": "text", "text": result.text}, *images] if images and result.ok else result.text
    return {"journal": [], "waiting": None, "ok": result.ok, "content": content}


def _stopped(attempt: Attempt, stop: Exception) -> _State:
    if isinstance(stop, Diverged):
        return {"journal": [], "waiting": None, "ok": False, "content": str(stop)}
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(stop.__traceback__))
    if any(module.startswith("langgraph.pregel") for module in modules):  # its finished steps would run again
        name = attempt.journal[attempt.stopped_at]["tool"]
        raise UnsuitableTool(
            f"{name} runs a graph that interrupts; give it to the agent, not to codemode_tool"
        )
    return {"journal": attempt.journal, "waiting": attempt.stopped_at}


def _waiting_call(state: Any) -> tuple[str, Arguments]:
    entry = state["journal"][state["waiting"]]
    return entry["tool"], journal.arguments_of(entry)


def _answered(state: Any, outcome: Any) -> _State:
    if isinstance(outcome, GraphBubbleUp | UnsuitableTool) or is_invalid_resume(outcome):
        raise outcome
    entries = list(state["journal"])
    entries[state["waiting"]] = journal.settled(entries[state["waiting"]], outcome)
    return {"journal": entries}


def _spec(tool: BaseTool) -> Spec:
    schema: Any = tool.tool_call_schema
    if not isinstance(schema, dict):
        schema = schema.model_json_schema()
    return Spec(tool.name, tool.description, schema if "properties" in schema else {"properties": tool.args})


def _watched(tool: BaseTool) -> BaseTool:
    """A copy that tells what it returned, since its message holds only text."""

    def note(key: str, output: Any) -> Any:
        is_pair = key == "_run" and tool.response_format == "content_and_artifact"
        value = output[0] if is_pair and isinstance(output, tuple) else output
        _seen.get()[key] = copy.deepcopy(value.content) if isinstance(value, ToolMessage) else value
        return output

    def watch(key: str, method: Callable[..., Any]) -> Callable[..., Any]:
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return note(key, await method(*args, **kwargs))

        def called(*args: Any, **kwargs: Any) -> Any:
            return note(key, method(*args, **kwargs))

        return wraps(method)(awaited if inspect.iscoroutinefunction(method) else called)

    methods = {"run": "run", "arun": "run", "_run": "_run", "_arun": "_run"}
    watched = tool.model_copy()
    for name, key in methods.items():
        object.__setattr__(watched, name, watch(key, getattr(watched if key == "run" else tool, name)))
    return watched


def _overrides(middleware: Middleware, *hooks: str) -> bool:
    return any(getattr(type(middleware), hook) is not getattr(AgentMiddleware, hook) for hook in hooks)


def _hooks(guards: list[Middleware], name: str) -> list[Callable[..., Any]]:
    return [getattr(one, name) for one in guards if _overrides(one, "wrap_tool_call", "awrap_tool_call")]


def _for_each_call(middleware: Middleware) -> Middleware:
    if isinstance(middleware, HumanInTheLoopMiddleware):
        middleware = copy.copy(middleware)
        middleware.interrupt_mode = "per_call"
    elif _overrides(middleware, "after_model", "aafter_model"):
        raise ValueError(
            f"{middleware.name} acts on the model's messages, so it cannot guard a script's calls. "
            "Give it, and any tools that it guards, to the agent alone"
        )
    return middleware


def _agent_has_guards(runtime: Runtime) -> bool:
    """No public interface tells a tool which graph it is in. If this one has changed, assume the worst."""
    try:
        nodes = runtime.config["configurable"]["__pregel_call"].keywords["schedule_task"].__self__.nodes
        tool_nodes = [node.bound for node in nodes.values() if isinstance(node.bound, ToolNode)]
        return any(name.endswith(".after_model") for name in nodes) or any(
            node._wrap_tool_call or node._awrap_tool_call for node in tool_nodes
        )
    except (KeyError, AttributeError):
        return True
