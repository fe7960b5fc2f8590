"""The tests' side, which is trusted, and takes all that the solution sends as hostile."""

from __future__ import annotations

import builtins
import io
import re
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from . import errors, values
from .handles import Handle
from .link import OPERATIONS, Link
from .matching import values_match
from .reports import Job
from .solution import compile_source, find, new_module
from .suite import Suite

_ALIASES = {"np": "numpy", "pd": "pandas"}
_OPEN_KINDS = (SimpleNamespace, io.StringIO, io.BytesIO, re.Pattern, re.Match)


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


_OPERATIONS = OPERATIONS | {each.__name__: _guarded(each) for each in (getattr, setattr, delattr)}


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
        job.conclude("error", problem)
    return suite, names


def run_apart(job: Job) -> NoReturn:
    """Runs the tests against a solution in another sandbox."""

    def lose(reason: str) -> NoReturn:
        job.conclude("lost" if not reason else "error", f"the solution broke off the tests: {reason}")

    link, entry_point = Link(job.attachment, _OPERATIONS, lose, is_trusting=False), job["entry_point"]
    suite, names = _new_suite(job, lambda name: link.ask("find", name, False))
    match link.receive():
        case ["loaded", _]:
            pass
        case ["compile_error" | "error" as verdict, str(message)]:
            job.conclude(verdict, message[:2000])
        case _:
            lose("it spoke out of turn")

    def bring_solution() -> None:
        if entry_point:
            names[entry_point] = found[entry_point] = link.ask("find", entry_point, True)

    found: dict[str, Any] = {}
    verdict, message = suite.run(entry_point, bring_solution)
    if verdict == "passed" and not link.calls and names.get(entry_point) is not found.get(entry_point):
        job.conclude("error", f"the tests define {entry_point} themselves, and never call the solution's")
    job.conclude(verdict, message)


def run_together(job: Job) -> NoReturn:
    """Runs the setup, the solution and the tests as one module, in the solution's sandbox."""

    def undefined(name: str) -> NoReturn:
        raise NameError(f"name {name!r} is not defined")

    code, entry_point = compile_source(job["solution"], job.conclude), job["entry_point"]
    suite, names = _new_suite(job, undefined)
    sys.modules["solution"] = sys.modules["__main__"]
    fallback = names["__builtins__"]

    def bring_solution() -> None:
        names.pop(entry_point, None)
        # The real built-ins let the tests patch them, as in `patch("builtins.open")`.
        names.update(__name__="solution", __builtins__=vars(builtins))
        exec(code, names)
        names["__name__"] = "__main__"
        for name in set(re.findall(r"\b([A-Za-z]\w*)\.", job["tests"])) - names.keys():
            if name in sys.stdlib_module_names and (module := fallback._module(name)):
                names[name] = module
        if entry_point:
            names[entry_point] = find(names, entry_point, True)

    job.conclude(*suite.run(entry_point, bring_solution))


def compare(job: Job) -> NoReturn:
    """Judges the outcome of one case, by the task's checker or else as a value."""
    given, expected = values.loads(job["given"]), values.loads(job["expected"])
    try:
        got = values.loads(job["got"])
    except Exception as error:
        job.conclude("error", f"the solution's result could not be read ({errors.describe(error)})")
    if job["checker"] is None:
        is_right = values_match(expected, got, job["tolerance"])
        job.conclude(
            *("passed", "") if is_right else ("wrong", f"expected {expected!r:.200}, got {got!r:.200}")
        )
    names = new_module("checker")
    try:
        exec(compile(job["checker"], "<checker>", "exec", dont_inherit=True), names)
        check = find(names, "check", False)
    except BaseException as error:
        job.conclude(
            "error", f"the checker must define check(stdin, expected, got): {errors.describe(error)}"
        )
    try:
        answer = check(given, expected, got)
    except BaseException as error:  # Malformed output makes most checkers raise.
        job.conclude("wrong", f"the checker raised {errors.describe(error)}")
    # A message or a pair would be true whatever it said.
    if not isinstance(answer := values.loads(values.dumps(answer)), int | None):
        job.conclude("error", f"the checker must return True or False, not {answer!r:.200}")
    job.conclude(*("passed", "") if answer == 1 else ("wrong", f"the checker returned {answer}"))
