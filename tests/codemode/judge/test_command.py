"""`codemode judge`."""

import gzip
import json
import subprocess
import sys

import human_eval.data
import pytest

from codemode.judge import BadTask
from codemode.judge.problems import Problem
from codemode.service.batch.grades import Scores

ADD = {"solution": "def add(a, b): return a + b", "tests": "assert add(1, 2) == 3"}


def judge_command(*arguments):
    command = [sys.executable, "-m", "codemode", "judge", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def lines_of(*records):
    return "".join(f"{each if isinstance(each, str) else json.dumps(each)}\r\n" for each in records).encode()


def grades(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda grade: grade["line"])


def test_a_callers_mistake_is_a_bad_line_and_not_a_grade(tmp_path):
    tasks, output = tmp_path / "tasks.jsonl", tmp_path / "grades.jsonl"
    task = {"solution": "", "cases": [{"stdout": ""}]}
    mistakes = [{"checker": "def check(a, b): pass"}, {"cases": []}, {"limits": {"memory": 256}}]
    tasks.write_bytes(lines_of(*(task | each for each in mistakes), task))
    done = judge_command(tasks, "-o", output)
    assert done.returncode == 1 and all(f"line {n}: " in done.stderr for n in (1, 2, 3))
    assert [(each["line"], each["passed"]) for each in grades(output)] == [(4, True)]


def test_bad_lines_are_named_and_a_killed_run_goes_on(tmp_path):
    tasks, output = tmp_path / "tasks.jsonl", tmp_path / "grades.jsonl"
    wrong = {"id": "b", "solution": "print(1)", "cases": [{"stdout": "2"}], "metadata": [1]}
    tasks.write_bytes(
        b"\xef\xbb\xbf" + lines_of({"id": "a", **ADD}, "", "{", {**ADD, "test": ""}, wrong, "[]")
    )
    done = judge_command(tasks, "-o", output)
    assert done.returncode == 1 and all(f"line {n}: " in done.stderr for n in (3, 4, 6))
    first = [
        (each["format"], each["id"], each["line"], each["passed"], each["verdict"]) for each in grades(output)
    ]
    assert first == [(1, "a", 1, True, "passed"), (1, "b", 5, False, "wrong")]
    assert grades(output)[1]["metadata"] == [1]

    output.write_bytes(output.read_bytes()[:-20])
    done = judge_command(tasks, "-o", output, "--processes", 2)
    assert "1 done earlier" in done.stderr and "pass@1 0.5000" in done.stderr
    assert [each["verdict"] for each in grades(output)] == ["passed", "wrong"]
    refusal = judge_command(tasks, "-o", output, "--together", "--policy=data", "--memory=1G").stderr
    assert all(f"{name} was the default" in refusal for name in ("together", "policy", "limits"))


def test_human_evals_files_are_read_as_they_are(tmp_path):
    problems = human_eval.data.read_problems()
    right = [{"task_id": name, "completion": problems[name]["canonical_solution"]} for name in problems]
    wrong = [{"task_id": name, "completion": "    pass", "extra": 1} for name in problems]
    samples, output = tmp_path / "samples.jsonl.gz", tmp_path / "grades.jsonl"
    samples.write_bytes(gzip.compress(lines_of(right[32], wrong[32], wrong[0], wrong[0], {"task_id": "x"})))
    done = judge_command(samples, "-o", output, "--problems", human_eval.data.HUMAN_EVAL, "-k", "1,2,3")
    assert "pass@1 0.2500, pass@2 0.5000, over 2 problems. Another 162" in done.stderr
    assert "line 5: no problem has the task_id 'x'" in done.stderr
    assert [(each["id"], each["passed"]) for each in grades(output)][:2] == [
        ("HumanEval/32", True),
        ("HumanEval/32", False),
    ]


PLUS = {
    "task_id": "Made/0",
    "prompt": "def depth(x):\n",
    "entry_point": "depth",
    "canonical_solution": "    return 1.0 + max(map(depth, x)) if isinstance(x, tuple) else 0.0",
    "assertion": "assert depth((1, (2,))) == 2",
    "base_input": [[[1, [2]]]],
    "plus_input": [[[[[3]]]]],
    "atol": 0,
}
LISTED = {"task_id": 1, "code": "def sum(a, b): ...", "test_list": ["assert sum(1, 2) == 3"]}


@pytest.mark.parametrize(
    ("problem", "sample", "verdict"),
    [
        (PLUS, {"completion": PLUS["canonical_solution"]}, "passed"),
        (PLUS, {"solution": "depth = lambda x: str(x).count('(') + 1e-9"}, "passed"),
        (PLUS, {"completion": "    return 2.0"}, "wrong"),  # Only the added input shows it.
        (LISTED, {"completion": "def sum(a, b): return a + b"}, "passed"),
        (LISTED, {"completion": "def sum(a, b): return a"}, "wrong"),
    ],
)
def test_problems_of_evalplus_and_mbpp(judge, problem, sample, verdict):
    assert judge.grade_sync(**Problem(problem).task(sample)).verdict == verdict


def test_a_reference_that_fails_is_no_fault_of_the_sample(judge):
    task = Problem(PLUS | {"canonical_solution": "    return 1 / 0"}).task({"completion": "    return 1"})
    with pytest.raises(BadTask, match="reference solution raised ZeroDivisionError"):
        judge.grade_sync(**task)


def test_pass_at_k_is_the_unbiased_estimate():
    scores = Scores()
    for verdict in ["passed"] * 2 + ["wrong"] * 3:
        scores.add(json.dumps({"task_id": 1, "verdict": verdict}).encode())
    assert scores.pass_at([1, 2, 4, 6]) == pytest.approx({1: 0.4, 2: 0.7, 4: 1})
