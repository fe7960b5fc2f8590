"""Runs a model's scripts over a framework's tools. Each adapter adds what its framework does its own way."""

from collections.abc import Awaitable, Callable, Collection, Generator, Hashable, Iterable, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from codemode.facade import CodeMode
from codemode.integrations.conversations import Conversation, Conversations, Ledgers
from codemode.integrations.specs import Spec
from codemode.model_tool.history import HOW_TO_RESUME, UNKNOWN_RESUME_ID
from codemode.runner import Runner
from codemode.runtime.calls.calls import resumed_call
from codemode.runtime.engine import RunOptions
from codemode.runtime.files.content import Content
from codemode.runtime.result import Call, CallProgress, CallStarted, Event, Failure, Output, Result
from codemode.runtime.session_state import SessionLost, SessionPaused
from codemode.tools.arguments import Arguments
from codemode.tools.gate import Pause

Files = Mapping[str, Content]
_ADVICE = (
    "A script may be paused until a person approves a call. If they reject it, the script ends there. The "
    "calls before it were made: do not repeat them."
)
_OCCUPIED = "Another script of this session is waiting for a person. Send this one again when that has ended."
_FRESH = "This script began a new session, so it had none of the variables or files of earlier ones."
_RESET = "The session has been reset, so its variables and files are gone."


class Rejected(Exception):
    """A person has said no to a call, which ends its script. The message is for the model."""


@dataclass
class Turn:
    """One script from the model, on its way to its end or to its next pause."""

    script: str
    specs: Sequence[Spec]
    resume_id: str | None = None
    ledger: str | None = None
    """From its last pause, if it has had one."""
    approved: Collection[str] = ()
    """The pause ids of the calls that a person has answered since."""
    conversation: Hashable = None
    step: Hashable = None
    """The same for all the scripts of one reply of the model."""
    files: Files | None = None
    report: Callable[[dict[str, Any]], object] | None = None
    stop: Exception | None = None
    """What has ended the script. No further call is made."""

    @property
    def answered_call(self) -> str | None:
        """Inside a call: its pause id, if it is the very call that a person has answered."""
        call = resumed_call()
        return call.pause_id if call and call.pause_id in self.approved else None

    def approve(self, call: Call) -> bool:
        """Brings the person's answer to a call for which the CodeMode's own approver has paused."""
        if call.pause_id and call.pause_id not in self.approved:
            raise Pause
        return True


