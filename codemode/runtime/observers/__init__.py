"""Tells the audit log, tracing and metrics what each run does. If one of them raises, the run ends."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import sandbox
from codemode.runtime.files.stdin import Source
from codemode.runtime.limits import Limits
from codemode.runtime.result import Call, Isolation, Result

Handler = Callable[[dict[str, Any]], Any]


@dataclass(slots=True)
class Subject:
    script: str
    language: str
    policy: sandbox.Policy
    isolation: Isolation
    session: object | None
    """The same object for every run of one session."""
    inputs: bytes | None
    limits: Limits | None
    """Like `inputs`, None if the script was refused unread."""
    files: Mapping[str, bytes | str] | None = None
    stdin: Source | None = None


class Observer:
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


ObserverFactory = Callable[[Subject], Observer]


def status_of(outcome: Result | BaseException) -> str:
    """A result's status; else `failed` if the host was at fault, or `cancelled`."""
    if isinstance(outcome, Result):
        return outcome.status
    return "failed" if isinstance(outcome, Exception) else "cancelled"


class Observers:
    """All that follow one run. However the `with` block is left, each hears of the end."""

    def __init__(self, factories: Iterable[ObserverFactory], subject: Subject) -> None:
        self.all: list[Observer] = []
        try:
            for factory in factories:
                self.all.append(factory(subject))
        except BaseException as error:
            self._end(error)
            raise

    def __enter__(self) -> Self:
        return self

    def set_result(self, result: Result) -> Result:
        self._result = result
        return result

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._end(self._result if error is None else error)

    def _end(self, outcome: Result | BaseException) -> None:
        with ExitStack() as stack:
            for observer in self.all:
                stack.callback(observer.run_ended, outcome)
