"""`codemode verify`: runs every probe, and prints each property against each backend."""

import argparse
import json
from collections import Counter
from dataclasses import asdict

import sandbox
from codemode.cli.terminal import printable
from codemode.verify import Finding, Report, verify

_BREACHED = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", help="one backend, auto or unsafe-none (default: each that works here)")
    parser.add_argument("--policy", default="strict", help="a profile's name or TOML file (default: strict)")
    parser.add_argument("--json", action="store_true", help="print every probe's finding as JSON")


def main(args: argparse.Namespace) -> int:
    policy = sandbox.Policy.load(args.policy)
    detected = [] if args.backend else sandbox.detect(policy)
    names = [each.name for each in detected if each.usable] or [args.backend or "auto"]
    report = verify([sandbox.select(name, policy) for name in names], policy)
    report.skipped |= {each.name: each.reason for each in detected if each.reason}
    statuses = {finding.status for finding in report.probes}
    if args.json:
        print(json.dumps({"policy": policy.name, **asdict(report)}, indent=2))
    else:
        print(printable(_table(policy, report)))
    if statuses <= {"unchecked"}:
        raise sandbox.SandboxUnavailable("no probe could be checked here; `codemode doctor` may say why")
    return _BREACHED if "breached" in statuses else 0


def _table(policy: sandbox.Policy, report: Report) -> str:
    backends = list(report.not_promised)
    cells: dict[str, dict[str, list[Finding]]] = {}
    for finding in report.probes:
        cells.setdefault(finding.name.partition(".")[0], {}).setdefault(finding.backend, []).append(finding)
    rows = [["", *backends]]
    rows += [
        [name.replace("_", " "), *(_count(found.get(backend, [])) for backend in backends)]
        for name, found in cells.items()
    ]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    lines = [policy.describe(), "", *("".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""]

    notes: dict[str, list[str]] = {}  # what several backends share is said once
    for finding in report.probes:
        if finding.status == "breached":
            runtimes = ", ".join(name for name, status in finding.runtimes.items() if status == "breached")
            notes.setdefault(f"BREACHED {finding.name} in {runtimes}", []).append(finding.backend)
        elif finding.status == "unchecked":
            notes.setdefault(f"not checked: {finding.name} in {finding.detail}", []).append(finding.backend)
    for backend, names in report.not_promised.items():
        if names:
            notes.setdefault(f"not promised: {', '.join(names)}", []).append(backend)
    lines += [f"{note} [{', '.join(where)}]" for note, where in notes.items()]
    lines += [f"not tried: {name}: {reason}" for name, reason in report.skipped.items()]
    runtimes = ", ".join(dict.fromkeys(name for finding in report.probes for name in finding.runtimes))
    return "\n".join([*lines, "", f"{_count(report.probes)}; runtimes: {runtimes}"])


def _count(findings: list[Finding]) -> str:
    words = {"breached": "BREACHED", "held": "held", "unchecked": "not checked"}
    counts: Counter[str] = Counter(finding.status for finding in findings)
    return ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status]) or "-"
