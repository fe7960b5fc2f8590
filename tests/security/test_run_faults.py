"""A worker or its fork server is killed, the caller is cancelled, or a tool misbehaves."""

import asyncio
import errno
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import anyio
import psutil
import pytest
import trio

from codemode import CodeMode, Limits, SessionLost, Tool
from codemode.verify.scene import soon
from tests.security.conftest import descendants, guests

pytestmark = pytest.mark.usefixtures("leaves_nothing")
DRIVERS = ["sync", "trio", "asyncio"]


def run(driver, mode, script, **options):
    if driver == "sync":
        return mode.run_sync(script, **options)
    return anyio.run(lambda: mode.run(script, **options), backend=driver)


@pytest.mark.parametrize("policy", ["strict", "data"])
def test_killing_any_process_at_any_moment_gives_no_wrong_result_and_repeats_no_call(backend, policy):
    before, chance, sent = descendants(), random.Random(0), []
    numbers, over = itertools.count(), threading.Event()

    def send(n):
        sent.append(n)
        return n

    def keep_running():
        statuses = []
        while not over.is_set():
            number = next(numbers)
            result = mode.run_sync("import time; time.sleep(0.005); tools.send(n=n)", inputs={"n": number})
            assert result.value == (number if result.ok else None)
            statuses.append(result.status)
            crashes.extend([number] * (not result.ok))
        return statuses

    crashes = []
    with (
        CodeMode([send], backend=backend, policy=policy) as mode,
        ThreadPoolExecutor(2) as threads,
        ExitStack() as stack,
    ):
        runners = [threads.submit(keep_running) for _ in range(2)]
        stack.callback(over.set)
        for kills in range(200):
            calls = len(sent)  # On a busy machine, kills could otherwise come faster than servers start.
            assert soon(lambda calls=calls: len(sent) > calls, 30)
            time.sleep(chance.uniform(0, 0.1))
            with suppress(psutil.Error, IndexError):
                chance.choice(guests(before)).kill()
            if kills > 8 and (crashes or policy == "data"):
                break
        over.set()
        assert {status for runner in runners for status in runner.result()} <= {"ok", "crashed"}
        assert mode.run_sync("tools.send(n=-1)").value == -1
    assert len(sent) == len(set(sent))


def test_a_dead_fork_server_takes_its_workers_along_and_is_replaced(backend):
    def kill_fork_servers():
        found = guests(before)
        for process in [each for each in found if each.parent() not in found]:
            process.kill()

    before = descendants()
    with CodeMode([kill_fork_servers], backend=backend) as mode, mode.session() as session:
        session.run_sync("kept = 7")
        workers = guests(before)
        assert mode.run_sync("import time; tools.kill_fork_servers(); time.sleep(20)").status == "crashed"
        assert soon(lambda: not set(workers) & set(guests(before)), 10)
        with pytest.raises(SessionLost):
            session.run_sync("kept")
        assert [mode.run_sync(script).value for script in ("1", "import os; 2")] == [1, 2]


class Stepped:
    """Awaits a coroutine, and calls `act` as it is about to wait for the nth time."""

    def __init__(self, coroutine, nth, act):
        self._steps, self._nth, self._act = coroutine.__await__(), nth, act

    def __await__(self):
        step, argument = self._steps.send, None
        for count in itertools.count():
            try:
                signal = step(argument)
            except StopIteration as stop:
                return stop.value
            if count == self._nth:
                self._act()
            try:
                step, argument = self._steps.send, (yield signal)
            except BaseException as error:
                step, argument = self._steps.throw, error


async def with_scope(coroutine, nth):
    with anyio.CancelScope() as scope:
        return await Stepped(coroutine, nth, lambda: call_soon(scope.cancel))


def call_soon(function):
    loop = anyio.lowlevel.current_token().native_token
    (loop.call_soon if isinstance(loop, asyncio.AbstractEventLoop) else loop.run_sync_soon)(function)


async def with_task_cancel(coroutine, nth):
    async def wait():
        return await Stepped(coroutine, nth, lambda: call_soon(task.cancel))

    task = asyncio.create_task(wait())
    with suppress(asyncio.CancelledError):
        return await task


