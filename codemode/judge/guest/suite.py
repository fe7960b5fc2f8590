"""Runs the tests to their end, finds those that they only define, and decides the verdict."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from opcode import opmap
from types import CodeType, CoroutineType, FrameType, FunctionType, GeneratorType
from typing import Any

from . import errors

SETUP, TESTS = "<setup>", "<tests>"
NO_TEST = "no test ran: the tests must assert something, or define unittest classes or test functions"
_INDIRECT = frozenset({"globals", "locals", "vars", "dir", "eval", "exec", "__main__", "sys"})
"""Ways to a global that do not spell its name."""
_RAISE = opmap["RAISE_VARARGS"]


class Suite:
    """The `tests` and their `setup`, which run with the globals `names`."""

    def __init__(self, setup: str, tests: str, names: dict[str, Any]) -> None:
        self.sources, self._names = {SETUP: setup, TESTS: tests}, names
        self._code: dict[str, CodeType] = {}
        self._has_checked = False

    def compile(self) -> str | None:
        """Gives the reason if that fails."""
        for file, source in self.sources.items():
            try:
                self._code[file] = compile(source, file, "exec", dont_inherit=True)
            except (SyntaxError, ValueError, RecursionError) as error:
                return f"the {file[1:-1]} cannot be compiled: {errors.describe(error)}"
        return None

    def run(
        self,
        entry_point: str | None,
        bring_solution: Callable[[], object],
        may_blame_solution: Callable[[BaseException], bool],
    ) -> tuple[str, str]:
        """The verdict and its message. `bring_solution` is called between the setup and the tests.

        An error for which it may not blame the solution gives `bad_task`.
        """
        is_set_up = False
        try:
            if any("unittest" in source for source in self.sources.values()):
                # It would end the process. The classes are run below in any case.
                vars(__import__("unittest"))["main"] = lambda *args, **kwargs: None
            exec(self._code[SETUP], self._names)
            is_set_up = True
            bring_solution()
            sys.setprofile(self._notice_checks)
            self._run_statements()
            for test in self._uncalled(entry_point):
                self._finish(test())
            sys.setprofile(None)
            self._run_unittest_classes()
        except BaseException as error:
            sys.setprofile(None)
            verdict, message = self._blame(error)
            is_fault = (verdict == "error" or not is_set_up) and not isinstance(error, MemoryError)
            if type(error) is errors.TaskFault or (is_fault and not may_blame_solution(error)):
                return "bad_task", f"the task's own code fails, whatever the solution: {message}"
            return verdict, message
        return ("passed", "") if self._has_checked or self._asserts_a_constant() else ("error", NO_TEST)

    def _notice_checks(self, frame: FrameType, event: str, _: object) -> None:
        """Watches until code of the tests starts that could fail them."""
        if event == "call" and frame.f_code.co_filename in self.sources and _can_fail(frame.f_code):
            self._has_checked = True
            sys.setprofile(None)

    def _statements(self) -> list[Any]:
        return list(__import__("ast").parse(self.sources[TESTS]).body)

    def _asserts_a_constant(self) -> bool:
        """The compiler drops such a statement."""
        return any(type(statement).__name__ == "Assert" for statement in self._statements())

    def _run_statements(self) -> None:
        try:
            exec(self._code[TESTS], self._names)
        except SystemExit as exit:  # The last statement may be `sys.exit(main())`.
            top = exit.__traceback__ and exit.__traceback__.tb_next
            if exit.code not in (None, 0) or not top or top.tb_lineno < self._statements()[-1].lineno:
                raise

    def _uncalled(self, entry_point: str | None) -> Iterator[Callable[[], object]]:
        """Tests in the styles of pytest and of HumanEval, which leave the calling to a harness."""
        for name, value in list(self._names.items()):
            if not name.startswith(("test", "Test", "check")) or not self._is_only_defined(name):
                continue
            parameters = value.__code__.co_argcount if isinstance(value, FunctionType) else None
            if name == "check" and parameters == 1:
                if not entry_point:
                    raise TypeError(
                        "the tests define check(candidate) and never call it: give an entry_point"
                    )
                yield lambda check=value: check(self._names[entry_point])  # type: ignore[misc]
            elif (name.startswith("test") and callable(value)) or (name == "check" and parameters == 0):
                yield value
            elif name.startswith("Test") and isinstance(value, type) and not _is_unittest_class(value):
                yield from (
                    lambda kind=value, method=method: _run_method(kind(), method)
                    for method in dir(value)
                    if method.startswith("test") and isinstance(getattr(value, method), FunctionType)
                )

    def reads(self, name: str) -> bool:
        """Whether the tests' code looks up this global name."""
        return self._stores_and_uses(name)[1]

    def may_have_read(self, name: str, error: BaseException) -> bool:
        """False only if the tests raised `error` before any code that could look up this global name."""
        top = error.__traceback__
        while top and top.tb_frame.f_code is not self._code[TESTS]:
            top = top.tb_next
        if not top:
            return True
        ast = __import__("ast")
        begun = [
            ast.parse(self.sources[SETUP]),
            *(s for s in self._statements() if s.lineno <= top.tb_lineno),
        ]
        names = {node.id for tree in begun for node in ast.walk(tree) if type(node) is ast.Name}
        return name in names or not names.isdisjoint(_INDIRECT)

    def _is_only_defined(self, name: str) -> bool:
        return self._stores_and_uses(name) == (True, False)

    def _stores_and_uses(self, name: str) -> tuple[bool, bool]:
        pending, stores, uses = [self._code[TESTS]], False, False
        for code in pending:
            pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            if name in code.co_names:
                operations = set(_operations_on(code, code.co_names.index(name)))
                stores |= _STORE_NAME in operations and any(each.co_name == name for each in pending)
                uses |= bool(operations - {_STORE_NAME})
        return stores, uses

    @staticmethod
    def _finish(outcome: object) -> None:
        """Calling an async test, or one that yields, only begins it."""
        if isinstance(outcome, CoroutineType):
            __import__("asyncio").run(outcome)
        elif isinstance(outcome, GeneratorType):
            raise TypeError(f"the test {outcome.__name__} yields, so it cannot be run")

    def _run_unittest_classes(self) -> None:
        if not (unittest := sys.modules.get("unittest")):
            return
        own = [each for each in self._names.values() if _is_unittest_class(each)]
        classes = [kind for kind in dict.fromkeys(own) if not kind.__module__.startswith("unittest")]
        problems: list[BaseException] = []
        passes: list[object] = []

        class Result(unittest.TestResult):  # type: ignore[misc, name-defined]
            def addError(self, test: object, details: Any) -> None:
                problems.append(details[1])
                self.stop()

            addFailure = addError

            def addSubTest(self, test: object, subtest: object, details: Any) -> None:
                if details:
                    self.addError(test, details)

            def addUnexpectedSuccess(self, test: object) -> None:
                problems.append(AssertionError(f"{test} was expected to fail"))

            def addSuccess(self, test: object) -> None:
                passes.append(test)

        unittest.TestSuite(map(unittest.TestLoader().loadTestsFromTestCase, classes)).run(Result())
        if problems:
            raise problems[0]
        self._has_checked |= bool(passes)

    def _blame(self, error: BaseException) -> tuple[str, str]:
        from_solution = vars(error).get("__description__")
        message = from_solution or errors.describe(error)
        if place := errors.last_line(error, *self.sources):
            file, number = place
            line = "".join(self.sources[file].split("\n")[number - 1 : number]).strip()
            message += f"\nat line {number} of the {file[1:-1]}: {line[:300]}"
        is_failure = isinstance(error, AssertionError | SystemExit) or type(error).__name__ == "Failed"
        is_the_tests_own = not from_solution and not errors.last_line(error, errors.SOLUTION)
        return "wrong" if is_failure and is_the_tests_own else "error", message


