import asyncio
import base64
import json
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
import trio

from codemode import CodeMode, Tool
from codemode.tools.declarations import declare
from codemode.tools.mcp.config import parse_servers
from codemode.tools.mcp.results import value_schema

HERE = Path(__file__).parent
PEER = {"command": sys.executable, "args": [str(HERE / "mcp_peer.py")]}
OLD_PEER = {"command": sys.executable, "args": [str(HERE / "mcp_old_peer.py")]}
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(17)
PICTURE = {"type": "image", "data": base64.b64encode(PNG).decode(), "mimeType": "image/png"}
DRAWING = {"type": "image", "data": "PHN2Zy8+", "mimeType": "image/svg+xml"}


@pytest.fixture(scope="module")
def cm():
    with CodeMode(mcp_servers={"peer": {**PEER, "env": {"GIVEN": 7}, "disabledTools": ["header"]}}) as cm:
        yield cm


async def attempt(cm, tool, /, **arguments):
    return await cm.run(f"await tools.peer.{tool}(**arguments)", inputs={"arguments": arguments})


async def call(cm, tool, /, **arguments):
    result = await attempt(cm, tool, **arguments)
    assert result.ok, result.text
    return result.value


async def until(condition):
    with trio.fail_after(20):
        while not await condition():
            await trio.sleep(0.01)


def text(content):
    return {"type": "text", "text": content}


def test_every_page_of_the_list_is_read(cm):
    names = "reply wrapped pid environment grow die hang hanging refuse"
    assert [tool.name for tool in cm.catalogue] == [f"peer.{name}" for name in names.split()]
    assert [tool.name for tool in cm.catalogue if tool.read_only] == ["peer.pid"]


def test_seven_calls_from_either_event_loop_reach_one_server_process(cm):
    pids = [trio.run(call, cm, "pid") for _ in range(4)] + [asyncio.run(call(cm, "pid")) for _ in range(3)]
    assert len(set(pids)) == 1


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ({"content": [text('{"a": 1}')]}, '{"a": 1}'),
        ({"content": [text("a"), text("b")]}, ["a", "b"]),
        ({"content": []}, None),
        ({"structuredContent": [1, 2]}, [1, 2]),
        ({"structuredContent": {"result": 1}}, {"result": 1}),
        ({"content": [DRAWING]}, DRAWING),
    ],
)
async def test_a_result_is_its_structured_content_or_else_its_blocks(cm, reply, value):
    assert await call(cm, "reply", **reply) == value


@pytest.mark.parametrize("value", [[1, 2], None])
async def test_a_declared_result_wrapper_is_taken_off_the_value_and_its_type(cm, value):
    assert (
        await call(cm, "wrapped", content=[text(json.dumps(value))], structuredContent={"result": value})
        == value
    )
    assert cm.catalogue.find("peer.wrapped").output_schema["type"] == ["array", "null"]


@pytest.mark.parametrize(
    ("texts", "structured"),
    [
        (['{\n  "b": 2, "a": 1}'], {"a": 1, "b": 2, "c": None}),
        (["[1, 2]"], {"rows": [1, 2]}),
        (['{"id": 1}', "two", "3"], {"result": [{"id": 1}, ["two", None, 3]]}),
        (["hello"], {"file": {"name": "a", "body": "hello"}, "size": 5}),
        (["True"], {"result": True}),
        ([""], {"a": 1}),
    ],
)
async def test_text_that_only_repeats_structured_content_changes_nothing(cm, texts, structured):
    value = await call(cm, "reply", content=list(map(text, texts)), structuredContent=structured)
    assert value == structured


async def test_what_structured_content_does_not_hold_comes_beside_it(cm):
    async def value(structured, *content, name="reply"):
        return await call(cm, name, content=list(content), structuredContent=structured)

    file = {"type": "resource", "resource": {"uri": "file:///a", "text": "hello"}}
    assert await value({"name": "a"}, text("hello")) == {"name": "a", "_text": "hello"}
    assert await value({"name": "a", "size": 1}, text("1")) == {"name": "a", "size": 1, "_text": "1"}
    assert await value({"name": "a"}, text('{"name": "b"}')) == {"name": "a", "_text": '{"name": "b"}'}
    assert await value({"name": "a"}, file) == {"name": "a", "_blocks": [file]}
    assert await value({"content": [file]}, file) == {"content": [file]}
    assert await value({"_text": 1}, text("hello")) == {"result": {"_text": 1}, "_text": "hello"}
    assert await value({"result": [1]}, text("more"), name="wrapped") == {"result": [1], "_text": "more"}


