"""Servers that are down, late, odd or large, none of which may cost the others anything."""

import json
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

import sandbox
from codemode import CodeMode, Tool
from tests.codemode.tools.test_mcp_outcomes import EVENTS, JSON, Mock, connected, said, serving

ANYTHING = {"type": "object"}
FIFTY_MIB = 50 * 2**20


def peer(*tools, **env):
    listed = [{"name": one, "inputSchema": ANYTHING} if isinstance(one, str) else one for one in tools]
    script = Path(__file__).with_name("mcp_plain_peer.py")
    return {"command": sys.executable, "args": ["-S", str(script), json.dumps(listed)], "env": env}


def names(cm):
    return [tool.name for tool in cm.catalogue]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_servers_that_fail_cost_only_their_own_tools_and_everyone_is_told_why(caplog):
    with serving() as http:
        servers = {
            "fine": peer("echo"),
            "missing": {"command": "/no/such/program"},
            "quitter": peer("echo", NEEDS="/no/such/file"),
            "hanging": {"command": "sleep", "args": ["600"], "startupTimeout": 600},
            "locked": {"url": http.url, "headers": {"X-Key": "wrong"}},
        }
        with closing(CodeMode(mcp_servers=servers, deny=["locked.write"])) as cm:
            assert cm.run_sync("await tools.fine.echo(a=1)").value == '{"a": 1}'
            eventually(lambda: sum("still starting" in why for why in cm.catalogue.absent.values()) == 1)
            for words in (
                "could not be started",
                "with status 3",
                "still starting",
                "HTTP 401",
                "login locked",
            ):
                assert words in cm.tool().description and words in caplog.text
            assert "HTTP 401" in cm.run_sync("await tools.locked.read()").text
            assert "Be brief." in cm.run_sync("describe_tool('fine')").value


def test_a_failed_server_is_tried_again_and_a_deny_pattern_holds_when_it_comes_up(tmp_path):
    servers = {"fine": peer("echo"), "late": peer("read", "wipe", NEEDS=tmp_path / "up")}
    with CodeMode(mcp_servers=servers, deny=["late.wipe"]) as cm:
        tool = cm.tool()
        assert "tools.late.read" not in tool.description
        (tmp_path / "up").touch()
        eventually(lambda: "late.read" in names(cm))
        assert "tools.late.read" in tool.description and "Not available" not in tool.description
        assert [cm.run_sync(f"tools.late.{name}()").calls[0].status for name in ("read", "wipe")] == [
            "ok",
            "denied",
        ]


def test_a_script_waits_for_a_server_that_it_names(tmp_path, drive):
    servers = {"fine": peer("echo"), "late-one": peer("read", NEEDS=tmp_path / "up")}
    with closing(CodeMode(mcp_servers=servers)) as cm:
        assert "with status 3" in drive(cm, "await tools.late_one.read()").text
        (tmp_path / "up").touch()
        assert drive(cm, "await tools.late_one.read()").value == "{}"


@pytest.mark.parametrize(
    ("options", "entry"), [({"deny": ["late.wpie"]}, {}), ({}, {"disabledTools": ["wpie"]})]
)
def test_a_late_server_is_withheld_if_a_slip_would_leave_its_tool_unguarded(tmp_path, options, entry):
    servers = {"fine": peer("echo"), "late": peer("wipe", NEEDS=tmp_path / "up") | entry}
    with CodeMode(mcp_servers=servers, **options) as cm:
        (tmp_path / "up").touch()
        eventually(lambda: "wpie" in cm.catalogue.absent["late"])
        result = cm.run_sync("await tools.late.wipe()")
        assert (names(cm), result.ok, result.calls) == (["fine.echo"], False, [])
        assert cm.run_sync("await tools.fine.echo()").ok


