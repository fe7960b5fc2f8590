import asyncio

import pytest
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolReturn,
    UsageLimitExceeded,
    UsageLimits,
    UserError,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from codemode import CodeMode
from codemode.integrations.pydantic_ai import CodeModeCapability, CodeModeToolset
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
        asked.append(request["arguments"].get("amount", request["tool"]))
        assert asked[-1] not in made and "closed" not in made
        result = answer(agent, result)
    assert asked in ([50, 60, "close"], [60, 50, "close"])
    assert sorted(map(str, made)) == ["1", "50", "60", "bad", "closed", "slow"]
    assert result.output == "'no'\n[value]\n[50, 1, \"slow\", 60]"


def test_a_denied_call_is_not_made(mode, bank, made):
    agent = agent_with(tools=bank, capabilities=[CodeModeCapability(mode)])
    assert "denied" in answer(agent, run(agent, "tools.pay(1); tools.pay(50)"), False).output
    assert made == [1]


def test_an_approval_covers_only_the_call_that_was_shown(mode, bank, made):
    agent = agent_with(tools=bank, capabilities=[CodeModeCapability(mode)])
    paused = run(agent, "import time; tools.pay(time.time_ns())")
    assert "other arguments" in answer(agent, paused).output
    assert made == [paused.output.metadata["call_0"]["arguments"]["amount"]]


def test_without_its_journal_an_approved_script_is_not_run_again(mode, bank, made):
    first, second = (agent_with(tools=bank, capabilities=[CodeModeCapability(mode)]) for _ in range(2))
    assert "no record" in answer(second, run(first, "tools.pay(1); tools.pay(50)")).output
    assert made == [1]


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
    assert "PermissionError" in run(agent, "tools.pay(50); tools.close()").output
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
        return ToolReturn(1, content="a chart")

    def photo() -> BinaryContent:
        return BinaryContent(PNG, media_type="image/png")

    agent = agent_with(tools=[*bank, chart, photo], capabilities=[CodeModeCapability(mode)])
    result = answer(agent, run(agent, "tools.chart(); tools.photo(); tools.pay(50)"))
    chart_shown, photo_shown = result.all_messages()[2].parts[-1].content[-2:]
    assert (chart_shown, photo_shown.data) == ("a chart", PNG)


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
