"""Errors that a model can repair from."""

import pytest

from tests.conftest import on_each_backend


def test_an_error_has_the_scripts_own_traceback_output_and_calls(cm):
    result = cm.run_sync('print("so far")\nawait tools.send(to="a")\ndef f():\n    1 / 0\nf()')
    error = result.error
    assert (result.status, error.type, error.message, error.line) == (
        "error",
        "ZeroDivisionError",
        "division by zero",
        4,
    )
    assert error.traceback.count("File ") == error.traceback.count('File "<script>"') == 2
    assert "so far" in result.text
    assert "1 / 0" in result.text
    assert 'send(to="a") completed' in result.text


@pytest.mark.parametrize(
    ("script", "line", "words"),
    [
        ('await tools.get()\ntools.send(to="a")', 2, "`await`"),
        ("await tools.get()\nx = tools.get()\nx['a']", 3, "`await`"),
        ("await tools.get()\ntools.get().keys()", 2, "`await`"),
        ("async def main(): pass\nmain()", 2, "`await`"),
        ("await get()", 1, "tools.get"),
        ("from functions import get", 1, "tools.get"),
        ("from tools import get", 1, "tools.get"),
        ("import tools", 1, "already a global"),
        ("import json\njson.loads(await tools.get())", 2, 'get() gave {"a": int}'),
        ("(await tools.get()).a", 1, "result['a']"),
        ("json.dumps(1)", 1, "import json"),
        ("import asyncio\nawait tools.get()\nasyncio.run(asyncio.sleep(0))", 3, "await main()"),
        ("import requests", 1, "`tools`"),
        ("x = 1\nglobal x", 2, "before global declaration"),
        ("def load(): return 1\nawait load()", 2, "drop the `await`"),
        ("x = 1\nx +", 2, "SyntaxError"),
        ("x = 1\nif x:\n    return 1 / 0", 3, "ZeroDivisionError"),
        ("if False:\n    return\nyield 1", 3, "'yield' outside function"),
        ("\nexit(3)", 2, "SystemExit: 3"),
        ("def f(): f()\nf()", 1, "more frames"),
        ("raise KeyboardInterrupt", 1, "KeyboardInterrupt"),
        ("import asyncio\nraise asyncio.CancelledError\nawait tools.get()", 2, "CancelledError"),
        ("try:\n    {}['k']\nexcept KeyError as e:\n    raise OSError('x') from e", 4, "KeyError: 'k'"),
        (
            "import asyncio\nasync with asyncio.TaskGroup() as g:\n    g.create_task(tools.boom())",
            2,
            "it broke",
        ),
        ("class E(Exception):\n    def __str__(s): 1 / 0\nraise E", 3, "could not be shown"),
    ],
)
def test_a_slip_is_named_with_its_line(cm, desk, script, line, words):
    result = cm.run_sync(script)
    assert (result.status, result.error.line) == ("error", line), result.text
    assert words in result.text
    assert not desk.sent


@pytest.mark.parametrize(
    "script",
    [
        "open(path).read()",
        "open(path + '.new', 'w')",
        "import socket\nsocket.socket()",
        "import subprocess\nsubprocess.run(['true'])",
        "import os\nos.system('true')",
        "import tempfile\ntempfile.mkstemp()",
    ],
)
def test_a_refusal_names_the_sandbox_and_points_to_tools(cm, tmp_path, script):
    (path := tmp_path / "canary").write_text("x")
    message = cm.run_sync(script, inputs={"path": str(path)}).error.message
    assert "sandbox refused" in message
    assert "`tools`" in message


def test_a_tools_own_file_error_is_not_blamed_on_the_sandbox(cm, tmp_path):
    def read():
        return (tmp_path / "missing").read_text()

    assert "sandbox" not in cm.run_sync("tools.read()", tools=[read]).error.message


@on_each_backend
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ('await tools.send(to="a")\nawait tools.gett()', "tools.get?"),
        ('await tools.send(to="a")\nprint([await tools["gett"]()])', "tools.get?"),
        ('tools.send(to="a")\ntools.send(too="b")', "'to'?"),
        ('tools.send(to="a")\ntools.send(body=")", too="b")', "'to'?"),
        ('tools.send(to="a")\ntools.send(body=str(")"),  # )\n  too \\\n= "b")', "'to'?"),
        ('tools.send(to="a")\ntools.send(to=tools.gett())', "tools.get?"),
        ('tools.send(to="a")\ntools .gett()', "tools.get?"),
        ('tools.send(to="return"); raised = "exit()"\ntools.gett()', "tools.get?"),
        ('tools.send(to="a"); f = lambda: 1  # return\n1 == tools.gett()', "tools.get?"),
    ],
)
def test_a_call_that_could_only_fail_is_refused_before_anything_runs(cm, desk, script, words):
    result = cm.run_sync(script)
    assert (result.error.line, result.calls, desk.sent) == (2, [], [])
    assert words in result.error.message


