"""Times the same work through each interface and backend, at the usual size and at ten times that."""

import statistics
import time
from functools import partial

import anyio

import sandbox
from codemode import CodeMode, Limits, Tool

ROWS = [{"id": n, "note": None if n % 7 else "é", "amount": n * 0.5} for n in range(500_000)]
CALLS = "for i in range({}):\n    await tools.{}(v=i)"
GATHER = "import asyncio\nlen(await asyncio.gather(*[tools.{1}(v=i) for i in range({0})]))"
WORKLOADS = {
    "`1+1`": "1+1",
    **{f"{n:,} calls, async": CALLS.format(n, "echo") for n in (1000, 10_000)},
    "1,000 calls, async that yields": CALLS.format(1000, "yielding"),
    "1,000 calls, sync": CALLS.format(1000, "plain"),
    **{f"{n:,} gathered, async": GATHER.format(n, "echo") for n in (1000, 10_000)},
    "1,000 gathered, sync": GATHER.format(1000, "plain"),
    **{f"{n:,} rows in": f"len(await tools.rows({n}))" for n in (50_000, 500_000)},
    **{f"{n:,} rows out": f"[{{'id': n, 'v': 'x'}} for n in range({n})]" for n in (20_000, 200_000)},
    **{f"{n:,} lines printed": f"for n in range({n}): print(n)" for n in (10_000, 100_000)},
}


async def echo(v: int) -> int:
    return v


async def yielding(v: int) -> int:
    await anyio.lowlevel.checkpoint()
    return v


async def rows(count: int) -> list[dict]:
    return ROWS[:count]


TOOLS = [echo, yielding, rows, Tool.from_function(lambda v: v, name="plain")]


async def median(run, script):
    times = []
    for _ in range(5):
        await anyio.sleep(0.05)
        began = time.perf_counter()
        result = await run(script)
        times.append(time.perf_counter() - began)
        assert result.ok, result.text
    return statistics.median(times) * 1000


def main():
    columns = {}
    for detection in sandbox.detect("strict"):
        if not detection.usable:
            continue
        with CodeMode(TOOLS, backend=detection.name, limits=Limits(tool_calls=None)) as cm:

            async def blocking(script):
                return cm.run_sync(script)

            ways = {detection.name: ("asyncio", cm.run)}
            if not columns:
                ways |= {"on trio": ("trio", cm.run), "blocking": ("asyncio", blocking)}
            for name, (loop, run) in ways.items():
                timed = (partial(median, run, script) for script in WORKLOADS.values())
                columns[name] = [anyio.run(each, backend=loop) for each in timed]
    print(f"{'ms':32}" + "".join(f"{name:>10}" for name in columns))
    for label, *times in zip(WORKLOADS, *columns.values(), strict=True):
        print(f"{label:32}" + "".join(f"{each:10.1f}" for each in times))


if __name__ == "__main__":
    main()