@pytest.mark.parametrize(
    "options",
    [
        {"deny": ["*.dleete_*"]},
        {"deny": ["*Dilete-usr"]},
        {"ask": ["*delte_user?"]},
        {"deny": ["l*.delet_*"]},
    ],
)
def test_a_mistyped_wildcard_leaves_no_tool_unguarded_while_a_server_is_down(tmp_path, options):
    servers = {
        "live": peer("list_users", "delete_user"),
        "late": peer("list_users", "delete_user", NEEDS=tmp_path / "up"),
        "lost": {"command": "/no/such/program"},
    }
    with CodeMode(mcp_servers=servers, **options) as cm:
        (tmp_path / "up").touch()
        for server in "live", "late":
            assert cm.run_sync(f"await tools.{server}.list_users()").ok
            result = cm.run_sync(f"await tools.{server}.delete_user()")
            assert not result.calls and "may be a mistake for this one" in result.text


def test_a_tool_that_a_waiting_pattern_resembles_comes_back_once_the_pattern_matches(tmp_path):
    servers = {"fine": peer("echo"), "late": peer("wipe", NEEDS=tmp_path / "up")}
    with CodeMode([Tool("disk.wiped", handler=len)], mcp_servers=servers, deny=["*.wipe"]) as cm:
        assert names(cm) == ["fine.echo"]
        (tmp_path / "up").touch()
        assert cm.run_sync("await tools.late.wipe()").calls[0].status == "denied"
        assert names(cm) == ["disk.wiped", "fine.echo"]


def test_a_servers_read_only_hint_excuses_it_from_approval_only_if_its_entry_trusts_it():
    look = {"name": "look", "inputSchema": ANYTHING, "annotations": {"readOnlyHint": True}}
    servers = {"stranger": peer(look), "friend": peer(look, "poke") | {"trustReadOnlyHint": True}}
    with closing(CodeMode(mcp_servers=servers, deny=["friend.poke"])) as cm:
        for server, status in ("stranger", "denied"), ("friend", "ok"):
            assert cm.run_sync(f"tools.{server}.look()", approve=lambda call: False).calls[0].status == status
        assert not cm.tool().read_only  # A client would take that as leave to skip its own question.
    with closing(CodeMode(mcp_servers=servers, ask=["friend.*"], deny=["stranger.*"])) as cm:
        assert cm.run_sync("tools.friend.look()").calls[0].status == "denied"
        assert cm.tool().read_only


def test_a_slip_in_a_pattern_for_a_server_that_is_up_still_fails_the_opening():
    servers = {"fine": peer("wipe"), "missing": {"command": "/no/such/program"}}
    with (
        pytest.raises(ValueError, match="matches no tool"),
        CodeMode(mcp_servers=servers, deny=["fine.wpie"]),
    ):
        pass


def test_an_odd_tool_works_if_its_meaning_is_plain_and_else_is_left_out_by_name():
    def taking(schema):
        return {"type": "object", "properties": {"v": schema}}

    schemas = {
        "bare": {"$schema": "http://json-schema.org/draft-07/schema#"},
        "none": None,
        "untyped": {"properties": {"v": True}, "required": None},
        "bound": taking({"type": "number", "minimum": 0, "exclusiveMinimum": True}),
        "pair": taking({"type": "array", "items": [{"type": "string"}, {"type": "integer"}]}),
        "text": {"type": "string"},
        "broken": taking({"type": "no such type"}),
        "new\nline": ANYTHING,
    }
    tools = [{"name": name, "inputSchema": schema} for name, schema in schemas.items()]
    tools += [
        7,
        {"name": "messy", "description": 5, "outputSchema": "?", "annotations": {"readOnlyHint": "no"}},
    ]
    with CodeMode(mcp_servers={"odd": peer(*tools)}, ask=["odd.text"]) as cm:
        assert names(cm) == [f"odd.{name}" for name in ("bare", "none", "untyped", "bound", "pair", "messy")]
        assert not cm.catalogue.find("odd.messy").read_only
        for call in "bare()", "none()", "untyped(v=1)", "bound(v=1)", "pair(v=['a', 1])", "messy()":
            assert cm.run_sync(f"await tools.odd.{call}").ok
        for call in "bound(v=0)", "pair(v=[1, 'a'])":
            assert cm.run_sync(f"await tools.odd.{call}").error.type == "TypeError"
        for name in "text", "broken":
            assert f"'odd.{name}' is left out" in cm.tool().description
            assert "input schema" in cm.run_sync(f"await tools.odd.{name}()").text


