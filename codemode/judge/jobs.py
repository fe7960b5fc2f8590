"""Gives jobs to workers on behalf of one grade, and says what their endings mean."""

import marshal
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sandbox
from codemode.judge.grade import CaseGrade, Verdict
from codemode.judge.kinds import Kind
from codemode.judge.sandboxes import Sandboxes
from codemode.judge.worker import Worker, watch
from codemode.runtime.files.stdin import sealed_copy
from codemode.tools.large_values import finish
from sandbox.limits import format_size

_KEPT_BYTES = 4096


class Cancelled(Exception):
    """The task that awaited this grade has been cancelled."""


@contextmanager
def _sealed(data: bytes) -> Iterator[int]:
    """A file with no name, which a program can seek in and map, but not change."""
    fd = finish(sealed_copy(data))
    try:
        yield fd
    finally:
        os.close(fd)


class Jobs:
    """One grade's use of the sandboxes. Any thread may `cancel` it."""

    def __init__(self, sandboxes: Sandboxes) -> None:
        self.sandboxes = sandboxes
        self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True

    def check(self) -> None:
        if self._is_cancelled:
            raise Cancelled
        if self.sandboxes.is_closed:
            raise RuntimeError("this judge is closed")

    @contextmanager
    def started(
        self,
        kind: Kind,
        job: dict[str, Any],
        attachment: int,
        limits: sandbox.Limits,
        keep_files: bool = False,
    ) -> Iterator[Worker]:
        """A worker that has begun `job`. With `keep_files`, its scratch space outlasts it."""
        self.check()
        with _sealed(marshal.dumps(job)) as instructions:
            worker = self.sandboxes.source(kind).ready_worker([instructions, attachment])
            try:
                if keep_files:
                    worker.scratch = worker.process.open_scratch()
                worker.begin([instructions, attachment], limits, executes=job["role"] == "execute")
            except BaseException as error:
                worker.close()
                self.check()
                if isinstance(error, ConnectionError | ProcessLookupError):
                    raise sandbox.SandboxUnavailable("a worker died before it was given its job") from error
                raise
        with worker:
            yield worker

    @contextmanager
    def finished(
        self, kind: Kind, job: dict[str, Any], stdin: bytes, limits: sandbox.Limits, keep_files: bool = False
    ) -> Iterator[Worker]:
        """A worker that has reported, ended or passed a limit."""
        with _sealed(stdin) as attachment, self.started(kind, job, attachment, limits, keep_files) as worker:
            self.watch(worker)
            yield worker

    def watch(self, solution: Worker, tests: Worker | None = None) -> None:
        watch(solution, tests, check=self.check)
        for worker in filter(None, (solution, tests)):
            self.check_machine(worker)

    def check_machine(self, worker: Worker) -> None:
        """Raises if the worker was killed because its fork server or the supervisor died."""
        process, exit = worker.process, worker.exit
        if process and exit and exit.signal == signal.SIGKILL and not worker.limit and process.was_lost():
            self.check()
            raise sandbox.SandboxUnavailable(
                "the fork server died during this grade, or the supervisor: grade it again"
            )


def breach(worker: Worker) -> tuple[Verdict, str] | None:
    """The verdict and the message for a limit that the worker has passed."""
    limits = worker.limits
    match worker.limit:
        case "cpu_time":
            return "time_limit", f"it computed for more than {limits.cpu_time:g} s"
        case "timeout":
            return "time_limit", f"it computed or slept for more than {limits.timeout:g} s"
        case "memory":
            return "memory_limit", f"it held more than {format_size(limits.memory or 0)}"
        case "output":
            return "output_limit", f"it wrote more than {format_size(limits.output or 0)}"
        case "scratch":
            return "output_limit", "its files filled the scratch space"
        case "processes":
            return "error", f"it had more than {limits.processes} processes and threads"
    return None


def ending(worker: Worker) -> str:
    """How a worker ended, for one that should not have."""
    if not (exit := worker.exit):
        return "it closed its connection"
    if exit.signal:
        return f"it was killed by signal {exit.signal} ({signal.strsignal(exit.signal)})"
    return f"it exited with status {exit.exit_code}"


def graded(worker: Worker, verdict: Verdict, message: str) -> CaseGrade:
    """A limit that the worker has passed overrules `verdict`."""
    verdict, message = breach(worker) or (verdict, message)
    return CaseGrade(
        verdict,
        message[:_KEPT_BYTES],
        round(worker.usage.cpu_time, 6),
        worker.usage.peak_memory,
        worker.stdout[:_KEPT_BYTES].decode(errors="replace"),
        worker.stderr[-_KEPT_BYTES:].decode(errors="replace"),
    )