@pytest.mark.parametrize(
    "script",
    [
        "if False:\n    tools.gett()",
        "try:\n    tools.gett()\nexcept AttributeError:\n    pass",
        "hasattr(tools, 'gett') and tools.gett()",
        "[tools.gett() for _ in []]",
        "def f():\n    tools.gett()",
        "if not hasattr(tools, 'gett'):\n    return\ntools.gett()",
        "import sys\ndef stop(): sys.exit()\nif not hasattr(tools, 'gett'): stop()\ntools.gett()",
        "from sys import exit as stop\nstop ()\ntools.gett()",
        "tools = []\ntools.append(1)",
        "import math as tools\ntools.floor(1)",
    ],
)
def test_the_check_leaves_alone_what_may_never_run(cm, script):
    assert cm.run_sync(script).ok


@on_each_backend
@pytest.mark.parametrize(
    "misuse",
    [
        "if tools.get(): pass",
        "not tools.get()",
        "tools.get() != 'no'",
        "tools.get() == tools.get()",
        "0 < tools.get()",
        "tools.get() + 1",
        "int(tools.get())",
        "f'{tools.get()}'",
        "f'{tools.get():>9}'",
        "'%s' % tools.get()",
        "str([tools.get()])",
        "tools.get().message",
        "tools.get() is not None",
        "tools.get() not in {'no'}",
        "await tools.echo(v=[tools.get()])",
        "held = tools.get(); held or 1",
        "held = tools.get(); held in ['no']",
        "tools.get()",
    ],
)
def test_a_call_taken_for_its_result_is_an_error_before_the_next_call(cm, desk, misuse):
    script = "{}\nawait tools.send(to='a')"
    result = cm.run_sync(script.format(misuse))
    assert (result.status, result.error.line, desk.sent) == ("error", 1, []), result.text
    assert "`await`" in result.text
    assert cm.run_sync(script.format("if await tools.get(): pass")).ok
    assert desk.sent == ["a"]


def test_a_script_can_still_clean_up_after_it_has_dropped_a_call(cm, desk):
    result = cm.run_sync("try:\n    [tools.get(), 1 / 0]\nfinally:\n    await tools.send(to='a')")
    assert (result.error.type, desk.sent) == ("ZeroDivisionError", ["a"])


def test_a_crash_keeps_the_output_and_the_next_run_works(cm, drive):
    result = drive(cm, "import os\nprint('a')\nos.abort()")
    assert (result.status, result.stdout) == ("crashed", "a\n")
    assert "SIGABRT" in result.error.message
    assert drive(cm, "1").ok


def test_a_value_too_large_to_send_is_a_clear_error(cm):
    assert "16 MiB" in cm.run_sync("'x' * 17 * 2**20").error.message
    assert "1,000,000 values" in cm.run_sync("[0] * 1_000_001").error.message
    assert len(cm.run_sync("[0] * 999_000").value) == 999_000
    nested = "x = 0\nfor _ in range({}): x = [x]\nx"
    assert "200 deep" in cm.run_sync(nested.format(201)).error.message
    assert cm.run_sync(nested.format(200)).ok


@pytest.mark.parametrize(
    "call", ["tools.echo(v=v)", "await tools.echo(v=v)", "await gather(tools.echo(v=v))"]
)
def test_an_argument_too_large_to_send_is_an_error_on_its_line(cm, call):
    script = f"v = 'x' * size\n{call}\n1"
    script = f"from asyncio import gather; {script}" if "gather" in call else script
    assert cm.run_sync(script, inputs={"size": 2**20}).ok
    result = cm.run_sync(script, inputs={"size": 2**24})
    assert (result.error.type, result.error.line, result.calls) == ("ValueError", 2, [])


@on_each_backend
def test_a_name_that_holds_a_keyword_does_not_turn_the_check_off(bilingual, desk):
    def list_returns():
        return []

    script = "await tools.list_returns();\nawait tools.send('a');\nawait tools.gett()"
    result = bilingual.run_sync(script, tools=[list_returns])
    assert (result.error.line, result.calls, desk.sent) == (3, [], [])
