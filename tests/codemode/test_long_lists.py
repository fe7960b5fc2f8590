"""A tool's long list travels in parts, which nobody should be able to tell."""

import math

import pytest

from codemode import Limits
from codemode.runtime.limits import MIB

ROWS = [{"n": n, "name": f"é{n}"} for n in range(5001)]


@pytest.mark.parametrize("rows", [ROWS, ROWS[:2001], [*ROWS, b"\0", {1: math.inf}, {"$tag": "x"}]])
def test_it_reaches_the_script_the_ledger_and_a_resumed_run_whole(cm, drive, rows):
    async def many():
        return rows

    script = "import asyncio\nawait asyncio.gather(tools.many(), tools.get(), tools.many())"
    result = drive(cm, script, tools=[many])
    assert result.value == [rows, {"a": 1}, rows]
    assert result.calls[0].result == rows
    again = drive(cm, script, tools=[many], resume=result)
    assert (again.value, again.calls[0].status) == (result.value, "replayed")


def test_a_bad_item_at_its_end_fails_the_call_and_spoils_no_other(cm):
    def many():
        return [*ROWS, object()]

    script = "try:\n    tools.many()\nexcept TypeError as error:\n    print(error)\ntools.echo(v=[1])"
    result = cm.run_sync(script, tools=[many])
    assert ("cannot be sent" in result.stdout, result.value) == (True, [1])


def test_parts_that_fill_the_worker_end_the_run_at_its_memory_limit(cm):
    def many():
        return [{"n": 1.5}] * 600_000

    assert cm.run_sync("len(tools.many())", tools=[many]).value == 600_000
    assert cm.run_sync("len(tools.many())", tools=[many], limits=Limits(memory=48 * MIB)).limit == "memory"
