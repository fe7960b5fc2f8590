"""The example loops, on the real SDKs, against a server on loopback that plays the model."""

import json
import runpy
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"
SCRIPTS = ["names = tools.list_modules()\n1/0", "'argparse' in names"]


def anthropic_reply(script):
    call = {"type": "tool_use", "id": "call", "name": "codemode", "input": {"script": script}}
    content = [call if script else {"type": "text", "text": "It is there."}]
    return {"role": "assistant", "content": content, "stop_reason": "tool_use" if script else "end_turn"}


def openai_reply(script):
    function = {"name": "codemode", "arguments": json.dumps({"script": script})}
    calls = [{"id": "call", "type": "function", "function": function}]
    message = {"tool_calls": calls} if script else {"content": "It is there."}
    return {"choices": [{"index": 0, "message": {"role": "assistant", **message}}]}


@pytest.fixture
def converse(monkeypatch):
    def run(sdk, reply):
        requests, scripts = [], iter(SCRIPTS)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(reply(next(scripts, None))).encode())

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            monkeypatch.setenv(f"{sdk.upper()}_BASE_URL", f"http://127.0.0.1:{server.server_port}")
            monkeypatch.setenv(f"{sdk.upper()}_API_KEY", "none")
            monkeypatch.setenv("no_proxy", "127.0.0.1")
            monkeypatch.syspath_prepend(EXAMPLES)
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            try:
                assert runpy.run_path(EXAMPLES / f"{sdk}_loop.py")["ask"]("any", "Is it?") == "It is there."
            finally:
                server.shutdown()
        assert "list_modules" in json.dumps(requests[0]["tools"])
        return requests[-1]["messages"]

    return run


def test_the_anthropic_loop_reports_a_failure_and_keeps_variables(converse):
    _, call, failed, _, passed = (message["content"] for message in converse("anthropic", anthropic_reply))
    assert call[0]["id"] == failed[0]["tool_use_id"] == "call"
    assert failed[0]["is_error"] and "ZeroDivisionError" in failed[0]["content"][0]["text"]
    assert not passed[0]["is_error"] and passed[0]["content"] == [{"type": "text", "text": "true"}]


def test_the_openai_loop_reports_a_failure_and_keeps_variables(converse):
    _, call, failed, _, passed = converse("openai", openai_reply)
    assert call["tool_calls"][0]["id"] == failed["tool_call_id"] == "call"
    assert "ZeroDivisionError" in failed["content"] and passed["content"] == "true"


@pytest.mark.parametrize("framework", ["pydantic_ai", "langchain", "openai_agents", "smolagents", "fastmcp"])
def test_a_missing_framework_names_its_install_command(framework):
    module = framework.removeprefix("openai_")
    code = f"import sys; sys.modules[{module!r}] = None; import codemode.integrations.{framework}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install" in done.stderr and f"[{framework.replace('_', '-')}]" in done.stderr
