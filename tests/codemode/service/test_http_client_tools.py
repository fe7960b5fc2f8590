"""Tools that a client of `codemode serve` declares, and runs itself."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from codemode import CodeMode, Tool
from tests.codemode.service.serving import ASK, TOKEN, first
from tests.conftest import require


def test_a_client_answers_calls_to_its_own_tools_in_any_order_and_once(server):
    script = "import asyncio\nawait asyncio.gather(tools.ask(n=1), tools.ask(n=2), return_exceptions=True)"
    with server.lines(script, tools=[ASK]) as lines:
        one, two = sorted((first("tool_call", lines) for _ in "12"), key=lambda call: call["arguments"]["n"])
        assert server.post(f"/v1/calls/{two['id']}", json={"error": "no luck"}).status_code == 204
        assert server.post(f"/v1/calls/{two['id']}", json={"value": 1}).status_code == 404
        assert server.post(f"/v1/calls/{one['id']}", json={"value": 1, "error": "x"}).status_code == 400
        assert server.post(f"/v1/calls/{one['id']}", json={"value": {"a": None}}).status_code == 204
        value = first("result", lines)["result"]["value"]
    assert value[0] == {"a": None} and "no luck" in value[1]
    assert not server.run("tools.ask(n=1)").json()["ok"]


@pytest.mark.parametrize(
    ("script", "status"), [("tools.ask(n='x')", "error"), ("tools.admin.mine()", "denied")]
)
def test_a_clients_tools_pass_the_same_checks_and_gate(server, script, status):
    with server.lines(script, tools=[ASK, {"name": "admin.mine"}]) as stream:
        lines = list(stream)
    assert "tool_call" not in [line["type"] for line in lines]
    assert lines[-1]["result"]["calls"][0]["status"] == status


@pytest.mark.parametrize("name", ["double", "read_file", "read file", "admin", "admin.wipe", "codemode"])
def test_a_clients_tool_cannot_take_a_spelling_of_the_servers(server, name):
    response = server.run("1", stream=True, tools=[{"name": name}])
    assert response.status_code == 400 and "taken" in response.text


def test_a_call_that_is_never_answered_ends_with_the_run(server):
    with server.lines("tools.ask()", tools=[ASK], limits={"timeout": 1}) as lines:
        call = first("tool_call", lines)
        assert first("result", lines)["result"]["status"] == "timeout"
    assert server.post(f"/v1/calls/{call['id']}", json={}).status_code == 404


def test_the_node_example_brings_its_own_tools(server):
    require(shutil.which("node"), "Node")
    command = ["node", Path(__file__).parents[3] / "examples/client.mjs", server.url]
    env = {**os.environ, "CODEMODE_TOKEN": TOKEN}
    output = subprocess.run(
        command, env=env, stdout=subprocess.PIPE, text=True, check=True, timeout=60
    ).stdout
    assert output == "caviar is not on the menu\nTotal: 7\n"


def run_and_echo(server, script, schema):
    """The result, where the tool `echo` takes `schema` and answers with the arguments that it got."""
    with server.lines(script, tools=[{"name": "echo", "input_schema": schema}]) as lines:
        for line in lines:
            if line["type"] == "tool_call":
                server.post(f"/v1/calls/{line['id']}", json={"value": line["arguments"]})
    return line["result"]


@pytest.mark.parametrize("first_type", ["string", "object"])
def test_a_clients_tool_gets_the_arguments_that_the_library_would_give_it(server, first_type):
    schema = {"properties": {"a": {"type": first_type}, "b": {"type": "integer", "maximum": 5}}}
    lone = [{}, {"a": "x"}, {"b": 1}, {"c": 1}, {"b": 1, "c": 1}]
    with CodeMode([Tool("echo", input_schema=schema, handler=lambda arguments: arguments)]) as cm:
        for arguments in ("'x', 1", "b=6", "b=None", "**{'c': 1}", *lone):
            script = f"try: return tools.echo({arguments})\nexcept TypeError as error: return str(error)"
            expected = cm.run_sync(script)
            assert expected.ok and run_and_echo(server, script, schema)["value"] == expected.value


def test_a_schema_that_is_slow_to_compile_is_refused(server):
    properties = {str(n): {"pattern": rf"\p{{L}}{{150}}{n}"} for n in range(2000)}
    response = server.run("1", stream=True, tools=[{"name": "a", "input_schema": {"properties": properties}}])
    assert response.status_code == 400 and "limit for schemas" in response.text


def test_a_slow_check_is_stopped_and_holds_nobody_up(server):
    schema = {"properties": {"rows": {"items": {"not": {"enum": [[n] for n in range(13_000)]}}}}}
    assert run_and_echo(server, "tools.echo(rows=[[-1]])", schema)["ok"]
    script = "try: tools.echo(rows=[[-1]] * 100_000)\nexcept RuntimeError as e: print(e)\ntools.echo(rows=[])"
    before = server.metric("codemode_calls_total", status="error")
    with server.lines(script, tools=[{"name": "echo", "input_schema": schema}]) as lines:
        first("call_started", lines)
        assert run_and_echo(server, "tools.echo()", {})["ok"]
        assert server.metric("codemode_calls_total", status="error") == before
        result = first("result", lines)["result"]
    assert "cpu_time limit for schemas" in result["stdout"] and "earlier check" in result["error"]["message"]


@pytest.mark.parametrize(
    ("count", "kilobytes", "status"), [(1, 130, 200), (1, 132, 400), (20, 100, 200), (21, 100, 400)]
)
def test_declarations_are_bounded_in_size(server, count, kilobytes, status):
    tools = [{"name": f"t{n}", "description": "x" * 1000 * kilobytes} for n in range(count)]
    assert server.post("/v1/tool", json={"tools": tools}).status_code == status
