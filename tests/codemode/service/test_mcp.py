import base64
import re
import socket
from collections import defaultdict
from contextlib import asynccontextmanager, closing

import pytest
import trio
from hypercorn import Config
from hypercorn.trio import serve
from mcp import Client, MCPError, types

from codemode import CodeMode, Pause, Tool, resumed_call
from codemode.service.mcp import build_server, sessions
from tests.codemode.pictures import PNG

MODERN, LEGACY = "2026-07-28", "legacy"
ACCEPT, DECLINE = types.ElicitResult(action="accept", content={}), types.ElicitResult(action="decline")
SENT, HANGING = [], []

on_both_revisions = pytest.mark.parametrize("revision", [MODERN, LEGACY])


async def send(to: str) -> str:
    SENT.append(to)
    return "sent"


async def note(what: str) -> None:
    SENT.append(what)


async def hang() -> None:
    HANGING.append(1)
    try:
        await trio.sleep(60)
    finally:
        HANGING.pop()


@pytest.fixture(scope="module")
def cm():
    twins = [Tool(name, handler=lambda _, name=name: name) for name in ("a.b", "a_b", "hidden")]
    with CodeMode([send, note, hang, *twins], ask=["send"], deny=["hidden"]) as cm:
        yield cm


@pytest.fixture(autouse=True)
def nothing_sent():
    SENT.clear()


async def run(client, script, fields=None, **options):
    arguments = {"script": script, **(fields or {})}
    return (await client.call_tool("codemode", arguments, **options)).content[0].text


async def open_session(client, script="1"):
    """The fields that name it. Before 2026-07-28 the connection is the session."""
    if client.protocol_version != MODERN:
        await run(client, script)
        return {}
    return {"session": re.search(r'"session": "(\w+)"', await run(client, script, {"session": "new"}))[1]}


def user(*replies):
    async def elicit(_, params):
        elicit.asked.append(params.message)
        return replies[len(elicit.asked) - 1]

    elicit.asked = []
    return elicit


async def until(condition):
    with trio.fail_after(20):
        while not condition():
            await trio.sleep(0.01)


@asynccontextmanager
async def over_http(cm):
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    config = Config.from_mapping(bind=[f"fd://{listener.detach()}"], errorlog=None)
    stop = trio.Event()
    async with trio.open_nursery() as nursery:
        app = build_server(cm).streamable_http_app()
        await nursery.start(
            lambda task_status: serve(app, config, shutdown_trigger=stop.wait, task_status=task_status)
        )
        yield url
        stop.set()


@on_both_revisions
async def test_each_client_gets_one_tool_and_a_session_of_its_own(cm, revision):
    server = build_server(cm)
    async with Client(server, mode=revision) as first, Client(server, mode=revision) as second:
        [tool] = (await first.list_tools()).tools
        assert "tools.send" in tool.description and tool.annotations.read_only_hint is False
        session = await open_session(first, "x = 1; store('k', 2)")
        assert await run(first, "x + load('k')", session) == "3"
        if revision == MODERN:
            assert "session" in tool.input_schema["properties"]
            assert await run(first, "'x' in globals()") == "false"
            assert await run(first, "'x' in globals()", await open_session(first)) == "false"
            assert "no session 'guess'" in await run(first, "x", {"session": "guess"})
        assert await run(second, "'x' not in globals() and load('k') is None") == "true"


@on_both_revisions
async def test_a_failure_is_an_error_result_and_images_are_images(cm, revision):
    async with Client(build_server(cm), mode=revision) as client:
        result = await client.call_tool("codemode", {"script": f"image({PNG!r})\n1/0"})
        assert result.is_error and "ZeroDivisionError" in result.content[0].text
        assert len(result.content) == 1
        result = await client.call_tool("codemode", {"script": f"image({PNG!r})"})
        assert base64.b64decode(result.content[1].data) == PNG
        assert (await client.call_tool("codemode")).is_error
        with pytest.raises(MCPError, match="no tool 'send'"):
            await client.call_tool("send", {"to": "a"})


