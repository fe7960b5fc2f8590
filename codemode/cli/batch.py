"""`codemode batch`: a file of scripts in, a file of results out."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from codemode.cli import SCRIPT_FAILED, options
from codemode.cli.terminal import printable

if TYPE_CHECKING:
    from codemode.service.batch import BadLine, Summary


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="IN.jsonl", help='lines of {"id", "script", "inputs"}, or - for standard input')
    add_batch_options(parser, "OUT.jsonl")
    options.add_options(parser)


def add_batch_options(parser: argparse.ArgumentParser, output: str) -> None:
    add = parser.add_argument
    add("-o", "--output", required=True, metavar=output, help="continued if it exists; - prints them")
    add("--mix-settings", action="store_true", help="continue an output that has results of other settings")
    add("--processes", type=int, metavar="N", help="host processes on each machine")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster")


def reporter(path: str) -> Callable[[BadLine], None]:
    return lambda bad: print(printable(f"{path}, line {bad.number}: {bad.problem}"), file=sys.stderr)


def main(args: argparse.Namespace) -> int:
    settings = options.settings(args)
    settings.pop("mode", None)
    with options.importing(settings):
        from codemode.service.batch import run_batch

    with redirect_stdout(sys.stderr), progress_bar() as show:
        summary = run_batch(
            args.source,
            args.output,
            processes=args.processes,
            ray=args.ray,
            mix_settings=args.mix_settings,
            on_progress=show,
            on_bad_line=reporter(args.source),
            **settings,
        )
    print(describe(summary), file=sys.stderr)
    return SCRIPT_FAILED if summary.bad_lines else 0


def _counts(summary: Summary) -> str:
    counts = [*summary.statuses.most_common(), ("bad", summary.bad_lines)]
    return printable(", ".join(f"{count:,} {status}" for status, count in counts if count))


def describe(summary: Summary) -> str:
    text = f"{summary.total:,} line{'s' * (summary.total != 1)}: {_counts(summary) or 'nothing to run'}."
    if summary.resumed:
        text += f" {summary.resumed:,} done earlier."
    if ran := summary.statuses.total() - summary.resumed:
        text += f" Ran {ran:,} in {summary.seconds:.1f} s."
    if summary.hosts_lost:
        text += f" Lost {summary.hosts_lost:,} host(s), whose unfinished lines went to others."
    return text


@contextmanager
def progress_bar() -> Iterator[Callable[[Summary], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        *columns, "{task.description}", console=console.Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda now: bar.update(task, total=now.total, completed=now.finished, description=_counts(now))
