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


@pytest.mark.parametrize("small_rows", [0, 1000, 2000])
def test_a_part_with_no_room_is_a_memory_error_that_the_script_can_outlive(cm, small_rows):
    def many(width: int):
        return [0] * small_rows + ["x" * width] * 1000 + [0] * 1500

    script = "try:\n    tools.many(width)\nexcept MemoryError:\n    print('no room')\nlen(tools.many(1))"
    limits = Limits(memory=48 * MIB, timeout=60)
    for width, said in (1, ""), (30_000, "no room\n"):
        result = cm.run_sync(script, inputs={"width": width}, tools=[many], limits=limits)
        assert (result.stdout, result.value) == (said, small_rows + 2500), result.text


def test_parts_that_fill_the_worker_end_the_run_at_its_memory_limit(cm):
    def many():
        return [{"n": 1.5}] * 600_000

    assert cm.run_sync("len(tools.many())", tools=[many]).value == 600_000
    assert cm.run_sync("len(tools.many())", tools=[many], limits=Limits(memory=48 * MIB)).limit == "memory"
