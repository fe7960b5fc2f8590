"""Times one turn of an agent, whose scripted model sends one script, through each framework's adapter."""

import asyncio
import statistics
import time

import agents
import pydantic_ai
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic_ai.models.function import FunctionModel

from codemode import CodeMode
from codemode.integrations.langchain import codemode_tool
from codemode.integrations.openai_agents import codemode_tools
from codemode.integrations.pydantic_ai import CodeModeCapability

SIZES = (20, 10), (200, 10), (20, 100)  # tools and calls


def price_tool(number):
    async def price(item: int, note: str = "", in_stock: bool = False) -> dict[str, int]:
        """Gives the price of an item."""
        return {"cents": 1}

    price.__name__ = price.__qualname__ = f"price_{number}"
    return price


def with_no_framework(cm, tools, script):
    tool = cm.tool(tools=tools)

    async def turn():
        return (await tool.call({"script": script})).text

    return turn


def with_pydantic_ai(cm, tools, script):
    async def model(messages, info):
        if len(messages) == 1:
            return pydantic_ai.ModelResponse([pydantic_ai.ToolCallPart("codemode", {"script": script})])
        return pydantic_ai.ModelResponse([pydantic_ai.TextPart(messages[-1].parts[0].content)])

    agent = pydantic_ai.Agent(FunctionModel(model), tools=tools, capabilities=[CodeModeCapability(cm)])

    async def turn():
        return (await agent.run("Go.")).output

    return turn


def with_langgraph(cm, tools, script):
    graph = StateGraph(MessagesState).add_node("tools", ToolNode([codemode_tool(tools, cm)]))
    graph = graph.add_edge(START, "tools").compile()

    async def turn():
        request = AIMessage("", tool_calls=[{"name": "codemode", "args": {"script": script}, "id": "1"}])
        return (await graph.ainvoke({"messages": [request]}))["messages"][-1].content

    return turn


def with_openai_agents(cm, tools, script):
    wrapped = codemode_tools(map(agents.function_tool, tools), cm)

    async def turn():
        replies = [[function_call("codemode", {"script": script}, call_id="1")], [assistant_message("Done.")]]
        agent = agents.Agent("shop", model=ScriptedModel(replies), tools=wrapped)
        return (await agents.Runner.run(agent, "Go.")).new_items[1].output

    return turn


async def milliseconds(adapter, cm, tools, calls):
    script = f"sum([(await tools.price_0(item=n))['cents'] for n in range({calls})])"
    turn, times = adapter(cm, [price_tool(number) for number in range(tools)], script), []
    for _ in range(9):
        await asyncio.sleep(0.02)
        began = time.perf_counter()
        text = await turn()
        times.append(time.perf_counter() - began)
        assert text == str(calls), text
    return statistics.median(times) * 1000


async def main():
    agents.set_tracing_disabled(True)
    print(f"{'ms':20}" + "".join(f"{f'{tools} tools, {calls} calls':>22}" for tools, calls in SIZES))
    async with CodeMode() as cm:
        for adapter in with_no_framework, with_pydantic_ai, with_langgraph, with_openai_agents:
            times = [await milliseconds(adapter, cm, *size) for size in SIZES]
            print(f"{adapter.__name__:20}" + "".join(f"{each:22.1f}" for each in times))


if __name__ == "__main__":
    asyncio.run(main())
