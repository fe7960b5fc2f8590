"""`create_app` in other programs: mounted in FastAPI, which gives it no lifespan, and on hypercorn's trio."""

import gc
import json
import sys
from contextlib import closing
from urllib.parse import urlsplit

import httpx2 as httpx
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from starlette.testclient import TestClient

import sandbox
from codemode import CodeMode
from codemode.service.http import Bounds, create_app
from tests.codemode.service.serving import ASK, AUTH, NAP, TOKEN, eventually, first, head, mcp_call, serving


@pytest.fixture(scope="module", params=["fastapi", "hypercorn"])
def host(request):
    with serving(request.param, command=[sys.executable, "-m", "tests.codemode.service.hosts"]) as server:
        yield server


def test_it_runs_scripts_for_those_with_the_token(host):
    assert host.run("tools.double(n=21)").json()["value"] == 42
    stranger = {"Authorization": ""}
    assert host.post("/v1/run", json={"script": "1"}, headers=stranger).status_code == 401
    assert host.get("/v1/healthz", headers=stranger).status_code == 401
    assert host.get("/healthz", headers=stranger).status_code == 200
    assert host.get("/nowhere").json()["error"]["status"] == 404
    assert host.get("/openapi.json").json()["servers"] == [{"url": urlsplit(host.url).path or "/"}]


def test_a_client_answers_its_own_tools(host):
    with host.lines("tools.ask(n=1)", tools=[ASK]) as lines:
        host.post(f"/v1/calls/{first('tool_call', lines)['id']}", json={"value": "yes"})
        assert first("result", lines)["result"]["value"] == "yes"


def test_a_session_keeps_its_variables_until_it_expires(host):
    id = host.session()
    host.run("x = 7", session=id)
    assert host.run("x", session=id).json()["value"] == 7
    eventually(lambda: host.metric("codemode_sessions") == 0)
    assert host.run("x", session=id).status_code == 404


def test_a_file_larger_than_a_body_goes_in_and_out_of_a_session(host):
    path, content = f"/v1/sessions/{host.session()}/files/in/a", bytes(range(256)) * 10_000
    assert host.put(path, content=content).status_code == 204
    assert host.get(path).content == content


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_mcp_is_served(host, mode):
    async with (
        httpx.AsyncClient(headers=AUTH, trust_env=False, timeout=30) as http,
        Client(streamable_http_client(f"{host.url}/mcp", http_client=http), mode=mode) as client,
    ):
        result = await client.call_tool("codemode", {"script": "tools.double(n=21)"})
    assert "42" in result.content[0].text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_away_cancels_its_run(host, stream):
    before = host.metric("codemode_runs_total", status="cancelled")
    body = json.dumps({"script": NAP, "stream": stream}).encode()
    with host.connect() as connection:
        connection.sendall(head(len(body), url=host.url) + body)
        eventually(lambda: host.metric("codemode_active_runs") == 1)
    eventually(lambda: host.metric("codemode_runs_total", status="cancelled") == before + 1)


def test_a_large_or_late_body_is_refused(host):
    for content in (b" " * 4_000_000, iter([b" " * 60_000] * 2)):
        assert host.post("/v1/run", content=content).status_code == 413
    with host.connect() as connection:
        connection.sendall(head(100, url=host.url) + b"{")
        assert b" 408 " in connection.recv(4096)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_it_outlives_an_event_loop_and_a_lifespan_closes_its_sessions(backend):
    with closing(CodeMode()) as cm:
        client = TestClient(create_app(cm, token=TOKEN), headers=AUTH, backend=backend)
        # Outside a `with`, each request has an event loop of its own.
        id = client.post("/v1/sessions").json()["id"]
        assert [client.post("/mcp", **mcp_call("1")).status_code for _ in "12"] == [200, 200]
        with client:
            assert client.post("/v1/run", json={"script": "1", "session": id}).status_code == 200
        assert client.post("/v1/run", json={"script": "1", "session": id}).status_code == 404
        del client
        gc.collect()
        assert not cm.observers


@pytest.mark.parametrize("token", ["", " ", None, "é"])
def test_it_cannot_be_made_without_a_token(token):
    with pytest.raises(ValueError, match="token must be"):
        create_app(CodeMode(), token=token)


def test_a_bound_must_be_a_positive_number():
    assert Bounds(max_queue=0).max_queue == 0
    with pytest.raises(ValueError, match="max_body must be"):
        Bounds(max_body="1M")


def test_a_fault_of_the_machine_is_not_blamed_on_the_client_or_shown_to_it(tmp_path, backend, language):
    (folder := tmp_path / "granted").mkdir()
    policy = sandbox.Policy.load("data").grant(read=folder)
    with (
        closing(CodeMode(policy=policy, backend=backend, language=language)) as cm,
        TestClient(create_app(cm, token=TOKEN), headers=AUTH) as client,
    ):
        assert client.post("/v1/run", json={"script": "1"}).json()["ok"]
        folder.rmdir()
        # Sandboxes that were started before may still work.
        replies = [client.post("/v1/run", json={"script": "1"}) for _ in range(12)]
    assert {reply.status_code for reply in replies} - {200} == {503}
    assert not any("granted" in reply.text for reply in replies)
