"""An agent that a test starts, and kills: `python bank.py FRAMEWORK FOLDER start|yes|no`."""

import asyncio
import pickle
import sys
from pathlib import Path

FOLDER, ANSWER = Path(sys.argv[2]), sys.argv[3]
STATE = FOLDER / "state"
SCRIPT = """
receipt = tools.charge(5)
try: tools.refund(receipt)
except Exception: pass
tools.charge(1)
"""


def charge(cents: int) -> str:
    """Charges the card."""
    with (FOLDER / "effects").open("a") as effects:
        print("charge", cents, file=effects)
    return f"receipt-{cents}"


def refund(receipt: str) -> None:
    """Gives the money back."""
    with (FOLDER / "effects").open("a") as effects:
        print("refund", receipt, file=effects)


def on_pydantic_ai():
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, Tool
    from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from codemode.integrations.pydantic_ai import CodeModeCapability

    def respond(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("codemode", {"script": SCRIPT}, "call_0")])
        return ModelResponse([TextPart(messages[-1].parts[0].content)])

    agent = Agent(
        FunctionModel(respond),
        output_type=[str, DeferredToolRequests],
        tools=[charge, Tool(refund, requires_approval=True)],
        capabilities=[CodeModeCapability()],
    )
    if ANSWER == "start":
        result = asyncio.run(agent.run("go"))
        STATE.write_bytes(result.all_messages_json())
        return agent, result.output.metadata["call_0"]["tool"]
    history = ModelMessagesTypeAdapter.validate_json(STATE.read_bytes())
    results = DeferredToolResults(approvals={"call_0": ANSWER == "yes"})
    return agent, asyncio.run(agent.run(message_history=history, deferred_tool_results=results)).output


def on_langgraph():
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langchain_core.messages import AIMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    from langgraph.types import Command

    from codemode.integrations.langchain import codemode_tool

    saver, thread = InMemorySaver(), {"configurable": {"thread_id": "1"}}
    tool = codemode_tool([charge, refund], middleware=[HumanInTheLoopMiddleware({"refund": True})])
    graph = StateGraph(MessagesState).add_node(ToolNode([tool])).add_edge(START, "tools").compile(saver)
    if ANSWER == "start":
        call = {"name": "codemode", "args": {"script": SCRIPT}, "id": "call_0"}
        state = graph.invoke({"messages": [AIMessage("", tool_calls=[call])]}, thread)
        STATE.write_bytes(pickle.dumps([dict(saver.storage["1"]), dict(saver.writes), dict(saver.blobs)]))
        return graph, state["__interrupt__"][0].value["name"]
    stores = saver.storage["1"], saver.writes, saver.blobs
    for store, saved in zip(stores, pickle.loads(STATE.read_bytes()), strict=True):
        store.update(saved)
    state = graph.invoke(Command(resume={"type": "approve" if ANSWER == "yes" else "reject"}), thread)
    return graph, state["messages"][-1].content


agent, said = globals()[f"on_{sys.argv[1]}"]()
print(said, flush=True)
sys.stdin.read()
