"""Drives a run on the caller's thread, with no event loop."""

from contextvars import copy_context
from queue import SimpleQueue

from codemode.runtime.concurrency.tasks import Outcome
from codemode.runtime.request import Request
from codemode.runtime.result import Result
from codemode.runtime.run import Run
from codemode.runtime.workers.pool import Pool


def drive(request: Request, pool: Pool) -> Result:
    run = pool.turnstile.hold(_complete, request, pool)
    _deliver(run, request, pool)
    return run.record.result()


def _complete(request: Request, pool: Pool) -> Run:
    run = Run(request, pool, has_loop=False)
    try:
        run.start()
        while not run.is_over:
            if run.events:
                _deliver(run, request, pool)
            run.turn(linger=True, block=True)
        run.close()
    except BaseException:  # not `finally`: Ctrl-C may come during the first close
        run.close()
        raise
    return run


def _deliver(run: Run, request: Request, pool: Pool) -> None:
    while run.events and request.on_event:
        pending = request.on_event(run.events.popleft())
        if hasattr(pending, "__await__"):
            outcomes: SimpleQueue[Outcome] = SimpleQueue()
            loop = pool.background.loop_for(request.on_event)
            loop.start(copy_context(), lambda same: same, (pending,), outcomes.put)
            if error := outcomes.get()[1]:
                raise error
