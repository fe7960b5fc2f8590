"""Decides when the tests believe an object's claim to hold a value, or to have dealt with an error."""

from __future__ import annotations

import builtins
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from . import errors
from .handles import Handle
from .link import Link

_ALIKE = "Right code and a cheat cannot be told apart there."
_UNSHOWN = (
    "The solution's __contains__ is believed only for a value that its object yields, or that the tests "
    f"passed to one of that object's methods. {_ALIKE}"
)
_SWALLOWED = (
    "The solution's __exit__ may suppress only an error that the with block itself always raises, and never "
    f"a failed assertion. {_ALIKE}"
)


class WaryLink(Link):
    """The tests' end of the link. `sources` are the tests and their setup, by file name."""

    def __init__(
        self,
        fd: int,
        operations: dict[str, Callable[..., Any]],
        lose: Callable[[str], NoReturn],
        sources: dict[str, str],
    ) -> None:
        super().__init__(fd, operations, lose, is_trusting=False)
        self._sources = sources
        self._owners: dict[Handle, Handle] = {}  # of methods
        self._given: defaultdict[Handle, set[Any]] = defaultdict(set)
        self._denied: list[tuple[Any, Any]] = []  # an object as it then was, and a value said not to be in it
        self._entered: dict[Handle, int] = {}  # the count of calls when each block began
        self._has_swallowed = False

    def ask(self, operation: str, *arguments: Any) -> Any:
        if operation == "contains":
            return self._contains(*arguments)
        if operation == "exit":
            return self._exit(*arguments)
        result = super().ask(operation, *arguments)
        if operation == "getattr" and type(result) is Handle:
            self._owners[result] = arguments[0]
        elif operation == "enter":
            self._entered[arguments[0]] = self.calls
        elif operation == "setitem":
            self._note_given(arguments[0], arguments[1:])
        elif operation in ("call", "call_with_keywords") and arguments[0] in self._owners:
            keywords = [value for _, value in arguments[1]] if operation != "call" else []
            self._note_given(self._owners[arguments[0]], (*arguments[1:], *keywords))
        return result

    def _note_given(self, owner: Handle, values: tuple[Any, ...]) -> None:
        for value in values:
            with suppress(TypeError):  # It cannot be hashed.
                self._given[owner].update(value if type(value) in (list, set, dict) else [value])

    def _contains(self, handle: Any, value: Any) -> bool:
        """The value may be an expected one, so the solution is asked about it only if it has it already.

        A claim then gains nothing, since the object could as well have yielded that value.
        """
        members = super().ask("members", handle)
        if members is None:  # It has no `__contains__`.
            return any(each is value or each == value for each in handle)
        is_given = False
        with suppress(TypeError):
            is_given = value in self._given[handle]
        if is_given or any(each is value or each == value for each in members):
            return super().ask("contains", handle, value) is True
        self._denied.append((super().ask("snapshot", handle), value))
        return False

    def _exit(self, handle: Handle, error: BaseException | None) -> bool:
        """Suppressing an error could skip the rest of a test, and a failed assertion may quote an answer."""
        is_failure = isinstance(error, AssertionError)
        is_undisturbed = self._entered.get(handle) == self.calls
        answer = super().ask("exit", handle, AssertionError() if is_failure else error)
        if error is None or not answer:
            return False
        if not is_failure and self._is_staged(error, is_undisturbed):
            return True
        self._has_swallowed = True
        return False

    def _is_staged(self, error: BaseException, is_undisturbed: bool) -> bool:
        """Whether the block that is ending had to end in this error, whatever the solution did."""
        place = error.__traceback__
        if not place or not (source := self._sources.get(place.tb_frame.f_code.co_filename)):
            return False
        ast, frame = __import__("ast"), place.tb_frame
        blocks = [
            node
            for node in ast.walk(ast.parse(source))
            if type(node) is ast.With
            and node.lineno <= frame.f_lineno <= node.items[-1].context_expr.end_lineno
        ]
        if not blocks or any(type(n) in (ast.Return, ast.Break, ast.Continue) for n in ast.walk(blocks[0])):
            return False
        *others, last = blocks[0].body
        if place.tb_lineno < last.lineno or (others and others[-1].end_lineno == last.lineno):
            return False
        # A `raise` after a call of the solution may be how the test says that the call should have raised.
        calls = [node.func for other in others for node in ast.walk(other) if type(node) is ast.Call]
        is_undisturbed &= all(type(call) is not ast.Name or call.id in vars(builtins) for call in calls)
        if not (is_undisturbed or all(type(other) is ast.Assert for other in others)):
            return False
        names = {node.id for node in ast.walk(last) if type(node) is ast.Name and type(node.ctx) is ast.Load}
        is_constant = names <= vars(builtins).keys() - {*frame.f_globals, *frame.f_locals}
        return type(last) is ast.Raise or (type(last) in (ast.Expr, ast.Assign) and is_constant)

    def doubt(self) -> str:
        """The claim that was set aside, if there was one. Call this once the tests have ended."""
        if self._has_swallowed:
            return _SWALLOWED
        try:
            for snapshot, value in self._denied:  # By now the solution can make no use of the values.
                if super().ask("contains", snapshot, value) is not False:
                    return _UNSHOWN
        except Exception as error:
            return f"The solution's __contains__ raised {errors.describe(error)}."
        return ""
