"""`Judge`: warm sandboxes and a queue, behind one object."""

import os
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Self, TypeVar, Unpack

import sandbox
from codemode.judge.grade import Grade
from codemode.judge.grading import grade
from codemode.judge.jobs import Jobs
from codemode.judge.sandboxes import Sandboxes
from codemode.judge.task import LimitsLike, Task, TaskOptions, checked_task, named_limits
from codemode.runtime.concurrency.cores import cores
from codemode.runtime.concurrency.semaphore import FifoSemaphore
from codemode.runtime.concurrency.threads import Threads, on_new_thread

T = TypeVar("T")


class Judge:
    """Grades solutions, each in fresh sandboxed processes. Threads and tasks can share one.

    `limits` hold for each case of a task that names none of its own. `packages` are those that a Python
    solution may import; by default, whichever of numpy, scipy, pandas, sympy, networkx and sortedcontainers
    are installed. `policy` says what a solution may do; by default it has scratch space and processes of its
    own, and no other installed package. `interpreter` is the Python that solutions and tests run on, and
    `backend` names the sandbox. At most `workers` grades are under way at once, and the rest wait in order.
    """

    def __init__(
        self,
        *,
        limits: LimitsLike | None = None,
        packages: Iterable[str] | None = None,
        policy: str | os.PathLike[str] | sandbox.Policy | None = None,
        interpreter: str | os.PathLike[str] | None = None,
        backend: str = "auto",
        workers: int | None = None,
    ) -> None:
        if workers is not None and (type(workers) is not int or workers < 1):
            raise ValueError(f"workers must be a whole number from 1 up, not {workers!r}")
        self.workers = workers or 2 * cores()
        self.limits = named_limits(limits)
        if policy is None:  # An installed package may hold a benchmark's answers, as human-eval does.
            policy = replace(sandbox.Policy.load("data"), name="judge", packages=False)
        if packages is not None:
            packages = [packages] if isinstance(packages, str) else list(packages)
        self.policy = sandbox.Policy.load(policy)
        self._sandboxes = Sandboxes(
            self.policy, backend, os.fspath(interpreter) if interpreter else None, packages
        )
        self._places, self._threads = FifoSemaphore(self.workers), Threads()
        self._owner = os.getpid()
        self._close = weakref.finalize(self, _close, self._owner, self._sandboxes, self._threads)

    def grade_sync(self, **task: Unpack[TaskOptions]) -> Grade:
        """Grades a solution, and blocks meanwhile. Whatever the solution does wrong is in the grade.

        The keywords make up the `task`. `solution` is the untrusted source, in `language`. `limits` bound
        each of its processes, and `entry_point` names the function under test.

        `tests` is Python that asserts things of the solution, and `setup` is trusted Python that runs before
        it. With `together`, all of them share a process, in which the solution can cheat.

        Or else each of `cases` has `stdin` and `stdout`, or `args` and `expected`. Grading stops at the first
        that fails, unless `all_cases` is set. `tolerance`, `ignore_case` and `exact_spacing` adjust the
        comparison, and `checker`, which is Python that defines `check(stdin, expected, got)`, replaces it.

        A task that makes no sense raises TypeError or ValueError, and one whose own code fails by itself
        raises BadTask. A fault of the machine, such as a compiler that is not installed, raises
        SandboxUnavailable or OSError.
        """
        return self.grade_task(checked_task(task, self.limits))

    def grade_task(self, task: Task) -> Grade:
        """Like `grade_sync`, for a `task` that has been checked already."""
        return self._places.hold(grade, self._new_jobs(), task)

    async def grade(self, **task: Unpack[TaskOptions]) -> Grade:
        """Like `grade_sync`, with the same `task`, for asyncio and trio. Cancelling it kills the solution."""
        return await self.in_turn(partial(grade, task=checked_task(task, self.limits)))

    async def in_turn(self, work: Callable[[Jobs], T]) -> T:
        """Waits for a place in the queue, and then does `work` with the sandboxes, on a thread."""
        jobs, outcome = self._new_jobs(), Future[T]()

        def attempt() -> Callable[[], None]:
            try:
                return partial(outcome.set_result, work(jobs))
            except BaseException as error:
                return partial(outcome.set_exception, error)
            finally:
                self._places.release()

        if waiting := self._places.try_acquire():
            await self._places.wait(waiting)
        try:
            self._threads.start(attempt)
        except BaseException:
            self._places.release()
            raise
        try:
            return await sandbox.resolved(outcome)
        finally:
            jobs.cancel()

    def _new_jobs(self) -> Jobs:
        if os.getpid() != self._owner:
            raise RuntimeError(
                "this judge belongs to the process that this one was forked from: make another"
            )
        (jobs := Jobs(self._sandboxes)).check()
        return jobs

    def close(self) -> None:
        """Kills every worker. A grade that is under way raises RuntimeError."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await sandbox.resolved(on_new_thread(self.close))


def _close(owner: int, sandboxes: Sandboxes, threads: Threads) -> None:
    if os.getpid() == owner:
        sandboxes.close()
        threads.close()
