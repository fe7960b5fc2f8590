"""What the judge gives back."""

from dataclasses import dataclass
from typing import Any, Literal

Verdict = Literal["passed", "wrong", "error", "compile_error", "time_limit", "memory_limit", "output_limit"]
FORMAT = 1
"""The version of a grade's JSON."""


@dataclass(frozen=True)
class CaseGrade:
    """The outcome of one process of the solution: one case, or one run of the tests.

    `verdict` says how it went, and `message` why it did not pass. `cpu_time`, in seconds, and `peak_memory`,
    in bytes, are the solution's. `stdout` is the start of what it printed, and `stderr` the end of its
    errors.
    """

    verdict: Verdict
    message: str = ""
    """Why it did not pass. It may quote a test or an expected value."""
    cpu_time: float = 0.0
    """Seconds that the solution computed."""
    peak_memory: int = 0
    """The most bytes that the solution held."""
    stdout: str = ""
    """The start of what the solution printed."""
    stderr: str = ""
    """The end of what the solution, or its compiler, wrote to standard error."""

    @property
    def passed(self) -> bool:
        """Whether the verdict is `passed`."""
        return self.verdict == "passed"

    def __bool__(self) -> bool:
        """`if grade:` must not pass every solution."""
        return self.passed


@dataclass(frozen=True)
class Grade(CaseGrade):
    """The outcome of a task. It is true only if the solution passed.

    With cases, `verdict`, `message`, `stdout` and `stderr` are those of the first that failed, and `cpu_time`
    and `peak_memory` are the most that any used. `score` is the share that passed, and `cases` has a grade
    for each that ran. `together` says that the solution shared a process with the tests, and so could have
    cheated.
    """

    score: float = 0.0
    """The share of the cases that passed. With `tests`, it is 1 or 0."""
    cases: tuple[CaseGrade, ...] = ()
    """One for each case that ran, in order."""
    together: bool = False
    """Whether the solution shared a process with the tests, and so could have cheated."""

    def to_dict(self) -> dict[str, Any]:
        """The grade as JSON values. Its cases leave out what they printed."""
        kept = ("verdict", "message", "cpu_time", "peak_memory")
        cases = [{name: getattr(case, name) for name in kept} for case in self.cases]
        return {"format": FORMAT, "passed": self.passed, **vars(self), "cases": cases}
