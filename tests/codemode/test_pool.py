"""The pool's life: queueing, sharing, recovering, and leaving nothing behind."""

import asyncio
import gc
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest
import trio

import sandbox
from codemode import CodeMode, Limits


class Family:
    """The processes that this one has started since it was made."""

    def __init__(self):
        self._before = set(psutil.Process().children(recursive=True))

    def members(self):
        """Without the forks that other tests' pools go on making."""
        everyone = psutil.Process().children(recursive=True)
        with suppress(psutil.NoSuchProcess):
            servers = {
                each for each in self._before & {*everyone} if "boot.py" in "".join(each.cmdline()[:7])
            }
            return [each for each in everyone if each not in self._before and each.parent() not in servers]
        return self.members()

    def spares(self, count=1):
        for _ in range(500):
            time.sleep(0.02)
            with suppress(psutil.NoSuchProcess):
                guests = [p for p in self.members() if "boot.py" in "".join(p.cmdline()[:7])]
                if len(spares := [p for p in guests if p.parent() in guests]) == count:
                    return spares
        raise AssertionError("the pool never filled")


def test_more_runs_than_workers_queue_and_the_wait_is_not_their_time():
    inside, most = [], []

    async def hold():
        inside.append(1)
        most.append(len(inside))
        await asyncio.sleep(0.25)
        inside.pop()

    async def main():
        async with CodeMode([hold], workers=2, limits=Limits(timeout=1.2)) as cm:
            return await asyncio.gather(*(cm.run(f"await tools.hold()\n{n}") for n in range(12)))

    assert [result.value for result in asyncio.run(main())] == list(range(12))
    assert max(most) == 2


def test_threads_and_both_event_loops_share_one_pool(cm):
    ways = [cm.run_sync, lambda s: asyncio.run(cm.run(s)), lambda s: trio.run(cm.run, s)]
    with ThreadPoolExecutor(9) as threads:
        results = threads.map(lambda n: ways[n % 3](f"await tools.echo({n})"), range(90))
    assert [result.value for result in results] == list(range(90))


def test_closing_leaves_no_process_or_descriptor(backend):
    def use():
        with CodeMode(backend=backend) as cm:
            cm.session().run_sync("1")
            cm.run_sync("while True: pass", limits=Limits(timeout=0.05))
            return family.members()

    family = Family()
    use()
    descriptors = psutil.Process().num_fds()
    members = use()
    assert members
    assert not psutil.wait_procs(members, timeout=0)[1] or all(
        p.status() == "zombie" for p in members if p.is_running()
    )
    assert psutil.Process().num_fds() <= descriptors


def test_with_is_optional_and_a_forgotten_pool_is_closed():
    family, cm = Family(), CodeMode()
    assert cm.run_sync("1").ok
    assert family.members()
    del cm
    gc.collect()
    assert not family.members()


def test_closing_from_another_thread_ends_the_runs():
    def close():
        cm.close()

    cm = CodeMode([close])
    result = cm.run_sync("import time\ntools.close()\ntime.sleep(60)")
    assert (result.status, "closed" in result.error.message) == ("crashed", True)
    with pytest.raises(RuntimeError, match="closed"):
        cm.run_sync("1")


@pytest.mark.parametrize("victims", [lambda spares: spares, lambda spares: {p.parent() for p in spares}])
def test_the_pool_recovers_from_dead_spares_and_fork_servers(backend, victims):
    family = Family()
    with CodeMode(backend=backend) as cm:
        spares = family.spares()
        for victim in victims(spares):
            victim.kill()
        psutil.wait_procs(spares, timeout=10)
        assert [cm.run_sync(script).value for script in ("1", "import os\n2")] == [1, 2]


def test_an_idle_spare_is_small_and_an_idle_pool_sleeps():
    family = Family()
    with CodeMode():
        spares = family.spares()
        time.sleep(0.5)
        switches = [process.num_ctx_switches() for process in family.members()]
        time.sleep(0.3)
        assert [process.num_ctx_switches() for process in family.members()] == switches
        assert all(spare.memory_full_info().uss < 5 * 2**20 for spare in spares)


@pytest.mark.parametrize(
    "options",
    [{}, {"policy": "data"}, {"language": "javascript"}, {"language": "javascript", "policy": "data"}],
)
def test_an_idle_pool_holds_few_processes(options, backend):
    family = Family()
    with CodeMode(**options, backend=backend) as cm:
        for script in ("1", "import re", "import decimal") if "language" not in options else ("1",):
            assert cm.run_sync(script).ok
        deadline = time.monotonic() + 30
        while len(family.members()) > 8:
            assert time.monotonic() < deadline, family.members()
            time.sleep(0.05)


def test_only_the_named_packages_can_be_imported(cm):
    assert cm.run_sync("import numpy").error.type == "ModuleNotFoundError"
    with CodeMode(packages=["numpy"]) as with_numpy:
        values = [with_numpy.run_sync("import numpy\nnumpy.random.rand(1)").value for _ in range(3)]
        assert len({number for [number] in values}) == 3
        assert with_numpy.run_sync("import pandas").error.type == "ModuleNotFoundError"


def test_another_interpreter_can_be_named():
    with CodeMode(interpreter=sys._base_executable) as cm:
        assert cm.run_sync("import sys\nsys.executable").value == sys._base_executable


@pytest.mark.parametrize(
    "options",
    [{"packages": ["no_such_thing"]}, {"interpreter": "no_such_thing"}, {"backend": "no_such_thing"}],
)
def test_a_bad_setting_is_a_plain_exception_that_names_it(options):
    async def main():
        await CodeMode(**options).run("1")

    with pytest.raises((ValueError, sandbox.SandboxUnavailable), match="no_such_thing"):
        trio.run(main)


@pytest.mark.parametrize("policy", ["strict", "data"])
def test_what_a_script_finds_imported_does_not_depend_on_load(policy):
    script = "sorted(__import__('sys').modules)"
    with closing(CodeMode(policy=policy)) as cm, ThreadPoolExecutor(8) as threads:
        assert cm.run_sync("import decimal").ok
        found = [
            cm.run_sync(script).value,
            *(result.value for result in threads.map(cm.run_sync, [script] * 8)),
        ]
    assert "sys" in found[0] and found == found[:1] * 9
