"""Runs a JSON-lines file of scripts or tasks, here or on a Ray cluster, and goes on where it stopped."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import sandbox
from codemode.runtime.concurrency.cores import cores
from codemode.service.batch.dispatch import Dispatcher, Summary
from codemode.service.batch.files import Input, Output
from codemode.service.batch.host import Host, LocalHost, Store, Work, shares
from codemode.service.batch.lines import BadLine

__all__ = ["BadLine", "Summary", "run_batch"]


def run_batch(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    workers: int | None = None,
    processes: int | None = None,
    ray: str | None = None,
    mix_settings: bool = False,
    on_progress: Callable[[Summary], object] | None = None,
    on_bad_line: Callable[[BadLine], object] | None = None,
    **options: Any,
) -> Summary:
    """Appends to `output` the result of each line of `source` that it lacks. `options` are `CodeMode`'s.

    On each machine, `workers` runs at once are shared among `processes` hosts. `ray` is a cluster's
    address. An output that was begun under other options is refused, unless `mix_settings` is set.
    `on_progress` gets the summary so far, and `on_bad_line` each line that cannot be run. They are called one
    at a time, on any thread.
    """
    from codemode.service.batch.scripts import Scripts

    # An iterator can be read only once, and the options are read for the settings too.
    options = {name: [*value] if isinstance(value, Iterator) else value for name, value in options.items()}
    if "policy" in options:  # here, since other machines may not have its file
        options["policy"] = sandbox.Policy.load(options["policy"])
    return run_work(
        Scripts(options), source, output, workers=workers, processes=processes, ray=ray,
        mix_settings=mix_settings, on_progress=on_progress, on_bad_line=on_bad_line,
    )  # fmt: skip


def run_work(
    work: Work,
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    workers: int | None,
    processes: int | None,
    ray: str | None,
    mix_settings: bool,
    on_progress: Callable[[Summary], object] | None,
    on_bad_line: Callable[[BadLine], object] | None,
    on_record: Callable[[bytes], object] | None = None,
) -> Summary:
    """As `run_batch`, for lines of any kind. `on_record` gets the JSON of each result, earlier ones too."""
    for name, count in (("workers", workers), ("processes", processes)):
        if count is not None and (type(count) is not int or count < 1):
            raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}")
    settings = work.settings()
    with Input(source) as lines, Output(output, lines, settings, mix_settings, on_record) as results:
        dispatcher = Dispatcher(lines, results, on_progress, on_bad_line)
        if dispatcher.summary.finished < lines.total:
            with _hosts(work, workers, processes, ray, dispatcher.store) as hosts:
                dispatcher.run(hosts)
        return dispatcher.summary


def _hosts(
    work: Work,
    workers: int | None,
    processes: int | None,
    ray: str | None,
    store: Store,
) -> AbstractContextManager[list[Callable[[], Host]]]:
    if ray is not None:
        from codemode.service.batch.ray import actors

        return actors(ray, work, workers, processes)
    if processes is None and work.shares_state:
        processes = 1  # tools may share state, so they are copied only when that is asked for
    parts = shares(cores(), workers, processes, work.runs_per_core)
    if len(parts) == 1:
        return nullcontext([partial(LocalHost, work, parts[0].workers, store)])
    from codemode.service.batch.process import ProcessHost

    return nullcontext([partial(ProcessHost, work, part.workers) for part in parts])
