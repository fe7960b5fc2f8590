"""The two ways to take a run to its end: awaited on the caller's event loop, or blocking its thread."""

import time
from contextvars import copy_context
from queue import SimpleQueue

import anyio

from codemode.runtime.concurrency.tasks import SLICE_SECONDS, Outcome, TaskRunner, current_runner
from codemode.runtime.request import Request
from codemode.runtime.result import Result
from codemode.runtime.run import Run
from codemode.runtime.workers.pool import Pool

_TASKS_AHEAD = 4  # They share one turn of the event loop, which costs as much as a task does.
_TURNS_AWAKE = 3  # of the event loop, while a tool is under way
_UNWINDING_SECONDS = 0.1  # for cancelled tools to run their `finally` blocks


async def run_awaited(request: Request, pool: Pool) -> Result:
    session, tasks = request.session, current_runner()
    if session and (waiting := session.turn.try_acquire()):
        await session.turn.wait(waiting)
    try:
        if waiting := pool.places.try_acquire():
            await pool.places.wait(waiting)
        try:
            run = Run.open(request, pool, tasks)
            try:
                await _drive(run, request, tasks)
            finally:
                run.close()
        finally:
            pool.places.release()
        until = time.monotonic() + _UNWINDING_SECONDS
        while tasks.unfinished and time.monotonic() < until:
            await anyio.sleep(0.001)
        if run.events:
            await _deliver_awaited(run, request)
        return run.result()
    finally:
        if session:
            session.turn.release()


async def _drive(run: Run, request: Request, tasks: TaskRunner) -> None:
    run.start()
    yield_at = 0.0  # The first turn of the caller's loop comes while the worker is busy anyway.
    while not run.is_over:
        if tasks.unstarted or time.monotonic() > yield_at:
            await tasks.checkpoint()
            yield_at = time.monotonic() + SLICE_SECONDS
        if run.events:
            await _deliver_awaited(run, request)
        elif tasks.has_started_one and not tasks.unfinished and not tasks.unstarted:
            await _turn_in_new_tasks(run, tasks)
        # To linger on the thread would keep a waiting tool from the event loop.
        elif not run.turn(linger=not tasks.unfinished) and not tasks.unstarted:
            await _wait_for_work(run, tasks)


async def _wait_for_work(run: Run, tasks: TaskRunner) -> None:
    """A tool that only takes a free lock or reads a cache is done sooner than we could fall asleep."""
    for _ in range(_TURNS_AWAKE if tasks.unfinished else 0):
        finished = tasks.finished
        await tasks.checkpoint()
        if tasks.finished > finished:
            return
    if run.patience is None:
        await anyio.wait_readable(run.fall_asleep())
    else:
        with anyio.move_on_after(run.patience):
            await anyio.wait_readable(run.fall_asleep())


async def _turn_in_new_tasks(run: Run, tasks: TaskRunner) -> None:
    """While async calls come one after another, their tasks are made while the worker is still busy."""
    faults: list[BaseException] = []

    def goes_on() -> bool:
        return tasks.has_started_one and not (tasks.unfinished or run.is_over or run.events or faults)

    def turn() -> None:
        try:
            if goes_on():
                tasks.has_started_one = False
                run.turn(linger=True)
        except BaseException as fault:
            faults.append(fault)

    while goes_on():
        for _ in range(_TASKS_AHEAD):
            tasks.start_ahead(copy_context(), turn)
        while tasks.unstarted:
            await tasks.checkpoint()
    if faults:
        raise faults.pop()


async def _deliver_awaited(run: Run, request: Request) -> None:
    while run.events and request.on_event:
        pending = request.on_event(run.events.popleft())
        if hasattr(pending, "__await__"):
            await pending


def run_blocking(request: Request, pool: Pool) -> Result:
    if request.session:
        return request.session.turn.hold(_run_in_turn, request, pool)
    return _run_in_turn(request, pool)


def _run_in_turn(request: Request, pool: Pool) -> Result:
    run = pool.places.hold(_complete, request, pool)
    _deliver_blocking(run, request, pool)
    return run.result()


def _complete(request: Request, pool: Pool) -> Run:
    run = Run.open(request, pool, None)
    try:
        run.start()
        while not run.is_over:
            if run.events:
                _deliver_blocking(run, request, pool)
            run.turn(linger=True, block=True)
        run.close()
    except BaseException:  # not `finally`: Ctrl-C may come during the first close
        run.close()
        raise
    return run


def _deliver_blocking(run: Run, request: Request, pool: Pool) -> None:
    while run.events and request.on_event:
        pending = request.on_event(run.events.popleft())
        if hasattr(pending, "__await__"):
            outcomes: SimpleQueue[Outcome] = SimpleQueue()
            loop = pool.loops.loop_for(request.on_event)
            loop.start(copy_context(), lambda same: same, (pending,), outcomes.put)
            if error := outcomes.get()[1]:
                raise error