@on_both_revisions
async def test_progress_names_the_call_and_cancelling_stops_it(cm, revision):
    messages = []

    async def on_progress(progress, total, message):
        messages.append(message)

    async with Client(build_server(cm), mode=revision) as client:
        session = await open_session(client)
        async with trio.open_nursery() as nursery:
            # In process, the SDK sends no token of its own.
            options = {"progress_callback": on_progress, "meta": {"progressToken": 1}}
            nursery.start_soon(lambda: run(client, "tools.hang()", session, **options))
            await until(lambda: HANGING and messages)
            nursery.cancel_scope.cancel()
        await until(lambda: not HANGING)
        assert messages[0] == "Calling hang"
        assert "was reset" in await run(client, "1", session)


@on_both_revisions
@pytest.mark.filterwarnings("ignore:The logging capability")
@pytest.mark.parametrize(
    ("level", "streams"),
    [(None, []), ("debug", ["stdout", "stderr"]), ("warning", ["stderr"]), ("error", [])],
)
async def test_output_is_logged_at_the_level_that_this_client_asked_for(cm, revision, level, streams):
    heard, overheard = defaultdict(str), []

    async def on_log(message):
        heard[message.logger, message.level] += message.data

    async def on_others_log(message):
        overheard.append(message)

    script = "import sys; print('a', flush=True); print('b', file=sys.stderr); print('c')"
    async with (
        over_http(cm) as url,
        Client(url, mode=revision, logging_callback=on_log) as client,
        Client(url, mode=revision, logging_callback=on_others_log) as other,
    ):
        if level and revision == LEGACY:
            await client.set_logging_level(level)
        meta = {types.LOG_LEVEL_META_KEY: level} if level and revision == MODERN else None
        assert "c" in await run(client, script, meta=meta)
        await run(other, script)
    everything = {("stdout", "info"): "a\nc\n", ("stderr", "warning"): "b\n"}
    assert heard == {key: text for key, text in everything.items() if key[0] in streams}
    assert overheard == []


async def test_output_is_logged_while_the_script_still_runs(cm):
    heard = []

    async def on_log(message):
        heard.append(message.data)

    async with Client(build_server(cm), mode=MODERN, logging_callback=on_log) as client:
        async with trio.open_nursery() as nursery:
            meta = {types.LOG_LEVEL_META_KEY: "info"}
            nursery.start_soon(lambda: run(client, "print('soon'); tools.hang()", meta=meta))
            await until(lambda: HANGING and "".join(heard) == "soon\n")
            nursery.cancel_scope.cancel()
        await until(lambda: not HANGING)


@on_both_revisions
async def test_there_are_no_prompts_or_resources_and_nothing_to_complete(cm, revision):
    async with Client(build_server(cm), mode=revision) as client:
        assert (await client.list_prompts()).prompts == []
        assert (await client.list_resources()).resources == []
        assert (await client.list_resource_templates()).resource_templates == []
        result = await client.complete(types.PromptReference(name="any"), {"name": "a", "value": ""})
    assert (result.completion.values, result.completion.has_more) == ([], False)


@on_both_revisions
async def test_the_user_is_asked_about_each_gated_call_and_nothing_runs_twice(cm, revision):
    elicit = user(ACCEPT, DECLINE)
    async with Client(build_server(cm), mode=revision, elicitation_callback=elicit) as client:
        text = await run(client, "tools.note('before'); tools.send(to='a'); tools.send(to='b\\n\\x1b')")
    assert SENT == ["before", "a"] and "not approved" in text
    assert elicit.asked == [f'A script wants to call send\nto: "{to}"' for to in ("a", "b\\n\\u001b")]


@on_both_revisions
async def test_the_user_sees_the_end_of_a_call_or_is_not_asked(cm, revision):
    elicit = user(ACCEPT, ACCEPT)
    async with Client(build_server(cm), mode=revision, elicitation_callback=elicit) as client:
        text = await run(client, "tools.send(to='a' + ' ' * 4000 + 'b'); tools.send(to='c' * 50_000)")
    assert elicit.asked == ['A script wants to call send\nto: "a" + 4,000 spaces + "b"']
    assert len(SENT) == 1 and "must see all that they approve" in text


