"""What `text` says of the calls that a run made, and of those that it did not."""

import re
from contextlib import closing

import pytest

from codemode import Call, CodeMode, Limits, Result
from codemode.runtime.result import Isolation
from codemode.tools.tool import OutcomeUnknown

DROPPED = "was dropped, and never started"


def test_a_call_that_was_cancelled_in_time_is_named_though_the_run_is_ok(cm, desk):
    script = """
import asyncio
first = asyncio.create_task(tools.nap(0.3))
second = asyncio.create_task(tools.send(to="b"))
await asyncio.sleep(0.02)
second.cancel()
await first
"""
    result = cm.run_sync(script, limits=Limits(concurrent_calls=1))
    assert result.ok and desk.sent == []
    assert [(call.status, call.was_dropped) for call in result.calls] == [("ok", False), ("error", True)]
    assert f'- send(to="b") {DROPPED}' in result.text and "nap" not in result.text


def test_a_failure_that_the_script_caught_is_not_called_dropped(cm):
    result = cm.run_sync("try:\n    tools.send(1, 2, 3)\nexcept TypeError:\n    pass\n1")
    assert result.text == "1" and not result.calls[0].was_dropped


def test_what_was_replayed_is_named(cm):
    failed = cm.run_sync("tools.send(to='a')\n1 / 0")
    result = cm.run_sync("tools.send(to='a')\n1", resume=failed)
    assert result.ok and '- send(to="a") completed earlier, and was not repeated' in result.text


def test_a_call_that_failed_with_its_effect_open_is_not_said_to_be_running():
    def pay():
        raise OutcomeUnknown("the line went dead")

    with closing(CodeMode([pay])) as cm:
        text = cm.run_sync("try:\n    tools.pay()\nexcept Exception:\n    pass").text
    assert "- pay() failed, but may or may not have taken effect: the line went dead" in text


@pytest.mark.parametrize("tools", [1, 500])
@pytest.mark.parametrize(("count", "tokens"), [(100, 10_000), (5000, 10_000), (5000, 100)])
def test_every_dropped_call_is_accounted_for_within_the_budget(count, tokens, tools):
    calls = [Call(n + 1, f"save_{n % tools}", b'{"n":%d}' % n) for n in range(count)]
    result = Result("ok", Isolation("none", ()), stdout="x" * 100_000, calls=calls, output_tokens=tokens)
    named = re.findall(rf"save_\d+\(n=\d+\) {DROPPED}", result.text)
    counted = re.findall(rf"(\d+) more: {DROPPED}", result.text)
    assert len(named) + sum(map(int, counted)) == count
    assert len(named) == count or count > 100
    assert len(result.text.encode()) <= tokens * 4
