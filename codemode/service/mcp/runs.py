"""Takes a script through its pauses, on either side of the 2026-07-28 revision.

From that revision on, a server cannot ask in mid-call. It answers the request with its questions and the
sealed ledger, and the client sends the request again with that and the replies.
"""

import hashlib
import json
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
from mcp import types
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from codemode import BadLedger, Refused, Result
from codemode.service.mcp.approvals import Approvals, request_for
from codemode.service.mcp.reports import Context, Reports
from codemode.service.pausing import Key, Seal
from codemode.tools.gate import Gate

MAX_ROUNDS = 10
"""The official clients give up on a request that asks more often, and their model then learns nothing."""
_MOST_PUT_OFF = 256

Start = Callable[..., Awaitable[Result]]
"""Runs a script, given `on_event=`, `approve=` and `resume=`."""
Outcome = Result | types.InputRequiredResult


class Progress(msgspec.Struct):
    """How far a script has come. The client carries it between requests, sealed."""

    request: str = ""
    """The digest of the request that it belongs to."""
    session: str | None = None
    ledger: str | None = None
    rounds: int = 0
    asked: dict[str, str] = {}
    allowed: set[str] = set()
    heard: dict[str, int] = {}
    """How many characters of each stream the client has been sent."""


class Runs:
    """Puts the calls that `gate` asks about to the client. `key` seals what the client carries meanwhile."""

    def __init__(self, gate: Gate, key: Key) -> None:
        self.seal = Seal(key, Progress, "mcp")
        self._gate = gate
        self._put_off: dict[str, Progress] = {}

    async def progress_of(self, params: types.CallToolRequestParams) -> Progress:
        """Raises BadLedger for a state that is not ours, or not this request's."""
        if params.request_state is None:
            resume_id = (params.arguments or {}).get("resume")
            put_off = self._put_off.pop(resume_id, None) if isinstance(resume_id, str) else None
            return put_off or Progress()
        progress = await self.seal.open(params.request_state)
        if progress.request != _digest(params):
            raise BadLedger("this state belongs to a request with other arguments. Nothing was run")
        return progress

    async def attend(
        self,
        context: Context,
        params: types.CallToolRequestParams,
        start: Start,
        progress: Progress,
        logged: set[str],
    ) -> Outcome:
        """`logged` names the streams to pass on. A Result that is paused is one that cannot go on now."""
        approvals = Approvals(self._gate, context, progress.allowed)
        approvals.take(params.input_responses or {}, progress.asked)
        reports = Reports(context, logged, progress.heard)
        while True:
            if is_resuming := progress.ledger is not None:
                approvals.begin_asking()
            approve = approvals.approve if is_resuming or approvals.can_ask else None
            result = await reports.follow(start, approve=approve, resume=progress.ledger)
            if not result.pending:
                return result
            waiting = {str(call.pause_id): call for call in result.pending}
            if (
                waiting.keys() <= approvals.given.keys()
            ):  # A hook or a tool has paused in spite of the answer.
                return result
            progress.ledger = result.ledger
            approvals.begin_asking()
            requests: types.InputRequests = {}
            for id, call in waiting.items():
                approvals.given[id] = False  # unless the user can be asked
                with suppress(Refused):
                    if approvals.can_ask:
                        requests[id] = request_for(call)
                        del approvals.given[id]
            if requests and context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                progress.asked = {id: waiting[id].tool for id in requests}
                return await self._hand_over(params, progress, requests, result)
            for id in requests:
                await approvals.ask(id, waiting[id])

    async def _hand_over(
        self,
        params: types.CallToolRequestParams,
        progress: Progress,
        requests: types.InputRequests,
        paused: Result,
    ) -> Outcome:
        if progress.rounds < MAX_ROUNDS:
            progress.rounds, progress.request = progress.rounds + 1, _digest(params)
            state = await self.seal.close(lambda: progress)
            return types.InputRequiredResult(input_requests=requests, request_state=state)
        progress.rounds, progress.asked = 0, {}  # The model must not be able to answer for the user.
        self._put_off[resume_id := f"p{secrets.token_hex(12)}"] = progress
        if len(self._put_off) > _MOST_PUT_OFF:
            del self._put_off[next(iter(self._put_off))]
        paused.notes.append(
            f"One request can ask the user only {MAX_ROUNDS} times. To go on with no call repeated, send the "
            f'very same script with "resume": "{resume_id}".'
        )
        return paused

    def is_put_off(self, progress: Progress) -> bool:
        return any(progress is one for one in self._put_off.values())


def _digest(params: types.CallToolRequestParams) -> str:
    return hashlib.sha256(json.dumps([params.name, params.arguments], sort_keys=True).encode()).hexdigest()
