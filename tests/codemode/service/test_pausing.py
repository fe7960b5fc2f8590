"""A script that one server pauses, another finishes."""

import base64
import json
import subprocess
import sys
from contextlib import closing

import pytest
from starlette.testclient import TestClient

from codemode import CodeMode, Pause, Tool
from codemode.service.http import create_app
from tests.codemode.service.serving import AUTH, TOKEN, first, serving

SCRIPT = "tools.note('a secret'); tools.pay(5)"
TOOLS = """
import pathlib

def _did(what):
    with open(pathlib.Path(__file__).with_name("effects"), "a") as file:
        print(what, file=file)

def note(text: str):
    _did("note")

def pay(amount: int):
    _did("pay")
    return amount
"""


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "config.toml").write_text('ask = ["pay"]')
    return ["--tools", str(tmp_path / "tools.py"), "--config", str(tmp_path / "config.toml")]


@pytest.fixture
def effects(tmp_path):
    return lambda: (tmp_path / "effects").read_text().split()


def answering(paused, answer):
    return {"resume": paused["ledger"], "answers": {call["pause_id"]: answer for call in paused["pending"]}}


def test_over_http_a_new_process_finishes_what_a_killed_one_paused(flags, effects):
    with serving(*flags) as server:  # Leaving the block kills it.
        approved, refused = (server.run(SCRIPT, pause=True).json() for _ in range(2))
    assert (approved["status"], approved["pending"][0]["arguments"]) == ("paused", {"amount": 5})
    assert b"secret" not in base64.urlsafe_b64decode(approved["ledger"][3:] + "==")
    with serving(*flags) as server:
        assert server.run(SCRIPT, **answering(refused, False)).json()["calls"][1]["status"] == "denied"
        unanswered = server.run(SCRIPT, resume=approved["ledger"]).json()
        assert (unanswered["pending"], effects()) == (approved["pending"], ["note", "note"])
        with server.lines(SCRIPT, **answering(unanswered, True)) as lines:
            done = first("result", lines)["result"]
        assert (done["value"], "ledger" in done) == (5, True)
        assert server.run(SCRIPT, **answering(unanswered, True)).status_code == 409
    assert effects() == ["note", "note", "pay"]


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_ledger_is_resumed_by_only_one_server(tmp_path, monkeypatch, is_writable):
    if not is_writable:
        (tmp_path / "state").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    paid = []
    with closing(CodeMode([Tool("pay", handler=paid.append)])) as cm:
        one, other = (TestClient(create_app(cm, token=TOKEN), headers=AUTH) for _ in range(2))
        order = {"script": "tools.pay()", "pause": True}
        order |= answering(one.post("/v1/run", json=order).json(), True)
        statuses = [server.post("/v1/run", json=order).status_code for server in (one, one, other)]
    assert (statuses, len(paid)) == ([200, 409, 409 if is_writable else 400], 1)


def test_over_http_bad_ledgers_are_refused_and_a_session_pauses_in_place():
    paid = []

    def pay(amount: int):
        paid.append(amount)

    def client_of(cm, **options):
        return TestClient(create_app(cm, token=TOKEN, **options), headers=AUTH)

    def post(client, script="tools.pay(1)", **fields):
        return client.post("/v1/run", json={"script": script, **fields})

    with (
        CodeMode([pay], ask=["pay"]) as cm,
        client_of(cm) as client,
        client_of(cm, ledger_key="k" * 32) as other,
    ):
        assert "nobody to ask" in post(client).json()["text"]
        paused = post(client, pause=True).json()
        reply = answering(paused, True)
        for wrong in ({"resume": paused["ledger"][:-2]}, {"resume": "é"}, {"answers": {"other": True}}):
            assert post(client, **reply | wrong).status_code == 400
        assert (post(other, **reply).status_code, paid) == (400, [])
        called = client.post("/v1/tool/call", json={"arguments": {"script": "tools.pay(1)"}, **reply})
        assert (called.json()["ok"], paid) == (True, [1])

        session, script = client.post("/v1/sessions").json()["id"], "total += 1; tools.pay(total); total"
        post(client, "total = 10", session=session)
        paused = post(client, script, session=session, pause=True).json()
        assert post(client, "total", session=session).status_code == 409
        assert post(client, script, session=session, **answering(paused, True)).json()["value"] == 11

    def later(call):
        raise Pause

    with CodeMode([pay], approve=later) as cm, client_of(cm) as client:
        paused = post(client).json()
        assert post(client, **answering(paused, True)).status_code == 403
        assert post(client, resume=paused["ledger"]).json()["status"] == "paused"
    assert paid == [1, 11]


def test_over_mcp_a_new_process_finishes_what_a_killed_one_paused(flags, effects, tmp_path):
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}},
    }

    def in_a_new_process(*requests):
        command, results = [sys.executable, "-m", "codemode", "mcp", *flags], []
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
            try:
                for id, fields in enumerate(requests):
                    params = {"name": "codemode", "arguments": {"script": SCRIPT}, "_meta": meta, **fields}
                    request = {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}
                    print(json.dumps(request), file=server.stdin, flush=True)
                    results.append(json.loads(server.stdout.readline())["result"])
            finally:
                server.kill()
        return results

    def reply(asking, action):
        responses = {key: {"action": action, "content": {}} for key in asking["inputRequests"]}
        return {"requestState": asking["requestState"], "inputResponses": responses}

    one, two = in_a_new_process({}, {})
    assert effects() == ["note", "note"]
    refused, approved = in_a_new_process(reply(one, "decline"), reply(two, "accept"))
    assert (refused["isError"], approved["content"][0]["text"][0]) == (True, "5")
    assert effects() == ["note", "note", "pay"]
    assert (tmp_path / "codemode/ledger.key").stat().st_mode & 0o777 == 0o600
