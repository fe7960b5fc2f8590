"""A script ends as it would in CPython, and the result names whatever was dropped."""

import gzip
import zipfile
from contextlib import closing

import pytest

import sandbox
from codemode import CodeMode, Limits
from tests.conftest import on_each_backend

ENDINGS = ["pass", "exit()", "raise ValueError"]
POOL = """
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(1)
for n in "abcdef": pool.submit(tools.send, n)
"""


@on_each_backend
@pytest.mark.parametrize("ending", ENDINGS)
def test_pools_timers_and_finalizers_finish_however_the_script_ends(cm, desk, ending):
    script = f"""{POOL}
import atexit, threading, weakref
class Thing:
    def __del__(self): tools.send("del")
thing = Thing()
weakref.finalize(thing, tools.send, "finalize")
atexit.register(tools.send, "atexit")
threading.Timer(0.05, print, [42]).start()
await tools.get()
{ending}
"""
    result = cm.run_sync(script)
    assert (result.ok, result.stdout, result.stderr) == (ending != "raise ValueError", "42\n", "")
    assert desk.sent == [*"abcdef", "atexit", "finalize", "del"]


@on_each_backend
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    "script",
    [
        "out = open(1, 'w'); print(5, file=out)",
        "import os\nclass C: out = os.fdopen(1, 'w')\nprint(5, file=C.out)",
        "import ctypes\nctypes.CDLL(None).puts(b'5')",
        "import sys\nsys.stdout = open(1, 'w')\nprint(5)",
        "import json\njson.out = open(1, 'w'); print(5, file=json.out)",
    ],
)
def test_a_scripts_own_file_on_standard_output_is_flushed(cm, script, ending):
    assert cm.run_sync(f"{script}\n{ending}").stdout == "5\n"
    with cm.session() as session:
        assert session.run_sync(f"{script}\n{ending}").stdout == "5\n"


@on_each_backend
@pytest.mark.parametrize("holder", ["typing.List[Thing]; thing", "typing.thing", "thing"])
def test_an_object_is_finalized_once_whoever_holds_it(cm, holder):
    script = (
        f"import typing\nword = 'gone'\nclass Thing:\n    def __del__(self): print(word)\n{holder} = Thing()"
    )
    assert cm.run_sync(script).stdout == "gone\n"


def test_archives_are_whole_whoever_holds_them(backend, tmp_path):
    script = """
import gzip, json, os, zipfile
os.chdir(folder)
class Holder: file = gzip.open("class.gz", "wt")
cycle = [gzip.open("cycle.gz", "wt")]; cycle.append(cycle)
json.file = gzip.open("module.gz", "wt")
for file in Holder.file, cycle[0], json.file: file.write("data")
json.archive = zipfile.ZipFile("a.zip", "w"); json.archive.writestr("a", "data")
garbage = [open("plain", "w")]; garbage[0].write("data"); garbage.append(garbage)
del file, garbage
exit()
"""
    with closing(CodeMode(policy=sandbox.Policy.load("data").grant(write=[tmp_path]), backend=backend)) as cm:
        result = cm.run_sync(script, inputs={"folder": tmp_path})
    assert (result.status, result.stderr) == ("ok", "")
    for name in "class", "cycle", "module":
        assert gzip.decompress((tmp_path / f"{name}.gz").read_bytes()) == b"data"
    assert zipfile.ZipFile(tmp_path / "a.zip").read("a") == (tmp_path / "plain").read_bytes() == b"data"


@on_each_backend
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_sessions_pool_finishes_within_each_run_and_stays_usable(cm, desk, ending):
    daemon = "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"
    with cm.session() as session:
        session.run_sync(f"{POOL}\n{daemon}\n{ending}")
        assert desk.sent == [*"abcdef"]
        script = "pool.submit(tools.slow, 0.05).add_done_callback(lambda _: pool.submit(tools.send, 'g'))"
        assert session.run_sync(script).ok
        assert desk.sent == [*"abcdefg"]


