"""`run` and `run_sync`, which a `CodeMode` and its sessions share."""

import keyword
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from codemode.runtime import awaited, blocking
from codemode.runtime.limits import MAX_MESSAGE_TO_WORKER, MAX_SCRIPT_BYTES, Limits
from codemode.runtime.request import Request
from codemode.runtime.result import Call, Event, Failure, Result
from codemode.runtime.script import apply_options, clean, is_too_long
from codemode.runtime.seat import Seat
from codemode.runtime.witnesses import NOBODY, Subject, Witnesses, tracing
from codemode.runtime.workers.pool import Pool
from codemode.runtime.workers.preloads import FULL, Modules, tier_for
from codemode.tools import encoding
from codemode.tools.tool import ToolLike

if TYPE_CHECKING:
    from codemode.facade import CodeMode


class Finished:
    """What `close` and `reset` return. Their work is done, so awaiting it is allowed but not needed."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class Runner(ABC):
    _seat: Seat | None = None

    @property
    @abstractmethod
    def _mode(self) -> "CodeMode": ...

    @abstractmethod
    def close(self) -> Finished: ...

    async def run(
        self,
        script: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        tools: Iterable[ToolLike] = (),
        limits: Limits | None = None,
        resume: Result | None = None,
        on_event: Callable[[Event], object] | None = None,
        approve: Callable[[Call], Any] | None = None,
    ) -> Result:
        """Runs `script`. Whatever it does wrong is in the Result; cancelling this kills it.

        Each of `inputs` becomes a global. `tools` are added, and `limits` replace the usual ones, for this
        run. With `resume`, calls that an earlier run made are answered from its record. `approve` is
        asked about this run's `ask` patterns, if the CodeMode has no approver of its own.
        """
        tier = self._tier_for(script)
        pool = self._mode._opened() or await self._mode._open_async(tier)
        request = self._prepare(pool, tier, script, inputs, tools, limits, resume, on_event, approve)
        with self._witnesses(script, request, pool) as witnesses:
            if isinstance(request, Result):
                return witnesses.saw(request)
            if not self._seat:
                return witnesses.saw(await awaited.drive(request, pool))
            async with self._seat.turnstile:
                return witnesses.saw(await awaited.drive(request, pool))

    def run_sync(
        self,
        script: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        tools: Iterable[ToolLike] = (),
        limits: Limits | None = None,
        resume: Result | None = None,
        on_event: Callable[[Event], object] | None = None,
        approve: Callable[[Call], Any] | None = None,
    ) -> Result:
        """Like `run`, but blocks. Async tools run on an event loop of our own."""
        tier = self._tier_for(script)
        pool = self._mode._opened() or self._mode._open(tier)
        request = self._prepare(pool, tier, script, inputs, tools, limits, resume, on_event, approve)
        with self._witnesses(script, request, pool) as witnesses:
            if isinstance(request, Result):
                return witnesses.saw(request)
            if not self._seat:
                return witnesses.saw(blocking.drive(request, pool))
            return witnesses.saw(self._seat.turnstile.hold(blocking.drive, request, pool))

    def _tier_for(self, script: str) -> Modules:
        if not isinstance(script, str):
            raise TypeError(f"a script is a str, not {type(script).__name__}; read or decode it first")
        # Nobody knows what a session's later scripts will import.
        return FULL if self._seat else tier_for(script[:MAX_SCRIPT_BYTES])

    def _witnesses(self, script: str, request: Request | Result, pool: Pool) -> Witnesses:
        summonses = [tracing.Spans, *self._mode.witnesses] if tracing.is_on() else self._mode.witnesses
        if not summonses:
            return NOBODY
        accepted = request if isinstance(request, Request) else None
        subject = Subject(script, pool.language, pool.policy, pool.isolation, self._seat, accepted)
        return Witnesses(summonses, subject)

    def _prepare(
        self,
        pool: Pool,
        tier: Modules,
        script: str,
        inputs: Mapping[str, Any] | None,
        tools: Iterable[ToolLike],
        limits: Limits | None,
        resume: Result | None,
        on_event: Callable[[Event], object] | None,
        approve: Callable[[Call], Any] | None,
    ) -> Request | Result:
        """The request, or the result of a script that is refused unread."""
        if not self._seat:
            tier = pool.stand_in(tier)
            pool.expect(tier)
        mode = self._mode
        limits = mode.limits if limits is None else limits
        if not isinstance(limits, Limits):
            raise TypeError(f"limits must be a Limits, not {type(limits).__name__}")
        if resume is not None and not isinstance(resume, Result):
            raise TypeError(f"resume takes the Result of an earlier run, not {type(resume).__name__}")
        encoded = _encode_inputs(inputs, doubles_only=mode.language != "python") if inputs else b"{}"
        catalogue = mode._inventory.catalogue_with(tools) if tools else mode.catalogue

        if is_too_long(script):
            failure = Failure("LimitExceeded", "A script is at most 1 MiB. Pass large data in as inputs.")
            return self._refusal(Result("limit", pool.isolation, error=failure, limit="script"), resume)
        script = clean(script)
        try:
            limits = apply_options(script, limits)
        except ValueError as error:
            return self._refusal(
                Result("error", pool.isolation, error=Failure("ValueError", str(error), 1)), resume
            )
        gate = mode.gate.asking(approve) if approve else mode.gate
        return Request(script, encoded, catalogue, gate, limits, resume, on_event, self._seat, tier)

    @staticmethod
    def _refusal(result: Result, resume: Result | None) -> Result:
        if resume:  # so that resuming this result still repeats nothing
            result.unused_calls = (*resume.calls, *resume.unused_calls)
        return result

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aexit__(self, *_: object) -> None:
        self.close()


def _encode_inputs(inputs: Mapping[str, Any], doubles_only: bool) -> bytes:
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must map variable names to values, not be a {type(inputs).__name__}")
    for name in inputs:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name) or name[:2] == "__":
            raise ValueError(f"each input becomes a variable, so it cannot be named {name!r}")
    try:
        encoded = encoding.encode(dict(inputs), doubles_only=doubles_only)
    except (TypeError, ValueError) as error:
        raise type(error)(f"inputs: {error}") from None
    if len(encoded) > MAX_MESSAGE_TO_WORKER:
        raise ValueError("inputs are at most 256 MiB; let a tool hand the data over in parts")
    return encoded
