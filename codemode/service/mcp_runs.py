"""Runs that a client attends: progress, and approvals on either side of the 2026-07-28 revision.

From that revision on, a server cannot ask in mid-call. It answers the request with its questions, and the
client sends the request again with the replies. So a run is a task of its own, which requests attend in turn.
"""

import json
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.abc import TaskGroup
from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from codemode import Call, CallStarted, Event, Result
from codemode.tools.declarations import one_line

PARKED_FOR = 600.0
"""Seconds that a run waits for a client to come back with its user's replies."""
PARKED_IN_THE_WAY_FOR = 30.0
"""The same, once the session's next script is waiting: most likely the question was dismissed."""

_PROGRESS_PAUSE = 0.05
_HEARTBEAT = 5.0
_SHOWN_CHARACTERS = 4000
_FORM: dict[str, Any] = {
    "type": "object",
    "properties": {
        "repeat": {
            "type": "boolean",
            "title": "Allow this script's other calls to this tool",
            "default": False,
        }
    },
}

Context = ServerRequestContext[Any]
Start = Callable[..., Awaitable[Result]]
"""Runs a script, given `on_event=` and `approve=`."""


@dataclass(eq=False)
class _Question:
    call: Call
    key: str = field(default_factory=lambda: secrets.token_hex(8))
    answered: anyio.Event = field(default_factory=anyio.Event)
    approved: bool = False

    @property
    def message(self) -> str:
        lines = [f"A script wants to call {one_line(self.call.tool)}"]
        # Cut one by one, so that a long argument cannot push another out of sight.
        for name, value in self.call.arguments.items():
            shown = json.dumps(value, ensure_ascii=False, default=repr)
            if len(shown) > _SHOWN_CHARACTERS:
                shown = (
                    f"{shown[:_SHOWN_CHARACTERS]}... and {len(shown) - _SHOWN_CHARACTERS:,} more characters"
                )
            lines.append(one_line(f"{name}: {shown}"))
        return "\n".join(lines)


class _Run:
    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.scope = anyio.CancelScope()
        self.outcome: Result | Exception | None = None
        self.questions: list[_Question] = []
        self.news = anyio.Event()
        self.activity = ""
        self.reports = 0
        self.reported_at = anyio.current_time()
        self._allowed: set[str] = set()

    def on_event(self, event: Event) -> None:
        if isinstance(event, CallStarted):
            if not self.activity:
                self.news.set()
            self.activity = f"Calling {one_line(event.call.tool):.100}"

    def report_due(self) -> float:
        if not self.activity:
            return self.reported_at + _HEARTBEAT
        return self.reported_at + (_PROGRESS_PAUSE if self.reports else 0)

    async def approve(self, call: Call) -> bool:
        if call.tool in self._allowed:
            return True
        question = _Question(call)
        self.questions.append(question)
        self.news.set()
        try:
            await question.answered.wait()
        finally:
            if question in self.questions:
                self.questions.remove(question)
        return question.approved

    def answer(self, question: _Question, reply: object) -> None:
        if isinstance(reply, types.ElicitResult) and reply.action == "accept":
            question.approved = True
            if (reply.content or {}).get("repeat") is True:
                self._allowed.add(question.call.tool)
        question.answered.set()

    def open_questions(self) -> list[_Question]:
        for question in self.questions:
            if question.call.tool in self._allowed and not question.answered.is_set():
                question.approved = True
                question.answered.set()
        return [question for question in self.questions if not question.answered.is_set()]


class Runs:
    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._parked: dict[str, _Run] = {}

    async def start(
        self, context: Context, start: Start, owner: object
    ) -> Result | types.InputRequiredResult:
        """`owner` is the session that the run belongs to, if any."""
        for parked in self._parked.values():
            if owner is not None and parked.owner is owner:
                parked.scope.deadline = min(
                    parked.scope.deadline, anyio.current_time() + PARKED_IN_THE_WAY_FOR
                )
        run = _Run(owner)
        on_event = run.on_event if "progress_token" in (context.meta or {}) else None
        approve = run.approve if _can_ask(context) else None
        self._tasks.start_soon(self._perform, run, lambda: start(on_event=on_event, approve=approve))
        return await self._attend(context, run)

    async def resume(
        self, context: Context, params: types.CallToolRequestParams, owner: object
    ) -> Result | types.InputRequiredResult:
        run = self._parked.get(params.request_state or "")
        if run is None or run.owner is not owner:
            raise MCPError(
                types.INVALID_PARAMS,
                "This script is no longer waiting, so the reply had no effect. Its earlier calls stand.",
            )
        del self._parked[params.request_state or ""]
        run.scope.deadline = float("inf")
        replies = params.input_responses or {}
        for question in run.open_questions():
            if question.key in replies:
                run.answer(question, replies[question.key])
        return await self._attend(context, run)

    async def _perform(self, run: _Run, start: Callable[[], Awaitable[Result]]) -> None:
        with run.scope:
            try:
                run.outcome = await start()
            except Exception as error:
                run.outcome = error
            run.news.set()
            # A run may end while it is parked, and its client should still get the result.
            if run in self._parked.values():
                await anyio.sleep_forever()
        self._parked = {state: parked for state, parked in self._parked.items() if parked is not run}

    async def _attend(self, context: Context, run: _Run) -> Result | types.InputRequiredResult:
        parked = None
        try:
            while run.outcome is None:
                if not (questions := run.open_questions()):
                    await self._await_news(context, run)
                elif context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    return (parked := self._park(run, questions))
                else:
                    run.answer(questions[0], await _ask(context, questions[0]))
        finally:
            if parked is None:
                run.scope.cancel()
        if isinstance(run.outcome, Exception):
            raise run.outcome
        return run.outcome

    async def _await_news(self, context: Context, run: _Run) -> None:
        # Regular reports also keep the client from timing a long run out.
        with anyio.CancelScope(deadline=run.report_due()):
            await run.news.wait()
        run.news = anyio.Event()
        if run.outcome is None and anyio.current_time() >= run.report_due():
            message, run.activity = run.activity or "Running", ""
            run.reports += 1
            run.reported_at = anyio.current_time()
            await context.session.report_progress(run.reports, message=message)

    def _park(self, run: _Run, questions: list[_Question]) -> types.InputRequiredResult:
        state = secrets.token_urlsafe(32)  # unguessable and good for one request, so it needs no seal
        self._parked[state] = run
        run.scope.deadline = anyio.current_time() + PARKED_FOR
        requests: types.InputRequests = {
            question.key: types.ElicitRequest(
                params=types.ElicitRequestFormParams(message=question.message, requested_schema=_FORM)
            )
            for question in questions
        }
        return types.InputRequiredResult(input_requests=requests, request_state=state)


def _can_ask(context: Context) -> bool:
    forms = types.ElicitationCapability(form=types.FormElicitationCapability())
    return context.session.check_client_capability(types.ClientCapabilities(elicitation=forms))


async def _ask(context: Context, question: _Question) -> types.ElicitResult | None:
    try:
        return await context.session.elicit_form(question.message, _FORM, context.request_id)
    except (MCPError, ValueError):  # no reply, or a malformed one, is a refusal
        return None
