import subprocess
import sys
from contextlib import closing

import httpx2 as httpx
import pytest
import trio
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from codemode import CodeMode, Limits
from codemode.service.http import create_app


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)  # the real setter works only once
    return lambda: {span.name: span for span in exporter.get_finished_spans()}


def blocking(secret: str):
    trace.get_tracer("test").start_span("within blocking").end()


async def awaited():
    trace.get_tracer("test").start_span("within awaited").end()
    raise ValueError("a secret")


@pytest.mark.parametrize("is_async", [False, True])
def test_spans_nest_from_the_caller_down_to_the_tools_and_hold_no_data(spans, is_async):
    script = "tools.blocking(secret='a secret')\ntools.awaited()"
    with (
        closing(CodeMode([blocking, awaited])) as cm,
        trace.get_tracer("test").start_as_current_span("caller") as caller,
    ):
        trio.run(cm.run, script) if is_async else cm.run_sync(script)
        assert trace.get_current_span() is caller
    found = spans()
    names = {span.context.span_id: name for name, span in found.items()}
    assert {name: span.parent and names[span.parent.span_id] for name, span in found.items()} == {
        "caller": None,
        "codemode.run": "caller",
        "execute_tool blocking": "codemode.run",
        "execute_tool awaited": "codemode.run",
        "within blocking": "execute_tool blocking",
        "within awaited": "execute_tool awaited",
    }
    assert {name for name, span in found.items() if not span.status.is_ok} == {
        "codemode.run",
        "execute_tool awaited",
    }
    assert not any("a secret" in span.to_json() for span in found.values())


async def test_a_call_that_is_cut_short_still_ends_its_span(spans):
    async def hang():
        await trio.sleep_forever()

    async with CodeMode([hang], limits=Limits(timeout=0.5)) as cm:
        await cm.run("tools.hang()")
    statuses = {name: span.attributes["codemode.status"] for name, span in spans().items()}
    assert statuses == {"codemode.run": "timeout", "execute_tool hang": "unknown"}


async def test_a_request_joins_its_traceparent(spans):
    trace_id, span_id = 0x0AF7651916CD43DD8448EB211C80319C, 0xB7AD6B7169203331
    headers = {"Authorization": "Bearer t", "traceparent": f"00-{trace_id:032x}-{span_id:016x}-01"}
    with closing(CodeMode()) as cm:
        async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(cm, token="t"))) as client:
            await client.post("http://server/v1/run", json={"script": "1"}, headers=headers)
    parent = spans()["codemode.run"].parent
    assert (parent.trace_id, parent.span_id) == (trace_id, span_id)


def test_nothing_is_imported_until_a_provider_is_set():
    program = """
import sys, codemode
with codemode.CodeMode() as cm:
    cm.run_sync("1")
    assert "opentelemetry" not in sys.modules
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider, export
    cm.run_sync("1")
    provider = TracerProvider()
    provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
    trace.set_tracer_provider(provider)
    cm.run_sync("1")
"""
    done = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=True, timeout=60)
    assert done.stdout.count(b'"codemode.run"') == 1
