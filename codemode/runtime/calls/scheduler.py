"""Runs the steps of a run's calls, each in its place and within the limits on how many run at once.

All of its state belongs to the run's own thread. Other threads post outcomes and ring the doorbell, and
the one that runs sync tools may take the next that waits.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context, copy_context
from functools import partial
from typing import Any, Literal

import msgspec

from codemode.runtime.calls.sizes import MAX_VALUES
from codemode.runtime.concurrency.tasks import SLICE_SECONDS, Cancel, Outcome, TaskRunner
from codemode.runtime.limits import MIB
from codemode.runtime.result import Call
from codemode.runtime.workers.pool import Pool
from codemode.runtime.workers.worker import State, Worker
from codemode.tools.tool import Place, is_async

MAX_BACKLOG = MIB  # of replies that the worker has not read: past it, no further step starts
CANCELLED = RuntimeError("the script cancelled it before it started")
"""What a step raises in place of starting."""


Role = Literal["hook", "approver", "checkpoint", "tool", "reserve", "wait"]


class Step(msgspec.Struct, frozen=True):
    """A piece of the user's code that a call has to run."""

    role: Role
    place: Place
    function: Callable[..., Any]
    args: tuple[Any, ...]
    as_written: Callable[..., Any]
    """The user's own function, which shows what kind of event loop it needs."""
    encode: Callable[[Any], object] | None = None
    """Gives a stand-in for its result that no later call can change, or else None."""


def same(awaitable: Any) -> Any:
    return awaitable


WAIT = Step("wait", Place.INLINE, same, (), same)
"""It runs nothing, and ends when the call is woken."""


def reserve(place: Place) -> Step:
    """It runs nothing, and ends when the call holds the places that its tool will need."""
    return Step("reserve", place, same, (), same)


def run_hook(role: Role, hook: Callable[..., Any], *args: Any) -> Generator[Step, Outcome, Outcome]:
    answer, error = yield Step(role, Place.LOOP if is_async(hook) else Place.SERIAL, hook, args, hook)
    if isinstance(answer, Awaitable):
        answer, error = yield Step(role, Place.LOOP, same, (answer,), hook)
    return answer, error


class Job(msgspec.Struct, eq=False):
    """One call on its way through its steps."""

    number: int
    call: Call
    steps: Generator[Step, Outcome, None]
    values: int
    step: Step = WAIT
    queues: tuple["_Queue", ...] = ()
    """Those in which its step needs a place, in order."""
    wanted: int = 0
    """How many of those places it still lacks."""
    reserved: tuple["_Queue", ...] = ()
    interrupt: Cancel | None = None


class _Queue:
    __slots__ = ("free", "waiting")

    def __init__(self, places: float) -> None:
        self.free = places
        self.waiting: deque[Job] = deque()


