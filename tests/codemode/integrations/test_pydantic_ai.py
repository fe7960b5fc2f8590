import asyncio
import copy
import json
import re

import pytest
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ExternalToolset,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolDefinition,
    ToolReturn,
    UsageLimitExceeded,
    UsageLimits,
    UserError,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks
from pydantic_ai.messages import (
    ModelMessagesTypeAdapter,
    ModelResponse,
    TextPart,
    ToolCallPart,
    sanitize_messages,
)
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from codemode import CodeMode, Pause
from codemode.integrations.pydantic_ai import CodeModeCapability, CodeModeToolset, ScriptEvent
from tests.codemode.pictures import PNG
from tests.corpus import shop_tools


def respond(messages, info):
    """Runs the prompt as a script, and answers with what came back."""
    if len(messages) == 1:
        return ModelResponse([ToolCallPart("codemode", {"script": messages[0].parts[0].content}, "call_0")])
    return ModelResponse([TextPart(str(messages[-1].parts[0].content))])


def agent_with(**options):
    return Agent(FunctionModel(respond), output_type=[str, DeferredToolRequests], **options)


def run(agent, *args, **options):
    return asyncio.run(agent.run(*args, **options))


def answer(agent, paused, verdict=True):
    history = ModelMessagesTypeAdapter.validate_json(paused.all_messages_json())
    results = paused.output.build_results(approvals={paused.output.approvals[0].tool_call_id: verdict})
    return run(agent, message_history=history, deferred_tool_results=results)


@pytest.fixture
def made():
    return []


@pytest.fixture
def bank(made):
    async def note(text: str) -> str:
        await asyncio.sleep(0.7 if text == "slow" else 0)
        made.append(text)
        if text == "bad":
            raise KeyError("no")
        return text

    def pay(ctx: RunContext, amount: int) -> int:
        if amount > 10 and not ctx.tool_call_approved:
            raise ApprovalRequired({"why": "large"})
        made.append(amount)
        return amount

    def close() -> None:
        made.append("closed")

    return [note, pay, Tool(close, requires_approval=True)]


def test_the_corpus_gives_its_results(data_mode, check_corpus_text):
    agent = agent_with(tools=shop_tools.TOOLS, capabilities=[CodeModeCapability(data_mode)])
    check_corpus_text(lambda script: run(agent, script).output)


def test_the_model_sees_one_tool_and_those_that_need_approval(mode, bank):
    def look(messages, info):
        tools = {tool.name: tool.description for tool in info.function_tools}
        assert tools.keys() == {"codemode", "close"} and "amount: int" in tools["codemode"]
        return ModelResponse([TextPart("seen")])

    agent = Agent(FunctionModel(look), toolsets=[CodeModeToolset(FunctionToolset(bank), mode)])
    assert run(agent, "hi").output == "seen"


def test_calls_get_the_agents_context_validation_and_hooks(mode):
    def refuse_zero(ctx, n):
        if not n:
            raise ModelRetry("not zero")

    def scale(ctx: RunContext[int], n: int) -> int:
        return n * ctx.deps

    seen, hooks = [], Hooks()

    @hooks.on.before_tool_execute
    async def watch(ctx, *, call, tool_def, args):
        seen.append(call.tool_name)
        return args

    tools = [Tool(scale, args_validator=refuse_zero)]
    agent = agent_with(tools=tools, deps_type=int, capabilities=[hooks, CodeModeCapability(mode)])
    assert run(agent, "tools.scale(n=2)", deps=21).output == "42"
    assert "not zero" in run(agent, "tools.scale(n=0)", deps=21).output
    assert seen == ["codemode", "scale", "codemode"]


def test_each_approval_pauses_the_script_and_no_call_is_made_twice(mode, bank, made):
    agent = agent_with(tools=bank, capabilities=[CodeModeCapability(mode)])
    script = """
import asyncio
try: await tools.note("bad")
except KeyError as error: print(error)
while True:
    try:
        got = await asyncio.gather(tools.pay(50), tools.pay(1), tools.note("slow"), tools.pay(60))
        break
    except Exception: await tools.note("caught")
await tools.close()
got
"""
    result, asked = run(agent, script), []
    while isinstance(result.output, DeferredToolRequests):
        [request] = result.output.metadata.values()
        asked.append({call["arguments"].get("amount", call["tool"]) for call in request["calls"]})
        assert asked[-1].isdisjoint(made) and "closed" not in made
        result = answer(agent, result)
    assert asked == [{50, 60}, {"close"}]
    assert sorted(map(str, made)) == ["1", "50", "60", "bad", "closed", "slow"]
    assert result.output == "'no'\n[value]\n[50, 1, \"slow\", 60]"


