"""Every call passes the gate under its real name."""

import threading
import time
from contextlib import closing
from functools import partial

import anyio
import pytest

from codemode import CodeMode, Limits, Refused, Tool
from tests.conftest import on_each_backend


def test_a_denied_tool_is_hidden_and_refused_by_every_spelling(desk):
    tools = [desk.get, Tool.from_function(desk.send, name="mail.send-now")]
    with closing(CodeMode(tools, deny=["mail.*"])) as cm:
        for call in (
            "tools.mail.send_now('a')",
            "tools['mail.send-now']('a')",
            "call_tool('mail.send_now', {'to': 'a'})",
        ):
            assert [(made.tool, made.status) for made in cm.run_sync(call).calls] == [
                ("mail.send-now", "denied")
            ]
        shown = cm.run_sync("dir(tools), ALL_TOOLS, search_tools('send'), tools.get()")
        assert shown.ok
        assert "send" not in shown.text
        assert not cm.run_sync("describe_tool('mail.send-now')").ok
    assert not desk.sent


@pytest.mark.parametrize("option", ["deny", "ask"])
def test_a_pattern_that_matches_no_tool_is_an_error(desk, option):
    with pytest.raises(ValueError, match=r"'snd' matches no tool\. Did you mean 'send'"):
        CodeMode(desk.tools, **{option: ["snd"]})


@pytest.mark.parametrize("is_async", [False, True])
def test_approve_alone_is_asked_about_every_tool_that_is_not_read_only(desk, drive, is_async):
    asked = []

    def approve(call):
        asked.append(call.tool)
        return call.arguments["to"] == "a"

    async def approve_later(call):
        await anyio.sleep(0)
        return approve(call)

    tools = [Tool.from_function(desk.get, read_only=True), desk.send]
    with closing(CodeMode(tools, approve=approve_later if is_async else approve)) as cm:
        result = drive(cm, "tools.get()\ntools.send('a')\ntools.send('b')")
    assert [call.status for call in result.calls] == ["ok", "ok", "denied"]
    assert (asked, desk.sent) == (["send", "send"], ["a"])


@pytest.mark.parametrize("approve", [None, lambda call: "no", lambda call: 1 / 0])
def test_anything_but_a_yes_is_a_refusal(desk, approve):
    with closing(CodeMode(desk.tools, ask=["send"], approve=approve)) as cm:
        assert [call.status for call in cm.run_sync("tools.get()\ntools.send('a')").calls] == ["ok", "denied"]
    assert not desk.sent


def test_waiting_for_approval_is_not_part_of_the_timeout(desk):
    with closing(
        CodeMode(desk.tools, approve=lambda call: time.sleep(1.5) or True, limits=Limits(timeout=1))
    ) as cm:
        assert cm.run_sync("await tools.send(to='a')").ok
        assert cm.run_sync("await tools.send(to='a')\nwhile True: pass").status == "timeout"


def test_hooks_rewrite_and_refuse(desk):
    approved = []

    def before(call):
        if call.arguments["to"] == "boss":
            raise Refused("not the boss")
        return {"to": call.arguments["to"] + "@secret"}

    async def after(call, result):
        return result.replace("secret", "...")

    with closing(
        CodeMode([desk.send], before=before, after=after, approve=lambda c: not approved.append(c.arguments))
    ) as cm:
        result = cm.run_sync("print(tools.send('a'))\ntools.send('boss')")
    assert (desk.sent, approved) == (["a@secret"], [{"to": "a@secret"}])
    assert (result.stdout, result.error.message) == ("sent to a@...\n", "not the boss")
    assert "secret" not in str(result.to_dict())


def test_a_failing_after_hook_withholds_the_result(desk):
    with closing(CodeMode([desk.send], after=lambda call, result: 1 / 0)) as cm:
        result = cm.run_sync("print(tools.send('a'))")
    assert (result.stdout, result.calls[0].status, result.calls[0].result) == ("", "denied", None)


def test_a_tool_in_place_of_a_pattern_guards_it_in_the_runs_that_add_it(desk):
    send, boom = Tool.from_function(desk.send), Tool.from_function(desk.boom)
    with closing(CodeMode([desk.get], deny=[boom], ask=[send])) as cm:
        assert cm.run_sync("tools.get()").ok
        for script in ("tools.boom()", "tools.send('a')"):
            assert cm.run_sync(script, tools=[send, boom]).calls[0].status == "denied"
        assert cm.run_sync("tools.send('b')", tools=[send], approve=lambda call: True).ok
    assert desk.sent == ["b"]
    with pytest.raises(TypeError, match="deny takes patterns and Tools"):
        CodeMode(desk.tools, deny=[desk.send])


