"""Runs a JSON-lines file of scripts, on this machine or a Ray cluster, and goes on where it stopped."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import sandbox
from codemode.runtime.concurrency.cores import cores
from codemode.service.batch.dispatch import Dispatcher, Summary
from codemode.service.batch.files import Input, Output
from codemode.service.batch.host import Host, LocalHost, has_tools, shares
from codemode.service.batch.lines import BadLine

__all__ = ["BadLine", "Summary", "run_batch"]


def run_batch(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    workers: int | None = None,
    processes: int | None = None,
    ray: str | None = None,
    on_progress: Callable[[Summary], object] | None = None,
    on_bad_line: Callable[[BadLine], object] | None = None,
    **options: Any,
) -> Summary:
    """Appends to `output` the result of each line of `source` that it lacks. `options` are `CodeMode`'s.

    On each machine, `workers` runs at once are shared among `processes` hosts. `ray` is a cluster's
    address. The callbacks are called one at a time, on any thread.
    """
    for name, count in (("workers", workers), ("processes", processes)):
        if count is not None and (type(count) is not int or count < 1):
            raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}")
    if "policy" in options:  # here, since other machines may not have its file
        options["policy"] = sandbox.Policy.load(options["policy"])
    with Input(source) as lines, Output(output, lines) as results:
        dispatcher = Dispatcher(lines, results, on_progress, on_bad_line)
        if dispatcher.summary.finished < lines.total:
            with _hosts(options, workers, processes, ray) as hosts:
                dispatcher.run(hosts)
        return dispatcher.summary


def _hosts(
    options: dict[str, Any], workers: int | None, processes: int | None, ray: str | None
) -> AbstractContextManager[list[Callable[[], Host]]]:
    if ray is not None:
        from codemode.service.batch.ray import actors

        return actors(ray, options, workers, processes)
    if processes is None and has_tools(options):
        processes = 1  # tools may share state, so they are copied only when that is asked for
    parts = shares(cores(), workers, processes, has_tools(options))
    if len(parts) == 1:
        return nullcontext([partial(LocalHost, options, parts[0].workers)])
    from codemode.service.batch.process import ProcessHost

    return nullcontext([partial(ProcessHost, options, part.workers) for part in parts])