def test_a_denied_call_is_not_made(mode, bank, made):
    agent = agent_with(tools=bank, capabilities=[CodeModeCapability(mode)])
    assert "denied" in answer(agent, run(agent, "tools.pay(1); tools.pay(50)"), False).output
    assert made == [1]


@pytest.mark.parametrize("sessions", [False, True])
def test_after_a_denial_the_model_knows_which_calls_took_effect(mode, bank, made, sessions):
    agent = agent_with(tools=bank, capabilities=[CodeModeCapability(mode, sessions=sessions)])
    paused = answer(agent, run(agent, "tools.note('12A'); tools.pay(20); tools.pay(9900)"))
    other = agent_with(tools=bank, capabilities=[CodeModeCapability(mode, sessions=sessions)])
    denied = answer(other, paused, False)
    [note] = (
        item.content
        for message in denied.all_messages()[1:]
        for part in message.parts
        if part.part_kind == "user-prompt"
        for item in part.content
    )
    assert 'note(text="12A") completed' in note and "pay(amount=20) completed" in note
    assert "pay(amount=9900) is waiting" in note and made == ["12A", 20]


def test_an_approval_covers_only_the_call_that_was_shown(mode, bank, made):
    agent = agent_with(tools=bank, capabilities=[CodeModeCapability(mode)])
    paused = run(agent, "import time; tools.pay(time.time_ns())")
    assert "no approval covers" in answer(agent, paused).output and not made


def test_a_pause_is_resumed_once_and_never_without_its_ledger(mode, bank, made):
    first, second = (agent_with(tools=bank, capabilities=[CodeModeCapability(mode)]) for _ in range(2))
    paused = run(first, "tools.pay(1); tools.pay(50)")
    approval = paused.output.build_results(approve_all=True)
    with pytest.warns(UserWarning, match="metadata"):
        from_a_client = sanitize_messages(paused.all_messages(), resolved_tool_call_ids=["call_0"])
    assert "no record" in run(second, message_history=from_a_client, deferred_tool_results=approval).output
    assert made == [1]
    assert answer(second, paused).output.startswith("50")
    assert "already resumed" in answer(second, paused).output and made == [1, 50]


def test_an_application_may_store_only_new_messages(mode, bank, made):
    history, options = [], {"user_prompt": "tools.pay(20); tools.pay(30); tools.pay(40)"}
    for _ in range(4):
        agent = agent_with(tools=bank, capabilities=[CodeModeCapability(mode)])
        result = run(agent, message_history=copy.deepcopy(history), **options)
        history += ModelMessagesTypeAdapter.validate_json(result.new_messages_json())
        options = {"deferred_tool_results": DeferredToolResults(approvals={"call_0": True})}
    assert result.output.startswith("40") and made == [20, 30, 40]


def test_gathered_calls_take_one_round_and_the_request_shows_them_all(mode, bank, made):
    agent = agent_with(tools=bank, capabilities=[CodeModeCapability(mode)])
    paused = run(agent, "import asyncio; await asyncio.gather(*map(tools.pay, [20, 30, 40]))")
    request = paused.output.metadata["call_0"]
    assert request["calls"] == [
        {"why": "large", "tool": "pay", "arguments": {"amount": n}} for n in (20, 30, 40)
    ]
    assert request["arguments"] == {"calls": request["calls"]} and not made
    assert answer(agent, paused).output == "[20, 30, 40]" and sorted(made) == [20, 30, 40]


def test_the_gates_own_pause_is_answered_through_the_agent_and_a_replay_is_audited_as_one(
    bank, made, tmp_path
):
    def later(call):
        raise Pause

    with CodeMode(ask=["note"], approve=later, audit_log=tmp_path / "log") as cm:
        agent = agent_with(tools=bank, capabilities=[CodeModeCapability(cm)])
        paused = answer(agent, run(agent, "tools.pay(1); tools.note('a'); tools.note('b')"))
        assert made == [1, "a"] and paused.output.metadata["call_0"]["arguments"] == {"text": "b"}
        assert answer(agent, paused).output.startswith("b") and made == [1, "a", "b"]
    records = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [r["decision"] for r in records if r.get("tool") == "pay" and "decision" in r] == [
        "allowed",
        "replayed",
        "replayed",
    ]


def test_two_scripts_of_one_reply_pause_and_go_on_apart(mode, bank, made):
    def twice(messages, info):
        scripts = {"a": "tools.pay(1); tools.pay(20)", "b": "tools.pay(2); tools.pay(30); tools.pay(40)"}
        calls = [ToolCallPart("codemode", {"script": script}, name) for name, script in scripts.items()]
        return ModelResponse(calls) if len(messages) == 1 else respond(messages, info)

    agent = agent_with(tools=bank, capabilities=[CodeModeCapability(mode)])
    result = run(agent, "go", model=FunctionModel(twice))
    for _ in range(2):
        approval = result.output.build_results(approve_all=True)
        result = run(agent, message_history=result.all_messages(), deferred_tool_results=approval)
    assert isinstance(result.output, str) and sorted(made) == [1, 2, 20, 30, 40]


