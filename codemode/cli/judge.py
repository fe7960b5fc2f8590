"""`codemode judge`: a file of tasks or samples in, a file of grades out."""

from __future__ import annotations

import argparse
import gc
import sys
from typing import TYPE_CHECKING, Any

import sandbox
from codemode.cli import SCRIPT_FAILED
from codemode.cli.batch import add_batch_options, describe, progress_bar, reporter

if TYPE_CHECKING:
    from codemode.service.batch import BadLine
    from codemode.service.batch.grades import Scores


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="TASKS.jsonl", help="tasks, or with --problems samples; - is standard input")
    add_batch_options(parser, "GRADES.jsonl")
    add("--problems", metavar="FILE", help="problems in the format of human-eval, EvalPlus or MBPP")
    add("-k", "--k", default="1,10,100", metavar="K,K", help="report pass@k for these (default: %(default)s)")
    add("--workers", type=int, metavar="N", help="grades at once (default: two for each core)")
    add = parser.add_argument_group("for a task that does not say").add_argument
    add("--language")
    add("--together", action="store_true", help="run solution and tests in one process, where it can cheat")
    add("--all-cases", action="store_true", help="go on after a case has failed")
    add("--cpu-time", type=float, metavar="SECONDS", help="for each case (default: 10)")
    add("--timeout", type=float, metavar="SECONDS", help="spent computing or asleep, for each case")
    add("--memory", type=sandbox.parse_size, metavar="SIZE", help="for each case (default: 1 GiB)")
    add = parser.add_argument_group("sandbox").add_argument
    add("--package", "--packages", action="append", metavar="NAME", help="let solutions import this")
    add("--policy", help="a profile's name or TOML file, for what solutions may do")
    add("--backend", help="bwrap, unshare, landlock or sandbox-exec (default: the first that works)")
    add("--interpreter", metavar="PATH", help="the Python that solutions and tests run on")


def main(args: argparse.Namespace) -> int:
    if not all(k.strip().isdecimal() and int(k) for k in args.k.split(",")):
        raise ValueError(f"-k takes whole numbers from 1 up with commas between, not {args.k!r}")
    with sandbox.selecting(args.backend or "auto"):  # Another core makes the sandbox's trial run meanwhile.
        from codemode.judge.task import checked_task, named_limits
        from codemode.service.batch import run_work
        from codemode.service.batch.grades import Grading, Scores, read_problems
    gc.freeze()

    options, defaults = (
        _given(args, "backend", "interpreter"),
        _given(args, "language", "together", "all_cases"),
    )
    options["limits"] = named_limits(_given(args, "cpu_time", "timeout", "memory"))
    options["policy"] = args.policy and sandbox.Policy.load(args.policy)
    options["packages"] = args.package and [name for names in args.package for name in names.split(",")]
    checked_task({"solution": "", "tests": "", **defaults}, {})
    problems, fingerprint = None, ""
    bad_problems: list[BadLine] = []
    if args.problems:
        problems, fingerprint = read_problems(args.problems, bad_problems.append)
        for bad in bad_problems:
            reporter(args.problems)(bad)
        if not problems:
            raise ValueError(f"{args.problems} holds no problem")

    scores = Scores()
    with progress_bar() as show:
        summary = run_work(
            Grading(options, defaults, problems, fingerprint),
            args.source,
            args.output,
            workers=args.workers,
            processes=args.processes,
            ray=args.ray,
            mix_settings=args.mix_settings,
            on_progress=show,
            on_bad_line=reporter(args.source),
            on_record=scores.add,
        )
    print(describe(summary), file=sys.stderr)
    _print_scores(scores, [*map(int, args.k.split(","))], len(problems or ()), summary.bad_lines)
    return SCRIPT_FAILED if summary.bad_lines or bad_problems else 0


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {
        name: value for name in names if (value := getattr(args, name)) is not None and value is not False
    }


def _print_scores(scores: Scores, ks: list[int], known_problems: int, bad_lines: int) -> None:
    if not scores.problems:
        return
    rates = ", ".join(f"pass@{k} {rate:.4f}" for k, rate in scores.pass_at(ks).items())
    text = f"{rates or 'Too few samples for pass@k'}, over {scores.problems:,} problem"
    text += "s." if scores.problems != 1 else "."
    if known_problems > scores.problems:
        text += f" Another {known_problems - scores.problems:,} had no sample, and are left out."
    if bad_lines:
        text += " The bad lines are left out."
    if scores.together:
        text += f" {scores.together:,} ran together with their tests, and so could have cheated."
    print(text, file=sys.stderr)
