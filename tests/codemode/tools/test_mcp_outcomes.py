"""What a call's status is when an MCP server fails it, and what resuming then does."""

import json
import queue
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from codemode import CodeMode
from tests.conftest import on_each_backend

JSON, EVENTS = "application/json", "text/event-stream"
TOOLS = [
    {"name": "write", "inputSchema": {"type": "object"}},
    {"name": "read", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
]
HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {"tools": {}},
    "serverInfo": {"name": "mock", "version": "1"},
}


def said(text, **more):
    return {"result": {"content": [{"type": "text", "text": text}], **more}}


def error(code, message="no"):
    return {"error": {"code": code, "message": message}}


class Mock(BaseHTTPRequestHandler):
    """Counts each call, then answers as `server.answer` says: a status, a content type and a message."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["X-Key"] == "wrong":
            return self.reply(401, "text/plain", "")
        if self.path.endswith("/sse"):
            return self.reply(405, "text/plain", "")
        if "id" not in request:
            return self.reply(202, JSON, "")
        results = {"initialize": {"result": HELLO}, "tools/list": {"result": {"tools": TOOLS}}}
        status, kind, message = 200, JSON, results.get(request["method"], error(-32601))
        if request["method"] == "tools/call":
            self.server.calls += 1
            status, kind, message = self.server.answer
        if isinstance(message, dict):
            message = json.dumps({"jsonrpc": "2.0", "id": request["id"], **message})
        if self.path == "/messages" and status == 200:
            self.server.stream.put(f"data: {message}\n\n")
            return self.reply(202, JSON, "")
        return self.reply(status, kind, f"data: {message}\n\n" if kind == EVENTS else message)

    def do_GET(self):
        """The stream of the older transport."""
        stream = self.server.stream = queue.Queue()
        self.server.streams.append(stream)
        self.reply(200, EVENTS, "event: endpoint\ndata: /messages\n\n")
        for event in iter(stream.get, None):
            self.wfile.write(event.encode())

    def reply(self, status, kind, body):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(handler=Mock):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url, server.calls, server.streams = f"http://127.0.0.1:{server.server_port}/mcp", 0, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            for stream in server.streams:
                stream.put(None)
            server.shutdown()


@contextmanager
def connected(**entry):
    with serving() as server, CodeMode(mcp_servers={"mock": {"url": server.url, **entry}}) as cm:
        yield server, cm


@pytest.fixture(scope="module")
def pair():
    with connected() as pair:
        yield pair


def fail_then_resume(server, cm, answer, script="tools.mock.write()"):
    server.calls, server.answer = 0, answer
    failed = cm.run_sync(script)
    server.answer = 200, JSON, said("done")
    return failed.calls[0], cm.run_sync(script, resume=failed).calls[0]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((504, "text/html", "<h1>Oops</h1>"), "HTTP 504 Gateway Timeout"),
        ((500, JSON, error(-32602)), "HTTP 500"),
        ((408, "text/plain", ""), "HTTP 408"),
        ((202, JSON, ""), "may or may not"),
        ((200, JSON, error(-32001, "Request timed out")), "Request timed out"),
        ((200, JSON, error(-32603)), "may or may not"),
        ((200, JSON, said("cut \ud83d")), "may or may not"),
        ((200, EVENTS, said("cut \ud83d")), "may or may not"),
        ((200, JSON, '{"jsonrpc": "2.0", "res'), "may or may not"),
        ((200, "text/html", "<h1>Done</h1>"), "may or may not"),
        ((200, JSON, {"result": {"content": 1}}), "may or may not"),
        ((200, JSON, said("timed out", isError=True)), "timed out"),
    ],
)
def test_a_call_that_may_have_acted_is_unknown_and_is_not_repeated(pair, answer, words):
    first, second = fail_then_resume(*pair, answer)
    assert (first.status, second.status, pair[0].calls) == ("unknown", "denied", 1)
    assert words in first.error


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((401, "text/plain", ""), "HTTP 401 Unauthorized"),
        ((429, "text/plain", ""), "HTTP 429"),
        ((400, JSON, error(-32600, "bad shape")), "HTTP 400 Bad Request: bad shape"),
        ((200, JSON, error(-32602, "no such order")), "no such order"),
        ((200, EVENTS, error(-32601, "no such method")), "no such method"),
    ],
)
def test_a_call_that_was_turned_away_is_an_error_and_is_made_again(pair, answer, words):
    first, second = fail_then_resume(*pair, answer)
    assert (first.status, second.status, pair[0].calls) == ("error", "ok", 2)
    assert words in first.error


@on_each_backend
def test_a_script_in_any_sandbox_gets_all_of_a_result_and_repeats_no_unknown_call(pair, bilingual):
    server, gateway = pair
    with bilingual.session(tools=gateway.catalogue) as session:
        server.answer = 200, JSON, said("its text", structuredContent={"name": "a"})
        assert session.run_sync("await tools.mock.read()").value == {"name": "a", "_text": "its text"}
        for answer in [
            (504, "text/plain", ""),
            (200, JSON, said("timed out", isError=True)),
            (200, JSON, said("cut \ud83d")),
        ]:
            first, second = fail_then_resume(server, session, answer, "await tools.mock.write()")
            assert (first.status, second.status, server.calls) == ("unknown", "denied", 1)


def test_a_failure_that_a_read_only_tool_reports_is_an_error(pair):
    first, second = fail_then_resume(*pair, (200, JSON, said("no", isError=True)), "tools.mock.read()")
    assert (first.status, second.status) == ("error", "ok")


def test_a_script_catches_a_reported_failure_as_a_runtime_error(pair):
    server, cm = pair
    server.answer = 200, JSON, said("disk full", isError=True)
    script = "try:\n    await tools.mock.write()\nexcept RuntimeError as error:\n    return str(error)"
    assert cm.run_sync(script).value == "disk full"


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_a_large_event_is_read_and_a_status_is_known_on_either_transport(transport):
    with connected(type=transport) as (server, cm):
        server.answer = 200, EVENTS, said("x" * 2_000_000)
        assert cm.run_sync("len(tools.mock.write())").value == 2_000_000
        for status, outcomes in (504, ("unknown", "denied")), (429, ("error", "ok")):
            first, second = fail_then_resume(server, cm, (status, "text/plain", ""))
            assert (first.status, second.status) == outcomes and f"HTTP {status}" in first.error


def test_an_event_too_large_to_read_is_unknown(monkeypatch):
    monkeypatch.setattr("codemode.tools.mcp.connection._MAX_MESSAGE", 1000)
    with connected() as (server, cm):
        first, second = fail_then_resume(server, cm, (200, EVENTS, said("x" * 2000)))
    assert (first.status, second.status, server.calls) == ("unknown", "denied", 1)


def test_a_call_to_a_server_that_has_gone_was_not_sent():
    with connected() as (server, cm):
        server.shutdown()
        server.server_close()
        [call] = cm.run_sync("tools.mock.write()").calls
    assert call.status == "error" and "was not sent" in call.error


def test_a_bad_token_is_named_by_its_status():
    with (
        pytest.raises(ConnectionError, match="'mock' answered HTTP 401"),
        connected(headers={"X-Key": "wrong"}, required=True),
    ):
        pass


@pytest.mark.parametrize("slip", ["wirte", "Write", "mock.write", "mcp__mock__write", "wr*"])
def test_a_misspelt_name_in_disabled_tools_is_refused(slip):
    with pytest.raises(ValueError, match=r"'mock'.*did you mean 'write'"), connected(disabledTools=[slip]):
        pass


def test_a_disabled_tool_that_the_server_no_longer_has_is_only_logged(caplog):
    with connected(disabledTools=["write", "purge"]) as (_, cm):
        assert [tool.name for tool in cm.catalogue] == ["mock.read"]
    assert "no tool 'purge'" in caplog.text
