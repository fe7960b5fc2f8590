"""The examples for Google's ADK and the Claude Agent SDK, with scripted models.

The test group has neither: ADK pins older libraries than ours, and the other is a download of 300 MB.
"""

import asyncio
import json
import os
import runpy
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"
SCRIPTS = ["names = tools.list_modules()\n1/0", "'argparse' in names"]


@pytest.fixture
def ask(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return lambda name, model: asyncio.run(runpy.run_path(EXAMPLES / name)["ask"](model, "Is it?"))


def test_the_adk_agent_reports_a_failure_and_keeps_variables(ask, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    models = pytest.importorskip("google.adk.models")
    from google.genai.types import Content, Part

    requests, scripts = [], iter(SCRIPTS)

    class Scripted(models.BaseLlm):
        async def generate_content_async(self, request, stream=False):
            requests.append(request)
            script = next(scripts, None)
            call = script and Part.from_function_call(name="codemode", args={"script": script})
            yield models.LlmResponse(content=Content(role="model", parts=[call or Part(text="It is there.")]))

    assert ask("google_adk_agent.py", Scripted(model="scripted")) == "It is there."
    assert "list_modules" in requests[0].config.tools[0].function_declarations[0].description
    failed, passed = (content.parts[0].function_response.response for content in requests[-1].contents[2::2])
    assert "ZeroDivisionError" in failed["error"] and passed == {"output": "true"}


def anthropic_events(turn):
    if turn < len(SCRIPTS):
        block = {"type": "tool_use", "id": f"call_{turn}", "name": "mcp__sandbox__codemode", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"script": SCRIPTS[turn]})}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "It is there."}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"m{turn}", "type": "message", "role": "assistant", "model": "any", "content": []}
    reason = "tool_use" if turn < len(SCRIPTS) else "end_turn"
    return [
        {"type": "message_start", "message": message | {"usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
        {"type": "message_stop"},
    ]


def results_in(request):
    contents = [message["content"] for message in request["messages"] if type(message["content"]) is list]
    return [block for content in contents for block in content if block["type"] == "tool_result"]


def test_the_claude_agent_reports_a_failure_and_keeps_variables(ask, monkeypatch, tmp_path):
    pytest.importorskip("claude_agent_sdk")
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if request.get("tools"):
                requests.append(request)
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in anthropic_events(len(results_in(request))):
                self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        for name in os.environ.keys() - {"PATH"}:  # so that it finds no account and no settings
            monkeypatch.delenv(name)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
        monkeypatch.setenv("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
        monkeypatch.setenv("DISABLE_TELEMETRY", "1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            assert ask("claude_agent.py", "any") == "It is there."
        finally:
            server.shutdown()
    tools = {tool["name"]: json.dumps(tool) for tool in requests[0]["tools"]}
    assert "list_modules" in tools["mcp__sandbox__codemode"] and "Bash" not in tools
    failed, passed = results_in(requests[-1])
    assert failed["is_error"] and "ZeroDivisionError" in str(failed["content"])
    assert not passed.get("is_error") and "true" in str(passed["content"])
