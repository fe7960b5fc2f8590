"""Runs each step of a run's calls in its place, within the limit on calls at once.

All of its state belongs to the run's own thread. Other threads only post outcomes and ring.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Generator
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from codemode.runtime.concurrency.tasks import SLICE_SECONDS, Outcome
from codemode.runtime.limits import MIB
from codemode.runtime.result import Call
from codemode.runtime.workers.pool import Pool
from codemode.runtime.workers.worker import Worker
from codemode.tools.tool import Place

Step = tuple[Place, Callable[..., Any], tuple[Any, ...], Callable[..., Any], bool]
"""Where to call what with which arguments; the user's function behind it; whether it is the tool itself."""

MAX_BACKLOG = MIB  # of replies that the worker has not read: past it, no further call starts
_MAX_VALUES = 1_000_000  # likewise, in the arguments of calls under way: decoded, each takes some 70 bytes
_CANCELLED: Outcome = None, RuntimeError("the script cancelled it before it started")


class Job:
    __slots__ = ("call", "interrupt", "is_cancelled", "number", "step", "steps", "values")
    step: Step

    def __init__(self, number: int, call: Call, steps: Generator[Step, Outcome, None], values: int) -> None:
        self.number, self.call, self.steps = number, call, steps
        self.values, self.is_cancelled = values, False
        self.interrupt: Callable[[], None] | None = None


class Scheduler:
    def __init__(self, pool: Pool, worker: Worker, most_at_once: int | None, has_loop: bool) -> None:
        self.context = copy_context()
        self.for_the_loop: deque[Job] = deque()
        """Jobs whose next step the driver must await."""
        self._pool, self._worker, self._has_loop = pool, worker, has_loop
        self._free = most_at_once or math.inf
        self._values = 0
        self._jobs: dict[int, Job] = {}
        self._queue: deque[Job] = deque()
        self._serial: deque[Job] = deque()  # the first is running
        self._posted: deque[tuple[Job, Outcome]] = deque()

    def add(self, job: Job) -> None:
        self._jobs[job.number] = job
        self._queue.append(job)

    def cancel(self, number: int) -> None:
        if job := self._jobs.get(number):
            job.is_cancelled = True

    @property
    def has_work(self) -> bool:
        return bool(self._posted or (self._queue and self._has_room))

    @property
    def _has_room(self) -> bool:
        return self._free > 0 and self._values < _MAX_VALUES and self._worker.channel.backlog < MAX_BACKLOG

    def work(self) -> None:
        until = time.monotonic() + SLICE_SECONDS
        while self._posted:
            job, outcome = self._posted.popleft()
            was_serial = job.step[0] is Place.SERIAL
            self.advance(job, outcome)  # encodes its result, before the next call can change what that holds
            if was_serial:
                self._serial.popleft()
                if self._serial:
                    self._launch(self._serial[0])
        while self._queue and self._has_room and not self._worker.verdict:
            self._free -= 1
            self._values += self._queue[0].values
            self.advance(self._queue.popleft(), None)
            if time.monotonic() > until:
                return

    def advance(self, job: Job, outcome: Outcome | None) -> None:
        """Gives a job the outcome of its step, and starts its next."""
        try:
            job.step = job.steps.send(outcome)  # type: ignore[arg-type]
        except StopIteration:
            job.call.was_dropped = outcome is _CANCELLED
            self._free += 1
            self._values -= job.values
            job.interrupt = None  # it refers back to the job
            del self._jobs[job.number]
            return
        place = job.step[0]
        if place is Place.LOOP and self._has_loop:
            self.for_the_loop.append(job)
        elif place is Place.INLINE:
            outcome = self.begin(job) or _call(self.context.copy(), job.step)
            if isinstance(outcome[1], KeyboardInterrupt):
                raise outcome[1]
            self.advance(job, outcome)
        elif place is Place.SERIAL:
            self._serial.append(job)
            if len(self._serial) == 1:
                self._launch(job)
        else:
            self._launch(job)

    def begin(self, job: Job) -> Outcome | None:
        """Marks a step as started, or gives its outcome if it must not start."""
        if job.call.status != "unknown" and (job.is_cancelled or self._worker.verdict):
            return _CANCELLED
        if job.step[4]:
            job.call.status, job.call.error, job.call.was_dropped = "unknown", None, False
        return None

    def _launch(self, job: Job) -> None:
        self._worker.channel.fit_doorbell()
        place, function, args, written, _ = job.step
        if refusal := self.begin(job):
            self._posted.append((job, refusal))
        elif place in (Place.LOOP, Place.BACKGROUND):
            loop = self._pool.background.loop_for(written)
            job.interrupt = loop.start(self.context.copy(), function, args, partial(self._post, job)).cancel
        else:
            self._pool.threads.start(self._call_on_thread, job, self.context.copy())

    def _call_on_thread(self, job: Job, context: Context) -> Callable[[], None]:
        return partial(self._post, job, _call(context, job.step))

    def _post(self, job: Job, outcome: Outcome) -> None:
        self._posted.append((job, outcome))
        self._worker.channel.ring()

    def close(self) -> None:
        """Drops what has not started. A thread cannot be stopped, so its outcome stays unknown."""
        for job in self._jobs.values():
            if job.interrupt:
                job.interrupt()
            job.steps.close()
        self._jobs.clear()
        self.for_the_loop.clear()


def _call(context: Context, step: Step) -> Outcome:
    try:
        return context.run(step[1], *step[2]), None
    except BaseException as error:
        return None, error
