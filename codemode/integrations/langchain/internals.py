"""All that leans on LangGraph's private names, because no public one does the job."""

import hashlib
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import ModelCallLimitMiddleware, TodoListMiddleware
from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.prebuilt import ToolNode, ToolRuntime

Runtime = ToolRuntime[Any, Any]


def own_checkpoints(runtime: Runtime | None) -> RunnableConfig:
    """LangGraph numbers a node's subgraphs as they start, so two scripts in one node could swap ledgers."""
    config = ensure_config()
    if runtime and (pad := config["configurable"].get("__pregel_scratchpad")):
        number = int.from_bytes(hashlib.sha256(str(runtime.tool_call_id).encode()).digest()[:8])
        config["configurable"]["__pregel_scratchpad"] = replace(pad, subgraph_counter=lambda: number)
    return config


def writing_to(writer: Callable[[Any], None]) -> RunnableConfig:
    """The present config, but with `get_stream_writer()` giving `writer`."""
    config = ensure_config()
    if runtime := config["configurable"].get("__pregel_runtime"):
        config["configurable"]["__pregel_runtime"] = runtime.override(stream_writer=writer)
    return config


def acts_on_calls(middleware: object) -> bool:
    """Whether its `after_model` may stop a call to one of a script's tools. A subclass may do anything."""
    return type(middleware) not in (ModelCallLimitMiddleware, TodoListMiddleware)


def agent_has_guards(runtime: Runtime) -> bool:
    """Whether the graph that a tool is in has middleware that could stop a call. In doubt, it has."""
    try:
        nodes = runtime.config["configurable"]["__pregel_call"].keywords["schedule_task"].__self__.nodes
        tool_nodes = [node.bound for node in nodes.values() if isinstance(node.bound, ToolNode)]
        hooks = [node.bound for name, node in nodes.items() if name.endswith(".after_model")]
        return any(acts_on_calls((hook.func or hook.afunc).__self__) for hook in hooks) or any(
            node._wrap_tool_call or node._awrap_tool_call for node in tool_nodes
        )
    except (KeyError, AttributeError):
        return True


def left_a_graph(error: Exception) -> bool:
    """Whether `error` was raised inside a graph that a tool ran."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith("langgraph.pregel") for module in modules)
