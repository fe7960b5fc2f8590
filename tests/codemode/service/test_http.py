"""`codemode serve` as a real process, spoken to over loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2 as httpx
import jsonschema_rs
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.codemode.service.serving import (
    ASK,
    AUTH,
    NAP,
    SERVE,
    TOKEN,
    eventually,
    first,
    head,
    mcp_call,
    serving,
)
from tests.conftest import require


def test_a_run_has_its_inputs_and_the_servers_tools(server):
    result = server.run("print('hi')\ntools.double(n=n)", inputs={"n": 10**30}).json()
    assert (result["value"], result["stdout"], result["calls"][0]["tool"]) == (2 * 10**30, "hi\n", "double")


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("1/0", "error"),
        ("raise ValueError('\\ud800')", "error"),
        ("[b'x', float('nan'), {1: '\\ud800'}]", "ok"),
    ],
)
def test_whatever_a_script_does_is_a_result(server, script, status):
    response = server.run(script)
    assert (response.status_code, response.json()["status"]) == (200, status)


@pytest.mark.parametrize("path", ["/v1/run", "/v1/sessions", "/v1/tool", "/v1/calls/x", "/mcp", "/metrics"])
@pytest.mark.parametrize("header", ["", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}"])
def test_nothing_is_served_without_the_token(server, path, header):
    response = server.post(path, json={}, headers={"Authorization": header})
    assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert server.post(path, json={}).status_code != 401


@pytest.mark.parametrize(("auth", "status"), [(("any", TOKEN), 200), ((TOKEN, ""), 401), (("any", "x"), 401)])
def test_the_token_may_be_the_password_of_basic_authentication(server, auth, status):
    assert server.post("/v1/run", json={"script": "1"}, auth=auth).status_code == status


def test_health_and_the_api_document_need_no_token(server):
    for path in ("/healthz", "/openapi.json"):
        assert server.get(path, headers={"Authorization": ""}).status_code == 200


@pytest.mark.parametrize(
    ("body", "named"),
    [
        *(({"script": "1", field: "x"}, field) for field in ("policy", "backend", "interpreter", "read")),
        ({}, "script"),
        ({"script": 1}, "script"),
        ({"script": "1", "limits": {"timeuot": 1}}, "timeuot"),
        ({"script": "1", "limits": {"timeout": -1}}, "timeout"),
        ({"script": "1", "inputs": {"not a name": 1}}, "not a name"),
        ({"script": "1", "inputs": {"not a name": 1}, "stream": True}, "not a name"),
        ({"script": "1", "tools": [ASK]}, "stream"),
        ({"script": "1", "stream": True, "tools": [ASK, ASK]}, "two tools"),
        ({"script": "1", "stream": True, "tools": [{"name": "a", "input_schema": {"type": 1}}]}, "broken"),
        (b"{", "JSON"),
        (b'{"script": "\xff"}', "UTF-8"),
        pytest.param(b'{"script": "1", "inputs": {"x": ' + b"[" * 100_000, "nested", id="deep"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(server, body, named):
    response = server.post("/v1/run", content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_a_body_may_start_with_a_byte_order_mark(server):
    assert server.post("/v1/run", content=b'\xef\xbb\xbf{"script": "7"}\r\n').json()["value"] == 7


@pytest.mark.parametrize(
    ("calls", "wanted", "status"), [(5, None, "ok"), (2, 1, "limit"), (6, 100, "limit"), (6, None, "limit")]
)
def test_a_request_can_lower_limits_but_not_raise_them(server, calls, wanted, status):
    script = f"for n in range({calls}): tools.double(n=n)"
    assert server.run(script, limits={"tool_calls": wanted}).json()["status"] == status


def test_a_stream_has_the_events_and_the_result_that_the_document_describes(server):
    with server.lines("print('a', flush=True)\ntools.double(n=2)") as stream:
        lines = list(stream)
    assert [line["type"] for line in lines[-3:]] == ["call_started", "call_ended", "result"]
    assert "".join(line["text"] for line in lines[:-3]) == "a\n"
    document = server.get("/openapi.json").json()
    content = document["paths"]["/v1/run"]["post"]["responses"]["200"]["content"]
    schema = {**content["application/x-ndjson"]["schema"], "components": document["components"]}
    for line in lines:
        jsonschema_rs.validate(schema, line)
    assert lines[-1]["result"].keys() == set(document["components"]["schemas"]["Result"]["required"])


def test_only_a_session_keeps_variables_and_only_for_itself(server):
    mine, yours = server.session(), server.session()
    server.run("x = 1", session=mine)
    server.run("x = 2")
    assert [server.run("x", session=id).json()["value"] for id in (mine, yours, None)] == [1, None, None]
    assert server.delete(f"/v1/sessions/{mine}").status_code == 204
    assert [server.run("x", session=id).status_code for id in (mine, "", "made-up")] == [404] * 3


def test_a_lost_session_says_so_until_it_is_reset(server):
    id = server.session()
    assert server.run("import os; os.abort()", session=id).json()["status"] == "crashed"
    assert server.run("1", session=id).status_code == 409
    assert server.post(f"/v1/sessions/{id}/reset").status_code == 204
    assert server.run("1", session=id).json()["ok"]


def test_closing_a_session_ends_its_run_and_refuses_those_that_wait(server):
    id = server.session()
    with server.lines(NAP, session=id) as lines, ThreadPoolExecutor() as threads:
        next(lines)
        waiting = threads.submit(server.run, "1", session=id)
        eventually(lambda: server.metric("codemode_active_runs") == 2)
        server.delete(f"/v1/sessions/{id}")
        assert not first("result", lines)["result"]["ok"]
        assert waiting.result().status_code == 404


def test_the_models_tool_is_described_and_called(server):
    assert "double" in server.get("/v1/tool").json()["description"]
    wanted = {"format": "openai", "for_session": True, "tools": [ASK]}
    function = server.post("/v1/tool", json=wanted).json()["function"]
    assert "ask(" in function["description"] and "resume" in function["parameters"]["properties"]
    id = server.session()
    failed = server.post(
        "/v1/tool/call", json={"session": id, "arguments": {"script": "tools.double(n=1)/0"}}
    )
    assert '"resume": "r1"' in failed.json()["text"]
    repair = json.dumps({"script": "tools.double(n=1)", "resume": "r1"})
    result = server.post("/v1/tool/call", json={"session": id, "arguments": repair}).json()
    assert (result["value"], result["calls"][0]["status"]) == (2, "replayed")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_away_cancels_its_run(server, stream):
    before = server.metric("codemode_runs_total", status="cancelled")
    body = json.dumps({"script": NAP, "stream": stream}).encode()
    with server.connect() as connection:
        connection.sendall(head(len(body)) + body)
        eventually(lambda: server.metric("codemode_active_runs") == 1)
    eventually(lambda: server.metric("codemode_runs_total", status="cancelled") == before + 1)


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_mcp_is_served_and_counted(server, mode):
    before = server.metric("codemode_runs_total", status="ok")
    async with (
        httpx.AsyncClient(headers=AUTH, trust_env=False, timeout=30) as http,
        Client(streamable_http_client(f"{server.url}/mcp", http_client=http), mode=mode) as client,
    ):
        result = await client.call_tool("codemode", {"script": "tools.double(n=21)"})
    assert "42" in result.content[0].text
    assert server.metric("codemode_runs_total", status="ok") == before + 1


def test_an_mcp_client_that_goes_away_cancels_its_run(server):
    before = server.metric("codemode_runs_total", status="cancelled")
    call = mcp_call(NAP)
    call["json"]["params"]["_meta"]["io.modelcontextprotocol/logLevel"] = "info"
    with server.stream("POST", "/mcp", **call) as response:
        assert any("notifications/message" in line for line in response.iter_lines())
    eventually(lambda: server.metric("codemode_runs_total", status="cancelled") == before + 1)


def test_mcp_refuses_a_web_pages_origin(server):
    call = mcp_call("1")
    assert server.post("/mcp", **call).status_code == 200
    call["headers"]["Origin"] = "https://page.example"
    assert server.post("/mcp", **call).status_code == 403


def test_overload_gets_429_on_every_way_in(small):
    with small.lines(NAP) as lines:
        next(lines)
        for response in (small.run("1"), small.post("/mcp", **mcp_call("1"))):
            assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    eventually(lambda: small.run("1").status_code == 200)


def test_sessions_are_bounded_and_expire_only_when_idle(small):
    id = small.session()
    assert small.post("/v1/sessions").status_code == 429
    assert small.run("import time; time.sleep(1.5)", session=id).json()["ok"]
    assert small.metric("codemode_sessions") == 1
    eventually(lambda: small.metric("codemode_sessions") == 0)
    assert small.run("1", session=id).status_code == 404


@pytest.mark.parametrize("path", ["/v1/run", "/mcp"])
def test_a_large_body_is_refused_whether_or_not_it_declares_its_length(small, path):
    for content in (b" " * 2001, b" " * 4_000_000, iter([b" " * 1000] * 3)):
        assert small.post(path, content=content).status_code == 413
    assert small.post(path, content=b" " * 2000).status_code != 413


def test_a_slow_or_silent_client_is_dropped(small):
    with small.connect() as silent, small.connect() as slow_head, small.connect() as slow_body:
        slow_head.sendall(head(100)[:20])
        slow_body.sendall(head(100) + b"{")
        assert b" 408 " in slow_body.recv(4096)
        assert silent.recv(1) == slow_head.recv(1) == b""


def test_a_client_that_stops_reading_loses_its_place(small):
    require(sys.platform == "linux", "Linux")
    before = small.metric("codemode_runs_total", status="ok")
    body = json.dumps({"script": "print('x' * 12_000_000)"}).encode()
    with small.connect() as connection:
        connection.sendall(head(len(body)) + body)
        eventually(lambda: small.metric("codemode_runs_total", status="ok") == before + 1)
        eventually(lambda: small.run("1").status_code == 200)


def test_connections_are_bounded_and_a_closed_one_frees_its_place():
    with serving("--max-connections", "1") as server:
        for _ in range(3):
            with server.connect() as admitted:
                admitted.sendall(b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n")
                assert b" 200 " in admitted.recv(4096)
                with server.connect() as one_too_many:
                    assert one_too_many.recv(1) == b""
                admitted.shutdown(socket.SHUT_WR)
                while admitted.recv(4096):
                    pass
            time.sleep(0.1)


def test_a_token_is_made_if_none_is_given_and_draining_has_an_end():
    with serving("--drain-timeout", "0.2", token=None) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.run("1").status_code == 401
        server.headers["Authorization"] = f"Bearer {re.search('[0-9a-f]{64}', server.said)[0]}"
        with pytest.raises(httpx.RemoteProtocolError), server.lines(NAP) as lines:
            next(lines)
            server.process.terminate()
            list(lines)
        assert server.process.wait(20) == 0


def test_a_second_signal_ends_the_draining():
    with serving("--drain-timeout", "600") as server:
        with pytest.raises(httpx.TransportError), server.lines(NAP) as lines:
            next(lines)
            server.process.send_signal(signal.SIGINT)
            eventually(lambda: server.get("/healthz").status_code == 503)
            server.process.send_signal(signal.SIGINT)
            list(lines)
        assert server.process.wait(20) == 0
        assert server.process.stderr.read() == ""


def test_sigterm_lets_runs_finish_and_takes_their_answers(tmp_path):
    log = tmp_path / "logs" / "audit.jsonl"
    log.parent.mkdir()
    with serving("--audit-log", log) as server:
        assert TOKEN not in server.said
        log.parent.rename(tmp_path / "away")
        refused = server.run("1")
        assert refused.status_code == 503 and str(tmp_path) not in refused.text
        log.parent.mkdir()

        with server.lines("tools.ask()", tools=[ASK]) as lines:
            call = first("tool_call", lines)
            server.process.send_signal(signal.SIGTERM)
            eventually(lambda: server.get("/healthz").status_code == 503)
            assert server.run("1").status_code == server.post("/mcp", **mcp_call("1")).status_code == 503
            server.post(f"/v1/calls/{call['id']}", json={"value": "late"})
            assert first("result", lines)["result"]["value"] == "late"
        assert server.process.wait(20) == 0
    assert json.loads(log.read_text().splitlines()[-1])["status"] == "ok"


@pytest.mark.parametrize(
    ("flags", "token", "named"), [([], "", "CODEMODE_TOKEN"), (["--host="], "t", "--host")]
)
def test_an_empty_variable_never_opens_the_server_up(flags, token, named):
    env = {**os.environ, "CODEMODE_TOKEN": token}
    done = subprocess.run([*SERVE, *flags], env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and named in done.stderr


LARGE = "print('é\\x01' * 100_000)\ntools.double(n='x' * 200_000)\n{n: b'x' for n in range(20_000)}"


def test_a_large_result_is_whole_in_a_reply_and_in_a_stream(server):
    *events, last = map(json.loads, server.run(LARGE, stream=True).content.splitlines())
    printed = "é\x01" * 100_000 + "\n"
    assert "".join(event.get("text", "") for event in events) == printed
    for result in (server.run(LARGE).json(), last["result"]):
        assert result["stdout"] == printed
        assert result["value"] == {str(n): "eA==" for n in range(20_000)}
        assert result["calls"] == [event["call"] for event in events if event["type"] == "call_ended"]
        assert result["calls"][0]["arguments"] == {"n": "x" * 200_000}


def test_a_value_of_many_small_parts_costs_the_server_at_most_eight_times_its_size():
    with serving() as server:
        server.run("1")
        before = server.peak_memory()
        assert server.run("[{}] * 999_000").json()["value"] == [{}] * 999_000
        assert server.peak_memory() - before <= 8 * len("{},") * 999_000
