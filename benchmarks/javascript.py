"""Times JavaScript beside starting Node for each script, and beside Python: `javascript.py [NODE]`."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from tempfile import NamedTemporaryFile

from codemode import CodeMode, Session, Tool

ROUNDS = 7
CALLS = 2000
SPARE_SECONDS = 0.15  # for the next spare to finish starting
OPTIONS = {"limit": 2, "tags": ["new", "paid", "café"], "range": {"low": 1.5, "high": 99}, "note": "x" * 300}
ROWS = [{"id": number, "name": f"customer {number}", "total": number * 1.5} for number in range(50_000)]

# What a run costs before its calls is taken off each job's time.
ONE_CALL = "await tools.echo({v: 1})", "await tools.echo(v=1)", 1
# Each job: what to divide its time by, the JavaScript, the Python, and the value that both must give.
JOBS = {
    **{
        f"{count:,} calls, one after another": (
            count,
            f"let n = 0; for (let i = 0; i < {count}; i++) n += await tools.echo({{v: 1}}); return n",
            f"n = 0\nfor i in range({count}):\n    n += await tools.echo(v=1)\nreturn n",
            count,
        )
        for count in (100, CALLS, 10_000)
    },
    "two tools, larger arguments": (
        CALLS,
        f"""let n = 0; for (let i = 0; i < {CALLS // 2}; i++) {{
            const found = await tools.search({{query: `customer ${{i}}`, options: {OPTIONS}}});
            n += await tools.echo({{v: found.options.limit}});
        }} return n""",
        f"""n = 0\nfor i in range({CALLS // 2}):
            found = await tools.search(query=f"customer {{i}}", options={OPTIONS})
            n += await tools.echo(v=found["options"]["limit"])\nreturn n""",
        CALLS,
    ),
    "calls all at once": (
        CALLS,
        f"(await Promise.all(Array.from({{length: {CALLS}}}, (_, v) => tools.echo({{v}})))).length",
        f"import asyncio\nlen(await asyncio.gather(*(tools.echo(v=v) for v in range({CALLS}))))",
        CALLS,
    ),
    "a helper, which blocks": (
        CALLS,
        f"for (let i = 0; i < {CALLS}; i++) load('key'); return 1",
        f"for i in range({CALLS}):\n    load('key')\nreturn 1",
        1,
    ),
    "50,000 rows in": (1, "(await tools.rows()).length", "len(await tools.rows())", len(ROWS)),
    "50,000 rows in and out": (1, "await tools.rows()", "await tools.rows()", ROWS),
}


def echo(v: int) -> int:
    return v


def search(query: str, options: dict) -> dict:
    return {"query": query, "options": options}


def rows() -> list:
    return ROWS


def seconds_for(mode: CodeMode | Session, script: str, expected: object) -> float:
    time.sleep(SPARE_SECONDS)
    began = time.perf_counter()
    result = mode.run_sync(script)
    elapsed = time.perf_counter() - began
    if result.value != expected:
        raise SystemExit(f"{script!r} gave {result.text}")
    return elapsed


def start_node(node: str, *arguments: str) -> None:
    command = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--unshare-all", node, *arguments]
    subprocess.run(command, check=True, env={"PATH": os.environ["PATH"]})  # NODE_* variables can slow it.


def seconds_to_start(node: str) -> float:
    time.sleep(SPARE_SECONDS)
    began = time.perf_counter()
    start_node(node, "-e", "1 + 1")
    return time.perf_counter() - began


def back_to_back(mode: CodeMode, node: str, runs: int = 60) -> None:
    """Our spares start side by side, so their floor is Nodes that do nothing, started on every core."""
    began = time.perf_counter()
    assert all(mode.run_sync("1 + 1").value == 2 for _ in range(runs))
    ours = (time.perf_counter() - began) / runs
    time.sleep(SPARE_SECONDS)
    began = time.perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as threads, NamedTemporaryFile(suffix=".js") as empty:
        list(threads.map(start_node, [node] * runs, [empty.name] * runs))
    floor = (time.perf_counter() - began) / runs
    print(f"back to back: {ours * 1e3:.1f} ms, where bare Nodes under bwrap take {floor * 1e3:.1f} ms")


def medians(pairs: list[Sequence[float]]) -> list[float]:
    return [statistics.median(side) for side in zip(*pairs, strict=True)]


def compare(title: str, javascript: CodeMode | Session, python: CodeMode | Session) -> None:
    def measure(in_javascript: str, in_python: str, expected: object) -> list[float]:
        turns = (javascript, in_javascript), (python, in_python)
        return medians([[seconds_for(*turn, expected) for turn in turns] for _ in range(ROUNDS)])

    def show(name: str, seconds: list[float]) -> None:
        print(f"{name:<34}" + "".join(f"{side * 1e6:>12,.1f}" for side in seconds), flush=True)

    print(f"\n{title + ', in µs':<34}{'JavaScript':>12}{'Python':>12}")
    show("a script with one call", bases := measure(*ONE_CALL))
    for name, (count, *job) in JOBS.items():
        show(name, [(total - base) / count for total, base in zip(measure(*job), bases, strict=True)])


def main(node: str) -> None:
    tools = [Tool.from_function(function, inline=True) for function in (echo, search, rows)]
    with CodeMode(tools, language="javascript", interpreter=node) as javascript, CodeMode(tools) as python:
        ours, fresh = medians(
            [(seconds_for(javascript, "1 + 1", 2), seconds_to_start(node)) for _ in range(ROUNDS)]
        )
        print(f"a trivial script: {ours * 1e3:.2f} ms")
        print(f"starting Node under bwrap for it: {fresh * 1e3:.0f} ms, {fresh / ours:.0f} times as long")
        back_to_back(javascript, node)
        compare("each in a new worker", javascript, python)
        with javascript.session() as in_javascript, python.session() as in_python:
            compare("in a session", in_javascript, in_python)


if __name__ == "__main__":
    main(shutil.which(sys.argv[1] if sys.argv[1:] else "node") or sys.exit("this needs Node"))