def test_a_handler_may_answer_for_the_script_rather_than_its_calls(mode, bank, made):
    def decide(ctx, requests):
        is_script = requests.approvals[0].tool_name == "codemode"
        return requests.build_results(approve_all=True) if is_script else None

    agent = agent_with(tools=bank, capabilities=[HandleDeferredToolCalls(decide), CodeModeCapability(mode)])
    assert (run(agent, "tools.pay(1); tools.pay(50)").output, made) == ("50", [1, 50])


def test_a_fixed_script_charges_once(mode, bank, made):
    def fix(messages, info):
        if len(messages) != 3:
            return respond(messages, info)
        resume = re.search(r'"resume": "(\w+)"', messages[-1].parts[0].content)[1]
        return ModelResponse(
            [ToolCallPart("codemode", {"script": "tools.pay(5); print(1)", "resume": resume})]
        )

    agent = Agent(FunctionModel(fix), tools=bank, capabilities=[CodeModeCapability(mode)])
    assert run(agent, "tools.pay(5); prnt(1)").output.startswith("1\n") and made == [5]


def test_one_tools_bytes_pass_to_another(mode):
    def read() -> bytes:
        return b"\xff\x00"

    def size(data: bytes, times: int = 1) -> int:
        return len(data) * times

    def scan(kind: str) -> BinaryContent:
        return BinaryContent(PNG, media_type=kind)

    def is_whole(name: str, file: BinaryContent) -> bool:
        return file.data == PNG

    agent = agent_with(tools=[read, size, scan, is_whole], capabilities=[CodeModeCapability(mode)])
    for kind in ("application/pdf", "image/png"):
        assert run(agent, f"tools.is_whole('a', tools.scan({kind!r}))").output.startswith("true")
    assert run(agent, "tools.size(tools.read())").output == "2"
    assert "valid integer" in run(agent, "tools.size(tools.read(), 'many')").output


def test_a_session_is_one_conversations_and_a_pause_changes_its_variables_once(mode, bank, made):
    agent = agent_with(tools=bank, capabilities=[CodeModeCapability(mode, sessions=True)])
    run(agent, "total = 0", conversation_id="ann")
    assert "NameError" in run(agent, "total", conversation_id="bob").output
    answer(agent, run(agent, "total += 1; tools.pay(50)", conversation_id="ann"))
    assert (run(agent, "total", conversation_id="ann").output, made) == ("1", [50])
    answer(agent, run(agent, "tools.pay(60)", conversation_id="ann"), False)
    assert "began a new session" in run(agent, "total", conversation_id="ann").output and made == [50]


@pytest.mark.parametrize("ending", ["", "1/0"])
def test_files_go_in_and_come_back(file_mode, ending):
    capability = CodeModeCapability(file_mode, files=lambda ctx: {"in": ctx.deps})
    script = f"open('out', 'wb').write(open('in', 'rb').read() * 2); {ending}"
    reply = run(agent_with(capabilities=[capability]), script, deps=b"\xff").all_messages()[2].parts[0]
    assert reply.metadata == {"files": {"out": b"\xff\xff"}}
    assert reply.outcome == ("failed" if ending else "success")


@pytest.mark.parametrize("whole", [True, False])
def test_calls_and_output_are_in_the_event_stream(mode, bank, whole):
    async def stream(messages, info):
        script = json.dumps({"script": "print(tools.note('a'))"})
        yield {0: DeltaToolCall("codemode", script, tool_call_id="call_0")} if len(messages) == 1 else "done"

    async def listen(ctx, stream):
        events.extend([event async for event in stream if isinstance(event, ScriptEvent)])

    events, toolset = [], CodeModeToolset(FunctionToolset(bank), mode)
    options = (
        {"tools": bank, "capabilities": [CodeModeCapability(mode)]} if whole else {"toolsets": [toolset]}
    )
    run(Agent(FunctionModel(stream_function=stream), **options), "go", event_stream_handler=listen)
    started, ended, *output = (event.data for event in events)
    assert started == {"type": "call_started", "call": {"id": 1, "tool": "note", "arguments": {"text": "a"}}}
    assert ended["call"]["status"] == "ok" and "".join(one["text"] for one in output) == "a\n"
    assert {event.tool_call_id for event in events} == {"call_0"}


