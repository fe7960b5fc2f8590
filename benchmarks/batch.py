"""Checks `codemode batch` on HumanEval, times it beside a bare `python` for each problem, and grows it.

python benchmarks/batch.py HumanEval.jsonl[.gz] [--rounds N] [--lines N]

HumanEval is OpenAI's (github.com/openai/human-eval, MIT licence). The bare runs have no sandbox, so
give this only a file that you trust.
"""

import argparse
import gzip
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from codemode import Tool
from codemode.runtime.concurrency.cores import cores
from codemode.service.batch import run_batch

SAMPLES = 10  # as for pass@10
# What HumanEval imports, except hashlib: one problem needs it, and it would slow every fork.
IMPORTED = ("collections", "copy", "math", "random", "re", "string", "typing")


def program(problem: dict[str, str], body: str) -> str:
    return f"{problem['prompt']}{body}\n{problem['test']}\ncheck({problem['entry_point']})\n"


def write(path: Path, scripts: Iterable[str]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"id": n, "script": script}) + "\n" for n, script in enumerate(scripts))
    return path


def fresh_output(source: Path) -> Path:
    output = source.with_suffix(".out")
    output.unlink(missing_ok=True)
    return output


def command(source: Path) -> list[str]:
    return [sys.executable, "-m", "codemode", "batch", str(source), "-o", str(fresh_output(source))]


def batch(source: Path, *flags: str) -> None:
    subprocess.run([*command(source), *flags], check=True, capture_output=True)


def statuses(source: Path) -> dict[str, int]:
    with source.with_suffix(".out").open() as file:
        return dict(Counter(json.loads(line)["status"] for line in file))


def bare(scripts: list[str], *flags: str) -> None:
    with ThreadPoolExecutor(cores()) as threads:
        list(threads.map(lambda s: subprocess.run([sys.executable, *flags, "-c", s], check=True), scripts))


def bare_forks(source: Path) -> None:
    program = Path(__file__).with_name("bare_forks.py")
    # One more than the cores, so that none waits for the next fork.
    subprocess.run([sys.executable, "-I", "-S", program, source, str(cores() + 1), *IMPORTED], check=True)


def median_seconds(rounds: int, actions: dict[str, Callable[[], object]]) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(rounds):  # in turns, so that a change of load falls on all alike
        for name, action in actions.items():
            started = time.perf_counter()
            action()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(taken) for name, taken in seconds.items()}


def compare(folder: Path, scripts: list[str], rounds: int) -> None:
    once, samples = write(folder / "once.jsonl", scripts), write(folder / "samples.jsonl", scripts * SAMPLES)
    lone = write(folder / "lone.jsonl", ["1"])
    sampled = f"{SAMPLES} of each"
    seconds = median_seconds(
        rounds,
        {
            "bare python": lambda: bare(scripts),
            "bare python -I -S": lambda: bare(scripts, "-I", "-S"),
            "bare forks": lambda: bare_forks(once),
            f"bare forks, {sampled}": lambda: bare_forks(samples),
            "codemode batch": lambda: batch(once),
            "run_batch, already imported": lambda: run_batch(once, fresh_output(once)),
            f"codemode batch, {sampled}": lambda: batch(samples),
            "codemode batch --policy data": lambda: batch(once, "--policy", "data"),
            "lone": lambda: batch(lone),
        },
    )
    fixed_cost = seconds.pop("lone")

    def row(name: str, seconds_a_pass: float) -> None:
        ratio = seconds["bare python"] / seconds_a_pass
        print(f"  {name:<32}{len(scripts) / seconds_a_pass:6.0f} a second  {ratio:5.2f}x")

    print(f"{len(scripts):,} programs on {cores()} cores, from start to exit")
    for name, taken in seconds.items():
        row(name, taken / SAMPLES if name.endswith(sampled) else taken)
    print(f"Steady, without start and exit: the time that {SAMPLES - 1} more of each add")
    for name in ("bare forks", "codemode batch"):
        row(name, (seconds[f"{name}, {sampled}"] - seconds[name]) / (SAMPLES - 1))
    print(f"Start and exit, as a batch of one line: {fixed_cost * 1000:.0f} ms")


def grow(folder: Path, lines: int) -> None:
    source = write(folder / "grown.jsonl", (f"{n} * 2" for n in range(lines)))
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command(source), stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
    seconds = time.perf_counter() - started
    print(f"{lines:>9,} lines {seconds:7.1f} s  host's peak {peak / 2**20:5.1f} MiB  {statuses(source)}")


def echo(n: int) -> int:
    return n


def call_tools(folder: Path) -> None:
    """The calls of a tool that is not read-only are saved in a ledger, so that none is made twice."""
    source = write(folder / "calls.jsonl", ["for n in range(10): tools.echo(n)"] * 300)
    for read_only in (True, False):
        tools = [Tool.from_function(echo, read_only=read_only)]
        summary = run_batch(source, fresh_output(source), tools=tools)
        assert summary.statuses == {"ok": summary.total}
        print(f"Scripts of ten calls, {read_only=}: {summary.total / summary.seconds:.0f} a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("humaneval", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lines", type=int, default=100_000, help="of the larger batch; 0 skips it")
    args = parser.parse_args()
    with (gzip.open if args.humaneval.suffix == ".gz" else open)(args.humaneval, "rb") as file:
        problems = [json.loads(line) for line in file if line.strip()]
    right = [program(problem, problem["canonical_solution"]) for problem in problems]
    broken = [program(problem, "    return None\n") for problem in problems]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for label, scripts, expected in (("reference", right, "ok"), ("broken", broken, "error")):
            source = write(folder / f"{label}.jsonl", scripts)
            batch(source)
            print(f"{label} solutions: {statuses(source)}")
            if statuses(source) != {expected: len(problems)}:
                sys.exit(f"each should have been {expected!r}")
        if args.rounds:
            compare(folder, right, args.rounds)
            call_tools(folder)
        for lines in (args.lines // 10, args.lines) if args.lines else ():
            grow(folder, lines)


if __name__ == "__main__":
    main()
