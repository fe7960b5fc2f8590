"""The life of one tool call: check the arguments, pass the gate, run the tool, record it, reply."""

import builtins
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

import orjson

from codemode.guest.values import usual_form
from codemode.runtime.background import Outcome
from codemode.runtime.helpers import Helpers
from codemode.runtime.limits import MAX_MESSAGE_TO_WORKER
from codemode.runtime.protocol import Helper, ToolCall, unpack
from codemode.runtime.replay import Replay
from codemode.runtime.request import Request
from codemode.runtime.result import Call, CallEnded, CallStarted, CallStatus, Event
from codemode.runtime.scheduler import Job, Step
from codemode.runtime.worker import Worker
from codemode.tools import encoding
from codemode.tools.arguments import Arguments
from codemode.tools.gate import Refused
from codemode.tools.images import Image
from codemode.tools.tool import OutcomeUnknown, Place, Tool, is_async

_PASSED_ON = (KeyError, LookupError, ValueError, TypeError, RuntimeError)
_MAX_ERROR = 20_000
_ENTRY_BYTES = 32


class Calls:
    def __init__(
        self,
        request: Request,
        worker: Worker,
        helpers: Helpers,
        events: deque[Event] | None,
        doubles_only: bool,
    ) -> None:
        self.ledger: list[Call] = []
        self.replay = Replay(request.resume) if request.resume else None
        self._catalogue, self._gate, self._limits = request.catalogue, request.gate, request.limits
        self._worker, self._helpers, self._events, self._doubles_only = worker, helpers, events, doubles_only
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
            return Job(call, self._perform(message, call, tool), message.most_values())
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
                return self._succeed(message.id, call, recorded, "replayed")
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
            encoded = self._encode(result)
        except Refused as error:
            return self._fail(message.id, call, error, "denied")
        except Exception as error:
            cause = _describe(error)["message"]
            problem = TypeError(f"{tool.name} completed, but its result is of no use: {cause}")
            return self._fail(message.id, call, problem, "error")
        self._succeed(message.id, call, encoded, "ok")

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

    def answer(self, message: Helper) -> None:
        args = unpack(bytes(message.args), list)
        try:
            self._reply(message.id, self._encode(self._helpers.answer(message.name, args)))
        except (TypeError, ValueError, LookupError) as error:
            self._reply_with_error(message.id, error)

    def _encode(self, value: Any) -> bytes:
        encoded = encoding.encode(value, doubles_only=self._doubles_only, convert=self._convert)
        if len(encoded) > MAX_MESSAGE_TO_WORKER:
            raise ValueError("it is more than 256 MiB; ask for less at a time")
        return encoded

    def _convert(self, value: Any) -> Any:
        if isinstance(value, Image):
            self._helpers.attach(value)
        return usual_form(value)

    def _succeed(self, number: int, call: Call, encoded: bytes, status: CallStatus) -> None:
        room = self._limits.ledger
        if room is None or self._argument_bytes + self._result_bytes + len(encoded) <= room:
            self._result_bytes += len(encoded)
            call.encoded_result = encoded if len(encoded) > 4096 else bytes(memoryview(encoded))  # unpadded
        call.status, call.error = status, None
        self._reply(number, encoded)
        self._report_end(call)

    def _fail(self, number: int, call: Call, error: BaseException, status: CallStatus) -> None:
        call.status, call.error = status, self._reply_with_error(number, error)[:1000]
        self._report_end(call)

    def _reply(self, number: int, encoded: bytes) -> None:
        self._worker.channel.send(b'{"type":"tool_result","id":%d,"value":' % number, encoded, b"}\n")

    def _reply_with_error(self, number: int, error: BaseException) -> str:
        described = _describe(error)
        self._worker.channel.send(
            b'{"type":"tool_result","id":%d,"error":' % number, orjson.dumps(described), b"}\n"
        )
        return described["message"]  # type: ignore[no-any-return]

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
        raise Refused(_describe(error)["message"])
    return answer


def _describe(error: BaseException) -> dict[str, Any]:
    """The nearest built-in kind that the guest raises, and the message, but never the host's traceback."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    kinds = (kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
    kind = next(
        (kind.__name__ for kind in kinds if kind in _PASSED_ON or issubclass(kind, OSError)), "ToolError"
    )
    try:
        message = str(error.args[0] if isinstance(error, KeyError) and len(error.args) == 1 else error)
    except Exception:
        message = ""
    errno = error.errno if isinstance(error, OSError) and type(error.errno) is int else None
    return {
        "type": kind,
        "message": encoding.plain(message[:_MAX_ERROR]) or type(error).__name__,
        "errno": errno,
    }