def test_approving_a_whole_script_approves_none_of_its_calls(mode, bank, made):
    agent = agent_with(toolsets=[CodeModeToolset(FunctionToolset(bank), mode).approval_required()])
    paused = answer(agent, run(agent, "tools.pay(1); tools.pay(50)"))
    assert made == [1]
    assert (answer(agent, paused).output, made) == ("50", [1, 50])


def test_an_inline_handler_answers_without_a_pause(mode, bank, made):
    def decide(ctx, requests):
        return requests.build_results(
            approvals={c.tool_call_id: c.tool_name == "pay" for c in requests.approvals}
        )

    agent = agent_with(tools=bank, capabilities=[HandleDeferredToolCalls(decide), CodeModeCapability(mode)])
    script = "tools.pay(50)\ntry: tools.close()\nexcept Exception: pass\ntools.pay(1)"
    assert "close() was refused" in run(agent, script).output
    assert made == [50]


def test_a_script_cannot_catch_what_ends_the_agents_run(mode, bank, made):
    def later() -> None:
        raise CallDeferred

    agent = agent_with(tools=[*bank, later], capabilities=[CodeModeCapability(mode)])
    loop = "for _ in range(9):\n  try: tools.%s\n  except Exception: pass"
    with pytest.raises(UsageLimitExceeded):
        run(agent, loop % "pay(1)", usage_limits=UsageLimits(tool_calls_limit=3))
    assert made == [1, 1]
    with pytest.raises(UserError, match="cannot wait for later"):
        run(agent, loop % "later()")


def test_a_tools_image_reaches_the_model(mode):
    def photo() -> BinaryContent:
        return BinaryContent(PNG, media_type="image/png")

    result = run(agent_with(tools=[photo], capabilities=[CodeModeCapability(mode)]), "tools.photo(); 1")
    assert result.all_messages()[2].parts[-1].content[-1].data == PNG


def test_what_tools_show_the_model_outlasts_a_pause(mode, bank):
    def chart() -> ToolReturn:
        return ToolReturn(1, content=["a chart", BinaryContent(b"%PDF\xff", media_type="application/pdf")])

    def photo() -> BinaryContent:
        return BinaryContent(PNG, media_type="image/png")

    agent = agent_with(tools=[*bank, chart, photo], capabilities=[CodeModeCapability(mode)])
    result = answer(agent, run(agent, "tools.chart(); tools.photo(); tools.pay(50)"))
    title, chart_shown, photo_shown = result.all_messages()[-2].parts[-1].content[-3:]
    assert (title, chart_shown.data, photo_shown.data) == ("a chart", b"%PDF\xff", PNG)


def test_tools_that_the_agent_could_not_guard_are_refused():
    with pytest.raises(ValueError, match="give the tools to the framework"):
        CodeModeToolset(FunctionToolset(), CodeMode(shop_tools.TOOLS))


def test_a_denied_tool_is_open_neither_to_a_script_nor_directly(bank, made):
    def look(messages, info):
        assert [tool.name for tool in info.function_tools] == ["codemode"]
        return respond(messages, info)

    with CodeMode(deny=["close"]) as cm:
        agent = Agent(FunctionModel(look), tools=bank, capabilities=[CodeModeCapability(cm)])
        assert "does not allow" in run(agent, "tools.pay(1); tools.close()").output
    assert made == [1]


def test_no_tool_gets_past_the_gate_by_being_called_directly(bank):
    def offered(messages, info):
        return ModelResponse([TextPart(" ".join(tool.name for tool in info.function_tools))])

    def tools_of(tools, **gate):
        with CodeMode(**gate) as cm:
            return run(Agent(FunctionModel(offered), toolsets=[CodeModeToolset(tools, cm)]), "hi").output

    assert tools_of(FunctionToolset(bank), deny=["pay"]) == "close codemode"
    assert tools_of(FunctionToolset(bank), after=lambda call, result: "redacted") == "codemode"
    external = ExternalToolset([ToolDefinition(name="wipe")])
    assert tools_of(external) == "wipe codemode"
    with pytest.raises(UserError, match="wipe stays a direct tool"):
        tools_of(external, deny=["wipe"])


def test_a_schema_that_prepare_edits_in_place_holds_for_each_run(mode):
    def pay(cents: int) -> int:
        return cents

    async def cap(ctx, definition):
        definition.parameters_json_schema["properties"]["cents"]["maximum"] = ctx.deps
        return definition

    agent = agent_with(tools=[Tool(pay, prepare=cap)], deps_type=int, capabilities=[CodeModeCapability(mode)])
    assert [run(agent, "tools.pay(50)", deps=most).output == "50" for most in (99, 9, 99)] == [
        True,
        False,
        True,
    ]
