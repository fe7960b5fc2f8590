"""Runs modules of CPython's own test suite under `data`, as plain programs, and outside, to compare.

It needs a Python that has its `test` package. Tests that use the network are left out.
"""

import argparse
import json
import sys

from outside import TIMEOUT, run_outside

from codemode import CodeMode, Limits

MODULES = ("json", "io", "threading", "subprocess", "tempfile", "sqlite3", "logging", "asyncio.test_tasks")
MARK = "\nOutcomes: "
PROGRAM = """
import json, re, test.support, unittest

NETWORK = re.compile(r"(Socket|Datagram|SysLog|SMTP|HTTP)Handler|test_builtin_handlers|test_listen_")
test.support.use_resources = []  # No network, and none of the tests that need much time or memory.

def cases(suite):
    for item in suite:
        yield from cases(item) if isinstance(item, unittest.TestSuite) else [item]

if __name__ == "__main__":
    found = cases(unittest.defaultTestLoader.loadTestsFromName("test.test_" + MODULE))
    wanted = [case for case in found if not NETWORK.search(case.id())]
    outcomes = {case.id(): ["passed", ""] for case in wanted}
    result = unittest.TestSuite(wanted).run(unittest.TestResult())
    for outcome, reports in ("skipped", result.skipped), ("failed", result.failures + result.errors):
        for case, why in reports:
            outcomes[getattr(case, "test_case", case).id()] = [outcome, why.strip()[-DETAIL:]]
    print(MARK + json.dumps(outcomes))
"""


def outcomes_in(stdout: str) -> dict[str, list[str]]:
    """Each test's outcome and the reason for it. A program that died has none."""
    return json.loads(stdout.rpartition(MARK)[2]) if MARK in stdout else {}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=MODULES, metavar="MODULE")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--detail", type=int, default=150, help="characters of each reason to show")
    args = parser.parse_args()
    differences = 0
    limits = Limits(timeout=TIMEOUT, cpu_time=None, memory=4 << 30, processes=1000)
    with CodeMode(policy="data", backend=args.backend, limits=limits) as mode:
        for module in args.modules:
            program = f"MODULE, MARK, DETAIL = {module!r}, {MARK!r}, {args.detail}\n{PROGRAM}"
            result = mode.run_sync(program, plain=True)
            ours, theirs = outcomes_in(result.stdout), outcomes_in(run_outside([program], 1)[1][0].stdout)
            if not (ours and theirs):
                raise SystemExit(f"test_{module} did not finish on both sides:\n{result.text[-2000:]}")
            absent = ["absent", ""]
            names = [n for n in sorted(ours | theirs) if ours.get(n, absent)[0] != theirs.get(n, absent)[0]]
            passed = sum(outcome == "passed" for outcome, _ in ours.values())
            print(f"test_{module}: {len(theirs)} tests, {passed} pass, {len(names)} differ", flush=True)
            for name in names:
                outcome, why = ours.get(name, absent)
                print(f"  {name}: {outcome}, but {theirs.get(name, absent)[0]} outside: {why!r}", flush=True)
            differences += len(names)
    return int(bool(differences))


if __name__ == "__main__":
    sys.exit(main())