def test_a_daemon_is_not_taken_for_the_thread_of_a_pool_that_has_shut_down(cm):
    script = f"{POOL}\npool.shutdown()\nimport threading, time\ntime.sleep(0.05)\n"
    script += "threading.Thread(target=threading.Event().wait, daemon=True).start()"
    with cm.session() as session:
        assert session.run_sync(script, limits=Limits(timeout=20)).ok


def test_a_sessions_process_pool_finishes_within_its_run_and_stays_usable(data_cm):
    script = "import concurrent.futures as f, time\npool = f.ProcessPoolExecutor(1)\n"
    script += "slept = pool.submit(time.sleep, 0.2)"
    with data_cm.session() as session:
        assert session.run_sync(script).ok
        assert session.run_sync("slept.done(), pool.submit(abs, -1).result()").value == [True, 1]


def test_a_busy_daemon_neither_holds_the_run_nor_spoils_it(cm):
    script = "import threading\ndef poll():\n    while True: tools.get()\n"
    script += "threading.Thread(target=poll, daemon=True).start()\ntools.slow(0.01)"
    for _ in range(5):
        result = cm.run_sync(script)
        assert (result.status, result.stderr) == ("ok", "")


def test_a_thread_that_never_ends_is_a_timeout_that_keeps_the_error_and_gives_the_threads_line(cm):
    script = "import threading\ndef wait():\n    threading.Event().wait()\n"
    script += "threading.Thread(target=wait).start()\n1 / 0"
    result = cm.run_sync(script, limits=Limits(timeout=1))
    assert (result.status, result.error.line, "ZeroDivisionError" in result.text) == ("timeout", 3, True)


def test_a_finalizer_can_call_a_tool_while_a_reply_is_being_read(cm, desk):
    script = """
class Thing:
    def __del__(self): tools.send("del")
thing = Thing(); thing.me = thing; del thing
len(tools.rows())
"""

    def rows():
        return [[n] for n in range(1900)]

    assert (cm.run_sync(script, tools=[rows], limits=Limits(timeout=20)).value, desk.sent) == (1900, ["del"])


@on_each_backend
def test_a_call_in_a_task_is_a_real_task(cm):
    script = """
import asyncio
tasks = [asyncio.create_task(tools.echo(v=n)) for n in range(3)]
repr(tasks)
others = asyncio.all_tasks() - {asyncio.current_task()}
[sorted(await asyncio.gather(*others)), type(tasks[0]) is asyncio.Task, tasks[0].cancelling()]
"""
    assert cm.run_sync(script).value == [[0, 1, 2], True, 0]


def test_a_pending_task_is_cancelled_and_named(cm, desk):
    script = """import asyncio
async def later():
    await tools.send("a")
    await asyncio.sleep(60)
    await tools.send("b")
task = asyncio.create_task(later())
await tools.slow(0.05)
"""
    with cm.session() as session:
        for runner in cm, session:
            result = runner.run_sync(script)
            assert result.ok
            assert "later() at line" in result.text
    assert desk.sent == ["a", "a"]


@pytest.mark.parametrize("start", ["await main()", "asyncio.run(main())"])
def test_scheduled_calls_are_made_though_they_queue_and_their_tasks_are_left(cm, desk, start):
    script = f"""import asyncio
async def send(to): await tools.send(to)
async def main():
    asyncio.create_task(tools.slow(0.05))
    asyncio.create_task(tools.send("a"))
    asyncio.create_task(send("b"))
{start}
"""
    assert (cm.run_sync(script).ok, desk.sent) == (True, ["a", "b"])


def test_calls_that_were_cancelled_before_they_were_sent_are_named_or_counted(cm, desk):
    cancel = "asyncio.create_task(tools.send('a')).cancel()\n"
    result = cm.run_sync(f"import asyncio\nfor _ in 1, 2: {cancel}{cancel * 30}await tools.get()")
    assert (result.status, desk.sent) == ("ok", [])
    assert "send on line 2 was cancelled before it was made. (2 times)" in result.text
    assert "12 more" in result.text


