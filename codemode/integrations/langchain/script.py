"""Runs one script as a subgraph, so that the agent's checkpointer keeps its ledger.

A call that interrupts is made again in a step of its own, where the person's answer can reach no other call.
The script is then resumed, and that call is given what came of the step.
"""

import operator
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any, NotRequired, TypedDict

from langchain_core.runnables import RunnableLambda
from langgraph.errors import GraphBubbleUp, GraphInterrupt, is_invalid_resume
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send, interrupt

from codemode.integrations.langchain import outcomes
from codemode.integrations.langchain.calls import Calls, UnsuitableTool, Withheld
from codemode.integrations.langchain.internals import Runtime, left_a_graph, own_checkpoints
from codemode.integrations.langchain.outcomes import Outcome
from codemode.integrations.scripts import Rejected, Scripts, Turn
from codemode.model_tool.content import content_of
from codemode.runtime.result import Call, Result
from codemode.tools import encoding
from codemode.tools.arguments import Arguments
from codemode.tools.gate import Pause

STOPS = (GraphBubbleUp, UnsuitableTool)


class _Waiting(TypedDict):
    id: str
    tool: str
    arguments: str
    shown: str
    is_for_gate: bool


class Reply(TypedDict):
    """What a script that has ended gives the agent."""

    ok: bool
    content: Any
    files: dict[str, bytes]
    calls: NotRequired[list[dict[str, Any]]]
    """The artifacts of its calls."""


def _merge(old: dict[str, Outcome], new: dict[str, Outcome | None]) -> dict[str, Outcome]:
    return {pause_id: outcome for pause_id, outcome in (old | new).items() if outcome}


class _State(TypedDict, total=False):
    ledger: str | None
    waiting: list[_Waiting]
    outcomes: Annotated[dict[str, Any], _merge]
    """By pause id, those that the script has not been given yet."""
    artifacts: Annotated[list[dict[str, Any]], operator.add]
    reply: Reply


class Script:
    """The graph for one `turn`. `scripts` runs its source, and `calls` makes its calls."""

    def __init__(self, scripts: Scripts, turn: Turn, calls: Calls) -> None:
        self._scripts, self._first_turn, self._calls = scripts, turn, calls
        graph = StateGraph(_State)
        graph.add_node("script", RunnableLambda(self._attempt, self._attempt_async))
        graph.add_node("call", RunnableLambda(self._ask, self._ask_async))
        graph.add_edge(START, "script").add_edge("call", "script")
        graph.add_conditional_edges("script", lambda s: [Send("call", one) for one in s["waiting"]] or END)
        self._graph = graph.compile(name="codemode")

    def run(self, runtime: Runtime | None) -> Reply:
        return _reply(self._graph.invoke({"ledger": None}, own_checkpoints(runtime)))

    async def run_async(self, runtime: Runtime | None) -> Reply:
        return _reply(await self._graph.ainvoke({"ledger": None}, own_checkpoints(runtime)))

    def _attempt(self, state: _State) -> _State:
        turn, left = self._turn(state), dict(state["outcomes"])

        def call(name: str, arguments: Arguments) -> Any:
            if pause_id := turn.answered_call:
                return outcomes.deliver(left.pop(pause_id))
            with _pausing(name, arguments):
                return self._calls.make(name, arguments)

        return self._with_artifacts(_after(self._scripts.run_sync(turn, call), state, left))

    async def _attempt_async(self, state: _State) -> _State:
        turn, left = self._turn(state), dict(state["outcomes"])

        async def call(name: str, arguments: Arguments) -> Any:
            if pause_id := turn.answered_call:
                return outcomes.deliver(left.pop(pause_id))
            with _pausing(name, arguments):
                return await self._calls.make_async(name, arguments)

        return self._with_artifacts(_after(await self._scripts.run(turn, call), state, left))

    def _with_artifacts(self, update: _State) -> _State:
        """They go in the graph's state, so that they outlast a pause."""
        return {**update, "artifacts": self._calls.take_artifacts()}

    def _turn(self, state: _State) -> Turn:
        answers = state["outcomes"]
        stop = next((Rejected(one["rejected"]) for one in answers.values() if "rejected" in one), None)
        return replace(self._first_turn, ledger=state["ledger"], approved=set(answers), stop=stop)

    def _ask(self, call: Any) -> _State:
        if _is_for_gate(call):
            return _ask_for_gate(call)
        try:
            outcome = self._calls.make(call["tool"], _arguments(call))
        except Exception as error:
            outcome = error
        return self._with_artifacts(_answered(call, outcome))

    async def _ask_async(self, call: Any) -> _State:
        if _is_for_gate(call):
            return _ask_for_gate(call)
        try:
            outcome = await self._calls.make_async(call["tool"], _arguments(call))
        except Exception as error:
            outcome = error
        return self._with_artifacts(_answered(call, outcome))


