"""Sessions keep their variables, or say that they have lost them."""

import time

import pytest
import trio

from codemode import CodeMode, Limits, SessionLost


@pytest.fixture
def session(cm):
    with cm.session() as session:
        yield session


def test_variables_last_and_belong_to_one_session(cm, session, drive):
    drive(session, "x = await tools.get()\nif not x: return\ny = 2")
    assert drive(session, "1 / 0").status == "error"
    assert drive(session, "x, y").value == [{"a": 1}, 2]
    with cm.session() as other:
        assert drive(other, "x").error.type == "NameError"


def test_a_function_keeps_the_meaning_it_was_compiled_with(session):
    session.run_sync("def f(): return tools.get()")
    assert session.run_sync("await tools.get()\nf()").value == {"a": 1}


def test_a_traceback_shows_the_lines_of_earlier_scripts(session):
    session.run_sync("def f():\n    return 1 / 0")
    error = session.run_sync("\n\nf()").error
    assert error.line == 3
    assert "return 1 / 0" in error.traceback


def test_asyncio_objects_last_between_runs(session):
    session.run_sync("import asyncio\nawait asyncio.sleep(0)\ntask = asyncio.create_task(tools.nap(0.01))")
    assert session.run_sync("await task").value == 0.01


def test_tools_for_one_run_are_gone_in_the_next(session):
    def extra():
        return 1

    assert session.run_sync("tools.extra()", tools=[extra]).ok
    assert session.run_sync("hasattr(tools, 'extra')").value is False


@pytest.mark.parametrize("script", ["while True: pass", "import os; os.abort()"])
def test_a_session_whose_worker_was_killed_says_so_until_reset(session, script):
    session.run_sync("x = 1; store('k', 2)")
    assert not session.run_sync(script, limits=Limits(timeout=0.2)).ok
    for _ in range(2):
        with pytest.raises(SessionLost, match="reset"):
            session.run_sync("x")
    session.reset()
    assert session.run_sync("'x' in globals(), load('k')").value == [False, 2]


def test_a_daemon_left_running_is_still_held_to_the_limits(session):
    script = "import threading\ndef spin():\n    while True: pass\n"
    script += "timer = threading.Timer(0.05, spin)\ntimer.daemon = True\ntimer.start()"
    assert session.run_sync(script, limits=Limits(cpu_time=0.1)).ok
    assert session._state._worker.process.wait(30).limit == "cpu_time"
    with pytest.raises(SessionLost, match="cpu_time"):
        session.run_sync("1")


def test_a_memory_limit_lasts_until_a_run_names_another(session):
    script = "len(b'x' * (100 << 20))"
    assert session.run_sync("1", limits=Limits(memory=64 << 20)).ok
    assert session.run_sync(script, limits=Limits(memory=128 << 20)).ok
    assert session.run_sync(script).ok
    assert session.run_sync("1", limits=Limits(memory=64 << 20)).ok
    assert "64 MiB" in session.run_sync(script).error.message


def test_cpu_time_is_counted_for_each_run(session):
    script = "import time\nuntil = time.process_time() + 0.1\nwhile time.process_time() < until: pass"
    assert all(session.run_sync(script, limits=Limits(cpu_time=0.2)).ok for _ in range(4))


async def test_runs_of_one_session_take_turns(session):
    await session.run("n = 0")
    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(session.run, "seen = n\nawait tools.nap(0.01)\nn = seen + 1")
    assert (await session.run("n")).value == 5


async def test_cancelling_a_run_loses_the_session(session):
    await session.run("x = 1")
    with trio.move_on_after(0.1):
        await session.run("await tools.nap(30)")
    with pytest.raises(SessionLost):
        await session.run("x")
    await session.reset()
    assert (await session.run("1")).ok


def test_idle_sessions_do_not_count_against_workers():
    with CodeMode(workers=1) as cm:
        sessions = [cm.session() for _ in range(8)]
        for number, session in enumerate(sessions):
            session.run_sync("x = n", inputs={"n": number})
        time.sleep(0.05)
        assert [session.run_sync("x").value for session in sessions] == list(range(8))


def test_a_closed_session_runs_nothing(session):
    session.close()
    with pytest.raises(RuntimeError, match="closed"):
        session.run_sync("1")
