"""A host for tests to kill, interrupt or starve: host.py FUNCTION ARGUMENT..."""

import asyncio
import gc
import os
import random
import resource
import signal
import sys
import threading
import time
from contextlib import closing, suppress

import psutil

import sandbox
from codemode import CodeMode, Limits
from codemode.verify.scene import soon

STUCK = "import time; tools.begun(); time.sleep(30)"


def begun():
    print("begun", flush=True)


def echo(v):
    return v


async def later(v):
    await asyncio.sleep(0)
    return v


def busy(backend, policy, mark):
    """Starts one sandbox after another, each inheriting a mark by which a test can find it."""
    resource.setrlimit(10, (int(mark), int(mark)))
    sandbox.select(backend, policy)
    while True:
        begun()
        with CodeMode(backend=backend, policy=policy) as mode:
            mode.run_sync("while True: pass", limits=Limits(timeout=0.1))


def stuck(driver):
    """Waits in a run for Ctrl-C, and then goes on."""
    with CodeMode([begun, echo], workers=1) as mode:
        try:
            if driver == "sync":
                mode.run_sync(STUCK)
            elif driver == "trio":
                import trio

                trio.run(mode.run, STUCK)
            else:
                asyncio.run(mode.run(STUCK))
        except KeyboardInterrupt:
            print(mode.run_sync("tools.echo(v='interrupted')").value)


def interrupted():
    """Takes a KeyboardInterrupt at hundreds of moments in a run, and each time the next run must work."""
    chance, interruptions = random.Random(0), 0
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with CodeMode([echo], workers=1) as mode:
        for number in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 0.003) * chance.random())
                try:
                    mode.run_sync("tools.echo(v=1)")
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interruptions += 1
            assert mode.run_sync("tools.echo(v=n)", inputs={"n": number}).value == number
        assert interruptions > 10
    assert not psutil.Process().children()


def starved(policy, driver):
    """Runs with ever more descriptors to spare. Each run works or fails plainly, and none is leaked."""
    script = "import time; a = tools.echo(v=n); time.sleep(0.02); a + tools.later(v=1)"
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    loop = asyncio.new_event_loop()

    def run(mode, number):
        if driver == "sync":
            return mode.run_sync(script, inputs={"n": number})
        return loop.run_until_complete(mode.run(script, inputs={"n": number}))

    def count():
        gc.collect()  # asyncio leaves a loop that it could not finish making to the collector
        return psutil.Process().num_fds()

    with CodeMode([echo, later], policy=policy) as mode:  # so that no import is left to fail
        run(mode, 0)
    assert soon(lambda: not any(each.name == "codemode-asyncio" for each in threading.enumerate()), 10)
    before, failures = count(), 0
    with CodeMode([echo, later], policy=policy) as mode:
        for spare in (*range(10), 12, 16) if policy == "strict" else (0, 3, 7, 11, 15):
            hoard = []
            try:
                while True:
                    hoard.append(os.dup(0))
            except OSError:
                for fd in hoard[:spare]:
                    os.close(fd)
            try:
                result = run(mode, spare)
                assert result.value == spare + 1 or "descriptor" in result.error.message, result
                failures += not result.ok
            except (OSError, sandbox.SandboxUnavailable) as error:
                assert "descriptor" in str(error) or "open files" in str(error), error
                failures += 1
            for fd in hoard[spare:]:
                os.close(fd)
            assert run(mode, spare).value == spare + 1
    assert failures or policy != "strict"  # a whole sandbox gives descriptors back late, at any moment
    assert soon(lambda: count() <= before, 10)
    assert not psutil.Process().children()


def many_sessions(backend, language):
    """Opens sessions until the descriptors run out. The error names the limit, and closing some cures it."""
    most = 256 if language == "python" else 48  # Each Node takes as long to start as thirty forks.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with closing(CodeMode(backend=backend, language=language)) as mode:
        sessions = []
        try:
            while len(sessions) < most:
                sessions.append(mode.session())
                assert sessions[-1].run_sync("kept = 7").ok
        except (OSError, sandbox.SandboxUnavailable) as error:
            assert f"{most} descriptors that `ulimit -n` allows" in str(error), error
        assert (most - 35) // 7 < len(sessions) < most
        for session in sessions[1:-1]:
            session.close()
        assert sessions[0].run_sync("kept").value == 7
        assert sessions[-1].run_sync("1").ok


def many_workers(backend, policy, language):
    """More runs at once than the descriptors allow must queue."""
    most, runs = (140, 32) if language == "python" else (48, 8)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def hold(v):
        await asyncio.sleep(0.02)
        return v

    async def main(mode):
        return await asyncio.gather(*(mode.run("await tools.hold(n)", inputs={"n": n}) for n in range(runs)))

    with closing(CodeMode([hold], workers=64, backend=backend, policy=policy, language=language)) as mode:
        assert [result.value for result in asyncio.run(main(mode))] == list(range(runs))


def frozen(backend, policy, language):
    """Stops every process of the pool, the supervisor too, before a run and again before closing."""

    def stop_all():
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    with CodeMode(backend=backend, policy=policy, language=language) as mode:
        time.sleep(0.3)
        stop_all()
        assert mode.run_sync("1", limits=Limits(timeout=0.3)).status in ("ok", "timeout")
        stop_all()
    assert soon(lambda: not psutil.Process().children(), 10)


def orphaned(backend, policy):
    """Kills the supervisor during a run. Nothing may go on unwatched, and later runs get a new one."""

    def kill_supervisor():
        everyone.extend(psutil.Process().children(recursive=True))
        [supervisor] = psutil.Process().children()
        supervisor.kill()

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    everyone = []
    with CodeMode([kill_supervisor], backend=backend, policy=policy) as mode:
        result = mode.run_sync("import time; tools.kill_supervisor(); time.sleep(30)")
        assert result.status == "crashed", result
        assert soon(lambda: not any(map(is_alive, everyone)), 10)
        assert mode.run_sync("1").value == 1
        assert mode.run_sync("while True: pass", limits=Limits(timeout=0.1)).status == "timeout"


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    globals()[sys.argv[1]](*sys.argv[2:])