@contextmanager
def _pausing(name: str, arguments: Arguments) -> Generator[None]:
    try:
        yield
    except GraphInterrupt as stop:
        if left_a_graph(stop):  # its finished steps would run again
            raise UnsuitableTool(
                f"{name} runs a graph that interrupts; give it to the agent, not to codemode_tool"
            ) from None
        raise Pause(arguments) from None


def _after(result: Result, state: _State, left: dict[str, Outcome]) -> _State:
    if result.pending:
        given = dict.fromkeys(state["outcomes"].keys() - left.keys())
        return {"ledger": result.ledger, "waiting": [*map(_waiting, result.pending)], "outcomes": given}
    # The graph has made these, so the result must not say that they still waited.
    made = {pause_id for pause_id, outcome in left.items() if "value" in outcome or "error" in outcome}
    result.unused_calls = [call for call in result.unused_calls if call.pause_id not in made]
    result.notes += (
        f"{outcome['call']} was approved and made, though the script did not come to it again."
        for outcome in left.values()
        if "value" in outcome or "in_doubt" in outcome
    )
    text, shown = content_of(result)
    images = [{"type": "image", "base64": one.base64, "mime_type": one.mime_type} for one in shown]
    content = [{"type": "text", "text": text}, *images] if images else text
    reply = Reply(ok=result.ok, content=content, files=result.files)
    return {"ledger": None, "waiting": [], "outcomes": dict.fromkeys(state["outcomes"]), "reply": reply}


def _waiting(call: Call) -> _Waiting:
    is_for_gate = call.paused_by != "tool"
    arguments = call.arguments if is_for_gate or not call.pause else call.pause.args[0]
    return _Waiting(
        id=str(call.pause_id),
        tool=call.tool,
        arguments=encoding.encode(arguments).decode(),
        shown=str(call),
        is_for_gate=is_for_gate,
    )


def _arguments(call: _Waiting) -> Any:
    return encoding.decode(call["arguments"].encode())


def _is_for_gate(call: _Waiting) -> bool:
    if "is_for_gate" not in call:
        raise ValueError("another release of codemode paused this script; answer it with that release")
    return call["is_for_gate"]


def _ask_for_gate(call: _Waiting) -> _State:
    """The CodeMode's own approver has paused it, so the call itself is made when the script goes on."""
    answer = interrupt({"type": "tool_approval", "name": call["tool"], "args": _arguments(call)})
    if answer is True or answer == {"type": "approve"}:
        return {"outcomes": {call["id"]: {"call": call["shown"]}}}
    return _answered(call, Withheld(f"{call['shown']} was not approved."))


def _answered(call: _Waiting, outcome: Any) -> _State:
    if isinstance(outcome, STOPS) or is_invalid_resume(outcome):
        raise outcome
    return {"outcomes": {call["id"]: {"call": call["shown"], **outcomes.of(outcome)}}}


def _reply(state: Any) -> Reply:
    if "reply" not in state:
        raise UnsuitableTool("a tool interrupted, but this script is not inside a graph")
    return state["reply"] | {"calls": state["artifacts"]}  # type: ignore[no-any-return]
