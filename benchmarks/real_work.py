"""Times programs under `data`, two at once, beside an unsandboxed `python` for each.

The optional argument is hf_data/BigCodeBench.jsonl.gz, from bigcode-project/bigcodebench-annotation.
"""

import argparse
import ast
import gzip
import json
import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from outside import Ran, run_outside

from codemode import CodeMode

AT_ONCE = 2
TEMPORARY_FILE = """
import tempfile
with tempfile.NamedTemporaryFile("w+") as file:
    file.write("x" * 1000)
    file.seek(0)
    print(len(file.read()))
"""
GROUP_BY = """
import pandas as pd
orders = pd.DataFrame({"shop": [n % 7 for n in range(1000)], "total": range(1000)})
print(orders.groupby("shop")["total"].sum().to_dict())
"""
PRINTS = "for n in range(1_000_000):\n    print(n)"
# Programs that name these use the network or a display, signal other processes, or change pyenv's settings.
LEFT_OUT = re.compile(
    r"\b(socket|ssl|ftplib|smtplib|http\.(client|server)|urllib\.request|urlopen|webbrowser|turtle"
    r"|ping|wget|curl|xdg-open|pgrep|pkill|pyenv)\b"
)


def references(path: str) -> dict[str, str]:
    """Each reference solution that needs only the standard library, with its tests, as one program."""
    programs = {}
    with gzip.open(path, "rt") as lines:
        for task in map(json.loads, lines):
            source = f"{task['complete_prompt']}{task['canonical_solution']}\n{task['test']}\n"
            nodes = list(ast.walk(ast.parse(source)))
            names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
            names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
            is_standard = {name.partition(".")[0] for name in names} <= sys.stdlib_module_names
            if is_standard and not LEFT_OUT.search(source):
                programs[task["task_id"]] = f"{source}import unittest\nunittest.main()\n"
    return programs


def run_inside(mode: CodeMode, programs: list[str], at_once: int, plain: bool) -> tuple[float, list[Ran]]:
    def run(program: str) -> Ran:
        began = time.perf_counter()
        result = mode.run_sync(program, plain=plain)
        return Ran(int(not result.ok), result.stdout, time.perf_counter() - began)

    began = time.perf_counter()
    with ThreadPoolExecutor(at_once) as threads:
        ran = list(threads.map(run, programs))
    return time.perf_counter() - began, ran


def compare_rates(title: str, program: str, counts: tuple[int, int], backends: list[str], **options) -> None:
    seconds, outside = run_outside([program] * counts[0], AT_ONCE)
    theirs = counts[0] / seconds
    for backend in backends:
        with CodeMode(policy="data", backend=backend, **options) as mode:
            run_inside(mode, [program] * 4, AT_ONCE, plain=False)
            seconds, inside = run_inside(mode, [program] * counts[1], AT_ONCE, plain=False)
        if {ran[:2] for ran in (*outside, *inside)} != {(0, outside[0].stdout)}:
            raise SystemExit(f"{title} failed, or gave another result on {backend}")
        ours = counts[1] / seconds
        print(f"{title}, {backend}: {ours:.0f} a second, {ours / theirs:.1f} times the {theirs:.1f} outside")


def compare_prints(backends: list[str]) -> None:
    for backend in backends:
        with CodeMode(policy="data", backend=backend) as mode:
            pairs = [(run_inside(mode, [PRINTS], 1, True)[1], run_outside([PRINTS], 1)[1]) for _ in range(3)]
        if any(inside[:2] != outside[:2] for [inside], [outside] in pairs):
            raise SystemExit(f"the prints gave another result on {backend}")
        ours, theirs = (statistics.median(ran.seconds for [ran] in side) for side in zip(*pairs, strict=True))
        print(f"a million prints, {backend}: {ours:.2f} s, {ours / theirs:.2f} of the {theirs:.2f} s outside")


def compare_references(path: str, backends: list[str]) -> None:
    programs = references(path)
    theirs, outside = run_outside(list(programs.values()), AT_ONCE)
    passed = sum(ran.exit_code == 0 for ran in outside)
    print(f"BigCodeBench, outside: {passed} of {len(programs)} pass, in {theirs:.1f} s")
    for backend in backends:
        with CodeMode(policy="data", backend=backend) as mode:
            ours, inside = run_inside(mode, list(programs.values()), AT_ONCE, plain=True)
        each = list(zip(programs, inside, outside, strict=True))
        differing = [name for name, one, other in each if (one.exit_code == 0) != (other.exit_code == 0)]
        median = statistics.median(other.seconds / one.seconds for _, one, other in each)
        print(f"BigCodeBench, {backend}: {ours:.1f} s, {theirs / ours:.2f} times the rate outside")
        print(f"  the median program is {median:.1f} times as quick; other verdicts: {differing or 'none'}")
        slowest = sorted(each, key=lambda row: -row[1].seconds)[:10]
        print("  slowest:", ", ".join(f"{name} {one.seconds:.2f} s" for name, one, _ in slowest))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", metavar="BigCodeBench.jsonl.gz")
    parser.add_argument("--backend", action="append", help="(default: bwrap and landlock)")
    parser.add_argument("--only-data", action="store_true", help="skip the three small programs")
    args = parser.parse_args()
    backends = args.backend or ["bwrap", "landlock"]
    if not args.only_data:
        compare_rates("a temporary file", TEMPORARY_FILE, (60, 300), backends)
        compare_rates("a pandas group-by", GROUP_BY, (8, 100), backends, packages=["pandas"])
        compare_prints(backends)
    if args.data:
        compare_references(args.data, backends)


if __name__ == "__main__":
    main()