async def test_the_user_sees_what_is_invisible_in_a_call_from_any_sandbox(backend, language):
    elicit = user(ACCEPT)
    with closing(CodeMode([send], ask=["send"], backend=backend, language=language)) as cm:
        async with Client(build_server(cm), mode=LEGACY, elicitation_callback=elicit) as client:
            await run(client, f"await tools.send('a{' ' * 4000}b\\u200b')")
    assert elicit.asked == ['A script wants to call send\nto: "a" + 4,000 spaces + "b\\u200b"']
    assert [f"a{' ' * 4000}b\u200b"] == SENT


async def test_with_no_ask_patterns_the_user_is_not_asked():
    elicit = user()
    with closing(CodeMode([send])) as cm:
        async with Client(build_server(cm), elicitation_callback=elicit) as client:
            assert await run(client, "tools.send(to='a')") == "sent"
    assert elicit.asked == []


@on_both_revisions
async def test_allowing_the_rest_lasts_for_one_script(cm, revision):
    elicit = user(types.ElicitResult(action="accept", content={"repeat": True}), DECLINE)
    async with Client(build_server(cm), mode=revision, elicitation_callback=elicit) as client:
        await run(client, "for n in range(15): tools.send(to=str(n))")
        assert "not approved" in await run(client, "tools.send(to='later')")
    assert (len(SENT), len(elicit.asked)) == (15, 2)


@on_both_revisions
async def test_calls_made_together_each_get_their_own_answer(cm, revision):
    async def elicit(_, params):
        return ACCEPT if "yes" in params.message else DECLINE

    script = """
import asyncio
await asyncio.gather(*(tools.send(to=to) for to in ["no1", "yes1", "no2", "yes2"]), return_exceptions=True)
"""
    async with Client(build_server(cm), mode=revision, elicitation_callback=elicit) as client:
        await run(client, script)
    assert sorted(SENT) == ["yes1", "yes2"]


@on_both_revisions
async def test_a_client_that_cannot_ask_gets_a_refusal(cm, revision):
    async with Client(build_server(cm), mode=revision) as client:
        assert "nobody to ask" in await run(client, "tools.note('a'); tools.send(to='b')")
    assert SENT == ["a"]


async def pause(client, script="tools.send(to='a')", fields=None):
    """Starts a script that asks, and returns a function that comes back with the reply."""
    arguments = {"script": script, **(fields or {})}
    asking = await client.session.call_tool("codemode", arguments, allow_input_required=True)
    replies = dict.fromkeys(asking.input_requests, ACCEPT)

    def reply(client, script=script, state=asking.request_state):
        return run(client, script, fields, input_responses=replies, request_state=state)

    return reply


async def test_a_paused_script_takes_one_reply_and_only_with_its_own_state(cm):
    options = {"mode": MODERN, "elicitation_callback": user()}
    async with Client(build_server(cm), **options) as client, Client(build_server(cm), **options) as other:
        reply = await pause(client)
        for wrong in (reply(other), reply(client, state="v1.AAAA"), reply(client, "tools.send(to='a'); 1")):
            with pytest.raises(MCPError, match="Nothing was run"):
                await wrong
        assert SENT == []
        assert await reply(client) == "sent"
        with pytest.raises(MCPError, match="already been resumed"):
            await reply(client)
    assert SENT == ["a"]


async def test_an_abandoned_question_gives_way_to_the_next_script(cm, monkeypatch):
    monkeypatch.setattr(sessions, "PAUSED_IN_THE_WAY_FOR", 0.05)
    async with Client(build_server(cm), mode=MODERN, elicitation_callback=user()) as client:
        session = await open_session(client)
        reply = await pause(client, fields=session)
        text = await run(client, "40 + 2", session)
        assert text.startswith("42") and "was reset" in text
        with pytest.raises(MCPError, match="no longer waiting"):
            await reply(client)
    assert SENT == []