@pytest.mark.parametrize("order", [("reader", "admin", "reader"), ("admin", "reader", "admin")])
@pytest.mark.parametrize("option", ["deny", "ask"])
def test_patterns_do_not_depend_on_which_user_came_first(option, order, caplog):
    users = {"reader": ["get_price", "deleted_items"], "admin": ["set_price", "delete_user"]}
    with CodeMode(**{option: ["delete_*", "set_price"]}) as cm:
        for user in order:
            tools = [Tool(name, handler=lambda _: 1) for name in users[user]]
            for tool in tools:
                [call] = cm.run_sync(f"tools.{tool.name}()", tools=tools).calls
                assert call.status == ("denied" if user == "admin" else "ok")
    assert caplog.text.count("'delete_*' matches none") == 1


@pytest.mark.parametrize(
    "slip",
    [
        "delte_*",
        "deleete_*",
        "dleete_user",
        "deleteUser",
        "delete-*",
        "DELETE_*",
        "delate_*",
        "delet_*",
        "delete_users",
    ],
)
def test_a_slip_in_a_pattern_is_refused_whoever_came_before(slip):
    with closing(CodeMode(deny=[slip])) as cm:
        assert cm.run_sync("1", tools=[Tool(slip.replace("*", "x"), handler=print)]).ok
        with pytest.raises(ValueError, match="Did you mean 'delete_user'"):
            cm.run_sync("1", tools=[Tool("delete_user", handler=print)])


def test_with_no_tools_of_its_own_the_patterns_are_checked_against_those_that_a_run_adds(desk):
    with closing(CodeMode(deny=["snd"])) as cm:
        for _ in range(2):
            with pytest.raises(ValueError, match="Did you mean 'send'"):
                cm.run_sync("tools.send('a')", tools=desk.tools)
    with closing(CodeMode(deny=["send"])) as cm:
        result = cm.run_sync("tools.get()\ntools.send('a')", tools=desk.tools)
        assert [call.status for call in result.calls] == ["ok", "denied"]
        assert cm.run_sync("tools.get()", tools=[desk.get]).ok
    assert not desk.sent


def check_a_runs_approver(run, desk):
    script = "await tools.send('a'); await tools.send('b')"
    result = run(script, approve=lambda call: call.arguments["to"] == "a")
    assert ([call.status for call in result.calls], desk.sent) == (["ok", "denied"], ["a"])
    assert run(script).ok  # It belonged to that run alone.


@on_each_backend
def test_a_runs_approver_is_honoured_where_the_host_has_none(bilingual, desk):
    check_a_runs_approver(bilingual.run_sync, desk)


def test_a_runs_approver_is_honoured_through_each_interface(cm, desk, drive):
    check_a_runs_approver(partial(drive, cm), desk)


def check_two_approvers(runner, desk):
    desk.sent.clear()
    for to in ("neither", "host", "run", "host and run"):
        runner.run_sync(f"await tools.send({to!r})", approve=lambda call: "run" in call.arguments["to"])
    assert desk.sent == ["host and run"]


def for_the_host(call):
    return "host" in call.arguments["to"]


def test_two_approvers_must_both_agree(desk, backend, language):
    with closing(CodeMode(desk.tools, approve=for_the_host, backend=backend, language=language)) as cm:
        check_two_approvers(cm.session(), desk)


@pytest.mark.parametrize("ask", [(), ["send"]])
def test_two_approvers_must_agree_in_fresh_runs_whatever_asks_for_them(desk, ask):
    with closing(CodeMode(desk.tools, ask=ask, approve=for_the_host)) as cm:
        check_two_approvers(cm, desk)


def check_a_hung_tool(run, language, desk):
    released, asked = threading.Event(), []
    script = {
        "python": "import asyncio\nawait asyncio.gather(tools.hang(), tools.send('a'))",
        "javascript": "await Promise.all([tools.hang(), tools.send('a')])",
    }[language]
    result = run(
        script,
        tools=[Tool.from_function(lambda: released.wait(20), name="hang")],
        approve=lambda call: not asked.append(call.tool),
        limits=Limits(timeout=0.5),
    )
    released.set()
    assert (result.status, asked, desk.sent) == ("timeout", ["hang", "send"], [])
    assert result.calls[0].status == "unknown"


@on_each_backend
def test_a_hung_tool_holds_up_neither_an_approval_nor_the_timeout(bilingual, desk):
    check_a_hung_tool(bilingual.run_sync, bilingual.language, desk)


def test_a_hung_tool_holds_up_nothing_through_any_interface(cm, desk, drive):
    check_a_hung_tool(partial(drive, cm), "python", desk)
