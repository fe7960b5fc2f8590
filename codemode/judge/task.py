"""What the judge is asked to grade, checked before anything runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, NoReturn, Required, TypedDict

import sandbox
from codemode.judge.guest import values
from codemode.judge.guest.matching import Tolerance
from codemode.judge.languages import language_named

MIB = 2**20
MAX_SOURCE_CHARACTERS = 64 * MIB
LimitsLike = sandbox.Limits | Mapping[str, Any]
NamedLimits = dict[str, float | None]

_DEFAULT_LIMITS: NamedLimits = {"cpu_time": 10, "memory": 1024 * MIB, "processes": 128, "output": 64 * MIB}
_LIMIT_NAMES = tuple(field.name for field in fields(sandbox.Limits))
_CASE_SHAPE = 'a case has "stdin" and "stdout", or "args" and "expected"'


class BadTask(ValueError):
    """A task's tests, setup or checker fail by themselves, whatever the solution is. There is no grade."""


class TaskOptions(TypedDict, total=False):
    """The keywords of `Judge.grade`, which are also the keys of a task in JSON."""

    solution: Required[str]
    """The untrusted source."""
    language: str
    tests: str | None
    """Python that runs in a sandbox of its own. A name that it does not have is the solution's."""
    setup: str | None
    """Trusted Python that runs before the tests, beside them."""
    entry_point: str | None
    """A name that is the solution's even if the setup or the built-ins have it."""
    cases: Sequence[Mapping[str, Any]] | None
    """Each has `stdin` and `stdout`, or `args` and `expected` for a call of the entry point."""
    all_cases: bool
    """Whether to go on after a case has failed."""
    tolerance: float | Mapping[str, float] | None
    """The error allowed in a number: absolute or relative, or a mapping with either of those keys."""
    ignore_case: bool
    exact_spacing: bool
    checker: str | None
    """Trusted Python that defines `check(stdin, expected, got)`, which replaces the comparison."""
    together: bool
    """Whether to run the solution and the tests in one process, where the solution can cheat."""
    limits: LimitsLike | None
    """For each case. Those that are not named are the judge's."""


class Case(NamedTuple):
    """Standard input and the output, or else the arguments and the result as `values.dumps` gives them."""

    is_call: bool
    given: bytes
    expected: bytes


@dataclass(frozen=True)
class Task:
    solution: str
    language: str
    tests: str | None
    setup: str
    entry_point: str | None
    cases: Sequence[Case]
    all_cases: bool
    tolerance: Tolerance | None
    ignore_case: bool
    exact_spacing: bool
    checker: str | None
    together: bool
    limits: sandbox.Limits


def checked_task(options: Mapping[str, Any], usual_limits: NamedLimits) -> Task:
    """Raises TypeError or ValueError, with the remedy, for a task that cannot be graded as it stands."""
    if unknown := options.keys() - TaskOptions.__annotations__.keys():
        raise TypeError(
            f"a task has no {min(unknown)!r:.80}; it has {', '.join(TaskOptions.__annotations__)}"
        )
    solution, tests, setup, checker, entry_point, language = (
        _text(name, options.get(name))
        for name in ("solution", "tests", "setup", "checker", "entry_point", "language")
    )
    if solution is None:
        raise TypeError("a task needs a solution, which is its source as a string")
    flags = {
        name: options.get(name, False) for name in ("all_cases", "ignore_case", "exact_spacing", "together")
    }
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be true or false, not {flag!r:.80}")
    task = Task(
        solution=solution,
        language=language_named("python" if language is None else language),
        tests=tests,
        setup=setup or "",
        entry_point=entry_point,
        cases=_cases(options.get("cases")),
        tolerance=_tolerance(options.get("tolerance")),
        checker=checker,
        limits=full_limits(usual_limits | named_limits(options.get("limits"))),
        **flags,
    )
    if not task.cases and not tests and (tests is None or options.get("cases") is not None):
        raise ValueError("there is nothing to grade against: give tests, or at least one case")
    _refuse_conflicts(task)
    return task


