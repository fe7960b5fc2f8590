"""Pausing over HTTP. The client keeps the sealed ledger, so any replica can go on from it."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

import msgspec
from starlette.exceptions import HTTPException

from codemode import BadLedger, Result, SessionPaused
from codemode.service.http.messages import Order
from codemode.service.pausing import AlreadyResumed, Answers, Seal
from codemode.tools.gate import Gate

Outcome = tuple[Result, dict[str, str]]
"""A result, and the members that its reply has besides."""


class _Sealed(msgspec.Struct):
    ledger: str
    pause_ids: set[str]
    pause: bool


class Resuming:
    def __init__(self, gate: Gate, key: str) -> None:
        self._gate, self._seal = gate, Seal(key, _Sealed, "http")

    async def perform(self, order: Order, run: Callable[..., Awaitable[Result]]) -> Outcome:
        """`run` takes `resume` and `approve`."""
        try:
            earlier = None if order.resume is None else await self._seal.open(order.resume)
            pause = order.pause or bool(earlier and earlier.pause)
            options = self._options(order, earlier, pause)
            with nullcontext() if order.resume is None else self._seal.spending(order.resume):
                result = await run(**options)
        except (AlreadyResumed, SessionPaused) as error:
            raise HTTPException(409, f"{error!s:.1000}") from None
        except BadLedger as error:
            raise HTTPException(400, f"{error!s:.1000}") from None
        if not (pause or earlier or result.pending):
            return result, {}
        sealed = await self._seal.close(lambda: _Sealed(result.ledger, result.record.pause_ids, pause))
        return result, {"ledger": sealed}

    def _options(self, order: Order, earlier: _Sealed | None, pause: bool) -> dict[str, Any]:
        options: dict[str, Any] = {"resume": earlier.ledger} if earlier else {}
        if self._gate.approvers:
            if pause or order.answers:
                raise HTTPException(
                    403, "this server has an approver of its own, so send neither `pause` nor `answers`"
                )
        elif pause or (earlier and earlier.pause_ids):
            options["approve"] = Answers(self._gate, order.answers, True, pause).approve
        for id in order.answers.keys() - (earlier.pause_ids if earlier else set()):
            raise HTTPException(
                400, f"no call waits with the pause_id {id!r:.50}; send its result's `ledger` as `resume`"
            )
        return options
