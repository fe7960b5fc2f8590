"""The judge's life, its backends, and what it refuses."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import psutil
import pytest

import codemode
import sandbox
from codemode.judge import Judge
from codemode.verify.scene import soon

ADD = {"solution": "def add(a, b): return a + b", "tests": "assert add(1, 2) == 3"}
NAP = {"solution": "import time; time.sleep(60)", "tests": "assert add"}
CASE = [{"stdin": "", "stdout": ""}]


def exercise(judge):
    assert judge.grade_sync(**ADD).passed
    assert judge.grade_sync(solution="raise SystemExit", tests=ADD["tests"]).verdict == "error"
    assert judge.grade_sync(solution="print(input())", cases=[{"stdin": "a", "stdout": "a"}]).passed
    assert (
        judge.grade_sync(solution="while 1: pass", cases=CASE, limits={"cpu_time": 0.1}).verdict
        == "time_limit"
    )
    solution = "#include <stdio.h>\nint main() { putchar(getchar()); }"
    assert judge.grade_sync(solution=solution, language="c", cases=[{"stdin": "a", "stdout": "a"}]).passed


def test_each_backend(backend):
    with Judge(backend=backend) as judge:
        exercise(judge)


def test_where_forks_are_refused_each_worker_is_a_whole_sandbox(monkeypatch):
    monkeypatch.setattr(sandbox, "can_fork", lambda *_: False)
    monkeypatch.setattr(sandbox, "ForkServer", None)
    with Judge() as judge:
        exercise(judge)


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_cancelling_a_grade_frees_its_place(loop):
    async def main():
        async with Judge(workers=1) as judge:
            assert (await judge.grade(**ADD)).passed
            with anyio.move_on_after(0.2) as scope:
                await judge.grade(**NAP, limits={"timeout": 100})
            with anyio.fail_after(30):
                assert scope.cancelled_caught and (await judge.grade(**ADD)).passed

    anyio.run(main, backend=loop)


def servers(judge):
    return [source._forker.server.process for source in judge._sandboxes._sources.values()]


def test_closing_ends_every_process_and_every_grade():
    judge = Judge()
    judge.grade_sync(**ADD)
    processes = [
        each for server in servers(judge) for each in psutil.Process(server.pid).children(recursive=True)
    ]
    with ThreadPoolExecutor() as threads:
        napping = threads.submit(judge.grade_sync, **NAP)
        time.sleep(0.1)
        judge.close()
        with pytest.raises(RuntimeError, match="closed"):
            napping.result()
    assert processes and soon(lambda: not any(each.is_running() for each in processes), 10)


def test_the_death_of_a_fork_server_is_an_exception_and_the_next_grade_works():
    with Judge() as judge, ThreadPoolExecutor() as threads:
        judge.grade_sync(**ADD)
        napping = threads.submit(judge.grade_sync, **NAP)
        time.sleep(0.5)
        for server in servers(judge):
            server.kill()
        with pytest.raises(sandbox.SandboxUnavailable):
            napping.result()
        assert judge.grade_sync(**ADD).passed


def test_grades_leave_no_descriptor_open(judge):
    def count():
        for _ in range(4):  # Spares are ordered four at a time.
            judge.grade_sync(**ADD)
            judge.grade_sync(solution="1 / 0", cases=CASE)
        return len(os.listdir("/proc/self/fd"))

    before = count()
    assert min(count() for _ in range(3)) <= before


def test_limits_that_a_task_does_not_name_are_the_judges():
    task = {"solution": "b'x' * (64 << 20)", "cases": CASE}
    with Judge(limits=codemode.Limits(memory=32 << 20)) as judge:
        assert judge.grade_sync(**task, limits=codemode.Limits(cpu_time=5)).verdict == "memory_limit"
        assert judge.grade_sync(**task, limits=sandbox.Limits(memory=128 << 20)).passed


@pytest.mark.parametrize(
    ("task", "said"),
    [
        ({"test": "assert 1"}, "has no 'test'"),
        ({"solution": b""}, "must be a string"),
        ({"language": "cobol"}, "must be one of"),
        ({"tests": "assert 1", "cases": CASE}, "not both"),
        ({"tests": "assert 1", "language": "c"}, "need a solution in Python"),
        ({"tests": "assert 1", "tolerance": 1}, "go with cases"),
        ({"cases": [{"input": "", "output": ""}]}, "case 1 has the keys"),
        ({"cases": [{"stdin": ""}]}, "case 1 has the keys"),
        ({"cases": [{"args": [], "expected": 1}]}, "need an entry_point"),
        ({"cases": [{"args": [print], "expected": 1}], "entry_point": "f"}, "not data"),
        ({"cases": CASE, "tolerance": float("nan")}, "tolerance must be"),
        ({"cases": CASE, "limits": {"cpu_time": -1}}, "must be a positive"),
        ({"cases": CASE, "limits": {"time": 1}}, "no limit 'time'"),
        ({}, "nothing to grade against"),
        ({"cases": []}, "nothing to grade against"),
        ({"cases": CASE, "limits": {"memory": 256}}, "in bytes"),
        ({"cases": CASE, "limits": codemode.Limits(memory=256)}, "in bytes"),
        ({"cases": CASE, "checker": "def check(a, b): return True"}, "too many positional"),
        ({"cases": CASE, "checker": "def check("}, "SyntaxError"),
        ({"cases": CASE, "checker": "check = 1"}, "not a callable"),
        ({"tests": "assert 1", "together": "no"}, "true or false"),
    ],
)
def test_a_task_that_makes_no_sense_is_refused(judge, task, said):
    with pytest.raises((TypeError, ValueError), match=said):
        judge.grade_sync(**{"solution": "", **task})
