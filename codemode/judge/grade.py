"""What the judge gives back."""

from dataclasses import dataclass
from typing import Any, Literal

Verdict = Literal["passed", "wrong", "error", "compile_error", "time_limit", "memory_limit", "output_limit"]
FORMAT = 1
"""The version of a grade's JSON."""


@dataclass(frozen=True)
class CaseGrade:
    """The outcome of one process of the solution: one case, or one run of the tests."""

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
        return self.verdict == "passed"

    def __bool__(self) -> bool:
        """`if grade:` must not pass every solution."""
        return self.passed


@dataclass(frozen=True)
class Grade(CaseGrade):
    """The outcome of a task. With cases, it tells of the first that failed, with the most that any used."""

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