class Scheduler:
    def __init__(
        self, pool: Pool, worker: Worker, tasks: TaskRunner | None, most_at_once: int | None, has_hooks: bool
    ) -> None:
        """`tasks` is the caller's event loop, if it has one."""
        self.is_asleep = False
        """Whether the run is waiting on the event loop, where a task that ends has to wake it."""
        self.is_frozen = False
        """Whether calls that have not begun are left as they are, because the run is about to pause."""
        self.waiting: dict[Call, Job] = {}
        self.approvals = 0
        """How many approvers are being asked."""
        self._pool, self._worker, self._tasks = pool, worker, tasks
        self._context = copy_context()
        # Hooks and approvers have queues of their own, so that they never wait for a tool.
        self._tools, self._hooks = _Queue(most_at_once or math.inf), _Queue(most_at_once or math.inf)
        self._serial_tools, self._serial_hooks = _Queue(1), _Queue(1)
        self._entrance = self._hooks if has_hooks else self._tools
        self._values = 0
        self._jobs: dict[int, Job] = {}
        self._new: deque[Job] = deque()
        self._unblocked: deque[Job] = deque()
        self._posted: deque[tuple[Job, Outcome]] = deque()
        self._woken: deque[Job] = deque()
        self._fault: BaseException | None = None
        self._closing = threading.Lock()  # No thread may start a tool once the run has given its account.

    def go_on(self, tasks: TaskRunner | None) -> None:
        """After a pause, for what may be another caller."""
        self._tasks, self._context, self.is_frozen = tasks, copy_context(), False

    def wake(self, call: Call) -> None:
        self._woken.append(self.waiting.pop(call))

    def add(self, job: Job) -> None:
        self._jobs[job.number] = job
        self._new.append(job)

    def cancel(self, number: int) -> None:
        """A tool that has started goes on."""
        if job := self._jobs.get(number):
            job.call.was_cancelled = True
            if job.call.status == "pending":  # The script must not get round a pause by giving up on it.
                self.is_frozen = True

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    @property
    def is_at_rest(self) -> bool:
        """Whether no call is under way, or about to be."""
        return len(self._jobs) == len(self.waiting) + (len(self._new) if self.is_frozen else 0)

    @property
    def has_work(self) -> bool:
        return bool(self._posted or self._fault or self._next_in_line())

    def _next_in_line(self) -> deque[Job] | None:
        if not (self._unblocked or self._new or self._woken) or self._worker.channel.backlog >= MAX_BACKLOG:
            return None
        if line := self._unblocked or self._woken:
            return line
        return self._new if self._entrance.free and self._values < MAX_VALUES and not self.is_frozen else None

    def work(self) -> None:
        """Raises what must end the run: a Ctrl-C in a tool, or the failure of an observer."""
        if self._fault:
            raise self._fault
        while self._posted:
            self._finish_step(*self._posted.popleft())
        until = time.monotonic() + SLICE_SECONDS
        while line := self._next_in_line():
            job = line.popleft()
            if line is self._new:
                self._values += job.values
                self._advance(job, None)
            elif line is self._woken:
                self._advance(job, None)
            else:
                self._start_step(job)
            if not (self._new or self._unblocked or self._woken):
                return
            if time.monotonic() > until or self._worker.stop_reason:
                return

    def _advance(self, job: Job, outcome: Outcome | None) -> None:
        """Gives a job the outcome of its step, and queues its next."""
        try:
            step = job.step = job.steps.send(outcome)  # type: ignore[arg-type]
        except StopIteration:
            self._values -= job.values
            del self._jobs[job.number]
            return None
        if step is WAIT:
            self.waiting[job.call] = job
            return None
        is_tool = step.role == "tool" or step.role == "reserve"
        shared = self._tools if is_tool else self._hooks
        if job.reserved and is_tool:
            job.queues, job.reserved, job.wanted = job.reserved, (), 0
            return self._start_step(job)
        if step.role == "checkpoint":  # They come one at a time, and must not wait for a person.
            job.queues = ()
        elif step.place is Place.SERIAL:
            job.queues = (shared, self._serial_tools if is_tool else self._serial_hooks)
        else:
            job.queues = (shared,)
        job.wanted = len(job.queues)
        return self._start_step(job)

    def _start_step(self, job: Job) -> None:
        while job.wanted:
            queue = job.queues[-job.wanted]
            job.wanted -= 1
            if not queue.free:
                return queue.waiting.append(job)
            queue.free -= 1
        step, call = job.step, job.call
        role, place, function, args = step.role, step.place, step.function, step.args
        if role == "approver":
            self.approvals += 1
            self._worker.pause_clock()
        elif role == "reserve":
            job.reserved = job.queues
            return self._advance(job, None)
        if call.was_dropped and (call.was_cancelled or self._worker.stop_reason) and role != "checkpoint":
            return self._posted.append((job, (None, CANCELLED)))
        if role == "tool":
            call.begin()
        context = self._context.copy()
        if place is Place.LOOP and self._tasks:
            job.interrupt = self._tasks.start(context, function, args, partial(self._finish_task, job))
        elif place is Place.INLINE:
            self._finish_here(job, _call(context, function, args))
        else:
            self._worker.channel.open_doorbell()
            if place is Place.LOOP or place is Place.BACKGROUND:
                loop = self._pool.loops.loop_for(step.as_written)
                job.interrupt = loop.start(context, function, args, partial(self._post, job))
            else:
                self._pool.threads.start(self._call_on_thread, job, context)
        return None

    def _finish_step(self, job: Job, outcome: Outcome) -> None:
        job.interrupt = None  # It refers back to the job.
        if job.step.role == "approver":
            self.approvals -= 1
            self._worker.resume_clock()
        for queue in job.queues:
            if queue.waiting:  # The place passes straight on, so that nothing overtakes.
                self._unblocked.append(queue.waiting.popleft())
            else:
                queue.free += 1
        self._advance(job, outcome)  # It encodes the result, before another call can change what that holds.

    def _finish_here(self, job: Job, outcome: Outcome) -> None:
        if isinstance(outcome[1], KeyboardInterrupt):  # On the caller's thread, it was meant for the caller.
            raise outcome[1]
        self._finish_step(job, outcome)

    def _finish_task(self, job: Job, outcome: Outcome) -> None:
        """Runs in the call's own task, which has nobody to raise to."""
        if not self._jobs:  # The run is over.
            return
        try:
            self._finish_here(job, outcome)
            if len(self._jobs) == 0:  # The worker is waiting for just this.
                self._worker.channel.flush()
        except BaseException as error:
            self._fault = error
        if self.is_asleep:
            self.is_asleep = False
            self._worker.channel.ring()

    def _call_on_thread(self, job: Job, context: Context) -> Callable[[], None]:
        """Goes on to the sync tools that wait behind this one, since a hand-over costs more than most do."""
        while True:
            step, serial = job.step, self._serial_tools
            outcome, following = _call(context, step.function, step.args), None
            is_awaited = serial in job.queues and serial.waiting and outcome[1] is None
            if is_awaited and step.encode and (encoded := _call(context, step.encode, outcome[:1])[0]):
                outcome, following = (encoded, None), self._pass_place_on(job)
            if not following:
                return partial(self._post, job, outcome)
            self._post(job, outcome)
            job, context = following, self._context.copy()

    def _pass_place_on(self, job: Job) -> Job | None:
        """Only the holder of the serial place takes from its queue, so the holder's thread can."""
        worker, following = self._worker, self._serial_tools.waiting[0]
        with self._closing:
            is_wanted = self._jobs and following.step.role == "tool" and not following.call.was_cancelled
            is_served = worker.state is State.RUNNING and worker.channel.backlog < MAX_BACKLOG
            if not (is_wanted and is_served) or worker.stop_reason:
                return None
            job.queues = (self._tools,)
            following.call.begin()
            return self._serial_tools.waiting.popleft()

    def _post(self, job: Job, outcome: Outcome) -> None:
        self._posted.append((job, outcome))
        self._worker.channel.ring()

    def close(self) -> None:
        """Drops what has not started. A thread cannot be stopped, so its outcome stays unknown."""
        with self._closing:
            jobs, self._jobs = self._jobs, {}
        for job in jobs.values():
            if job.interrupt:
                job.interrupt()
            job.steps.close()


def _call(context: Context, function: Callable[..., Any], args: tuple[Any, ...]) -> Outcome:
    try:
        return context.run(function, *args), None
    except BaseException as error:
        return None, error
