import base64
import json
import re
import sys
from contextlib import closing

import pytest
import trio
from pydantic import TypeAdapter

import sandbox
from codemode import CodeMode, Limits, Tool
from codemode.tools.description import BUDGET, count_tokens
from tests.codemode.pictures import PNG

SENT = []


def send(to: str) -> str:
    """Sends a letter."""
    SENT.append(to)
    return f"sent to {to}"


def get() -> int:
    return 7


GET = Tool.from_function(get, read_only=True)


@pytest.fixture(scope="module")
def cm():
    with CodeMode([send, GET]) as cm:
        yield cm


@pytest.fixture
def session(cm):
    SENT.clear()
    with cm.session() as session:
        yield session


def resume_id(result):
    return re.search(r'"resume": "(\w+)"', result.text)[1]


async def test_a_shared_tool_runs_scripts_and_keeps_nothing(cm):
    tool, events = cm.tool(), []
    first = await tool.call({"script": "x = await tools.get(); store('x', x); x"}, on_event=events.append)
    assert (first.value, [event.type for event in events]) == (7, ["call_started", "call_ended"])
    assert (await tool.call("{\"script\": \"load('x'), 'x' in globals()\"}")).value == [None, False]
    assert list(tool.input_schema["properties"]) == ["script"]


def test_a_sessions_tool_keeps_its_variables_from_other_sessions(cm, session):
    session.tool().call_sync({"script": "x = 1"})
    assert session.tool().call_sync({"script": "x"}).value == 1
    with cm.session() as other:
        assert other.tool().call_sync({"script": "x"}).error.type == "NameError"


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        None,
        [],
        {"code": "1"},
        {"script": 1},
        '{"script": ',
        {"script": "1", "x": 1},
        {"script": "1", "resume": []},
    ],
)
def test_nonsense_from_a_model_is_a_failed_result(session, arguments):
    result = session.tool().call_sync(arguments)
    assert result.error.type == "InvalidInput" and "Nothing was run" in result.text


def test_a_resume_id_repeats_nothing_however_often_it_is_used(session):
    call = session.tool().call_sync
    key = resume_id(call({"script": "tools.send(to='a')\n1/0", "resume": None}))
    second = call({"script": "tools.send(to='a'); tools.send(to='b')\n1/0", "resume": key})
    assert resume_id(second) == key
    for _ in range(2):
        assert call({"script": "tools.send(to='a'); tools.send(to='b')", "resume": key}).value == "sent to b"
    assert SENT == ["a", "b"]


def test_a_resume_id_is_of_no_use_outside_its_session(cm, session):
    key = resume_id(session.tool().call_sync({"script": "tools.send(to='a')\n1/0"}))
    with cm.session() as other:
        for tool in (other.tool(), cm.tool()):
            assert "no run to resume" in tool.call_sync({"script": "tools.send(to='a')", "resume": key}).text
    assert SENT == ["a"]


async def test_a_resumed_run_that_is_cancelled_cannot_be_resumed_from_its_stale_record(session):
    tool = session.tool()
    key = resume_id(await tool.call({"script": "tools.send(to='a')\n1/0"}))
    script = "import time; tools.send(to='a'); tools.send(to='b'); print(flush=True); time.sleep(30)"
    with trio.CancelScope() as scope:
        await tool.call(
            {"script": script, "resume": key}, on_event=lambda _: len(SENT) > 1 and scope.cancel()
        )
    assert "no run to resume" in (await tool.call({"script": script, "resume": key})).text
    assert SENT == ["a", "b"]


def test_a_failure_with_no_calls_offers_no_resume_id(session):
    assert "resume" not in session.tool().call_sync({"script": "1/0"}).text


def test_a_lost_session_resets_itself_says_so_and_keeps_its_store(session):
    call = session.tool().call_sync
    call({"script": "x = 1; store('kept', 2)"})
    crashed = call({"script": "import os; os.abort()"})
    assert crashed.status == "crashed" and "variables are gone" in crashed.text
    after = call({"script": "'x' in globals(), load('kept')"})
    assert after.value == [False, 2] and "was reset" in after.text
    assert call({"script": "1"}).text == "1"


def test_the_third_identical_failure_in_a_row_is_told_so(session):
    scripts = ["1/0", "1/0", "2/0", "1/0", "1/0", "1/0", "1", "1", "1"]
    told = ["times in a row" in session.tool().call_sync({"script": script}).text for script in scripts]
    assert told == [position == 5 for position in range(len(scripts))]


def test_tools_may_be_added_for_a_call_but_never_the_codemode_tool_itself(cm):
    tool = cm.tool()
    extra = [Tool(name, handler=lambda _: "reached") for name in ("extra", tool.name)]
    assert tool.call_sync({"script": "tools.extra()"}, tools=extra).value == "reached"
    assert "no tool named" in tool.call_sync({"script": f"tools.{tool.name}()"}, tools=extra).text
    assert "tools.extra" in tool.description_with(extra) and "tools.extra" not in tool.description


