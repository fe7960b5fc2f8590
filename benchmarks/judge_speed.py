"""Times the judge beside what it replaces, and checks that a long file takes no more memory than a short one.

python benchmarks/judge_speed.py samples        ten samples of each HumanEval problem, beside its own harness
python benchmarks/judge_speed.py cases          100 cases of standard input, beside a `python` for each
python benchmarks/judge_speed.py lines [N]      the memory of `codemode judge` over N lines (100,000)
python benchmarks/judge_speed.py verl FILE      verl's client for SandboxFusion, against `codemode serve`

HumanEval comes with the package human-eval (MIT licence).
FILE is verl/utils/reward_score/sandbox_fusion/utils.py from github.com/volcengine/verl.
"""

import json
import os
import re
import runpy
import secrets
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from codemode.judge import Judge
from codemode.runtime.concurrency.cores import cores

CODEMODE = [sys.executable, "-m", "codemode"]
SUM = "a, b = map(int, input().split())\nprint(a + b)"


def write(path, records):
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return path


def timed(function, *args, **options):
    began = time.perf_counter()
    result = function(*args, **options)
    return time.perf_counter() - began, result


def samples(folder):
    from human_eval.data import HUMAN_EVAL, read_problems

    records = [
        {"task_id": id, "completion": each["canonical_solution"]} for id, each in read_problems().items()
    ]
    source = write(folder / "samples.jsonl", [record for record in records for _ in range(10)])
    theirs = (
        "from human_eval.evaluation import evaluate_functional_correctness as evaluate; "
        f"print(evaluate({str(source)!r}, [1], {2 * cores()}))"
    )
    commands = {
        "codemode judge": [
            *CODEMODE,
            "judge",
            source,
            "--problems",
            HUMAN_EVAL,
            "-o",
            folder / "grades.jsonl",
        ],
        "human-eval": [sys.executable, "-c", theirs],
    }
    for name, command in commands.items():
        seconds, done = timed(subprocess.run, command, capture_output=True, text=True, check=True)
        score = re.search(r"pass@1\D+(?:64\()?([\d.]+)", done.stdout + done.stderr)[1]
        print(f"{name}: {10 * len(records) / seconds:.0f} samples a second, pass@1 {score}")


def cases(_):
    task = [{"stdin": f"{n} {n}\n", "stdout": f"{2 * n}\n"} for n in range(100)]

    def plainly():
        for case in task:
            done = subprocess.run(
                [sys.executable, "-I", "-c", SUM], input=case["stdin"].encode(), capture_output=True
            )
            assert done.stdout.decode() == case["stdout"]

    with Judge() as judge:
        rounds = [timed(judge.grade_sync, solution=SUM, cases=task) for _ in range(6)]
    assert all(grade.passed for _, grade in rounds)
    ours, theirs = (
        statistics.median(seconds for seconds, _ in rounds[1:]),
        min(timed(plainly)[0] for _ in range(2)),
    )
    print(f"judge: {ours * 1000:.0f} ms, and {rounds[0][0] * 1000:.0f} ms for a new judge's first grade")
    print(f"a python for each case: {theirs * 1000:.0f} ms, {theirs / ours:.1f} times as long")


def lines(folder, count="100000"):
    tasks = (
        {"id": n, "solution": f"f = lambda: {n}", "tests": f"assert f() == {n}"} for n in range(int(count))
    )
    source, output = write(folder / "tasks.jsonl", tasks), folder / "grades.jsonl"
    sizes = []
    with psutil.Popen([*CODEMODE, "judge", source, "-o", output]) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                # A fork server and its launchers last, while their workers come and go.
                lasting = [
                    each for each in process.children(True) if each.create_time() < process.create_time() + 5
                ]
                sizes.append(sum(each.memory_info().rss for each in (process, *lasting)) / 2**20)
            time.sleep(0.5)
    tenths = [f"{sizes[len(sizes) * tenth // 10]:.0f}" for tenth in range(1, 10)]
    print(f"MiB held at each tenth of the way: {', '.join(tenths)}")


def verl(_, path):
    client, token = runpy.run_path(path), secrets.token_hex()
    numbers = range(32)
    on_stdin = {"inputs": [f"{n} {n}\n" for n in numbers], "outputs": [f"{2 * n}\n" for n in numbers]}
    as_calls = {"fn_name": "add", "inputs": [f"{n}\n{n}" for n in numbers], "outputs": on_stdin["outputs"]}
    problems = [
        (SUM, on_stdin, True),
        ("print(-1)", on_stdin, False),
        ("def add(a, b): return a + b", as_calls, True),
        ("class Solution:\n    def add(self, a, b): return a + b", as_calls, True),
        ("raise ValueError", on_stdin, -2),
    ] * 12 + [("import time; time.sleep(60)", on_stdin, -3)] * 4
    command, env = [*CODEMODE, "serve", "--port", "0"], os.environ | {"CODEMODE_TOKEN": token}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://(\S+)", server.stderr.readline())[1]
            url, at_once = f"http://verl:{token}@{address}/run_code", threading.Semaphore(256)

            def score(problem):
                code, in_outs, expected = problem
                results, _ = client["check_correctness"](url, in_outs, code, 2, concurrent_semaphore=at_once)
                return [
                    "right" if (type(each), each) == (type(expected), expected) else each for each in results
                ]

            with ThreadPoolExecutor(16) as threads:
                seconds, scored = timed(lambda: [*threads.map(score, reversed(problems))])
            results = Counter(result for results in scored for result in results)
            print(f"{results.total()} cases in {seconds:.1f} s: {dict(results)}")
        finally:
            server.terminate()


if __name__ == "__main__":
    checks = {check.__name__: check for check in (samples, cases, lines, verl)}
    if len(sys.argv) < 2 or sys.argv[1] not in checks:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        checks[sys.argv[1]](Path(folder), *sys.argv[2:])