@pytest.mark.parametrize(
    ("loop", "cancel"), [("trio", with_scope), ("asyncio", with_scope), ("asyncio", with_task_cancel)]
)
@pytest.mark.parametrize("in_session", [False, True])
def test_cancelling_at_any_await_stops_the_script_and_frees_its_place(loop, cancel, in_session):
    inside, calls = set(), []

    async def slow(n):
        inside.add(n)
        calls.append(n)
        try:
            await anyio.sleep(0.003)
        finally:
            inside.discard(n)

    def threaded(n):
        time.sleep(0.003)

    async def on_event(event):
        await anyio.sleep(0)

    async def main():
        script = "print(n); await tools.slow(n=n); await tools.threaded(n=n); await tools.slow(n=n); n"
        async with CodeMode([slow, threaded], workers=1) as mode, mode.session() as session:
            runner = session if in_session else mode
            for nth in itertools.count():
                if result := await cancel(runner.run(script, inputs={"n": nth}, on_event=on_event), nth):
                    break
                made = len(calls)
                session.reset()
                with anyio.fail_after(20):
                    assert (await runner.run("await tools.threaded(n=0); 5")).value == 5
                assert (len(calls), inside) == (made, set())
        assert (result.value, result.stdout) == (nth, f"{nth}\n")
        assert nth > 5

    anyio.run(main, backend=loop)


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_cancelling_kills_the_worker_and_the_runs_in_the_queue_give_way(loop):
    before = descendants()

    def sleepers():
        with suppress(psutil.Error):
            return [each for each in guests(before) if each.num_threads() > 1]
        return [None]

    async def main():
        script = (
            "import threading, time\nthreading.Thread(target=time.sleep, args=(30,)).start()\ntime.sleep(30)"
        )
        async with CodeMode(workers=2) as mode:
            async with anyio.create_task_group() as tasks:
                for _ in range(6):
                    tasks.start_soon(mode.run, script)
                with anyio.fail_after(20):
                    while len(sleepers()) < 2:
                        await anyio.sleep(0.01)
                tasks.cancel_scope.cancel()
            assert soon(lambda: not sleepers(), 10)
            with anyio.fail_after(20):
                assert (await mode.run("1")).value == 1

    anyio.run(main, backend=loop)


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_cancelling_while_the_pool_opens_leaves_nothing(loop):
    async def main():
        with anyio.move_on_after(0.01) as scope:
            async with CodeMode():
                pytest.fail("it cannot have opened yet")
        assert scope.cancelled_caught
        assert soon(lambda: not any(each.name == "codemode-start" for each in threading.enumerate()), 30)

    anyio.run(main, backend=loop)


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_tool_that_hangs_holds_up_neither_the_timeout_nor_the_next_run(driver):
    over = threading.Event()

    def blocks():
        over.wait(30)

    async def waits():
        await anyio.sleep(30)

    with CodeMode([blocks, waits], workers=1) as mode:
        for name in ("blocks", "waits"):
            result = run(driver, mode, f"tools.{name}()", limits=Limits(timeout=0.2))
            assert (result.status, result.calls[0].status) == ("timeout", "unknown")
        over.set()
        assert run(driver, mode, "1").value == 1


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError("no words")


@pytest.mark.parametrize("driver", DRIVERS)
def test_whatever_a_tool_raises_is_an_error_in_the_script(driver):
    errors = [
        BaseException("base"),
        SystemExit(3),
        GeneratorExit(),
        StopIteration(1),
        asyncio.CancelledError(),
        BaseExceptionGroup("group", [SystemExit(), ValueError()]),
        Unspeakable(),
        ValueError("\ud800"),
    ]

    def threaded(n):
        raise errors[n]

    async def at_once(n):
        raise errors[n]

    async def after_waiting(n):
        await anyio.sleep(0)
        raise errors[n]

    tools = [threaded, at_once, after_waiting, Tool.from_function(threaded, name="inline", inline=True)]
    script = "try:\n    call_tool(name, {'n': n})\nexcept ToolError:\n    return 'caught'"
    with CodeMode(tools, limits=Limits(timeout=5)) as mode:
        for name, n in itertools.product(
            ["threaded", "at_once", "after_waiting", "inline"], range(len(errors))
        ):
            result = run(driver, mode, script, inputs={"name": name, "n": n})
            assert (result.value, result.calls[0].status) == ("caught", "error"), (name, errors[n])


def test_a_result_that_cannot_be_sent_is_an_error_that_says_the_tool_ran():
    class Broken:
        def model_dump(self, mode):
            raise Unspeakable

    circle, deep = [], []
    circle.append(circle)
    for _ in range(100_000):
        deep = [deep]
    results = [object(), circle, deep, (n for n in "ab"), {object(): 1}, threading.Lock(), Broken()]
    with CodeMode([Tool.from_function(lambda n: results[n], name="get")]) as mode:
        for n in range(len(results)):
            result = mode.run_sync("tools.get(n=n)", inputs={"n": n})
            assert result.status == "error"
            assert "get completed" in result.error.message


def test_an_event_loop_that_cannot_start_is_an_error_and_is_tried_again(monkeypatch):
    async def one():
        return 1

    def out_of_descriptors():
        raise OSError(errno.EMFILE, "Too many open files")

    with CodeMode([one]) as mode:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="open files"):
            patch.setattr("asyncio.events.new_event_loop", out_of_descriptors)
            mode.run_sync("tools.one()")
        assert mode.run_sync("tools.one()").value == 1


def test_trio_cancellation_inside_a_tool_stays_there():
    async def gives_up():
        with trio.move_on_after(0.01):
            await trio.sleep(30)
        return "gave up"

    with CodeMode([gives_up]) as mode:
        assert run("trio", mode, "tools.gives_up()").value == "gave up"
