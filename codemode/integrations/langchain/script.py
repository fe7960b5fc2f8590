"""Runs one script as a subgraph, so that the agent's checkpointer keeps its journal.

A call that interrupts is made again in a step of its own, where the person's answer can reach no other call.
"""

from typing import Any, TypedDict

from langchain_core.runnables import RunnableLambda
from langchain_core.tools import ToolException
from langgraph.errors import GraphBubbleUp, GraphInterrupt, is_invalid_resume
from langgraph.graph import END, START, StateGraph

from codemode.facade import CodeMode
from codemode.integrations import journal
from codemode.integrations.journal import Attempt, Diverged, Entry
from codemode.integrations.langchain.calls import Calls, UnsuitableTool
from codemode.integrations.langchain.internals import Runtime, left_a_graph, own_checkpoints
from codemode.integrations.specs import Spec
from codemode.model_tool.content import content_of
from codemode.runtime.result import Result
from codemode.tools.arguments import Arguments

_STOPS = (GraphBubbleUp, UnsuitableTool)


class _State(TypedDict, total=False):
    journal: list[Entry]
    waiting: int | None
    ok: bool
    content: Any


class Script:
    def __init__(self, source: str, mode: CodeMode, specs: list[Spec], calls: Calls) -> None:
        self._source, self._mode, self._specs, self._calls = source, mode, specs, calls
        graph = StateGraph(_State)
        graph.add_node("script", RunnableLambda(self._attempt, self._attempt_async))
        graph.add_node("call", RunnableLambda(self._ask, self._ask_async))
        graph.add_edge(START, "script").add_edge("call", "script")
        graph.add_conditional_edges("script", lambda state: END if state["waiting"] is None else "call")
        self._graph = graph.compile(name="codemode")

    def run(self, runtime: Runtime | None) -> Any:
        return _reply(self._graph.invoke({"journal": []}, own_checkpoints(runtime)))

    async def run_async(self, runtime: Runtime | None) -> Any:
        return _reply(await self._graph.ainvoke({"journal": []}, own_checkpoints(runtime)))

    def _attempt(self, state: _State) -> _State:
        attempt = Attempt(self._mode, state["journal"], _STOPS)
        try:
            return _ended(attempt.run_sync(self._source, self._specs, self._calls.make))
        except (GraphInterrupt, Diverged) as stop:
            return _stopped(attempt, stop)

    async def _attempt_async(self, state: _State) -> _State:
        attempt = Attempt(self._mode, state["journal"], _STOPS)
        try:
            return _ended(await attempt.run(self._source, self._specs, self._calls.make_async))
        except (GraphInterrupt, Diverged) as stop:
            return _stopped(attempt, stop)

    def _ask(self, state: _State) -> _State:
        try:
            return _answered(state, self._calls.make(*_waiting_call(state)))
        except Exception as error:
            return _answered(state, error)

    async def _ask_async(self, state: _State) -> _State:
        try:
            return _answered(state, await self._calls.make_async(*_waiting_call(state)))
        except Exception as error:
            return _answered(state, error)


def _reply(state: Any) -> Any:
    if "content" not in state:
        raise UnsuitableTool("a tool interrupted, but this script is not inside a graph")
    if not state["ok"]:
        raise ToolException(state["content"])
    return state["content"]


def _ended(result: Result) -> _State:
    text, shown = content_of(result)
    images = [{"type": "image", "base64": one.base64, "mime_type": one.mime_type} for one in shown]
    content = [{"type": "text", "text": text}, *images] if images else text
    return {"journal": [], "waiting": None, "ok": result.ok, "content": content}


def _stopped(attempt: Attempt, stop: Exception) -> _State:
    if isinstance(stop, Diverged):
        return {"journal": [], "waiting": None, "ok": False, "content": str(stop)}
    if left_a_graph(stop):  # its finished steps would run again
        name = attempt.stopping_call["tool"]
        raise UnsuitableTool(
            f"{name} runs a graph that interrupts; give it to the agent, not to codemode_tool"
        )
    return {"journal": attempt.journal, "waiting": attempt.stopped_at}


def _waiting_call(state: Any) -> tuple[str, Arguments]:
    entry = state["journal"][state["waiting"]]
    return entry["tool"], journal.arguments_of(entry)


def _answered(state: Any, outcome: Any) -> _State:
    if isinstance(outcome, _STOPS) or is_invalid_resume(outcome):
        raise outcome
    entries = list(state["journal"])
    entries[state["waiting"]] = journal.settled(entries[state["waiting"]], outcome)
    return {"journal": entries}