def test_a_scheduled_call_that_fails_unseen_shows_in_the_text(cm):
    assert (
        "it broke"
        in cm.run_sync("import asyncio\nt = asyncio.create_task(tools.boom())\nawait tools.get()").text
    )


def test_a_session_says_that_it_will_not_run_exit_functions(cm):
    with cm.session() as session:
        assert "will not run" in session.run_sync("import atexit\natexit.register(print, 1)").text


def test_a_forked_child_that_runs_off_the_end_exits_with_its_own_status(data_cm):
    script = (
        "import os\nif not (pid := os.fork()):\n    exit(7)\nos.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])"
    )
    assert data_cm.run_sync(script).value == 7


@pytest.mark.parametrize(
    "value", ["[f(), f()]", "{'a': (1, f())}", "{f()}", "{f(): 1}", "Box([f() for _ in 'ab'])"]
)
def test_a_coroutine_that_never_ran_fails_the_run_from_anywhere_in_its_value(cm, desk, value):
    start = "import dataclasses\nBox = dataclasses.make_dataclass('Box', ['item'])\n"
    start += "async def f(): await tools.send('a')\n"
    result = cm.run_sync(start + value)
    assert (result.error.message, result.error.line) == ("f() never ran: put `await` before it", 4)
    assert not desk.sent
    assert cm.run_sync(f"{start}done = f()\nawait done\n[done]").ok and desk.sent == ["a"]


@pytest.mark.parametrize(
    "script",
    [
        "with ThreadPoolExecutor() as p: p.map(tools.send, ['eve']); p.submit(tools.boom)",
        "import asyncio\nasyncio.create_task(tools.send('eve')), asyncio.create_task(tools.boom())\n"
        "await asyncio.sleep(0)",
    ],
)
def test_refusals_and_failures_that_the_script_never_saw_are_named(desk, script):
    script = f"from concurrent.futures import ThreadPoolExecutor\n{script}\n'done'"
    with closing(CodeMode(desk.tools, ask=["send"], approve=lambda call: False)) as cm:
        result = cm.run_sync(script)
        assert cm.run_sync("tools.get(); 'done'").text == "done"
    assert result.ok and '- send(to="eve") was refused' in result.text
    assert "- boom() failed: it broke" in result.text


def test_a_refusal_is_named_before_any_number_of_failures(desk):
    script = "for tool in [tools.get] + [tools.boom] * 50: pool.submit(tool).exception()"
    script = f"import concurrent.futures as f\npool = f.ThreadPoolExecutor()\n{script}"
    with closing(CodeMode(desk.tools, ask=["get"], approve=lambda call: False)) as cm:
        text = cm.run_sync(script).text
    assert "- get() was refused" in text and "- boom, 39 more: failed" in text


def test_a_failure_is_left_unsaid_only_if_the_script_caught_it(cm):
    catch = "async def f():\n try: await tools.boom()\n except ValueError: pass\n"
    for rest in ("await f()", "import asyncio; await f()", "import asyncio; asyncio.run(f())"):
        assert cm.run_sync(f"{catch}{rest}; 1").text == "1"
    bounded = catch.replace("tools.boom()", "asyncio.wait_for(tools.boom(), 30)")
    assert cm.run_sync(f"import asyncio\n{bounded}await f(); 1").text == "1"
    with cm.session() as session:
        lost = "async def g(): await tools.boom()\nt = asyncio.create_task(g()); await asyncio.wait([t])"
        assert "- boom() failed" in session.run_sync(f"import asyncio\n{catch}await f()\n{lost}; 1").text


def test_a_refusal_is_named_even_if_the_script_caught_it(desk):
    with closing(CodeMode(desk.tools, ask=["get"], approve=lambda call: False)) as cm:
        assert "- get() was refused" in cm.run_sync("try: tools.get()\nexcept PermissionError: pass").text
