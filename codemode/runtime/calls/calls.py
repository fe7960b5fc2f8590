"""The life of one tool call: check the arguments, pass the gate, run the tool, record it, reply."""

import copy
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any, Literal

from codemode.runtime.calls import sizes
from codemode.runtime.calls.checkpoints import Checkpoints
from codemode.runtime.calls.replay import Replay
from codemode.runtime.calls.replies import Replies, Reply, encode_error, message_of
from codemode.runtime.calls.scheduler import CANCELLED, WAIT, Job, Step, reserve, run_hook, same
from codemode.runtime.concurrency.tasks import Outcome
from codemode.runtime.request import Request
from codemode.runtime.result import (
    NEVER_STARTED,
    Call,
    CallEnded,
    CallProgress,
    CallStarted,
    CallStatus,
    Event,
    Pauser,
    Result,
)
from codemode.runtime.result.ledger import Ledger, digest
from codemode.runtime.workers.protocol import ABSENT, ProtocolError, ToolCall, unpack
from codemode.tools import encoding, progress
from codemode.tools.arguments import Arguments
from codemode.tools.gate import Pause, Refused
from codemode.tools.outcomes import may_have_acted
from codemode.tools.tool import OutcomeUnknown, Place, Tool

_ENTRY_BYTES = 32
_BRIEF_BYTES = 2000
_MOST_EVENTS = 1000
_ERROR_CHARACTERS = 1000
_current: ContextVar[tuple[str, Call] | None] = ContextVar("call", default=None)
"""Inside a tool: the id of its run, and its call."""
Steps = Generator[Step, Outcome, Any]
"""It yields each piece of the user's code for the scheduler to run, and is sent the outcome."""


def resumed_call() -> Call | None:
    """For a tool that raises `Pause`: its call, if that is the very one it paused before, and else None."""
    current = _current.get()
    return current[1] if current and current[1].paused_by == "tool" else None


def call_key() -> str:
    """For a tool: an idempotency key for the call that it is serving.

    Runs that resume the same ledger and make the same call get the same key, and no other call has it. So a
    tool can refuse to act twice, even if a ledger is resumed twice. Raises RuntimeError outside a tool.
    """
    if not (current := _current.get()):
        raise RuntimeError(
            "call_key() works only in a tool that a script has called, on its own thread or task"
        )
    run_id, call = current
    arguments = encoding.canonical(call.encoded_arguments)
    return digest(call.pause_id or f"{run_id} {call.id} {call.tool} {arguments}")[:32]


class _Paused(Exception):
    def __init__(self, by: Pauser, pause: Pause) -> None:
        self.by, self.pause = by, pause


class _Cancelled(Exception):
    """The script gave up on the call before a hook or an approver was asked."""