def test_a_declaration_shows_where_the_text_is():
    schema = value_schema({"properties": {"name": {"type": "string"}}, "required": ["name"]})
    stub = declare(Tool("read", handler=dict, output_schema=schema), "tools.read")
    assert '-> {"name": str, "_text": NotRequired[str]}' in stub


async def test_an_image_is_kept_even_beside_structured_content(cm):
    alone = await attempt(cm, "reply", content=[PICTURE])
    beside = await attempt(cm, "reply", content=[PICTURE], structuredContent={"width": 1})
    assert (alone.value, beside.value) == (PICTURE, {"width": 1, "_images": [PICTURE]})
    assert [image.data for image in alone.images + beside.images] == [PNG, PNG]


async def test_a_failed_call_raises_with_the_servers_words(cm):
    assert (
        await attempt(cm, "reply", content=[text("disk full")], isError=True)
    ).error.message == "disk full"
    refusal = (await attempt(cm, "refuse")).error
    assert (refusal.type, refusal.message) == ("ValueError", "no such order")


@pytest.mark.parametrize("value", [float("nan"), "\ud800", b"x"])
async def test_what_json_cannot_carry_is_refused_rather_than_changed(cm, value):
    error = (await attempt(cm, "pid", value=value)).error
    assert error.type == "TypeError" and "JSON data only" in error.message


async def test_a_server_gets_its_own_variables_but_not_the_hosts(cm):
    assert await call(cm, "environment", name="GIVEN") == "7"
    assert await call(cm, "environment", name="PYTEST_VERSION") == ""


async def test_cancelling_a_call_cancels_it_on_the_server(cm):
    async def hanging(count):
        return await call(cm, "hanging") == count

    async with trio.open_nursery() as nursery:
        nursery.start_soon(call, cm, "hang")
        await until(lambda: hanging("1"))
        nursery.cancel_scope.cancel()
    await until(lambda: hanging("0"))


async def test_a_server_that_dies_fails_that_call_and_is_restarted_for_the_next(cm):
    first = await call(cm, "pid")
    error = (await attempt(cm, "die")).error
    assert error.type == "ConnectionError" and "may or may not" in error.message
    assert await call(cm, "pid") != first


def test_a_call_that_was_cut_off_is_of_unknown_outcome_and_resuming_does_not_repeat_it():
    with closing(CodeMode(mcp_servers={"old": OLD_PEER})) as cm:
        failed = cm.run_sync("tools.old.grow(then='exit')")
        assert [call.status for call in failed.calls] == ["unknown"]
        assert cm.run_sync("tools.old.grow(then='exit')", resume=failed).calls[0].status == "denied"
        assert cm.run_sync("tools.old.grow()").value == "grew"


@pytest.mark.parametrize("peer", [PEER, OLD_PEER], ids=["newest", "oldest"])
async def test_a_changed_list_is_taken_up_on_any_revision_and_closing_ends_the_server(peer):
    async def grown():
        return "grown" in cm.tool().description

    others = psutil.Process().children()
    with CodeMode(mcp_servers={"peer": peer}) as cm:
        assert not await grown()
        processes = [
            one
            for one in psutil.Process().children()
            if one not in others and peer["args"][0] in one.cmdline()
        ]
        assert await call(cm, "grow") == "grew"
        await until(grown)
    assert processes and not any(process.is_running() for process in processes)


@contextmanager
def http_peer(listener, *flags):
    command = [sys.executable, *PEER["args"], "--socket", str(listener.fileno()), *flags]
    with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("flags", [[], ["--legacy"]], ids=["2026-07-28", "2025-11-25"])
async def test_an_http_server_gets_its_headers_and_may_be_restarted(flags, monkeypatch):
    monkeypatch.setenv("PEER_TOKEN", "sesame")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        with closing(
            CodeMode(mcp_servers={"peer": {"url": url, "headers": {"X-Key": "${PEER_TOKEN}"}}})
        ) as cm:
            with http_peer(listener, *flags):
                assert await call(cm, "header", name="x-key") == "sesame"
                first = await call(cm, "pid")
            with http_peer(listener, *flags):
                assert await call(cm, "pid") != first
                cm.close()