_STORE_NAME, _LOAD_NAME, _LOAD_GLOBAL, _EXTENDED_ARG = (
    opmap[name] for name in ("STORE_NAME", "LOAD_NAME", "LOAD_GLOBAL", "EXTENDED_ARG")
)


def _operations_on(code: CodeType, index: int) -> Iterator[int]:
    """The instructions that load or store the global name with this index. `dis` is far slower."""
    high, bytecode = 0, code.co_code
    for operation, low in zip(bytecode[::2], bytecode[1::2], strict=True):
        argument, high = high | low, (high | low) << 8 if operation == _EXTENDED_ARG else 0
        argument >>= operation == _LOAD_GLOBAL  # Its lowest bit is a flag.
        if argument == index and operation in (_STORE_NAME, _LOAD_NAME, _LOAD_GLOBAL):
            yield operation


def _can_fail(code: CodeType) -> bool:
    """Whether it asserts or raises, or names a function that does so and that it does not merely define."""
    if _RAISE in code.co_code[::2]:
        return True
    defined = {constant.co_name for constant in code.co_consts if isinstance(constant, CodeType)}
    return any(
        name.startswith("assert") or name in ("raises", "fail", "exit") for name in {*code.co_names} - defined
    )


def _is_unittest_class(value: object) -> bool:
    unittest = sys.modules.get("unittest")
    return unittest is not None and isinstance(value, type) and issubclass(value, unittest.TestCase)


def _run_method(instance: Any, name: str) -> object:
    if prepare := getattr(instance, "setup_method", None):
        prepare(*[getattr(instance, name)][: prepare.__code__.co_argcount - 1])
    return getattr(instance, name)()