class Calls:
    """Keeps the ledger of one run's calls."""

    def __init__(
        self,
        request: Request,
        language: str,
        replies: Replies,
        events: deque[Event] | None,
        wake: Callable[[Call], None],
    ) -> None:
        self.ledger: list[Call] = []
        self.pending: dict[Call, None] = {}
        self.paused_at = 0.0
        """When the latest of the pending calls began to wait."""
        self._script, self._language, self._limits = request.script, language, request.limits
        self._replies, self._wake = replies, wake
        self._argument_bytes = self._result_bytes = 0
        self._unread: dict[Call, ToolCall] = {}
        self._under_way: dict[Call, None] = {}
        self._rewritten: dict[Call, Call] = {}
        self._clock, self.replay = count(1), None
        earlier = request.resume
        self.run_id = digest(earlier.run)[:32] if earlier and earlier.run else os.urandom(16).hex()
        """It follows from the ledger that is resumed, so that all who resume that get the same one."""
        if earlier:
            self._clock = count(1 + max((max(c.began, c.ended, c.turn) for c in earlier.entries), default=0))
            self.replay = Replay(earlier, request.script, request.catalogue, self._clock, wake)
        self.serve(request, events)

    def serve(self, request: Request, events: deque[Event] | None) -> None:
        """Takes the tools, gate and listeners of the caller, which changes when a paused session goes on."""
        self._catalogue, self._gate = request.catalogue, request.gate
        self._events, self._observers = events, request.observers
        store = request.checkpoint
        self._checkpoints = Checkpoints(store, self._so_far, self._wake) if store else None
        for call in self.pending:
            call.status, call.error, call.pause = "error", NEVER_STARTED, None
            self._wake(call)
        self.pending.clear()

    def _so_far(self) -> Ledger:
        carried = self.replay.unused if self.replay else ()
        return Ledger(self._language, digest(self._script), True, self.ledger, carried, self.run_id)

    def admit(self, message: ToolCall) -> Job | Literal["tool_calls", "ledger"]:
        """Enters a call in the ledger, or names the limit that this would pass."""
        limits, size = self._limits, len(message.kwargs) + len(message.args)
        self._argument_bytes += size + len(message.tool) + _ENTRY_BYTES
        if limits.tool_calls is not None and len(self.ledger) >= limits.tool_calls:
            return "tool_calls"
        if limits.ledger is not None and self._argument_bytes > limits.ledger:
            return "ledger"
        tool = self._catalogue.get(message.tool)
        call = Call(len(self.ledger) + 1, tool.name if tool else message.tool, b"{}")
        self.ledger.append(call)
        self._unread[call] = message
        values = sizes.most_values(message) if size > _BRIEF_BYTES else 0
        return Job(message.id, call, self._perform(message, call, values), values)

    def _perform(self, message: ToolCall, call: Call, most_values: int) -> Steps:
        del self._unread[call]
        excess = sizes.excess_of(message, most_values) if most_values else None
        encoded = b"{}" if excess else bytes(message.kwargs)
        message.kwargs = ABSENT  # One copy of what may be 16 MiB is enough.
        arguments = unpack(encoded, dict)
        positional = unpack(bytes(message.args), list) if message.args and not excess else None
        call.encoded_arguments = encoded
        while True:
            try:
                return (yield from self._attempt(message, call, arguments, positional, excess))
            except _Paused as paused:
                yield from self._pause(call, paused.by, paused.pause)
            arguments, positional = call.arguments, None  # Only a session's run comes this far.

    def _attempt(
        self, message: ToolCall, call: Call, arguments: Arguments, positional: Any, excess: str | None
    ) -> Steps:
        for observer in self._observers:
            observer.call_asked(call)
        if self._events is not None:
            self._under_way[call] = None
            self._events.append(CallStarted(call))
        gate, number, checkpoints = self._gate, message.id, self._checkpoints
        try:
            tool = self._catalogue.get(message.tool) or self._catalogue.find(message.tool)
            if gate.deny and self._catalogue.hides(tool):
                raise Refused(f"the host does not allow calls to {tool.name}")
            if excess:
                raise tool.parameters.refusal(f"got {excess} in one call; send less, or send it in parts")
            if positional:
                arguments = tool.parameters.bind(positional, arguments)
                call.encoded_arguments = encoding.encode(arguments)
            checked = tool.parameters.check(arguments)
            if not call.began:
                call.began = next(self._clock)
                if self.replay and (earlier := (yield from self.replay.answer(tool, call))):
                    return self._repeat_answer(number, call, earlier)
                call.is_new = True
            if gate.has_hooks or call.pause_id:
                checked = yield from self._pass_gate(tool, call, checked)
        except _Paused:
            raise
        except _Cancelled:
            return (yield from self._fail(number, call, CANCELLED, "error"))
        except Exception as error:
            return (
                yield from self._fail(
                    number, call, error, "denied" if isinstance(error, Refused) else "error"
                )
            )

        handler = tool.handler
        if tool.reports_progress and self._events is not None:
            handler = progress.reporting(handler, partial(self._report_progress, call, self._replies.waker()))
        for observer in self._observers:
            handler = observer.call_allowed(call, handler, gate.asks(tool) or call.paused_by == "approver")
        if must_save := checkpoints and not tool.read_only:
            assert checkpoints
            yield reserve(tool.place)  # Else a crash would leave in doubt all the calls that only queued.
            yield from checkpoints.save(call, is_starting=True)
        current, replies = (self.run_id, call), self._replies
        # A hook must see the result itself, and a record that cannot be written must stop the next tool.
        encode = None if gate.after or self._observers else replies.encode_if_small
        result, failure = yield Step(
            "tool", tool.place, _serving, (current, handler, checked), tool.function, encode
        )
        if isinstance(result, Awaitable):  # A plain function may hand back a coroutine.
            result, failure = yield Step("tool", Place.LOOP, _serving, (current, same, result), tool.function)
        if failure is not None:
            if pause := _pause_in(failure):
                raise _Paused("tool", pause)
            call.allows_correction = isinstance(failure, OutcomeUnknown) and failure.allows_correction
            is_open = not tool.read_only and may_have_acted(failure)
            return (yield from self._fail(number, call, failure, "unknown" if is_open else "error"))
        call.took_effect = True
        try:
            if gate.after:
                rewritten = yield from _consult("hook", gate.after, call, result)
                result = result if rewritten is None else rewritten
            reply = replies.encode(result) if must_save else replies.send_value(number, result)
        except _Paused:
            late = Refused(
                f"{tool.name} completed, and it is too late for the host's `after` hook to pause it"
            )
            return (yield from self._fail(number, call, late, "denied"))
        except Refused as error:
            return (yield from self._fail(number, call, error, "denied"))
        except Exception as error:
            problem = TypeError(f"{tool.name} completed, but its result is of no use: {message_of(error)}")
            return (yield from self._fail(number, call, problem, "error"))
        self._succeed(call, reply, "ok")
        if checkpoints and must_save:
            yield from checkpoints.save(call)
            replies.send(number, reply)
        return None

    def _pass_gate(self, tool: Tool, call: Call, checked: Arguments) -> Steps:
        """Gives the arguments that the tool is to get."""
        gate, shown = self._gate, call
        if gate.before and (rewritten := (yield from _consult("hook", gate.before, call))) is not None:
            if not isinstance(rewritten, dict):
                raise Refused("the host's `before` hook gave neither None nor a dict of arguments")
            # The ledger keeps the script's own arguments: the model reads it, and a hook may add secrets.
            shown = self._rewritten[call] = _with_arguments(call, encoding.encode(rewritten))
            try:
                checked = tool.parameters.check(rewritten)
            except TypeError:
                raise Refused(
                    f"the host's `before` hook gave arguments that {tool.name} does not take"
                ) from None
        if call.paused_by in ("approver", "tool") and call.rewritten_digest != self._rewritten_digest(call):
            raise Refused(
                f"the host's `before` hook has changed the call to {tool.name} since it was paused, so no "
                "approval covers it"
            )
        answerer = gate.run_approver if call.pause_id else None
        if gate.asks(tool) or call.paused_by == "approver":
            if not gate.approvers and call.paused_by == "approver":
                raise _Paused("approver", Pause())
            if not gate.approvers:
                raise Refused(f"a call to {tool.name} needs approval, and there is nobody to ask")
            approvers = gate.approvers
        else:
            approvers = (answerer,) if answerer else ()
        for place, approve in enumerate(approvers, 1):
            try:
                if (yield from _consult("approver", approve, shown)) is not True:
                    raise Refused(f"the call to {tool.name} was not approved")
            except _Paused:
                # The run's own approver brings the answer for which the CodeMode's has paused.
                if not answerer or place == len(approvers):
                    raise
        return checked

    def _rewritten_digest(self, call: Call) -> str | None:
        rewritten = self._rewritten.get(call)
        return digest(encoding.canonical(rewritten.encoded_arguments)) if rewritten else None

    def _pause(self, call: Call, by: Pauser, pause: Pause) -> Steps:
        """The script gets no reply, so it has nothing to catch."""
        # An approver that has no answer yet to a tool's question asks no new one.
        if by != call.paused_by and (by, call.paused_by) != ("approver", "tool"):
            call.pause_id, call.paused_by = os.urandom(12).hex(), by
        call.status, call.error, call.was_dropped, call.pause = "pending", None, True, pause
        call.rewritten_digest, call.turn = self._rewritten_digest(call), next(self._clock)
        if self._checkpoints:
            yield from self._checkpoints.save(call)
        self.pending[call], self.paused_at = None, time.monotonic()
        self._report_end(call)
        yield WAIT
        self._rewritten.pop(call, None)

    def _repeat_answer(self, number: int, call: Call, earlier: Call) -> None:
        call.took_effect, call.was_replayed, call.ended = earlier.took_effect, True, earlier.ended
        if earlier.encoded_result is not None:
            self._replies.send(number, reply := Reply(earlier.encoded_result, earlier.images))
            self._succeed(call, reply, "replayed")
        else:
            assert earlier.encoded_error
            call.error, call.encoded_error, call.was_dropped = earlier.error, earlier.encoded_error, False
            call.allows_correction = earlier.allows_correction
            self._result_bytes += len(earlier.encoded_error)
            self._replies.send_encoded_error(number, earlier.encoded_error)
            self._settle(call, earlier.status)

    def _has_room(self, encoded: bytes) -> bool:
        """If the ledger has, this takes it."""
        room = self._limits.ledger
        if has_room := room is None or self._argument_bytes + self._result_bytes + len(encoded) <= room:
            self._result_bytes += len(encoded)
        return has_room

    def _succeed(self, call: Call, reply: Reply, status: CallStatus) -> None:
        if self._has_room(encoded := reply.encoded):
            call.encoded_result = encoded if len(encoded) > 4096 else bytes(memoryview(encoded))  # unpadded
            call.images = reply.images
        call.error, call.was_dropped = None, False
        self._settle(call, status)

    def _fail(self, number: int, call: Call, error: BaseException, status: CallStatus) -> Steps:
        message = message_of(error)
        encoded = encode_error(error, message)
        call.error, call.was_dropped = message[:_ERROR_CHARACTERS], error is CANCELLED
        call.encoded_error = encoded if self._has_room(encoded) else encode_error(error, call.error)
        self._settle(call, status)
        if self._checkpoints and call.began:
            yield from self._checkpoints.save(call)
        self._replies.send_encoded_error(number, encoded)

    def _settle(self, call: Call, status: CallStatus) -> None:
        call.status, call.turn = status, next(self._clock)
        call.ended = call.ended or call.turn
        if self._rewritten:
            self._rewritten.pop(call, None)
        if self._checkpoints:
            self._checkpoints.note(call)
        if self._observers or self._events is not None:
            self._report_end(call)

    def _report_progress(self, call: Call, wake: Callable[[], None], *report: Any) -> None:
        """Runs on the tool's thread. A listener that has fallen behind misses some reports."""
        if self._events is not None and call in self._under_way and len(self._events) < _MOST_EVENTS:
            self._events.append(CallProgress(call, *report))
            wake()

    def _report_end(self, call: Call) -> None:
        for observer in self._observers:
            observer.call_ended(call)
        if self._events is not None:
            del self._under_way[call]
            self._events.append(CallEnded(call))

    def close(self) -> None:
        self._observers = ()  # One may raise, and they are about to hear that the run has ended.
        for call in list(self._under_way):
            self._report_end(call)
        for call, message in self._unread.items():
            if len(message.kwargs) + len(message.args) <= _BRIEF_BYTES:
                self._name_arguments(call, message)

    def report(self, result: Result) -> None:
        """A paused run gives copies of its unfinished calls, since a session goes on with its own."""
        result.calls, result.run_id = self.ledger, self.run_id
        if self.replay:
            result.unused_calls = self.replay.unused
        if result.status != "paused":
            for call in self.pending:
                call.status, call.error = "error", NEVER_STARTED
            return
        copies = {call: copy.copy(call) if call.was_dropped else call for call in self.ledger}
        result.calls = list(copies.values())
        result.pending = [  # as an approver sees them
            _with_arguments(call, self._rewritten[call].encoded_arguments)
            if call in self._rewritten
            else kept
            for call, kept in copies.items()
            if call in self.pending
        ]

    def _name_arguments(self, call: Call, message: ToolCall) -> None:
        """For a call that never had its turn, so that the model can tell it from the others."""
        with suppress(ProtocolError, TypeError):
            arguments = unpack(message.kwargs, dict)
            if message.args and (tool := self._catalogue.get(message.tool)):
                arguments = tool.parameters.bind(unpack(message.args, list), arguments)
            call.encoded_arguments = encoding.encode(arguments)
            if not self.pending and (not self.replay or self.replay.admits(call)):
                call.began, call.is_new = next(self._clock), True  # A resumed script may then make it.


def _consult(role: Literal["hook", "approver"], hook: Callable[..., Any], *args: Any) -> Steps:
    """Gives what a hook or an approver says. If it fails in any way but a pause, the call is refused."""
    answer, error = yield from run_hook(role, hook, *args)
    if error is CANCELLED:
        raise _Cancelled
    if error is not None:
        if pause := _pause_in(error):
            raise _Paused(role, pause)
        raise Refused(message_of(error))
    return answer


def _pause_in(error: BaseException) -> Pause | None:
    """A task group wraps what its tasks raise."""
    if isinstance(error, BaseExceptionGroup):
        pauses = list(map(_pause_in, error.exceptions))
        return pauses[0] if all(pauses) else None
    return error if isinstance(error, Pause) else None


def _with_arguments(call: Call, encoded: bytes) -> Call:
    changed = copy.copy(call)
    changed.encoded_arguments = encoded
    return changed


def _serving(current: tuple[str, Call], function: Callable[[Any], Any], argument: Any) -> Any:
    _current.set(current)  # Each step has a context of its own, so there is nothing to undo.
    return function(argument)
