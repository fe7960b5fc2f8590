import asyncio
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import trio

import sandbox
from sandbox import Limits, Policy

# One child forks twice, one leaves its session, one ignores SIGTERM. All hold stdout.
STUBBORN = '(sleep "$1" &); setsid sleep "$1" & (trap "" TERM; exec sleep "$1") & wait'


def test_a_timeout_keeps_the_output_so_far(backend, sh):
    done = sh(backend, "echo early; sleep 20", timeout=0.5)
    assert (done.status, done.limit, done.stdout) == ("timeout", "timeout", b"early\n")


def test_a_kill_reaches_the_whole_tree(backend, sleepers):
    with sandbox.spawn(
        ["sh", "-c", STUBBORN, "sh", sleepers.seconds], policy="data", backend=backend
    ) as process:
        sleepers.wait_for(3)
        with pytest.raises(TimeoutError):
            process.wait(0)
        process.kill()
        assert process.wait().signal == signal.SIGKILL
        assert sleepers.alive() == []
        process.kill()


def test_nothing_outlives_a_command_that_exits(backend, sh, sleepers):
    done = sh(backend, 'setsid sleep "$1" & sleep 0.05; echo "$TMPDIR"', sleepers.seconds)
    assert (done.status, sleepers.alive()) == ("exited", [])
    assert backend.name != "landlock" or not os.path.exists(done.stdout.strip())


def test_scratch_is_removed_however_it_was_left(landlock, py):
    script = """import os
print(os.environ["TMPDIR"]); os.chdir(os.environ["TMPDIR"]); os.mkdir("locked", 0)
for _ in range(1200): os.mkdir("deep"); os.chdir("deep")"""
    with sandbox.spawn(
        [sys.executable, "-c", script], policy="data", backend=landlock, limits=None
    ) as process:
        assert process.wait().exit_code == 0
        assert not os.path.exists(process.stdout.read().strip())


async def test_cancelling_on_trio_leaves_nothing(backend, sleepers):
    async def run():
        await sandbox.run(["sh", "-c", STUBBORN, "sh", sleepers.seconds], policy="data", backend=backend)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run)
        await trio.to_thread.run_sync(sleepers.wait_for, 3)
        nursery.cancel_scope.cancel()
    assert sleepers.alive() == []


def test_cancelling_on_asyncio_leaves_nothing_even_during_the_launch(backend, sleepers):
    async def main():
        for delay in (0, 0.002, 0.01, 0.1):
            task = asyncio.create_task(
                sandbox.run(["sleep", sleepers.seconds], policy="data", backend=backend)
            )
            await asyncio.sleep(delay)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert sleepers.alive() == []

    asyncio.run(main())


def test_the_tree_dies_with_its_host(backend, sleepers):
    script = "import sandbox, sys; sandbox.run_sync(sys.argv[2:], policy='data', backend=sys.argv[1])"
    command = [sys.executable, "-c", script, backend.name, "sh", "-c", STUBBORN, "sh", sleepers.seconds]
    with subprocess.Popen(command) as host:
        sleepers.wait_for(3)
        host.kill()
    sleepers.wait_for(0)


KILLED_HOSTS = """
import os, sandbox, sys, time
def run(*command):
    sandbox.run_sync(command, policy="data", backend=sys.argv[1])
run("true")
for milliseconds in range(2, 22):
    if (host := os.fork()) == 0:
        run("sleep", sys.argv[2])
        os._exit(0)
    time.sleep(milliseconds / 1000)
    os.kill(host, 9)
    os.waitpid(host, 0)
time.sleep(0.2)
"""


def test_a_host_killed_during_the_launch_leaves_nothing(backend, sleepers, tmp_path):
    command = [sys.executable, "-c", KILLED_HOSTS, backend.name, sleepers.seconds]
    subprocess.run(command, env={**os.environ, "TMPDIR": str(tmp_path)}, check=True)
    sleepers.wait_for(0)
    assert os.listdir(tmp_path) == []


FORKING_HOST = """
import os, sandbox, sys
with sandbox.spawn(["head", "-c1"], policy="data", backend=sys.argv[1], stdin=sandbox.PIPE) as process:
    if os.fork() == 0:
        process.kill()
        sys.exit(sandbox.run_sync(["true"], policy="data", backend=sys.argv[1]).exit_code)
    assert os.wait()[1] == 0
    process.stdin.write(b"!")
    process.stdin.close()
    print(process.wait().status)
"""


def test_a_fork_of_the_host_leaves_the_parents_sandbox_alone(backend):
    assert subprocess.check_output([sys.executable, "-c", FORKING_HOST, backend.name]) == b"exited\n"


