"""The life of one tool call: check the arguments, pass the gate, run the tool, record it, reply."""

from collections import deque
from collections.abc import Callable, Generator
from typing import Any

from codemode.runtime.calls.replay import Replay
from codemode.runtime.calls.replies import Replies, message_of
from codemode.runtime.calls.scheduler import Job, Step
from codemode.runtime.concurrency.tasks import Outcome
from codemode.runtime.request import Request
from codemode.runtime.result import Call, CallEnded, CallStarted, CallStatus, Event
from codemode.runtime.workers.protocol import ToolCall, unpack
from codemode.runtime.workers.worker import Worker
from codemode.tools import encoding
from codemode.tools.arguments import Arguments
from codemode.tools.gate import Refused
from codemode.tools.tool import OutcomeUnknown, Place, Tool, is_async

_ENTRY_BYTES = 32


class Calls:
    def __init__(
        self, request: Request, worker: Worker, replies: Replies, events: deque[Event] | None
    ) -> None:
        self.ledger: list[Call] = []
        self.replay = Replay(request.resume) if request.resume else None
        self._catalogue, self._gate, self._limits = request.catalogue, request.gate, request.limits
        self._worker, self._replies, self._events = worker, replies, events
        self._witnesses = request.witnesses
        self._argument_bytes = self._result_bytes = 0
        self._under_way: dict[Call, None] = {}

    def admit(self, message: ToolCall) -> Job | None:
        """Enters a call in the ledger, or kills the worker if that would pass a limit."""
        limits = self._limits
        self._argument_bytes += len(message.kwargs) + len(message.args) + len(message.tool) + _ENTRY_BYTES
        if limits.tool_calls is not None and len(self.ledger) >= limits.tool_calls:
            self._worker.kill("tool_calls")
        elif limits.ledger is not None and self._argument_bytes > limits.ledger:
            self._worker.kill("ledger")
        else:
            tool = self._catalogue.get(message.tool)
            call = Call(len(self.ledger) + 1, tool.name if tool else message.tool, b"{}")
            self.ledger.append(call)
            return Job(message.id, call, self._perform(message, call, tool), message.most_values())
        return None

    def _perform(self, message: ToolCall, call: Call, tool: Tool | None) -> Generator[Step, Outcome, None]:
        encoded = bytes(message.kwargs)
        arguments = unpack(encoded, dict)
        positional = unpack(bytes(message.args), list) if message.args else None
        call.encoded_arguments = encoded
        for witness in self._witnesses:
            witness.call_asked(call)
        if self._events is not None:
            self._under_way[call] = None
            self._events.append(CallStarted(call))
        gate = self._gate
        try:
            tool = tool or self._catalogue.find(message.tool)
            if gate.deny and self._catalogue.hides(tool):
                raise Refused(f"the host does not allow calls to {tool.name}")
            if positional:
                arguments = tool.parameters.bind(positional, arguments)
                call.encoded_arguments = encoding.encode(arguments)
            checked = tool.parameters.check(arguments)
            if self.replay and (recorded := self.replay.answer(tool, call)) is not None:
                call.took_effect = True
                self._replies.send_encoded(message.id, recorded)
                return self._succeed(call, recorded, "replayed")
            if not gate.is_open:
                checked = yield from self._pass_gate(tool, call, checked)
        except Exception as error:
            return self._fail(message.id, call, error, "denied" if isinstance(error, Refused) else "error")

        handler = tool.handler
        for witness in self._witnesses:
            handler = witness.call_allowed(call, handler, gate.asks(tool))
        result, failure = yield tool.place, handler, (checked,), tool.function, True
        if hasattr(type(result), "__await__"):  # a plain function may hand back a coroutine
            result, failure = yield Place.LOOP, lambda pending: pending, (result,), tool.function, False
        if failure is not None:
            status: CallStatus = "unknown" if isinstance(failure, OutcomeUnknown) else "error"
            return self._fail(message.id, call, failure, status)
        call.took_effect = True
        try:
            if gate.after:
                rewritten = yield from _consult(gate.after, call, result)
                result = result if rewritten is None else rewritten
            encoded = self._replies.send_value(message.id, result)
        except Refused as error:
            return self._fail(message.id, call, error, "denied")
        except Exception as error:
            problem = TypeError(f"{tool.name} completed, but its result is of no use: {message_of(error)}")
            return self._fail(message.id, call, problem, "error")
        self._succeed(call, encoded, "ok")

    def _pass_gate(self, tool: Tool, call: Call, checked: Arguments) -> Generator[Step, Outcome, Arguments]:
        gate = self._gate
        if gate.before and (rewritten := (yield from _consult(gate.before, call))) is not None:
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
            if not gate.approve:
                raise Refused(f"a call to {tool.name} needs approval, and there is nobody to ask")
            with self._worker.clock_stopped():
                if (yield from _consult(gate.approve, call)) is not True:
                    raise Refused(f"the call to {tool.name} was not approved")
        return checked

    def _succeed(self, call: Call, encoded: bytes, status: CallStatus) -> None:
        room = self._limits.ledger
        if room is None or self._argument_bytes + self._result_bytes + len(encoded) <= room:
            self._result_bytes += len(encoded)
            call.encoded_result = encoded if len(encoded) > 4096 else bytes(memoryview(encoded))  # unpadded
        call.status, call.error = status, None
        self._report_end(call)

    def _fail(self, number: int, call: Call, error: BaseException, status: CallStatus) -> None:
        call.status, call.error = status, self._replies.send_error(number, error)[:1000]
        self._report_end(call)

    def _report_end(self, call: Call) -> None:
        for witness in self._witnesses:
            witness.call_ended(call)
        if self._events is not None:
            del self._under_way[call]
            self._events.append(CallEnded(call))

    def close(self) -> None:
        self._witnesses = ()  # one may raise, and they are about to hear that the run has ended
        for call in list(self._under_way):
            self._report_end(call)


def _consult(hook: Callable[..., Any], *args: Any) -> Generator[Step, Outcome, Any]:
    """What a hook or the approver says. If it fails in any way, the call is refused."""
    answer, error = yield Place.LOOP if is_async(hook) else Place.SERIAL, hook, args, hook, False
    if hasattr(type(answer), "__await__"):
        answer, error = yield Place.LOOP, lambda pending: pending, (answer,), hook, False
    if error is not None:
        raise Refused(message_of(error))
    return answer
