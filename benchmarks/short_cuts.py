"""Times each short cut on and off: `python benchmarks/short_cuts.py [NAME...]`.

To turn one off, a few lines are added to a copy of the source. The two programs then take turns.
"""

import asyncio
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
ROWS = [{"id": n, "region": f"r{n % 50}", "amount": n * 0.5} for n in range(50_000)]
CALLS = "for i in range({}):\n    await tools.echo(v=i)"
GATHER = "import asyncio\nawait asyncio.gather(*[tools.sync_echo(v=i) for i in range(1000)])"
NODE_CALLS = "for (let i = 0; i < {}; i++) await tools.echo({{v: i}})"


class Workload(NamedTuple):
    script: str
    rounds: int
    runs: int = 1
    """In each round, back to back."""
    language: str = "python"


WORKLOADS = {
    "1+1": Workload("1+1", 40),
    "back to back": Workload("1+1", 7, runs=100),
    "10 calls": Workload(CALLS.format(10), 40),
    "1,000 calls": Workload(CALLS.format(1000), 11),
    "1,000 that yield": Workload(CALLS.format(1000).replace("echo", "yielding"), 7),
    "1,000 gathered": Workload(GATHER, 9),
    "50,000 rows out": Workload("[{'id': n, 'region': 'north', 'amount': n / 2} for n in range(50_000)]", 7),
    "50,000 rows": Workload("len(await tools.rows())", 9),
    "Node, back to back": Workload("1+1", 5, runs=15, language="javascript"),
    "Node, 10 calls": Workload(NODE_CALLS.format(10), 9, language="javascript"),
    "Node, 2,000 calls": Workload(NODE_CALLS.format(2000), 9, language="javascript"),
    "Node, 50,000 rows": Workload("(await tools.rows()).length", 9, language="javascript"),
}
ONE_TIER = {"runtime/workers/preloads.py": "def tier_for(*_): return FULL"}
NO_PARTS = {"runtime/calls/replies.py": "_LEAST_PART = 2**60"}
# Each has its workload, and what to add to which files to turn it off.
SHORT_CUTS = {
    "rehearsal": ("1+1", {"guest/rehearsal.py": "def rehearse(*_): pass"}),
    "tiers": ("back to back", ONE_TIER),
    "collection": ("1+1", {"guest/ending.py": "def has_finalizers(): return True"}),
    "no-loop": ("10 calls", ONE_TIER),  # A worker that has asyncio always starts a loop.
    "spinning": ("1,000 calls", {"runtime/concurrency/cores.py": "Load.leaves_a_core = lambda *_: False"}),
    "tasks-ahead": (
        "1,000 calls",
        {"runtime/drivers.py": "async def _turn_in_new_tasks(run, tasks): tasks.has_started_one = False"},
    ),
    "awake": ("1,000 that yield", {"runtime/drivers.py": "_TURNS_AWAKE = 0"}),
    "relay": ("1,000 gathered", {"runtime/calls/replies.py": "Replies.encode_if_small = lambda *_: None"}),
    "plain-data": ("50,000 rows out", {"guest/values.py": "_MANY_ITEMS = 2**60"}),
    "parts": ("50,000 rows", NO_PARTS),
    "node-parts": ("Node, 50,000 rows", NO_PARTS),
    "node-rehearsal": ("Node, 10 calls", {"guest/node/rehearsal.js": "module.exports.rehearse = () => {};"}),
    "node-bundle": ("Node, back to back", {"runtime/workers/node.py": "def _bundle(*_): return b''"}),
    "node-hurry": ("Node, back to back", {"runtime/workers/sources.py": "del NodeSandboxes.hurry"}),
    "node-tuning": ("Node, 2,000 calls", {"runtime/workers/node.py": "_TUNING = ()"}),
}


async def echo(v: int) -> int:
    return v


async def yielding(v: int) -> int:
    return await asyncio.sleep(0, v)


def sync_echo(v: int) -> int:
    return v


async def rows() -> list[dict]:
    return ROWS


async def serve(folder: str, workload: Workload) -> None:
    """Times a round for each line of its input, with the source in `folder`."""
    sys.path.insert(0, folder)
    from codemode import CodeMode

    async with CodeMode([echo, yielding, sync_echo, rows], language=workload.language) as cm:
        for _ in sys.stdin:
            began = time.perf_counter()
            for _ in range(workload.runs):
                assert (await cm.run(workload.script)).ok
            print((time.perf_counter() - began) / workload.runs, flush=True)


def start(workload: str, additions: dict[str, str], stack: ExitStack) -> subprocess.Popen:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for package in ("codemode", "sandbox"):
        shutil.copytree(ROOT / package, folder / package)
    for name, lines in additions.items():
        path = folder / "codemode" / name
        path.write_text(f"{path.read_text()}\n{lines}\n")
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    command = [sys.executable, __file__, "--serve", folder, workload]
    return stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))


def measure(workload: str, additions: dict[str, str]) -> list[float]:
    """The median seconds with the short cut, and without."""
    with ExitStack() as stack:
        sides = {start(workload, each, stack): [] for each in ({}, additions)}
        time.sleep(1)
        for _ in range(WORKLOADS[workload].rounds + 1):
            for side, times in sides.items():
                time.sleep(0.03 if WORKLOADS[workload].language == "python" else 0.2)  # for the next spare
                side.stdin.write(b"\n")
                side.stdin.flush()
                times.append(float(side.stdout.readline()))
    return [statistics.median(times[1:]) for times in sides.values()]


def main(names: list[str]) -> None:
    print(f"{'ms':16}{'workload':20}{'on':>9}{'off':>9}{'off/on':>8}")
    for name in names or SHORT_CUTS:
        workload, additions = SHORT_CUTS[name]
        on, off = measure(workload, additions)
        print(f"{name:16}{workload:20}{on * 1e3:9.2f}{off * 1e3:9.2f}{off / on:8.2f}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        asyncio.run(serve(sys.argv[2], WORKLOADS[sys.argv[3]]))
    else:
        main(sys.argv[1:])