def test_cpu_time_adds_up_over_short_lived_children(backend, sh):
    script = "while :; do sh -c 'i=0; while [ $i -lt 2000 ]; do i=$((i+1)); done'; done"
    done = sh(backend, script, limits=Limits(cpu_time=0.2))
    assert (done.status, done.limit) == ("limit", "cpu_time")
    assert done.usage.cpu_time > 0.2


def test_memory_adds_up_over_processes(backend, py):
    script = "import os, time; os.fork(); os.fork(); held = b'x' * (30 << 20); time.sleep(20)"
    done = py(backend, script, limits=Limits(memory=100 << 20))
    assert (done.status, done.limit) == ("limit", "memory")
    assert done.usage.peak_memory > 100 << 20


def test_pages_that_forks_share_count_once(backend, py):
    script = "import os, time; held = b'x' * (40 << 20); os.fork(); os.fork(); time.sleep(0.15)"
    done = py(backend, script, limits=Limits(memory=100 << 20))
    assert done.status == "exited"
    assert done.usage.peak_memory > 40 << 20


def test_a_large_parent_is_not_counted_again_for_each_child_it_starts(backend, py):
    script = "import subprocess; held = b'x' * (60 << 20)\nfor _ in range(100): subprocess.run('true')"
    assert py(backend, script, limits=Limits(memory=100 << 20)).status == "exited"


def test_processes_and_threads_are_counted_but_not_our_own(backend, sh, py):
    assert sh(backend, "sleep 0.1 & wait", limits=Limits(processes=2)).status == "exited"
    assert sh(backend, "sleep 20 & sleep 20 & wait", limits=Limits(processes=2)).limit == "processes"
    threads = (
        "import threading, time\nfor _ in range(9): threading.Thread(target=time.sleep, args=[20]).start()"
    )
    assert py(backend, threads, limits=Limits(processes=8)).limit == "processes"


@pytest.mark.parametrize("opening", ["open(os.environ['TMPDIR'] + '/f', 'wb')", "tempfile.TemporaryFile()"])
def test_scratch_is_capped(backend, py, opening):
    policy = replace(Policy.load("data"), scratch=1 << 20)
    script = (
        f"import os, tempfile, time\nfile = {opening}\ntry: file.write(bytes(%d))\nfinally: time.sleep(%f)"
    )
    assert py(backend, script % (1 << 19, 0.03), policy=policy).status == "exited"
    assert py(backend, script % (2 << 20, 20), policy=policy).limit == "scratch"


def test_endless_output_ends_at_its_limit(backend, sh):
    done = sh(backend, "echo first; yes", limits=Limits(output=100_000))
    assert (done.status, done.limit) == ("limit", "output")
    assert done.stdout.startswith(b"first\n")
    assert len(done.stdout) < 100_100


@pytest.mark.parametrize(("policy", "tasks"), [("strict", 1), ("data", 2)])
def test_a_started_commands_meter_sees_all_that_it_does_later(backend, policy, tasks):
    script = """
import os, time
print(flush=True); input()
try:
    is_child = not os.fork()
except OSError:
    is_child = False
if not is_child:
    held = b"x" * (30 << 20); print(flush=True)
time.sleep(20)
"""
    command = [sys.executable, "-IS", "-c", script]
    with sandbox.spawn(command, policy=policy, backend=backend, stdin=sandbox.PIPE) as process:
        process.stdout.readline()
        meter = process.meter()
        assert meter.sample().memory < 30 << 20
        os.write(process.stdin.fileno(), b"\n")
        process.stdout.readline()
        later = meter.sample()
        assert (later.memory > 30 << 20, later.tasks) == (True, tasks)


def test_a_meter_keeps_its_last_figures_for_a_dead_process():
    script = "import sys; held = b'x' * (30 << 20); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-IS", "-c", script], stdin=-1, stdout=-1) as child:
        child.stdout.readline()
        time.sleep(0.02)
        meter = sandbox.Meter(child.pid)
        alive = meter.sample()
    assert alive.memory > 30 << 20
    assert alive.tasks == 1
    assert alive.cpu_time > 0
    assert meter.sample() == alive


@pytest.mark.parametrize("value", [0, -1, float("nan"), "5", True])
def test_a_limit_must_be_a_positive_number(value):
    with pytest.raises((TypeError, ValueError), match="timeout limit must be a positive number"):
        sandbox.run_sync(["true"], timeout=value)


def test_what_a_command_prints_while_it_is_being_killed_for_its_output_is_dropped(backend, sh):
    pieces = []
    for limit, most in (9999, 9999), (2 << 20, 1 << 20):
        for _ in range(5):
            pieces.clear()
            options = {"limits": Limits(output=limit), "on_output": lambda _, data: pieces.append(data)}
            done = sh(backend, "head -c 1048576 /dev/zero", **options)
            assert (len(done.stdout), sum(map(len, pieces))) == (most, most)
