"""OpenTelemetry spans for runs and calls. They carry no script, argument, result or message."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from codemode.runtime.observers import Handler, Observer, Subject, status_of
from codemode.runtime.result import Call, Result

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_MAX_NAME = 128  # a script can ask for a tool by any name


def is_on() -> bool:
    # Whoever sets a provider has imported the API, so there is no need to import it just to look.
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not hasattr(trace, "get_tracer_provider"):  # another thread may be importing it
        return False
    return not isinstance(trace.get_tracer_provider(), (trace.ProxyTracerProvider, trace.NoOpTracerProvider))


@contextmanager
def joining(headers: Iterable[tuple[bytes, bytes]]) -> Iterator[None]:
    """Makes the trace that `headers` name the current one. Only for when tracing is on."""
    from opentelemetry import context, propagate

    carrier = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}
    token = context.attach(propagate.extract(carrier, context.get_current()))
    try:
        yield
    finally:
        context.detach(token)


class Spans(Observer):
    def __init__(self, subject: Subject) -> None:
        from opentelemetry import context, trace

        self._trace, self._context = trace, context
        self._tracer = trace.get_tracer("codemode")
        self._run = self._tracer.start_span(
            "codemode.run",
            attributes={
                "codemode.language": subject.language,
                "codemode.policy": subject.policy.name,
                "codemode.backend": subject.isolation.backend,
                "codemode.in_session": subject.session is not None,
            },
        )
        self._parent = trace.set_span_in_context(self._run)
        self._calls: dict[Call, Span] = {}

    def call_asked(self, call: Call) -> None:
        name = call.tool[:_MAX_NAME]
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": str(call.id),
        }
        self._calls[call] = self._tracer.start_span(
            f"execute_tool {name}", self._parent, attributes=attributes
        )

    def call_allowed(self, call: Call, handler: Handler, was_approved: bool) -> Handler:
        current = self._trace.set_span_in_context(self._calls[call], self._parent)

        def within_span(arguments: dict[str, Any]) -> Any:
            self._context.attach(current)  # a tool runs in a copy of the context, so there is nothing to undo
            return handler(arguments)

        return within_span

    def call_ended(self, call: Call) -> None:
        if span := self._calls.pop(call, None):
            self._end(
                span, call.status, None if call.status in ("ok", "replayed", "pending") else call.status
            )

    def run_ended(self, outcome: Result | BaseException) -> None:
        for call in list(self._calls):
            self.call_ended(call)
        if isinstance(outcome, Result):
            self._run.set_attributes(
                {
                    "codemode.calls": len(outcome.calls),
                    "codemode.cpu_time": outcome.usage.cpu_time,
                    "codemode.peak_memory": outcome.usage.peak_memory,
                    **({"codemode.limit": outcome.limit} if outcome.limit else {}),
                }
            )
        status = status_of(outcome)
        self._end(self._run, status, None if status in ("ok", "paused") else status)

    def _end(self, span: "Span", status: str, error: str | None) -> None:
        span.set_attribute("codemode.status", status)
        if error:
            span.set_attribute("error.type", error)
            span.set_status(self._trace.StatusCode.ERROR)
        span.end()
