"""The host is killed, interrupted, starved of descriptors, forked, or left idle."""

import multiprocessing
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import trio

import sandbox
from codemode import CodeMode, Limits, SessionLost
from codemode.verify.scene import marked, soon
from tests.conftest import on_each_kind_of_worker
from tests.security.conftest import descendants, guests

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")
IDLE_SECONDS = 11  # trio retires an idle thread after 10, and a parent-death signal fires with its thread


@pytest.fixture(scope="module", autouse=True)
def idle():
    """Sessions that wait while the other tests run, opened from a thread that has since ended."""
    sessions = []

    async def open_all():
        for found in sandbox.detect("data"):
            for policy in ("strict", "data") if found.usable else ():
                mode = await CodeMode(backend=found.name, policy=policy).__aenter__()
                sessions.append((stack.push(mode), mode.session()))
                assert (await sessions[-1][1].run("kept = 7")).ok

    with ExitStack() as stack:
        (thread := threading.Thread(target=trio.run, args=(open_all,))).start()
        thread.join()
        since, seen = time.monotonic(), None
        while seen != (seen := descendants()):  # spares that are still starting would look like leaks
            time.sleep(1.5)
        yield sessions, since


@contextmanager
def host(*arguments):
    command = [sys.executable, Path(__file__).with_name("host.py"), *arguments]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **streams, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


def finishes(*arguments):
    with host(*arguments) as process:
        said = process.communicate(timeout=50)[0]
    assert process.returncode == 0, said


@pytest.mark.parametrize(("policy", "delay"), [("strict", 0.01), ("data", 0.04), ("strict", 0.3)])
def test_nothing_outlives_a_killed_host(backend, policy, delay):
    mark = 10**14 + secrets.randbelow(10**14)
    try:
        with host("busy", backend, policy, str(mark)) as process:
            assert process.stdout.readline() == "begun\n"
            assert soon(lambda: len(marked(mark)) > 1, 20)
            time.sleep(delay)
        assert soon(lambda: not marked(mark), 10), [each.cmdline() for each in marked(mark)]
    finally:
        for survivor in marked(mark):
            survivor.kill()


@pytest.mark.parametrize("driver", ["sync", "trio", "asyncio"])
def test_ctrl_c_ends_the_run_and_spares_the_pool(driver):
    with host("stuck", driver) as process:
        assert process.stdout.readline() == "begun\n"
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert process.communicate(timeout=20)[0] == "interrupted\n"


def test_ctrl_c_at_any_moment_leaves_the_pool_working():
    finishes("interrupted")


@pytest.mark.parametrize(("policy", "driver"), [("strict", "sync"), ("strict", "asyncio"), ("data", "sync")])
def test_running_out_of_descriptors_is_a_plain_error_and_passes(policy, driver):
    finishes("starved", policy, driver)


def test_one_session_too_many_names_the_limit_on_descriptors(backend, language):
    finishes("many_sessions", backend, language)


@on_each_kind_of_worker
def test_runs_queue_where_descriptors_are_few(backend, policy, language):
    finishes("many_workers", backend, policy, language)


@on_each_kind_of_worker
def test_a_run_and_closing_return_though_the_whole_pool_is_stopped(backend, policy, language):
    finishes("frozen", backend, policy, language)


@pytest.mark.parametrize("policy", ["strict", "data"])
def test_a_killed_supervisor_takes_its_workers_along_and_is_replaced(backend, policy):
    finishes("orphaned", backend, policy)


@pytest.mark.parametrize("patch_first", [True, False])
def test_gevent_is_refused_by_name(patch_first):
    lines = ["import gevent.monkey; gevent.monkey.patch_all()", "from codemode import CodeMode"]
    program = "\n".join([*(lines if patch_first else lines[::-1]), "CodeMode().run_sync('1')"])
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert "RuntimeError: codemode needs real threads" in done.stderr


def in_a_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    return child


@pytest.mark.parametrize("policy", ["strict", "data"])
def test_a_fork_gets_workers_of_its_own_and_leaves_its_parents_alone(policy, leaves_nothing):
    def child():
        with pytest.raises(SessionLost, match="forked"):
            session.run_sync("kept")
        for number in range(3):
            assert mode.run_sync("-n", inputs={"n": number}).value == -number
        session.close()
        mode.close()

    with CodeMode(policy=policy) as mode, mode.session() as session:
        session.run_sync("kept = 7")
        fork = in_a_fork(child)
        for number in range(3):
            assert mode.run_sync("n", inputs={"n": number}).value == number
        fork.join(60)
        assert fork.exitcode == 0
        fork.close()
        assert session.run_sync("kept").value == 7


@pytest.mark.parametrize("policy", ["strict", "data"])
def test_a_fork_that_holds_our_descriptors_hides_no_crash_and_keeps_no_worker(policy):
    before = descendants()
    with CodeMode(policy=policy) as mode, mode.session() as session:
        session.run_sync("import os")
        fork = in_a_fork(lambda: time.sleep(60))
        try:
            result = session.run_sync("os.abort()", limits=Limits(timeout=5))
            mode.close()
            assert result.status == "crashed"
            assert soon(lambda: {each.pid for each in descendants() - before} == {fork.pid}, 10)
        finally:
            fork.kill()
            fork.join()


def test_limits_still_hold_when_no_new_fork_server_can_start(tmp_path, leaves_nothing):
    def sabotage():
        (tmp_path / "granted").rmdir()
        for process in guests(before):
            with suppress(psutil.Error):
                if '"modules": []' in "".join(process.cmdline()):  # a zombie has none
                    process.kill()
        with suppress(sandbox.PolicyError):
            for _ in range(5):
                mode.run_sync("1")

    (tmp_path / "granted").mkdir()
    before = descendants()
    with CodeMode([sabotage], policy=sandbox.Policy.load("strict").grant(read=tmp_path / "granted")) as mode:
        result = mode.run_sync("import time; tools.sabotage(); time.sleep(5)", limits=Limits(timeout=1))
    assert result.status == "timeout", result.text


def test_a_pool_left_idle_keeps_its_workers(idle):
    sessions, since = idle
    time.sleep(max(0, since + IDLE_SECONDS - time.monotonic()))
    assert sessions
    for mode, session in sessions:
        assert session.run_sync("kept").value == 7
        assert mode.run_sync("while True: pass", limits=Limits(timeout=0.05)).status == "timeout"