def test_definitions_and_results_fit_the_sdks_own_types(cm, session):
    from anthropic.types import ToolParam, ToolResultBlockParam
    from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam
    from openai.types.responses import FunctionToolParam
    from openai.types.responses.response_input_param import FunctionCallOutput

    def fits(value, kind):
        adapter = TypeAdapter(kind)
        return json.loads(json.dumps(adapter.validate_python(value), default=list)) == value

    tool = session.tool()
    assert fits(tool.anthropic(), ToolParam)
    assert fits(tool.openai(), ChatCompletionFunctionToolParam)
    assert fits(tool.openai_responses(), FunctionToolParam)

    result = tool.call_sync({"script": f"image({PNG!r})\n1/0"})
    block, item = tool.anthropic_result("a", result), tool.openai_responses_result("a", result)
    messages = tool.openai_messages({"a": result, "b": result})
    assert fits(block, ToolResultBlockParam) and block["is_error"]
    assert fits(item, FunctionCallOutput)
    assert fits(messages, list[ChatCompletionMessageParam])
    assert [message["role"] for message in messages] == ["tool", "tool", "user"]
    shown = tool.anthropic_result("a", tool.call_sync({"script": f"image({PNG!r})"}))
    assert fits(shown, ToolResultBlockParam) and not shown["is_error"]
    assert all(base64.b64encode(PNG).decode() in json.dumps(reply) for reply in (shown, item, messages))
    assert all("ZeroDivisionError" in json.dumps(reply) for reply in (block, item, messages))


def test_the_description_tells_the_configuration_and_nothing_else():
    def description(**options):
        return CodeMode([send, GET], **options).tool().description

    assert description() == description()
    assert "no network, no files" in description() and "Sends a letter" in description()
    assert "Sends a letter" not in description(deny=["send"])
    assert "CPython {}.{}.".format(*sys.version_info) in description()
    assert "numpy" in description(packages=["numpy"])
    assert "take 9 s" in description(limits=Limits(timeout=9))
    assert "the network" in description(policy=sandbox.Policy.load("strict").grant(network="allow"))
    assert "not sandboxed" in description(backend="unsafe-none")
    assert "Sends a letter" not in CodeMode([send]).tool(mode="on").description
    with pytest.raises(ValueError, match="'on' or 'only'"):
        CodeMode().tool(mode="off")


@pytest.mark.parametrize(
    ("options", "read_only"),
    [
        ({}, False),
        ({"deny": ["send"]}, True),
        ({"ask": ["send"]}, True),
        ({"approve": bool}, True),
        ({"approve": bool, "ask": ["get"]}, False),
        ({"deny": ["send"], "policy": "data"}, False),
        ({"deny": ["send"], "policy": sandbox.Policy.load("strict").grant(network="allow")}, False),
        ({"deny": ["send"], "backend": "unsafe-none"}, False),
    ],
)
def test_the_tool_is_read_only_only_if_nothing_can_change_unasked(options, read_only):
    assert CodeMode([send, GET], **options).tool().read_only is read_only


def test_a_runs_own_approver_cannot_overrule_the_hosts():
    script = {"script": "tools.send(to='a')"}
    with closing(CodeMode([send], ask=["send"])) as cm:
        assert cm.tool().call_sync(script, approve=lambda _: True).ok
        assert "nobody to ask" in cm.tool().call_sync(script).text
    with closing(CodeMode([send], approve=lambda _: False)) as cm:
        assert "not approved" in cm.tool().call_sync(script, approve=lambda _: True).text


def test_among_two_thousand_tools_a_script_finds_reads_and_calls_one():
    schema = {"properties": {"city": {"type": "string", "maxLength": 40}}}
    tools = [Tool(f"shop{n % 20}.get-order-{n}", "Gets an order", schema, dict) for n in range(1999)]
    with closing(CodeMode([*tools, Tool("sky.forecast", "\u67e5\u8be2\u5929\u6c14", schema, dict)])) as cm:
        assert count_tokens(cm.tool().description) <= BUDGET
        script = "[found] = search_tools('\u5929\u6c14'); found, call_tool(found['name'], {'city': 'Oslo'})"
        found, value = cm.tool().call_sync({"script": script}).value
    assert "maxLength 40" in found["declaration"] and value == {"city": "Oslo"}


def test_a_function_added_to_call_after_call_is_read_once(cm, monkeypatch):
    def extra():
        return "reached"

    def codemode(): ...

    read, from_function = [], Tool.from_function
    monkeypatch.setattr(Tool, "from_function", lambda f: read.append(f) or from_function(f))
    for _ in range(2):
        assert cm.tool().call_sync({"script": "tools.extra()"}, tools=[extra, codemode]).value == "reached"
    assert read == [extra]


def test_a_budget_sets_the_descriptions_size(cm):
    assert len(cm.tool(budget=290).description) <= 1024 < len(cm.session().tool(budget=5000).description)
    for budget in (0, 199, "3000", 2500.5):
        with pytest.raises(ValueError, match="budget must be"):
            cm.tool(budget=budget)
