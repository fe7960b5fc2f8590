"""A batch whose lines are tasks for the judge, or samples for a file of problems."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from codemode.judge import Judge, LanguageUnavailable
from codemode.judge.problems import Problem
from codemode.judge.task import BadTask, checked_task
from codemode.service.batch import settings
from codemode.service.batch.files import Input
from codemode.service.batch.lines import BadLine, Finished, Line, Outcome, parse_line

_TASK = 'a line is one JSON object with "id", "solution", and "tests" or "cases"'
_SAMPLE = 'a line is one JSON object with "task_id", and "completion" or "solution"'
_LABELS = ("id", "task_id", "metadata")


def read_problems(
    path: str | os.PathLike[str], on_bad_line: Callable[[BadLine], object]
) -> tuple[dict[str, Problem], str]:
    """The problems in a file by their ids, and the file's fingerprint."""
    problems: dict[str, Problem] = {}
    with Input(path) as lines:
        for line in lines:
            try:
                problem = Problem(parse_line(line.data, "a line is one problem, as a JSON object"))
                if problems.setdefault(problem.id, problem) is not problem:
                    raise ValueError(f"an earlier problem has the task_id {problem.id!r:.80}, and is used")
            except ValueError as error:
                on_bad_line(BadLine(line.number, f"{error!s:.500}"))
        return problems, lines.fingerprint


@dataclass(frozen=True)
class Grading:
    """The work of such a batch. `options` are `Judge`'s, and `defaults` are keys for every task."""

    options: Mapping[str, Any]
    defaults: Mapping[str, Any]
    problems: Mapping[str, Problem] | None
    fingerprint: str
    """That of the file of problems."""

    runs_per_core = 2  # The two sides of a grade take turns, and each waits for the other.
    shares_state = False

    def settings(self) -> settings.Settings:
        own = {"problems": self.fingerprint, "limits": self.options["limits"], **self.defaults}
        return {name: value for name, value in (settings.of_sandbox(self.options) | own).items() if value}

    def open(self, workers: int) -> "_Grader":
        return _Grader(self, Judge(**self.options, workers=workers))

    def task_of(self, record: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """A line's labels, and its task."""
        if not isinstance(record, dict):
            raise ValueError(_TASK if self.problems is None else _SAMPLE)
        labels = {name: record.pop(name) for name in _LABELS if name in record}
        if not isinstance(task_id := labels.get("task_id", ""), str | int):
            raise ValueError("a task_id is a string or a whole number")
        if self.problems is None:
            if "completion" in record:
                raise ValueError("this is a sample: name its file of problems with --problems")
            return labels, {**self.defaults, **record}
        if "task_id" not in labels:
            raise ValueError(_SAMPLE)
        if not (problem := self.problems.get(str(task_id))):
            raise ValueError(f"no problem has the task_id {task_id!r:.80}")
        return labels, {**self.defaults, **problem.task(record)}


class _Grader:
    def __init__(self, work: Grading, judge: Judge) -> None:
        self._work, self._judge = work, judge

    def is_ready(self) -> bool:
        return True

    def close(self) -> None:
        self._judge.close()

    def run(self, line: Line, checkpoint: object) -> Outcome:
        try:
            record = parse_line(line.data, _TASK if self._work.problems is None else _SAMPLE)
            labels, options = self._work.task_of(record)
            labels = {"id": labels.get("task_id", line.number), **labels}
            json.dumps(labels, allow_nan=False)
            task = checked_task(options, self._judge.limits)
        except RecursionError:
            return BadLine(line.number, "it is nested too deeply")
        except (TypeError, ValueError) as error:
            return BadLine(line.number, f"{error!s:.500}")
        try:
            grade = self._judge.grade_task(task)
        except (BadTask, LanguageUnavailable) as error:  # The line is graded when the batch is run again.
            return BadLine(line.number, f"{error!s:.500}")
        members = labels | grade.to_dict()
        del members["format"]  # The batch writes it.
        return Finished(line.number, grade.verdict, json.dumps(members).encode())


@dataclass
class Scores:
    """How many samples each problem has, and how many of them passed."""

    samples: Counter[str] = field(default_factory=Counter)
    passes: Counter[str] = field(default_factory=Counter)
    lone: Counter[bool] = field(default_factory=Counter)
    """Tasks with no `task_id`, by whether they passed. Each is a problem with one sample."""
    together: int = 0
    """Grades for which the solution shared a process with the tests."""

    def add(self, record: bytes) -> None:
        """Counts a line of the output."""
        grade = json.loads(record)
        is_passed = grade.get("verdict") == "passed"
        self.together += grade.get("together") is True
        if "task_id" in grade:
            self.samples[str(grade["task_id"])] += 1
            self.passes[str(grade["task_id"])] += is_passed
        else:
            self.lone[is_passed] += 1

    @property
    def problems(self) -> int:
        return len(self.samples) + self.lone.total()

    def pass_at(self, ks: Iterable[int]) -> dict[int, float]:
        """The chance that one of k samples passes, for each k of which every problem has as many samples.

        This is the unbiased estimate of Chen and others (arXiv:2107.03374), averaged over the problems.
        """
        counts = Counter((count, self.passes[name]) for name, count in self.samples.items())
        counts.update({(1, int(is_passed)): times for is_passed, times in self.lone.items()})
        return {
            k: sum(times * (1 - math.comb(n - c, k) / math.comb(n, k)) for (n, c), times in counts.items())
            / self.problems
            for k in ks
            if counts and k <= min(counts)[0]
        }
