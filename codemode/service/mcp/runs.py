"""Runs that a client attends, on either side of the 2026-07-28 revision.

From that revision on, a server cannot ask in mid-call. It answers the request with its questions, and the
client sends the request again with the replies. So a run is a task of its own, which requests attend in turn.
"""

import secrets
from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import TaskGroup
from mcp import MCPError, types
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from codemode import Result
from codemode.service.mcp.approvals import Approvals, Question, can_ask
from codemode.service.mcp.reports import Context, Reports

PARKED_FOR = 600.0
"""Seconds that a run waits for a client to come back with its user's replies."""
PARKED_IN_THE_WAY_FOR = 30.0
"""The same, once the session's next script is waiting: most likely the question was dismissed."""

Start = Callable[..., Awaitable[Result]]
"""Runs a script, given `on_event=` and `approve=`."""
Outcome = Result | types.InputRequiredResult


class _Run:
    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.scope = anyio.CancelScope()
        self.outcome: Result | Exception | None = None
        self.approvals, self.reports = Approvals(self.wake), Reports(self.wake)
        self._news = anyio.Event()

    def wake(self) -> None:
        self._news.set()

    async def await_news(self) -> None:
        with anyio.CancelScope(deadline=self.reports.progress_due):
            await self._news.wait()
        self._news = anyio.Event()


class Runs:
    def __init__(self, tasks: TaskGroup, asks_client: bool) -> None:
        self._tasks, self._asks_client = tasks, asks_client
        self._parked: dict[str, _Run] = {}

    async def start(self, context: Context, start: Start, owner: object, logged: set[str]) -> Outcome:
        """`owner` is the session that the run belongs to, if any. `logged` names the streams to pass on."""
        for parked in self._parked.values():
            if owner is not None and parked.owner is owner:
                parked.scope.deadline = min(
                    parked.scope.deadline, anyio.current_time() + PARKED_IN_THE_WAY_FOR
                )
        run = _Run(owner)
        on_event = run.reports.on_event if logged or "progress_token" in (context.meta or {}) else None
        approve = run.approvals.approve if self._asks_client and can_ask(context) else None
        self._tasks.start_soon(self._perform, run, lambda: start(on_event=on_event, approve=approve))
        return await self._attend(context, run, logged)

    async def resume(
        self, context: Context, params: types.CallToolRequestParams, owner: object, logged: set[str]
    ) -> Outcome:
        run = self._parked.get(params.request_state or "")
        if run is None or run.owner is not owner:
            raise MCPError(
                types.INVALID_PARAMS,
                "This script is no longer waiting, so the reply had no effect. Its earlier calls stand.",
            )
        del self._parked[params.request_state or ""]
        run.scope.deadline = float("inf")
        replies = params.input_responses or {}
        for question in run.approvals.open_questions():
            if question.key in replies:
                run.approvals.answer(question, replies[question.key])
        return await self._attend(context, run, logged)

    async def _perform(self, run: _Run, start: Callable[[], Awaitable[Result]]) -> None:
        with run.scope:
            try:
                run.outcome = await start()
            except Exception as error:
                run.outcome = error
            run.wake()
            # A run may end while it is parked, and its client should still get the result.
            if run in self._parked.values():
                await anyio.sleep_forever()
        self._parked = {state: parked for state, parked in self._parked.items() if parked is not run}

    async def _attend(self, context: Context, run: _Run, logged: set[str]) -> Outcome:
        parked = None
        try:
            while run.outcome is None:
                if not (questions := run.approvals.open_questions()):
                    await run.reports.send_progress(context)
                    await run.await_news()
                    await run.reports.send_output(context, logged)
                elif context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    return (parked := self._park(run, questions))
                else:
                    run.approvals.answer(questions[0], await questions[0].ask(context))
        finally:
            if parked is None:
                run.scope.cancel()
        await run.reports.send_output(context, logged)
        if isinstance(run.outcome, Exception):
            raise run.outcome
        return run.outcome

    def _park(self, run: _Run, questions: list[Question]) -> types.InputRequiredResult:
        state = secrets.token_urlsafe(32)  # unguessable and good for one request, so it needs no seal
        self._parked[state] = run
        run.scope.deadline = anyio.current_time() + PARKED_FOR
        requests: types.InputRequests = {question.key: question.as_request() for question in questions}
        return types.InputRequiredResult(input_requests=requests, request_state=state)
