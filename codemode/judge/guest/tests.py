"""The tests' side, which is trusted, and takes all that the solution sends as hostile."""

from __future__ import annotations

import builtins
import io
import re
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from . import errors, values
from .claims import WaryLink
from .handles import Handle
from .link import OPERATIONS, Link
from .matching import values_match
from .reports import Job
from .solution import compile_source, find, new_module
from .suite import SETUP, TESTS, Suite

_CHECKER = "<checker>"
_ALIASES = {"np": "numpy", "pd": "pandas"}
_OPEN_KINDS = (SimpleNamespace, io.StringIO, io.BytesIO, re.Pattern, re.Match)
_UNTOUCHED = (
    "the tests never use the solution. If its function has the name of a built-in, or of something that the "
    "setup defines, give that name as entry_point"
)
_TOGETHER = "If the tests need the real object, pass together=True, under which a solution can cheat."


class _Fallback(dict[str, Any]):
    """The tests' built-ins. Python looks here last, so a missing name is a module or the solution's."""

    def __init__(self, sources: tuple[str, str], ask_solution: Callable[[str], Any]) -> None:
        super().__init__(vars(builtins))
        self._sources, self._ask_solution = sources, ask_solution

    def __missing__(self, name: str) -> Any:
        if name.startswith("__"):
            raise KeyError(name)
        value = self._module(name) or self._ask_solution(name)
        if isinstance(value, ModuleType | Handle | type):  # Data is asked for again, since it may change.
            self[name] = value
        return value

    def _module(self, name: str) -> ModuleType | None:
        """The module that the tests mean by `name`. Only their own text decides, never the solution."""
        if not any(f"{name}." in source for source in self._sources):
            return None
        ast = __import__("ast")
        wanted = {
            node.attr
            for source in self._sources
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == name
        }
        if not wanted:
            return None
        try:
            module = __import__(_ALIASES.get(name, name), fromlist=sorted(wanted))
        except ImportError:
            return None
        # A solution's `queue` with a method `push` is not the module of that name.
        return module if any(hasattr(module, attribute) for attribute in wanted) else None


