"""Tells the audit log, tracing and metrics what each run does. If one of them raises, the run ends."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import sandbox
from codemode.runtime.result import Call, Isolation, Result

if TYPE_CHECKING:
    from codemode.runtime.request import Request
    from codemode.runtime.seat import Seat

Handler = Callable[[dict[str, Any]], Any]


@dataclass(slots=True)
class Subject:
    script: str
    language: str
    policy: sandbox.Policy
    isolation: Isolation
    seat: "Seat | None"
    request: "Request | None"
    """None if the script was refused unread."""


class Witness:
    """Follows one run. It is made before the run queues."""

    def call_asked(self, call: Call) -> None:
        pass

    def call_allowed(self, call: Call, handler: Handler, was_approved: bool) -> Handler:
        """The tool is about to run, by way of the handler that this returns."""
        return handler

    def call_ended(self, call: Call) -> None:
        """Not told of calls that the end of the run cuts short."""

    def run_ended(self, outcome: Result | BaseException) -> None:
        pass


Summons = Callable[[Subject], Witness]


def status_of(outcome: Result | BaseException) -> str:
    """A result's status; else `failed` if the host was at fault, or `cancelled`."""
    if isinstance(outcome, Result):
        return outcome.status
    return "failed" if isinstance(outcome, Exception) else "cancelled"


class Witnesses:
    """All that follow one run. However the `with` block is left, each hears of the end."""

    def __init__(self, summonses: Iterable[Summons], subject: Subject | None) -> None:
        self._all: list[Witness] = []
        if not subject:
            return
        try:
            for summon in summonses:
                self._all.append(summon(subject))
        except BaseException as error:
            self._end(error)
            raise
        if subject.request:
            subject.request.witnesses = self._all

    def __enter__(self) -> Self:
        return self

    def saw(self, result: Result) -> Result:
        if self._all:
            self._result = result
        return result

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._all:
            self._end(self._result if error is None else error)

    def _end(self, outcome: Result | BaseException) -> None:
        with ExitStack() as stack:
            for witness in self._all:
                stack.callback(witness.run_ended, outcome)


NOBODY = Witnesses((), None)