def test_each_required_server_that_fails_to_start_is_named_and_nothing_opens():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        entries = {
            "fine": OLD_PEER,
            "absent": {"command": str(HERE / "no-such-program")},
            "quitter": {"command": "false"},
            "mute": {"command": "sh", "args": ["-c", "cat >/dev/null"], "startupTimeout": 0.2},
            "away": {"url": f"http://127.0.0.1:{unused.getsockname()[1]}/mcp"},
        }
        servers = {name: {**entry, "required": True} for name, entry in entries.items()}
        with pytest.raises(ConnectionError) as caught, CodeMode(mcp_servers=servers):
            pass
    assert [line.split()[2:5] for line in str(caught.value).splitlines()] == [
        ["'absent'", "could", "not"],
        ["'away'", "could", "not"],
        ["'mute'", "did", "not"],
        ["'quitter'", "exited", "as"],
    ]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({}, "either `command`"),
        ({"command": "a", "url": "http://127.0.0.1"}, "either `command`"),
        ({"command": "a", "args": "-y b"}, "args"),
        ({"command": "a", "arg": []}, "did you mean 'args'"),
        ({"url": "localhost"}, "http://"),
        ({"type": "stdio", "url": "http://127.0.0.1"}, "needs `command`"),
        ({"command": "a", "env": {"KEY": "${env:NO_SUCH_VARIABLE}"}}, "NO_SUCH_VARIABLE is not set"),
        ({"command": "a", "excludeTools": ["b"]}, "`disabledTools`"),
        ({"command": "a", "denyList": ["b"]}, "did you mean 'disabledTools'"),
        ({"command": "a", "blocked_tools": ["b"]}, "did you mean 'disabledTools'"),
        ({"command": "a", "DISABLED": True}, "did you mean 'disabled'"),
        ({"command": "a", "requireApproval": ["b"]}, "`ask`"),
        ({"command": "a", "allowList": ["b"]}, "`disabledTools`"),
        ({"command": "a", "tools": ["b"]}, "`disabledTools`"),
        ({"command": "a", "sandboxEnabled": True}, "unconfined"),
        ({"command": "a", "args": ["${input:key}"]}, "only an editor"),
        ({"command": "a", "env_vars": ["KEY"]}, "`env_vars` is not supported"),
        ({"command": "a", "tools": {"b": {"approval_mode": "prompt"}}}, "`ask`"),
        ({"command": "a", "policy": "no-such-profile"}, "no-such-profile"),
        ({"command": "a", "policy": {"raed": ["/"]}}, "policy.raed"),
        ({"command": "a", "polcy": "data"}, "did you mean 'policy'"),
        ({"url": "http://127.0.0.1", "policy": "data"}, "cannot hold for a `url`"),
        ({"url": "http://127.0.0.1", "headers": {"A": "Bearer ${input:key}"}}, "only an editor"),
        ({"url": "http://127.0.0.1", "headersHelper": "a"}, "`headersHelper` is not supported"),
        ({"url": "http://127.0.0.1", "http_headers": {"A": "b"}}, "`http_headers` is not supported"),
        ({"url": "http://127.0.0.1", "bearer_token_env_var": "A"}, "`bearer_token_env_var` is not"),
        ({"url": "http://127.0.0.1", "authProviderType": "a"}, "`authProviderType` is not supported"),
        ({"url": "http://127.0.0.1", "oauth": {"tokenUrl": "a"}}, "tokenUrl"),
        ({"url": "http://127.0.0.1", "oauth": {"clientId": "a", "clientSecret": "b"}}, "`issuer`"),
        ("npx server", "object"),
    ],
)
def test_a_bad_entry_is_refused_by_name_before_anything_starts(entry, message):
    with pytest.raises(ValueError, match=f"MCP server 'git': .*{message}"):
        CodeMode(mcp_servers={"git": entry})


def test_a_restriction_beside_the_servers_is_not_passed_over():
    with pytest.raises(ValueError, match="'deny' has no effect"):
        CodeMode(mcp_servers={"mcpServers": {"peer": PEER}, "deny": ["peer.die"]})


def test_entries_are_read_as_clients_write_them():
    entries = {
        "off": {"disabled": True},
        "on": {
            "command": Path("/bin/a"),
            "args": ["${NO_SUCH_VARIABLE:-x}", 80],
            "autoApprove": [],
            "timeout": 9,
            "startup_timeout_sec": 7,
            "sandboxEnabled": False,
        },
    }
    [(name, server)] = parse_servers({"mcpServers": entries}).items()
    assert (name, server.command, server.args) == ("on", "/bin/a", ["x", "80"])
    assert server.startup_timeout == 7


def test_a_missing_extra_names_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert not CodeMode(mcp_servers={}).catalogue
    with pytest.raises(ImportError, match=r"pip install '\.\[mcp\]'"):
        CodeMode(mcp_servers={"peer": PEER})


def test_a_server_that_did_not_start_is_not_blamed_on_the_scripts_sandbox():
    with closing(CodeMode(mcp_servers={"gone": {"command": "no-such-server"}})) as cm:
        text = cm.run_sync("await tools.gone.anything()").text
        assert "no-such-server" in text and "sandbox refused" not in text
        assert "sandbox refused" in cm.run_sync("open('/etc/passwd')").text
