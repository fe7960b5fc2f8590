"""The life of one tool call: check the arguments, pass the gate, run the tool, record it, reply."""

from collections import deque
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from codemode.runtime.calls.replay import Replay
from codemode.runtime.calls.replies import Replies, message_of
from codemode.runtime.calls.scheduler import CANCELLED, MAX_VALUES, Job, Step
from codemode.runtime.concurrency.tasks import Outcome
from codemode.runtime.request import Request
from codemode.runtime.result import Call, CallEnded, CallProgress, CallStarted, CallStatus, Event
from codemode.runtime.workers.protocol import ABSENT, ProtocolError, ToolCall, unpack
from codemode.tools import encoding, pieces, progress
from codemode.tools.arguments import Arguments
from codemode.tools.gate import Refused
from codemode.tools.outcomes import may_have_acted
from codemode.tools.tool import OutcomeUnknown, Place, Tool, is_async

_ENTRY_BYTES = 32
_BRIEF_BYTES = 2000
_MOST_EVENTS = 1000
Steps = Generator[Step, Outcome, Any]
"""It yields each piece of the user's code for the scheduler to run, and is sent the outcome."""


class Calls:
    """Keeps the ledger of one run's calls."""

    def __init__(self, request: Request, replies: Replies, events: deque[Event] | None) -> None:
        self.ledger: list[Call] = []
        self.replay = Replay(request.resume, request.catalogue) if request.resume else None
        self._catalogue, self._gate, self._limits = request.catalogue, request.gate, request.limits
        self._replies, self._events, self._observers = replies, events, request.observers
        self._argument_bytes = self._result_bytes = 0
        self._unread: dict[Call, ToolCall] = {}
        self._under_way: dict[Call, None] = {}

    def admit(self, message: ToolCall) -> Job | Literal["tool_calls", "ledger"]:
        """Enters a call in the ledger, or names the limit that this would pass."""
        limits = self._limits
        self._argument_bytes += len(message.kwargs) + len(message.args) + len(message.tool) + _ENTRY_BYTES
        if limits.tool_calls is not None and len(self.ledger) >= limits.tool_calls:
            return "tool_calls"
        if limits.ledger is not None and self._argument_bytes > limits.ledger:
            return "ledger"
        tool = self._catalogue.get(message.tool)
        call = Call(len(self.ledger) + 1, tool.name if tool else message.tool, b"{}")
        self.ledger.append(call)
        self._unread[call] = message
        values = message.most_values()
        return Job(message.id, call, self._perform(message, call, tool, values), values)

    def _perform(self, message: ToolCall, call: Call, tool: Tool | None, most_values: int) -> Steps:
        del self._unread[call]
        is_too_large = most_values > MAX_VALUES and _count_values(message) > MAX_VALUES
        encoded = b"{}" if is_too_large else bytes(message.kwargs)
        message.kwargs = ABSENT  # One copy of what may be 16 MiB is enough.
        arguments = unpack(encoded, dict)
        positional = unpack(bytes(message.args), list) if message.args and not is_too_large else None
        call.encoded_arguments = encoded
        for observer in self._observers:
            observer.call_asked(call)
        if self._events is not None:
            self._under_way[call] = None
            self._events.append(CallStarted(call))
        gate = self._gate
        try:
            tool = tool or self._catalogue.find(message.tool)
            if gate.deny and self._catalogue.hides(tool):
                raise Refused(f"the host does not allow calls to {tool.name}")
            if is_too_large:
                excess = f"got more than {MAX_VALUES:,} values in one call; send less, or send it in parts"
                raise tool.parameters.refusal(excess)
            if positional:
                arguments = tool.parameters.bind(positional, arguments)
                call.encoded_arguments = encoding.encode(arguments)
            checked = tool.parameters.check(arguments)
            if self.replay and (earlier := self.replay.answer(tool, call)):
                return self._repeat_answer(message.id, call, earlier)
            if gate.has_hooks:
                checked = yield from self._pass_gate(tool, call, checked)
        except Exception as error:
            return self._fail(message.id, call, error, "denied" if isinstance(error, Refused) else "error")

        handler = tool.handler
        if tool.reports_progress and self._events is not None:
            handler = progress.reporting(handler, partial(self._report_progress, call, self._replies.waker()))
        for observer in self._observers:
            handler = observer.call_allowed(call, handler, gate.asks(tool))
        result, failure = yield Step("tool", tool.place, handler, (checked,), tool.function)
        if isinstance(result, Awaitable):  # A plain function may hand back a coroutine.
            result, failure = yield Step("tool", Place.LOOP, _same, (result,), tool.function)
        if failure is not None:
            call.allows_correction = isinstance(failure, OutcomeUnknown) and failure.allows_correction
            is_open = not tool.read_only and may_have_acted(failure)
            return self._fail(message.id, call, failure, "unknown" if is_open else "error")
        call.took_effect = True
        try:
            if gate.after:
                rewritten = yield from _consult("hook", gate.after, call, result)
                result = result if rewritten is None else rewritten
            encoded, call.images = self._replies.send_value(message.id, result)
        except Refused as error:
            return self._fail(message.id, call, error, "denied")
        except Exception as error:
            problem = TypeError(f"{tool.name} completed, but its result is of no use: {message_of(error)}")
            return self._fail(message.id, call, problem, "error")
        return self._succeed(call, encoded, "ok")

    def _pass_gate(self, tool: Tool, call: Call, checked: Arguments) -> Steps:
        """Gives the arguments that the tool is to get."""
        gate = self._gate
        if gate.before and (rewritten := (yield from _consult("hook", gate.before, call))) is not None:
            if not isinstance(rewritten, dict):
                raise Refused("the host's `before` hook gave neither None nor a dict of arguments")
            # The ledger keeps the script's own arguments: the model reads it, and a hook may add secrets.
            call = Call(call.id, call.tool, encoding.encode(rewritten))
            try:
                checked = tool.parameters.check(rewritten)
            except TypeError:
                raise Refused(
                    f"the host's `before` hook gave arguments that {tool.name} does not take"
                ) from None
        if gate.asks(tool):
            if not gate.approvers:
                raise Refused(f"a call to {tool.name} needs approval, and there is nobody to ask")
            for approve in gate.approvers:
                if (yield from _consult("approver", approve, call)) is not True:
                    raise Refused(f"the call to {tool.name} was not approved")
        return checked

    def _repeat_answer(self, number: int, call: Call, earlier: Call) -> None:
        assert earlier.encoded_result is not None
        call.took_effect, call.images = True, earlier.images
        self._replies.send_encoded(number, earlier.encoded_result, earlier.images)
        self._succeed(call, earlier.encoded_result, "replayed")

    def _succeed(self, call: Call, encoded: bytes, status: CallStatus) -> None:
        room = self._limits.ledger
        if room is None or self._argument_bytes + self._result_bytes + len(encoded) <= room:
            self._result_bytes += len(encoded)
            call.encoded_result = encoded if len(encoded) > 4096 else bytes(memoryview(encoded))  # unpadded
        else:
            call.images = ()
        call.status, call.error, call.was_dropped = status, None, False
        if self._observers or self._events is not None:
            self._report_end(call)

    def _fail(self, number: int, call: Call, error: BaseException, status: CallStatus) -> None:
        call.status, call.error = status, self._replies.send_error(number, error)[:1000]
        call.was_dropped = error is CANCELLED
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

    def _name_arguments(self, call: Call, message: ToolCall) -> None:
        """For a call that never had its turn, so that the model can tell it from the others."""
        with suppress(ProtocolError, TypeError):
            arguments = unpack(message.kwargs, dict)
            if message.args and (tool := self._catalogue.get(message.tool)):
                arguments = tool.parameters.bind(unpack(message.args, list), arguments)
            call.encoded_arguments = encoding.encode(arguments)


def _consult(role: Literal["hook", "approver"], hook: Callable[..., Any], *args: Any) -> Steps:
    """Gives what a hook or an approver says. If it fails in any way, the call is refused."""
    answer, error = yield Step(role, Place.LOOP if is_async(hook) else Place.SERIAL, hook, args, hook)
    if isinstance(answer, Awaitable):
        answer, error = yield Step(role, Place.LOOP, _same, (answer,), hook)
    if error is not None:
        raise Refused(message_of(error))
    return answer


def _count_values(message: ToolCall) -> int:
    return sum(pieces.count_values(bytes(raw)) - 1 for raw in (message.kwargs, message.args))


def _same(awaitable: Any) -> Any:
    return awaitable