class Scripts:
    """A call that raises one of `stops` ends its script, whatever that catches, and `run` raises it again.

    A call that raises `Pause` waits, and the result is `paused`.
    """

    def __init__(self, mode: CodeMode, sessions: bool, stops: tuple[type[Exception], ...]) -> None:
        if mode.catalogue.everything:
            raise ValueError(
                "give the tools to the framework, not to this CodeMode, or it could not guard them"
            )
        self._has_sessions = sessions
        self._mode = mode
        self._stops: tuple[type[Exception], ...] = (Rejected, *stops)
        self._conversations, self._ledgers = Conversations(mode), Ledgers()
        in_session = mode.session().tool()
        self._tool = in_session if sessions else mode.tool()
        self.input_schema = in_session.input_schema

    def describe(self, specs: Iterable[Spec]) -> str:
        return f"{self._tool.description_with(spec.tool(lambda *_: None) for spec in specs)}\n\n{_ADVICE}"

    async def run(self, turn: Turn, call: Callable[[str, Arguments], Awaitable[Any]]) -> Result:
        async def handle(name: str, arguments: Arguments) -> Any:
            with self._stopping(turn):
                return await call(name, arguments)

        if isinstance(begun := self._begin(turn), Result):
            return begun
        try:
            try:
                result = await self._runner(begun).run(turn.script, **self._options(turn, begun, handle))
            except SessionLost:
                assert begun
                begun.reset()
                result = await begun.session.run(turn.script, **self._options(turn, begun, handle))
        except SessionPaused:
            return self._occupied(turn)
        return self._finish(turn, begun, result)

    def run_sync(self, turn: Turn, call: Callable[[str, Arguments], Any]) -> Result:
        def handle(name: str, arguments: Arguments) -> Any:
            with self._stopping(turn):
                return call(name, arguments)

        if isinstance(begun := self._begin(turn), Result):
            return begun
        try:
            try:
                result = self._runner(begun).run_sync(turn.script, **self._options(turn, begun, handle))
            except SessionLost:
                assert begun
                begun.reset()
                result = begun.session.run_sync(turn.script, **self._options(turn, begun, handle))
        except SessionPaused:
            return self._occupied(turn)
        return self._finish(turn, begun, result)

    def refusal(self, problem: str) -> Result:
        failure = Failure("InvalidInput", f"{problem} Nothing was run.")
        return Result("error", self._mode.isolation, error=failure)

    @contextmanager
    def _stopping(self, turn: Turn) -> Generator[None]:
        """A pause is the one way to end a script that it cannot catch."""
        if turn.stop and not turn.answered_call:
            raise Pause
        try:
            yield
        except self._stops as stop:
            turn.stop = turn.stop or stop
            raise Pause(stop) from None

    def _begin(self, turn: Turn) -> Conversation | Result | None:
        if turn.resume_id and not turn.ledger:
            turn.ledger = self._ledgers.take(turn.resume_id)
            if not turn.ledger:
                return self.refusal(UNKNOWN_RESUME_ID.format(turn.resume_id))
        if not self._has_sessions:
            return None
        conversation = self._conversations[turn.conversation]
        if conversation.step != turn.step and conversation.session.paused:
            conversation.reset()  # The model has gone on, so that script was rejected or dropped.
        conversation.step = turn.step
        return conversation

    def _runner(self, conversation: Conversation | None) -> Runner:
        return conversation.session if conversation else self._mode

    def _options(
        self, turn: Turn, conversation: Conversation | None, handle: Callable[[str, Arguments], Any]
    ) -> RunOptions:
        report, files = turn.report, turn.files or {}
        return RunOptions(
            tools=[spec.tool(handle) for spec in turn.specs],
            resume=turn.ledger,
            approve=turn.approve if turn.approved and self._mode.gate.approvers else None,
            files=(conversation.lacking(files) if conversation else files) or None,
            on_event=(lambda event: report(_as_data(event))) if report else None,
        )

    def _occupied(self, turn: Turn) -> Result:
        if turn.resume_id and turn.ledger:
            self._ledgers.keep(turn.ledger, turn.resume_id)
        return self.refusal(_OCCUPIED)

    def _finish(self, turn: Turn, conversation: Conversation | None, result: Result) -> Result:
        if turn.ledger and not turn.resume_id:  # The model sent it once, and need not hear of a second run.
            for call in result.calls:
                call.status = "ok" if call.status == "replayed" else call.status
        if isinstance(turn.stop, Rejected):
            result = _ended_by(turn.stop, result)
        if conversation:
            conversation.files |= turn.files or {}
            was_new, conversation.is_new = conversation.is_new, False
            if conversation.session.is_lost or (turn.stop and conversation.session.paused):
                conversation.reset()
                result.notes.append(_RESET)
            elif was_new and result.error:
                result.notes.append(_FRESH)
        if turn.stop and not isinstance(turn.stop, Rejected):
            raise turn.stop
        if result.error and any(c.took_effect or c.status == "unknown" for c in result.record.entries):
            result.notes.append(HOW_TO_RESUME.format(self._ledgers.keep(result.ledger)))
        return result


def _ended_by(rejection: Rejected, result: Result) -> Result:
    """A failed result in place of a paused one, so that no call is said to be waiting."""
    for call in result.calls:
        if call.status == "pending":
            call.status, call.error = "error", "it was never started"
            if call.pause and any(isinstance(cause, Rejected) for cause in call.pause.args):
                call.status, call.error, call.was_dropped = "denied", str(call.pause), False
    failure = Failure("PermissionError", f"A person rejected a call, so the script has ended. {rejection}")
    return replace(result, status="error", error=failure, pending=[], notes=[*result.notes])


def _as_data(event: Event) -> dict[str, Any]:
    if isinstance(event, Output):
        return {"type": event.type, "stream": event.stream, "text": event.text}
    assert not isinstance(event, CallProgress)  # Only a CodeMode's own MCP servers report it.
    call = event.call.to_dict()
    if isinstance(event, CallStarted):
        call = {key: call[key] for key in ("id", "tool", "arguments")}
    return {"type": event.type, "call": call}
