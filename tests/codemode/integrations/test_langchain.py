import asyncio
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolCallLimitMiddleware, wrap_tool_call
from langchain.tools import InjectedState, InjectedToolCallId, ToolRuntime, tool
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from codemode import CodeMode
from codemode.integrations.langchain import UnsuitableTool, codemode_tool
from tests.corpus import shop_tools

THREAD = {"configurable": {"thread_id": "1"}}
START_OF_CHAT = {"messages": [("user", "go")]}


class Model(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def calling(*scripts):
    calls = [{"name": "codemode", "args": {"script": s}, "id": f"c{n}"} for n, s in enumerate(scripts)]
    return AIMessage("", tool_calls=calls)


def agent_for(script, one_tool, **options):
    return create_agent(Model(messages=iter([calling(script), "done"])), [one_tool], **options)


def reply(state):
    return next(message for message in state["messages"] if message.type == "tool")


@pytest.fixture(params=["sync", "async"])
def invoke(request):
    if request.param == "sync":
        return lambda graph, *args, **options: graph.invoke(*args, **options)
    return lambda graph, *args, **options: asyncio.run(graph.ainvoke(*args, **options))


@pytest.fixture
def made():
    return []


@pytest.fixture
def bank(made):
    @tool
    def note(text: str) -> str:
        """Notes it."""
        made.append(text)
        return text

    @tool
    def pay(amount: int) -> dict:
        """Pays, if a person agrees."""
        if not interrupt(amount):
            raise PermissionError("declined")
        made.append(amount)
        return {"paid": amount}

    return [note, pay]


def test_the_corpus_gives_its_results(data_mode, check_corpus_text, invoke):
    one_tool = codemode_tool(shop_tools.TOOLS, data_mode)
    check_corpus_text(lambda script: reply(invoke(agent_for(script, one_tool), START_OF_CHAT)).content)


def test_it_works_outside_a_graph_and_values_keep_their_types(mode, bank, invoke):
    one_tool = codemode_tool(bank, mode)
    assert invoke(one_tool, {"script": "[tools.note('12'), tools.note('{}')]"}) == '["12", "{}"]'
    assert list(one_tool.args) == ["script"] and "amount: int" in one_tool.description
    failed = invoke(one_tool, calling("1/0").tool_calls[0])
    assert failed.status == "error" and "ZeroDivisionError" in failed.content


def test_a_script_cannot_start_scripts(mode, bank):
    one_tool = codemode_tool([*bank, codemode_tool(bank, mode)], mode)
    assert one_tool.invoke({"script": "tools.note('a')"}) == "a"
    assert "no tool named" in one_tool.invoke({"script": "tools.codemode('1')"})


def test_tools_get_the_agents_state_and_context_and_a_script_cannot_forge_them(mode, invoke):
    @tool
    def who(
        runtime: ToolRuntime[str],
        state: Annotated[dict, InjectedState],
        call_id: Annotated[str, InjectedToolCallId],
    ) -> list:
        """Says who asks."""
        return [runtime.context, state["messages"][0].content, call_id == runtime.tool_call_id]

    def ask(script):
        agent = agent_for(script, codemode_tool([who], mode), context_schema=str)
        return reply(invoke(agent, START_OF_CHAT, context="ann")).content

    assert ask("tools.who()") == '["ann", "go", true]'
    assert "no parameter 'state'" in ask("tools.who(state={})")


def test_each_answer_reaches_its_own_call_and_none_is_made_twice(mode, bank, made, invoke):
    script = """
tools.note("first")
paid = []
for amount in (1, 2, 3):
    try: paid.append(tools.pay(amount)["paid"])
    except BaseException: tools.note(f"not {amount}")
paid
"""
    saver, model = InMemorySaver(), Model(messages=iter([calling(script), "done"]))

    def step(message):  # a new agent each time: only the checkpoint lasts
        return invoke(create_agent(model, [codemode_tool(bank, mode)], checkpointer=saver), message, THREAD)

    state = step(START_OF_CHAT)
    for amount, verdict in ((1, True), (2, False), (3, True)):
        [question] = state["__interrupt__"]
        assert question.value == amount and amount not in made
        state = step(Command(resume={question.id: verdict} if amount < 3 else verdict))
    assert made == ["first", 1, "not 2", 3]
    assert reply(state).content == "[1, 3]"


def test_one_plain_answer_does_not_approve_the_next_call_too(mode, bank, made, invoke):
    agent = agent_for("tools.pay(1); tools.pay(2)", codemode_tool(bank, mode), checkpointer=InMemorySaver())
    invoke(agent, START_OF_CHAT, THREAD)
    assert [one.value for one in invoke(agent, Command(resume=True), THREAD)["__interrupt__"]] == [2]
    assert made == [1]


def test_a_script_beside_a_paused_one_is_not_run_again(mode, bank, made, invoke):
    graph = StateGraph(MessagesState).add_node("tools", ToolNode([codemode_tool(bank, mode)]))
    graph = graph.add_edge(START, "tools").compile(InMemorySaver())
    slower = "import time; noted = tools.note('a'); time.sleep(0.5); noted"
    invoke(graph, {"messages": [calling(slower, "tools.note('b'); tools.pay(1)")]}, THREAD)
    state = invoke(graph, Command(resume=True), THREAD)
    assert [message.content for message in state["messages"][1:]] == ["a", '{"paid": 1}']
    assert sorted(map(str, made)) == ["1", "a", "b"]


def test_human_in_the_loop_middleware_is_applied_or_the_script_is_refused(mode, bank, made, invoke):
    guards, script = [HumanInTheLoopMiddleware({"note": True})], "tools.note('a'); tools.note('b')"
    with pytest.raises(ValueError, match="middleware="):
        invoke(agent_for(script, codemode_tool(bank, mode), middleware=guards), START_OF_CHAT)

    one_tool = codemode_tool(bank, mode, middleware=guards)
    agent = agent_for(script, one_tool, middleware=guards, checkpointer=InMemorySaver())
    assert "note" in str(invoke(agent, START_OF_CHAT, THREAD)["__interrupt__"]) and not made
    with pytest.raises(ValueError):
        invoke(agent, Command(resume={"type": "nonsense"}), THREAD)
    invoke(agent, Command(resume={"type": "approve"}), THREAD)
    state = invoke(agent, Command(resume={"type": "reject", "message": "not b"}), THREAD)
    assert made == ["a"] and "not b" in reply(state).content


def test_approving_a_whole_script_approves_none_of_its_calls(mode, bank, made, invoke):
    guards = [HumanInTheLoopMiddleware({"codemode": True, "note": True}, interrupt_mode="per_call")]
    one_tool = codemode_tool(bank, mode, middleware=guards)
    agent = agent_for("tools.note('a')", one_tool, middleware=guards, checkpointer=InMemorySaver())
    invoke(agent, START_OF_CHAT, THREAD)
    assert invoke(agent, Command(resume={"type": "approve"}), THREAD)["__interrupt__"] and not made
    assert reply(invoke(agent, Command(resume={"type": "approve"}), THREAD)).content == "a"
    assert made == ["a"]


def test_what_middleware_hides_stays_hidden(mode, bank):
    @wrap_tool_call
    def redact(request, handler):
        message = handler(request)
        message.content = message.content.replace("secret", "***")
        return message

    script = "tools.note('a secret')"
    assert codemode_tool(bank, mode, middleware=[redact]).invoke({"script": script}) == "a ***"
    with pytest.raises(ValueError, match="middleware="):
        agent_for(script, codemode_tool(bank, mode), middleware=[redact]).invoke(START_OF_CHAT)
    with pytest.raises(ValueError, match="cannot guard"):
        codemode_tool(bank, mode, middleware=[ToolCallLimitMiddleware(run_limit=1)])


@pytest.mark.parametrize("name", ["hand_off", "delegate"])
def test_a_tool_that_steers_the_graph_is_an_error_that_no_script_can_catch(mode, name, invoke):
    @tool
    def hand_off() -> Command:
        """Leaves."""
        return Command(goto="other", graph=Command.PARENT)

    @tool
    def delegate() -> None:
        """Runs a graph."""
        graph = StateGraph(MessagesState).add_node("ask", lambda state: interrupt("?")).add_edge(START, "ask")
        graph.compile().invoke(START_OF_CHAT)

    one_tool = codemode_tool([hand_off, delegate], mode)
    agent = agent_for(f"try: tools.{name}()\nexcept Exception: pass", one_tool, checkpointer=InMemorySaver())
    with pytest.raises(UnsuitableTool, match=name):
        invoke(agent, START_OF_CHAT, THREAD)


def test_patterns_name_the_frameworks_tools(bank, made):
    with CodeMode(deny=["pay"]) as cm:
        assert "does not allow" in codemode_tool(bank, cm).invoke({"script": "tools.note('a'); tools.pay(1)"})
    assert made == ["a"]
    with pytest.raises(ValueError, match="Did you mean 'pay'"):
        codemode_tool(bank, CodeMode(deny=["pya"]))