def _guarded(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Attributes lead from a function or a generator to its globals and frames, and so to the tests."""

    def guarded(target: Any, name: str, *value: Any) -> Any:
        kind = target if isinstance(target, type) else type(target)
        is_open = kind.__module__ in ("__main__", "unittest.mock") or kind in _OPEN_KINDS
        is_label = operation is getattr and name in ("__name__", "__qualname__")
        if not (is_label or (is_open and type(name) is str and not name.startswith("_"))):
            raise AttributeError(f"the solution cannot reach {name!r} of the tests' {kind.__name__}")
        return operation(target, name, *value)

    return guarded


def _warn(warning: object) -> None:
    if isinstance(warning, Warning):
        __import__("warnings").warn(warning)


_OPERATIONS = {
    **OPERATIONS,
    **{each.__name__: _guarded(each) for each in (getattr, setattr, delattr)},
    "warn": _warn,
}


def _what_crossed(link: Link) -> list[str]:
    """What the tests met that one process would have shown them differently."""
    notes = []
    if link.has_handles:
        notes.append("An object crossed as a handle, which equals only itself and has no order or real type.")
    if link.flattened:
        notes.append(f"A {link.flattened!r} crossed as a copy of its base type, without its own attributes.")
    return notes


def _new_suite(job: Job, ask_solution: Callable[[str], Any]) -> tuple[Suite, dict[str, Any]]:
    names = new_module("__main__")
    names["__builtins__"] = _Fallback((job["setup"], job["tests"]), ask_solution)

    def exported(name: str) -> Any:
        try:
            if not name.startswith("__"):
                return ask_solution(name)
        except NameError:
            pass
        raise AttributeError(f"the solution does not define {name!r}")

    # With nothing in `__all__`, `from solution import *` cannot replace a built-in or a helper.
    new_module("solution").update(__getattr__=exported, __all__=[])
    suite = Suite(job["setup"], job["tests"], names)
    if problem := suite.compile():
        job.conclude("bad_task", problem)
    return suite, names


def run_apart(job: Job) -> NoReturn:
    """Runs the tests against a solution in another sandbox."""

    def lose(reason: str) -> NoReturn:
        job.conclude("lost" if not reason else "error", f"the solution broke off the tests: {reason}")

    def look_up(name: str) -> Any:
        sought.add(name)
        value = link.ask("find", name, False)
        looked_up.add(name)
        return value

    sought: set[str] = set()
    looked_up: set[str] = set()
    link = WaryLink(job.attachment, _OPERATIONS, lose, {SETUP: job["setup"], TESTS: job["tests"]})
    entry_point = job["entry_point"]
    suite, names = _new_suite(job, look_up)
    match link.receive():
        case ["loaded", _]:
            pass
        case ["compile_error" | "error" as verdict, str(message)]:
            job.conclude(verdict, message[:2000])
        case _:
            lose("it spoke out of turn")

    def bring_solution() -> None:
        if re.search(r"[wW]arns|warnings|deprecated_call", job["setup"] + job["tests"]):
            link.ask("forward_warnings")
            link.calls -= 1  # That was not the tests' doing.
        if entry_point:
            sought.add(entry_point)
            names[entry_point] = found[entry_point] = link.ask("find", entry_point, True)

    def may_blame_solution(error: BaseException) -> bool:
        """It must be true if the solution can have had a part, or a wrong one could escape its grade."""
        if link.calls or sought - found.keys():
            return True
        return bool(found) and not isinstance(error, ImportError) and suite.may_have_read(entry_point, error)

    found: dict[str, Any] = {}
    verdict, message = suite.run(entry_point, bring_solution, may_blame_solution)
    if verdict == "bad_task":
        job.conclude(verdict, message)
    if verdict == "passed" and not link.calls:
        if names.get(entry_point) is not found.get(entry_point):
            job.conclude("error", f"the tests define {entry_point} themselves, and never call the solution's")
        if not (looked_up or (entry_point and suite.reads(entry_point))):
            job.conclude("error", _UNTOUCHED)
    doubt = link.doubt()
    if verdict == "passed" and doubt:
        verdict, message = "wrong", "the tests passed only because a claim of the solution's was set aside"
    if verdict != "passed" and (notes := [doubt] if doubt else _what_crossed(link)):
        message += "\n" + " ".join([*notes, _TOGETHER])
    job.conclude(verdict, message)


def run_together(job: Job) -> NoReturn:
    """Runs the setup, the solution and the tests as one module, in the solution's sandbox."""

    def undefined(name: str) -> NoReturn:
        raise NameError(f"name {name!r} is not defined")

    suite, names = _new_suite(job, undefined)
    code, entry_point = compile_source(job["solution"], job.conclude), job["entry_point"]
    sys.modules["solution"] = sys.modules["__main__"]
    fallback = names["__builtins__"]
    defined: set[str] = set()
    has_begun = False

    def may_blame_solution(error: BaseException) -> bool:
        lacks_module = isinstance(error, ModuleNotFoundError) and not errors.last_line(error, errors.SOLUTION)
        return has_begun and not lacks_module

    def bring_solution() -> None:
        nonlocal has_begun
        has_begun = True
        names.pop(entry_point, None)
        # The real built-ins let the tests patch them, as in `patch("builtins.open")`.
        names.update(__name__="solution", __builtins__=vars(builtins))
        before = dict(names)
        exec(code, names)
        defined.update(
            name for name, value in names.items() if name not in before or before[name] is not value
        )
        names["__name__"] = "__main__"
        for name in set(re.findall(r"\b([A-Za-z]\w*)\.", job["tests"])) - names.keys():
            if name in sys.stdlib_module_names and (module := fallback._module(name)):
                names[name] = module
        if entry_point:
            names[entry_point] = find(names, entry_point, True)

    verdict, message = suite.run(entry_point, bring_solution, may_blame_solution)
    # The tests may also reach what it defined through its module, or as the argument of `check`.
    ways = {*defined, "solution", "globals", *([entry_point, "check"] if entry_point else [])}
    is_used = defined and not ways.isdisjoint(re.findall(r"\w+", f"{job['setup']} {job['tests']}"))
    job.conclude(*("error", _UNTOUCHED) if verdict == "passed" and not is_used else (verdict, message))


def _load_checker(job: Job) -> Callable[..., Any]:
    """It is loaded before the result is read, so that no solution can make it look broken."""
    names = new_module("checker")
    try:
        exec(compile(job["checker"], _CHECKER, "exec", dont_inherit=True), names)
        check: Callable[..., Any] = find(names, "check", False)
        if not (
            type(check) is FunctionType
            and check.__code__.co_argcount == 3
            and not check.__code__.co_kwonlyargcount
        ):
            # Importing this for every case would be slow.
            __import__("inspect").signature(check).bind("stdin", "expected", "got")
    except MemoryError:
        raise
    except BaseException as error:
        job.conclude(
            "bad_task", f"the checker must define check(stdin, expected, got): {errors.describe(error)}"
        )
    return check


def compare(job: Job) -> NoReturn:
    """Judges the outcome of one case, by the task's checker or else as a value."""
    check = None if job["checker"] is None else _load_checker(job)
    given, expected = values.loads(job["given"]), values.loads(job["expected"])
    try:
        got = values.loads(job["got"])
    except Exception as error:
        job.conclude("error", f"the solution's result could not be read ({errors.describe(error)})")
    if check is None:
        is_right = values_match(expected, got, job["tolerance"])
        job.conclude(
            *("passed", "") if is_right else ("wrong", f"expected {expected!r:.200}, got {got!r:.200}")
        )
    answer = _ask_checker(check, given, expected, got)
    if not isinstance(answer, _Fault):
        job.conclude(*("passed", "") if answer == 1 else ("wrong", f"the checker returned {answer}"))
    # Malformed output makes most checkers raise. One that does just the same on the right output is broken.
    # A blank may stand in for an output that only the checker knows, and then it shows nothing.
    given, expected, right = (values.loads(job[name]) for name in ("given", "expected", "expected"))
    is_blank = right is None or (isinstance(right, str) and not right.strip())
    if (answer.is_slip or not is_blank) and answer == _ask_checker(
        _load_checker(job), given, expected, right
    ):
        job.conclude("bad_task", f"{answer.message}, even for the expected output")
    job.conclude(answer.verdict, answer.message)


class _Fault(NamedTuple):
    verdict: str
    message: str
    is_slip: bool = False
    """Whether it lacks a name or a module, which no output can excuse."""


def _ask_checker(check: Callable[..., Any], *arguments: Any) -> int | _Fault | None:
    try:
        answer = check(*arguments)
    except BaseException as error:
        place = errors.last_line(error, _CHECKER)
        message = f"the checker raised {errors.describe(error)}{f' at its line {place[1]}' if place else ''}"
        return _Fault("wrong", message, type(error) is NameError or isinstance(error, ImportError))
    # A message or a pair would be true whatever it said.
    if isinstance(answer := values.loads(values.dumps(answer)), int | None):
        return answer
    return _Fault("error", f"the checker must return True or False, not a {type(answer).__name__}")