@pytest.mark.parametrize("in_session", [False, True])
async def test_many_approvals_in_a_row_end_in_a_result_that_can_go_on(cm, in_session):
    script, elicit = "for n in range(12): tools.send(to=str(n))\n'done'", user(*[ACCEPT] * 12)
    async with Client(build_server(cm), mode=MODERN, elicitation_callback=elicit) as client:
        session = await open_session(client) if in_session else {}
        text = await run(client, script, session)
        assert len(SENT) == 10 and 'send(to="9") completed' in text and 'send(to="10") is waiting' in text
        resume = re.search(r'"resume": "(\w+)"', text)[1]
        assert (await run(client, script, {**session, "resume": resume})).startswith("done")
    assert (SENT, len(elicit.asked)) == ([str(n) for n in range(12)], 12)


@on_both_revisions
async def test_a_pause_neither_changes_a_sessions_variables_twice_nor_repeats_output(cm, revision):
    heard = []

    async def on_log(message):
        heard.append(message.data)

    options = {"mode": revision, "elicitation_callback": user(ACCEPT, ACCEPT), "logging_callback": on_log}
    async with Client(build_server(cm), **options) as client:
        session = await open_session(client, "total = 0")
        await run(client, "total += 1; tools.send(to='a')", session)
        assert await run(client, "total", session) == "1"
        if revision == MODERN:
            script = "print('before', flush=True); tools.send(to='b'); print('after')"
            await run(client, script, meta={types.LOG_LEVEL_META_KEY: "info"})
            assert "".join(heard) == "before\nafter\n"


@on_both_revisions
async def test_the_client_answers_a_tools_pause_but_never_the_hosts_approvers(revision):
    def careful():
        if not resumed_call():
            raise Pause
        return "made"

    def later(call):
        raise Pause

    elicit = user(ACCEPT, DECLINE)
    with closing(CodeMode([careful])) as cm, closing(CodeMode([send], approve=later)) as guarded:
        async with Client(build_server(cm), mode=revision, elicitation_callback=elicit) as client:
            assert await run(client, "tools.careful()") == "made"
            assert "not approved" in await run(client, "tools.careful()")
        async with Client(build_server(guarded), mode=revision, elicitation_callback=elicit) as client:
            assert "not approved" in await run(client, "tools.send(to='a')")
    assert (SENT, len(elicit.asked)) == ([], 2)


@on_both_revisions
async def test_tools_offered_directly_keep_apart_and_pass_the_gate(cm, revision):
    async with Client(
        build_server(cm, mode="on"), mode=revision, elicitation_callback=user(DECLINE)
    ) as client:
        names = [tool.name for tool in (await client.list_tools()).tools]
        assert names == ["codemode", "send", "note", "hang", "a_b_2", "a_b"]
        assert [(await client.call_tool(name)).content[0].text for name in names[-2:]] == ["a.b", "a_b"]
        assert not (await client.call_tool("note", {"what": "direct"})).is_error
        assert (await client.call_tool("send", {"to": "a"})).is_error
    assert SENT == ["direct"]


@on_both_revisions
async def test_http_clients_share_nothing_and_can_approve(cm, revision):
    async with (
        over_http(cm) as url,
        Client(url, mode=revision, elicitation_callback=user(ACCEPT)) as first,
        Client(url, mode=revision) as second,
    ):
        assert await run(first, "x = 1; tools.send(to='a')") == "sent"
        assert await run(second, "'x' in globals()") == "false"
        has_session = revision == LEGACY
        assert (await run(first, "'x' in globals()") == "true") is has_session
        assert ("Variables last" in (await first.list_tools()).tools[0].description) is has_session


async def test_the_end_of_an_http_session_closes_its_sandbox(cm, monkeypatch):
    sessions, open_session = [], cm.session
    monkeypatch.setattr(cm, "session", lambda: sessions.append(open_session()) or sessions[-1])
    async with over_http(cm) as url:
        async with Client(url, mode=LEGACY) as client:
            await run(client, "x = 1")
            assert (await sessions[-1].run("x")).value == 1
        with trio.fail_after(20), pytest.raises(RuntimeError, match="closed"):
            while True:
                await sessions[-1].run("x")
