"""Times the same work through each interface and backend, at the usual size and at ten times that.

Arguments choose among them: `trio`, `blocking`, or the name of a backend, which is then timed on asyncio.
"""

import statistics
import sys
import time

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
    **{f"{n:,} gathered, sync": GATHER.format(n, "plain") for n in (1000, 10_000)},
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


def main(wanted):
    backends = [detection.name for detection in sandbox.detect("strict") if detection.usable]
    # For each column: its backend, its event loop, and whether it blocks.
    columns = {name: (name, "asyncio", False) for name in backends}
    columns |= {"trio": (backends[0], "trio", False), "blocking": (backends[0], "asyncio", True)}
    for name in wanted or columns:
        backend, loop, blocks = columns[name]
        with CodeMode(TOOLS, backend=backend, limits=Limits(tool_calls=None)) as cm:

            async def blocking(script):
                return cm.run_sync(script)

            for label, script in WORKLOADS.items():
                taken = anyio.run(median, blocking if blocks else cm.run, script, backend=loop)
                print(f"{name:10}{label:32}{taken:10.1f} ms", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
