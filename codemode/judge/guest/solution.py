"""The solution's side. It is given the solution's source, and nothing of the tests."""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from collections.abc import Callable
from functools import cache
from itertools import islice
from types import CodeType, CoroutineType, ModuleType
from typing import Any, NoReturn

from . import errors, values
from .link import OPERATIONS, Link
from .reports import Job, flush, report


def compile_source(source: str, fail: Callable[[str, str], NoReturn]) -> CodeType:
    try:
        return compile(source, errors.SOLUTION, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError) as error:
        fail("compile_error", errors.describe(error))


def new_module(name: str) -> dict[str, Any]:
    """The names of an empty module, which `dataclasses` and `pickle` can find."""
    module = sys.modules[name] = ModuleType(name)
    return vars(module)


def find(names: dict[str, Any], name: str, is_entry_point: bool) -> Any:
    """An entry point may also be a method of the class `Solution`, as in problems from LeetCode."""
    if name in names:
        return names[name]
    if is_entry_point and hasattr(names.get("Solution"), name):
        return getattr(names["Solution"](), name)
    raise NameError(f"name {name!r} is not defined")


@cache
def _event_loop() -> Any:
    return __import__("asyncio").new_event_loop()


def _await(coroutine: Any) -> Any:
    return _event_loop().run_until_complete(coroutine)


def _members(container: Any) -> Any:
    """What an object with `__contains__` can show that it holds, or None for any other object."""
    if not hasattr(kind := type(container), "__contains__"):
        return None
    if getattr(kind, "__iter__", None):
        return (each for each in container)
    try:
        return list(islice(container, len(container)))
    except Exception:
        return []


def _forward_warnings(link: Link) -> None:
    """The tests' filters then decide what becomes of each. No other thread can use the link unasked."""
    warnings: Any = __import__("warnings")
    thread = get_ident()
    warnings.simplefilter("always")
    warnings.simplefilter("ignore", ResourceWarning)  # The collector could give one within a message.
    warnings.showwarning = lambda warning, *_: get_ident() == thread and link.ask("warn", warning)


def serve(job: Job) -> NoReturn:
    """Runs the source, and then does what the tests ask."""
    os.close(job.socket)
    names = new_module("solution")
    operations: dict[str, Callable[..., Any]] = {
        **OPERATIONS,
        "find": lambda name, is_entry_point: find(names, name, is_entry_point),
        "getattr": getattr,
        "setattr": setattr,
        "delattr": delattr,
        "await": _await,
        "members": _members,
        "snapshot": lambda value: link.snapshot(value),
        "forward_warnings": lambda: _forward_warnings(link),
        "copy": lambda value: __import__("copy").copy(value),
        "deepcopy": lambda value: __import__("copy").deepcopy(value),
    }
    link: Link = Link(job.attachment, operations, lambda _: os._exit(0), is_trusting=True)
    # The process is killed as soon as the tests end, so nothing may wait in a buffer.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    def fail(verdict: str, message: str) -> NoReturn:
        flush()
        link.send([verdict, message])
        os._exit(0)

    code = compile_source(job["solution"], fail)
    try:
        exec(code, names)
    except BaseException as error:
        fail("error", errors.describe(error))
    link.send(["loaded", ""])
    link.serve()
    os._exit(0)


def check_syntax(job: Job) -> NoReturn:
    compile_source(job["solution"], job.conclude)
    job.conclude("passed")


def call(job: Job) -> NoReturn:
    """Calls the entry point once, and reports what it returns."""
    with open(job.attachment, "rb") as file:
        arguments = values.loads(file.read())
    names = new_module("solution")
    try:
        exec(compile_source(job["solution"], job.conclude), names)
        result = find(names, job["entry_point"], True)(*arguments)
        data = values.dumps(_await(result) if isinstance(result, CoroutineType) else result)
    except BaseException as error:
        job.conclude("error", errors.describe(error))
    report(job.socket, "passed", data)
