"""Times us and pydantic's Monty in turn, with the same tools and our default settings.

Run `make bench`, or name some workloads: `python benchmarks/monty.py trivial gather`.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time
from pathlib import Path

from pydantic_monty import AsyncMonty, CollectString, Monty, MontyError

from codemode import CodeMode, Tool

CORPUS = Path(__file__).parents[1] / "tests" / "corpus"
sys.path.insert(0, str(CORPUS))
import shop_tools  # noqa: E402

ROWS = [{"id": n, "region": f"r{n % 50}", "amount": n * 0.5} for n in range(50_000)]
MONTY_LIMITS = {"max_suspensions": 1_000_000}
PAUSE = 0.02  # between runs, so that each side has its spare ready
CALLS = "total = 0\nfor i in range({}):\n    total += await tools.echo(v=i)\ntotal"
GATHER = "import asyncio\nsum(await asyncio.gather(*[tools.echo(v=i) for i in range(1000)]))"
GROUP_BY = """
totals = {}
for row in await tools.rows():
    totals[row["region"]] = totals.get(row["region"], 0) + row["amount"]
totals
"""
FIB = "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\nfib(27)"


async def echo(v: int) -> int:
    return v


async def rows() -> list[dict]:
    return ROWS


def sync_echo(v: int) -> int:
    return v


def for_monty(script):
    return script.replace("tools.", "")


async def compare(ours, theirs, rounds, pause=PAUSE, per=1):
    """The seconds that each side took in each round. Both must give the same answer."""
    times = [], []
    for _ in range(rounds + 1):
        answers = []
        for side, taken in zip((ours, theirs), times, strict=True):
            await asyncio.sleep(pause)
            began = time.perf_counter()
            answers.append(await side())
            taken.append((time.perf_counter() - began) / per)
        assert answers[0] == answers[1] is not None, answers
    return times[0][1:], times[1][1:]


async def checkout(monty, script, functions, **options):
    async with monty.checkout(limits=MONTY_LIMITS) as session:
        return await session.feed_run(for_monty(script), external_lookup=functions, **options)


def one_script(script, rounds, per=1, pause=PAUSE, **monty_options):
    async def workload():
        async with CodeMode([echo, rows]) as cm, AsyncMonty(**monty_options) as monty:

            async def ours():
                return [(await cm.run(script)).value for _ in range(per)]

            async def theirs():
                return [await checkout(monty, script, {"echo": echo, "rows": rows}) for _ in range(per)]

            return await compare(ours, theirs, rounds, pause, per)

    return workload


def blocking(inline):
    async def workload():
        script = CALLS.format(1000).replace("await ", "")
        with CodeMode([Tool.from_function(sync_echo, name="echo", inline=inline)]) as cm, Monty() as monty:

            async def ours():
                return cm.run_sync(script).value

            async def theirs():
                with monty.checkout(limits=MONTY_LIMITS) as session:
                    return session.feed_run(for_monty(script), external_lookup={"echo": sync_echo})

            return await compare(ours, theirs, 20)

    return workload


async def session_step():
    async with CodeMode() as cm, cm.session() as session, AsyncMonty() as monty, monty.checkout() as peer:
        await session.run("x = 0")
        await peer.feed_run("x = 0")

        async def ours():
            return [(await session.run("x += 1\nx")).value for _ in range(200)]

        async def theirs():
            return [await peer.feed_run("x += 1\nx") for _ in range(200)]

        return await compare(ours, theirs, 30, per=200)


async def corpus():
    """The scripts that Monty gets right, each started with a spare ready. A round is their mean."""

    def as_async(function):
        async def tool(*args, **kwargs):
            return function(*args, **kwargs)

        tool.__name__, tool.__wrapped__ = function.__name__, function
        return tool

    functions = {function.__name__: as_async(function) for function in shop_tools.TOOLS}
    timed = []
    async with CodeMode(functions.values()) as cm, AsyncMonty() as monty:
        for name, expected in json.loads((CORPUS / "expected.json").read_text()).items():
            script = (CORPUS / "scripts" / f"{name}.py").read_text()

            async def ours(script=script):
                shop_tools.reset()
                result = await cm.run(script)
                return result.value, result.stdout

            async def theirs(script=script):
                shop_tools.reset()
                printed = CollectString()
                return await checkout(monty, script, functions, print_callback=printed), printed.output

            try:
                if await theirs() != (expected["value"], expected["stdout"]):
                    continue
            except MontyError:
                continue
            timed.append(await compare(ours, theirs, 20))
            report(f"  {name}", *timed[-1])
    return [[statistics.mean(each) for each in zip(*side, strict=True)] for side in zip(*timed, strict=True)]


FRESH = {"max_checkouts_per_worker": 1, "pre_warm": 2, "max_processes": 4}
WORKLOADS = {
    "trivial": ("`1+1`, spare ready", one_script("1+1", 200)),
    "ten": ("10 calls in turn", one_script(CALLS.format(10), 100)),
    "thousand": ("1,000 calls in turn", one_script(CALLS.format(1000), 20)),
    "sync": ("the same, sync tool, blocking", blocking(inline=False)),
    "inline": ("the same, inline=True", blocking(inline=True)),
    "gather": ("1,000 calls under gather", one_script(GATHER, 20)),
    "rows": ("50,000 rows, group-by", one_script(GROUP_BY, 15)),
    "fib": ("fib(27)", one_script(FIB, 20)),
    "session": ("one step of a session", session_step),
    "throughput": ("back to back, fresh processes", one_script("1+1", 10, per=300, **FRESH)),
    "reuse": ("back to back, Monty reusing one", one_script("1+1", 10, per=300)),
    "corpus": ("corpus scripts that Monty runs", corpus),
}


def report(label, ours, theirs):
    medians = [statistics.median(side) * 1000 for side in (ours, theirs)]
    p99s = [statistics.quantiles(side, n=100, method="inclusive")[98] * 1000 for side in (ours, theirs)]
    ratio = medians[1] / medians[0]
    print(
        f"{label:34}{medians[0]:10.3f}{p99s[0]:10.3f}{medians[1]:10.3f}{p99s[1]:10.3f}{ratio:8.2f}",
        flush=True,
    )
    return ratio


def draw(ratios, path):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "chart", "font.family": "sans-serif"}
    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    colours = ["#2b6cb0" if ratio >= 1 else "#c05621" for ratio in ratios.values()]
    bars = axes.barh([label.replace("`", "") for label in ratios], list(ratios.values()), color=colours)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("Monty's time over ours (above 1, we are faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--chart", metavar="FILE.svg")
    args = parser.parse_args()
    print(f"{'ms':34}{'ours':>10}{'p99':>10}{'Monty':>10}{'p99':>10}{'ratio':>8}")
    ratios = {}
    for label, workload in map(WORKLOADS.__getitem__, args.names or WORKLOADS):
        ratios[label] = report(label, *await workload())
    if args.chart:
        draw(ratios, args.chart)


if __name__ == "__main__":
    asyncio.run(main())
