import asyncio
import re
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    TodoListMiddleware,
    ToolCallLimitMiddleware,
    wrap_tool_call,
)
from langchain.tools import InjectedState, InjectedToolCallId, ToolRuntime, tool
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from codemode import CodeMode, Image, Pause
from codemode.integrations.langchain import UnsuitableTool, codemode_tool
from tests.codemode.pictures import PNG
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
    assert list(one_tool.args) == ["script", "resume"] and "amount: int" in one_tool.description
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
    assert 'note(text="a") completed' in reply(state).content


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


def test_a_rejection_ends_the_script_and_a_fix_repeats_nothing(mode, bank, made, invoke):
    guards = [HumanInTheLoopMiddleware({"note": {"allowed_decisions": ["approve", "reject"]}})]
    script = """
import asyncio
await asyncio.gather(tools.note("a"), tools.note("b"), return_exceptions=True)
await tools.charge()
"""

    def charge() -> None:
        """Charges."""
        made.append("charged")

    one_tool = codemode_tool([*bank, charge], mode, middleware=guards)
    agent = agent_for(script, one_tool, checkpointer=InMemorySaver())
    questions = {q.value["args"]["text"]: q.id for q in invoke(agent, START_OF_CHAT, THREAD)["__interrupt__"]}
    answers = {questions["a"]: {"type": "approve"}, questions["b"]: {"type": "reject"}}
    failed = reply(invoke(agent, Command(resume=answers), THREAD))
    assert made == ["a"] and failed.status == "error"
    assert 'note(text="a") completed' in failed.content and 'note(text="b") was refused' in failed.content
    resume = re.search(r'"resume": "(\w+)"', failed.content)[1]
    assert invoke(one_tool, {"script": "tools.note('a')", "resume": resume}).startswith("a\n")
    assert "no run to resume" in invoke(one_tool, {"script": "tools.charge()", "resume": resume})
    assert made == ["a"]


def test_the_model_learns_of_an_approved_call_that_the_script_strays_from(mode, bank, made):
    script = "import time; tools.pay(time.time_ns())"
    agent = agent_for(script, codemode_tool(bank, mode), checkpointer=InMemorySaver())
    [question] = agent.invoke(START_OF_CHAT, THREAD)["__interrupt__"]
    said = reply(agent.invoke(Command(resume=True), THREAD)).content
    assert made == [question.value] and f"pay(amount={question.value}) was approved and made" in said
    assert "was not made" not in said


def test_the_gates_own_pause_is_an_interrupt(bank, made, invoke):
    def later(call):
        raise Pause

    with CodeMode(ask=["note"], approve=later) as cm:
        script = "for text in 'abc':\n  try: tools.note(text)\n  except Exception: pass"
        agent = agent_for(script, codemode_tool(bank, cm), checkpointer=InMemorySaver())
        assert invoke(agent, START_OF_CHAT, THREAD)["__interrupt__"][0].value["args"] == {"text": "a"}
        invoke(agent, Command(resume=True), THREAD)
        assert "not approved" in reply(invoke(agent, Command(resume="no"), THREAD)).content
    assert made == ["a"]


def test_return_types_are_declared_and_bytes_pass(mode):
    @tool(response_format="content_and_artifact")
    def read(runtime: ToolRuntime) -> tuple[bytes, dict]:
        """Reads."""
        return b"\xff\x00", {}

    async def sizes(data: bytes) -> list[int]:
        """Measures."""
        return [len(data)]

    one_tool = codemode_tool([read, sizes], mode)
    assert "-> list[int]" in one_tool.description and "-> Any" not in one_tool.description
    assert asyncio.run(one_tool.ainvoke({"script": "tools.sizes(tools.read())"})) == "[2]"


