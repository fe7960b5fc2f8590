"""`codemode verify`: runs every probe, and prints each property against each backend."""

import argparse
import json
import shlex
from collections import Counter
from contextlib import nullcontext
from dataclasses import asdict

import sandbox
from codemode.cli.terminal import printable
from codemode.verify import Finding, Report, verify, verify_wrapper
from codemode.verify.junit import junit

_BREACHED = 1
_BY_DESIGN = "That sandbox may allow some of this by design: its own documents say what it promises."


def configure(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument("--backend", help="one backend, auto or unsafe-none (default: each that works here)")
    subject.add_argument(
        "--wrapper", metavar='"PROGRAM ARGS"', help="probe another sandbox: a program that takes a command"
    )
    parser.add_argument("--policy", default="strict", help="a profile's name or TOML file (default: strict)")
    parser.add_argument("--json", action="store_true", help="print every probe's finding as JSON")
    parser.add_argument("--junit", metavar="FILE", help="also write the findings to this file as JUnit XML")


def main(args: argparse.Namespace) -> int:
    policy = sandbox.Policy.load(args.policy)
    words = None if args.wrapper is None else _split(args.wrapper)
    # It is opened first, so that a bad path costs no wait, and an earlier run's findings never pass for ours.
    with nullcontext() if args.junit is None else open(args.junit, "wb") as file:
        report = verify_wrapper(words, policy) if words else _verify_ours(args.backend, policy)
        if file:
            file.write(junit(report, policy.name, args.wrapper))
    if args.json:
        print(json.dumps({"policy": policy.name, **asdict(report)}, indent=2))
    else:
        print(printable(_table(policy, report, args.wrapper)))
    statuses = {finding.status for finding in report.probes}
    if statuses <= {"unchecked"}:
        advice = "the wrapper must run the command that follows it, and let that read Python's files"
        raise sandbox.SandboxUnavailable(
            f"no probe could be checked here; {advice if words else '`codemode doctor` may say why'}"
        )
    return _BREACHED if "breached" in statuses else 0


def _split(wrapper: str) -> list[str]:
    try:
        if words := shlex.split(wrapper):
            return words
    except ValueError as error:
        raise ValueError(
            f"--wrapper is split into words as a shell would, and that failed: {error}"
        ) from None
    raise ValueError('--wrapper is empty: give a program and its arguments, such as "firejail --quiet"')


def _verify_ours(backend: str | None, policy: sandbox.Policy) -> Report:
    """The probes run in a folder of their own, so a backend that would refuse this one is left out."""
    detected = [each for each in sandbox.detect(policy) if backend in (None, "auto", each.name)]
    refusals = {each.name: each.reason for each in detected if each.reason}
    names = [each.name for each in detected if each.usable] if detected else [backend or "auto"]
    if not names:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in refusals.items())
        raise sandbox.SandboxUnavailable(f"no sandbox can enforce policy {policy.name!r} here:{reasons}")
    report = verify([sandbox.select(name, policy) for name in (names[:1] if backend else names)], policy)
    report.skipped |= {} if backend else refusals
    return report


def _table(policy: sandbox.Policy, report: Report, wrapper: str | None) -> str:
    breach = "reachable" if wrapper else "BREACHED"  # What another sandbox allows may be its choice.
    backends = list(report.not_promised)
    cells: dict[str, dict[str, list[Finding]]] = {}
    for finding in report.probes:
        cells.setdefault(finding.name.partition(".")[0], {}).setdefault(finding.backend, []).append(finding)
    rows = [["", *backends]]
    rows += [
        [name.replace("_", " "), *(_count(found.get(backend, []), breach) for backend in backends)]
        for name, found in cells.items()
    ]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    heading = f"what a command can reach behind: {wrapper}\n{_BY_DESIGN}" if wrapper else policy.describe()
    lines = [heading, "", *("".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""]

    notes: dict[str, list[str]] = {}  # what several backends share is said once
    unchecked: dict[tuple[str, str], list[str]] = {}
    for finding in report.probes:
        if finding.status == "breached":
            runtimes = ", ".join(name for name, status in finding.runtimes.items() if status == "breached")
            notes.setdefault(f"{breach} {finding.name} in {runtimes}", []).append(finding.backend)
        elif finding.status == "unchecked":
            unchecked.setdefault((finding.detail, finding.backend), []).append(finding.name)
    for (detail, backend), names in unchecked.items():
        which = "any probe" if len(names) == len(report.probes) > 1 else ", ".join(names)
        notes.setdefault(f"not checked: {which} in {detail}", []).append(backend)
    left_out = f"not tried, since policy {policy.name!r} allows it" if wrapper else "not promised"
    for backend, names in report.not_promised.items():
        if names:
            notes.setdefault(f"{left_out}: {', '.join(names)}", []).append(backend)
    lines += [f"{note} [{', '.join(where)}]" for note, where in notes.items()]
    lines += [f"not tried: {name}: {reason}" for name, reason in report.skipped.items()]
    runtimes = ", ".join(dict.fromkeys(name for finding in report.probes for name in finding.runtimes))
    return "\n".join([*lines, "", f"{_count(report.probes, breach)}; runtimes: {runtimes}"])


def _count(findings: list[Finding], breach: str) -> str:
    words = {"breached": breach, "held": "held", "unchecked": "not checked"}
    counts: Counter[str] = Counter(finding.status for finding in findings)
    return ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status]) or "-"