def test_fifty_mib_pass_over_stdio_and_a_message_past_the_limit_fails_only_its_call(monkeypatch):
    with closing(CodeMode(mcp_servers={"big": peer("get")})) as cm:
        assert cm.run_sync(f"(await tools.big.get(size={FIFTY_MIB})).count('x')").value == FIFTY_MIB
    monkeypatch.setattr("codemode.tools.mcp.connection._MAX_MESSAGE", 100_000)
    with closing(CodeMode(mcp_servers={"big": peer("get")})) as cm:
        assert cm.run_sync("await tools.big.get(size=5_000_000)").calls[0].status == "unknown"
        assert cm.run_sync("await tools.big.get(size=5)").value == "xxxxx"


@pytest.mark.parametrize(("transport", "kind"), [("http", JSON), ("http", EVENTS), ("sse", EVENTS)])
def test_fifty_mib_pass_over_http(transport, kind):
    with connected(type=transport) as (server, cm):
        server.answer = 200, kind, said("x" * FIFTY_MIB)
        assert cm.run_sync("(await tools.mock.read()).count('x')").value == FIFTY_MIB


def test_a_url_with_no_type_falls_back_to_the_older_transport():
    with serving() as server, CodeMode(mcp_servers={"old": {"url": f"{server.url}/sse"}}) as cm:
        server.answer = 200, EVENTS, said("done")
        assert cm.run_sync("await tools.old.read()").value == "done" and server.streams


def test_a_servers_progress_is_an_event_during_the_call(tmp_path, drive):
    events = []

    def on_event(event):
        events.append(event)
        if event.type == "call_progress":
            (tmp_path / "heard").touch()

    with closing(CodeMode(mcp_servers={"slow": peer("work")})) as cm:
        assert drive(cm, f"await tools.slow.work(until={str(tmp_path / 'heard')!r})", on_event=on_event).ok
    started, report, ended = events
    assert (report.progress, report.total, report.message) == (1, 2, "half way")
    assert started.call is report.call is ended.call


class Page(Mock):
    def do_GET(self):
        self.server.calls += 1
        self.reply(200, "text/plain", "a page")


def test_a_confined_server_reaches_only_the_hosts_on_its_allow_list():
    with serving(Page) as allowed, serving(Page) as other:
        grants = {"read": [str(Path(__file__).parent)], "network": [f"127.0.0.1:{allowed.server_port}"]}
        policies = {"table": grants, "object": sandbox.Policy.load("data").grant(**grants)}
        servers = {name: peer("get") | {"policy": one, "required": True} for name, one in policies.items()}
        with closing(CodeMode(mcp_servers=servers)) as cm:
            for name in servers:
                got = [
                    cm.run_sync(f"tools.{name}.get(connect={site.url!r})").value for site in (allowed, other)
                ]
                assert got == ["a page", "refused"]
        assert (allowed.calls, other.calls) == (2, 0)


def test_a_server_that_cannot_be_confined_is_not_started(tmp_path):
    (gone := tmp_path / "gone").mkdir()
    entry = {"command": "touch", "args": [str(tmp_path / "ran")]}
    entry["policy"] = sandbox.Policy.load("data").grant(write=[tmp_path, gone])
    gone.rmdir()
    with CodeMode(mcp_servers={"one": entry}) as cm:
        assert "could not be confined" in cm.catalogue.absent["one"] and not (tmp_path / "ran").exists()
        gone.mkdir()
        cm.run_sync("tools.one.anything()")
    assert (tmp_path / "ran").exists()