def test_middleware_that_guards_no_call_needs_no_passing(mode, bank):
    todos = [TodoListMiddleware()]
    for passed in (None, todos):
        agent = agent_for("tools.note('a')", codemode_tool(bank, mode, middleware=passed), middleware=todos)
        assert reply(agent.invoke(START_OF_CHAT)).content == "a"
    limits = [ToolCallLimitMiddleware(run_limit=1)]
    with pytest.raises(ValueError, match=r"middleware=\[\]"):
        agent_for("1", codemode_tool(bank, mode), middleware=limits).invoke(START_OF_CHAT)


@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_calls_output_and_tools_own_events_are_in_the_custom_stream(mode, subgraphs, is_async):
    def work(runtime: ToolRuntime) -> int:
        """Works."""
        get_stream_writer()("half")
        runtime.stream_writer("whole")
        return 1

    async def gather(stream):
        return [chunk async for chunk in stream]

    agent = agent_for("print(tools.work(), end='')", codemode_tool([work], mode))
    stream = (agent.astream if is_async else agent.stream)(
        START_OF_CHAT, stream_mode="custom", subgraphs=subgraphs
    )
    chunks = [c[1] if subgraphs else c for c in (asyncio.run(gather(stream)) if is_async else stream)]
    assert [chunk for chunk in chunks if isinstance(chunk, str)] == ["half", "whole"]
    ours = [chunk["codemode"] for chunk in chunks if isinstance(chunk, dict)]
    assert [event["type"] for event in ours] == ["call_started", "call_ended", "output"]
    assert ours[0]["call"]["tool"] == "work" and ours[2]["text"] == "1"


def test_a_session_is_one_threads_and_keeps_its_files_and_variables_through_a_pause(file_mode, bank, invoke):
    one_tool = codemode_tool(bank, file_mode, sessions=True, files=lambda runtime: {"log": "a"})
    graph = StateGraph(MessagesState).add_node("tools", ToolNode([one_tool]))
    graph = graph.add_edge(START, "tools").compile(InMemorySaver())

    def send(script, thread="1"):
        state = invoke(graph, {"messages": [calling(script)]}, {"configurable": {"thread_id": thread}})
        return state["messages"][-1]

    failed = send("total = 0; open('log', 'a').write('b'); 1/0")
    assert failed.status == "error" and failed.artifact == {"files": {"log": b"ab"}}
    assert "NameError" in send("total", thread="2").content
    send("total += 1; tools.pay(1)")
    invoke(graph, Command(resume=True), THREAD)
    assert send("open('out', 'w').write(open('log').read() * total)").artifact == {"files": {"out": b"ab"}}
    with pytest.raises(ValueError, match="needs a thread"):
        one_tool.invoke({"script": "1"})


def test_an_answered_call_keeps_its_images_and_its_doubt(mode):
    def scan(fails: bool) -> list:
        """Scans, once a person has answered."""
        interrupt("?")
        if fails:
            raise TimeoutError("no reply")
        return [Image(PNG), b"\xff"]

    def content(script):
        agent = agent_for(script, codemode_tool([scan], mode), checkpointer=InMemorySaver())
        agent.invoke(START_OF_CHAT, THREAD)
        return reply(agent.invoke(Command(resume=True), THREAD)).content

    text, image = content("tools.scan(False)[1][0]")
    assert (text["text"], image["base64"]) == ("255\n[1 image attached]", Image(PNG).base64)
    assert "may or may not have taken effect" in content("tools.scan(True)")


def test_the_artifacts_of_a_scripts_calls_reach_the_agent_across_a_pause(mode):
    @tool(response_format="content_and_artifact")
    def search(query: str) -> tuple[str, list[str]]:
        """Searches."""
        if query == "b":
            interrupt("May I?")
        return "found", [f"source of {query}"]

    one_tool = codemode_tool([search], mode)
    agent = agent_for("[tools.search(query) for query in 'abc']", one_tool, checkpointer=InMemorySaver())
    agent.invoke(START_OF_CHAT, THREAD)
    message = reply(agent.invoke(Command(resume=True), THREAD))
    assert message.artifact == {"calls": [{"tool": "search", "artifact": [f"source of {q}"]} for q in "abc"]}