def _refuse_conflicts(task: Task) -> None:
    """An option that would be ignored could make a grade mean something other than was asked."""
    has_calls = any(case.is_call for case in task.cases)
    loosens = task.tolerance is not None or task.ignore_case or task.exact_spacing
    if task.entry_point is not None and not task.entry_point.isidentifier():
        raise ValueError(f"entry_point must be the name of a function, not {task.entry_point!r:.80}")
    if task.tests and task.cases:
        raise ValueError("a task has tests or cases, not both: grade it twice")
    if task.language != "python" and (task.tests or has_calls):
        raise ValueError(
            f"tests and calls need a solution in Python: give {task.language} cases of stdin and stdout"
        )
    if has_calls and not task.entry_point:
        raise ValueError("cases with args need an entry_point, which names the function to call")
    if task.cases and (task.setup or task.together):
        raise ValueError("setup and together go with tests, not with cases")
    if task.tests and (loosens or task.checker is not None):
        raise ValueError("tolerance, ignore_case, exact_spacing and checker go with cases, not with tests")
    if loosens and task.checker is not None:
        raise ValueError("a checker replaces tolerance, ignore_case and exact_spacing: leave those out")


def _text(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if len(value) > MAX_SOURCE_CHARACTERS:
        raise ValueError(f"{name} is longer than {MAX_SOURCE_CHARACTERS:,} characters")
    return str.removeprefix(value, "\ufeff")


def _cases(cases: object) -> list[Case]:
    if cases is None:
        return []
    if not isinstance(cases, Sequence) or isinstance(cases, str | bytes):
        raise TypeError(f"cases must be a list, in which {_CASE_SHAPE}")
    return [_case(f"case {number}", case) for number, case in enumerate(cases, 1)]


def _case(name: str, case: object) -> Case:
    def refuse(value: object, _: object) -> NoReturn:
        raise TypeError(f"{name} holds a {type(value).__name__}, which is not data: write tests instead")

    if not isinstance(case, Mapping):
        raise TypeError(f"{name} is a {type(case).__name__}, but {_CASE_SHAPE}")
    if case.keys() == {"args", "expected"}:
        if not isinstance(case["args"], list | tuple):
            raise TypeError(f"the args of {name} must be a list, with one item for each argument")
        try:
            return Case(True, values.dumps(case["args"], refuse), values.dumps(case["expected"], refuse))
        except RecursionError:
            raise ValueError(f"{name} is nested too deeply") from None
    if case.keys() - {"stdin"} != {"stdout"}:
        raise ValueError(f"{name} has the keys {list(case)!r:.200}, but {_CASE_SHAPE}")
    streams = [case.get("stdin", ""), case["stdout"]]
    if not all(isinstance(stream, str | bytes) for stream in streams):
        raise TypeError(f"the stdin and stdout of {name} must be strings")
    return Case(False, *map(as_bytes, streams))


def as_bytes(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode("utf-8", "surrogatepass")


def _tolerance(given: Any) -> Tolerance | None:
    if given is None:
        return None
    parts = given if isinstance(given, Mapping) else {"absolute": given, "relative": given}
    is_valid = all(
        isinstance(part, int | float) and not isinstance(part, bool) and 0 <= part < math.inf
        for part in parts.values()
    )
    if not (parts and is_valid and parts.keys() <= {"absolute", "relative"}):
        raise ValueError(
            f'tolerance must be a number from 0 up, or map "absolute" or "relative" to one, not {given!r:.80}'
        )
    return float(parts.get("absolute", 0)), float(parts.get("relative", 0))


def named_limits(given: object) -> NamedLimits:
    """The limits that the caller chose. Of a `codemode.Limits`, those are the ones that it was made with."""
    if given is None:
        return {}
    if isinstance(given, sandbox.Limits):
        chosen = getattr(given, "named", [name for name in _LIMIT_NAMES if getattr(given, name) is not None])
        given = {name: getattr(given, name) for name in _LIMIT_NAMES if name in chosen}
    if not isinstance(given, Mapping):
        raise TypeError(f"limits must be a Limits or a mapping, not {type(given).__name__}")
    if unknown := given.keys() - set(_LIMIT_NAMES):
        raise ValueError(f"the judge has no limit {unknown.pop()!r:.80}; it has {', '.join(_LIMIT_NAMES)}")
    named = {
        name: sandbox.parse_size(value) if name in ("memory", "output") and isinstance(value, str) else value
        for name, value in given.items()
    }
    if (memory := sandbox.Limits(**named).memory) is not None and memory < MIB:
        raise ValueError(
            f'the memory limit is in bytes, and no program fits in {memory}: give a unit, as in "256 MiB"'
        )
    return named


def full_limits(named: NamedLimits) -> sandbox.Limits:
    """With defaults for the rest. Either limit on time follows the other, unless both are named."""
    limits: dict[str, Any] = _DEFAULT_LIMITS | named
    if "timeout" not in named:
        limits["timeout"] = limits["cpu_time"] and min(2 * limits["cpu_time"] + 1, 2**61)
    elif "cpu_time" not in named and named["timeout"]:
        limits["cpu_time"] = named["timeout"]
    return sandbox.Limits(**limits)
