"""Drives a run from the caller's task, on trio or asyncio.

The caller's task does all the waiting. Async tools are awaited by runner tasks, and a runner takes call
after call, so a new task is needed only when a tool has to wait. Runners are not the caller's children:
a tool that is slow to give up must not hold back a timeout.
"""

import time

import anyio
import anyio.lowlevel

from codemode.runtime.concurrency.tasks import SLICE_SECONDS, attempt, spawn
from codemode.runtime.request import Request
from codemode.runtime.result import Result
from codemode.runtime.run import Run
from codemode.runtime.workers.pool import Pool
from codemode.tools.tool import Place

_UNWINDING_SECONDS = 0.1  # for cancelled tools to run their `finally` blocks


async def drive(request: Request, pool: Pool) -> Result:
    async with pool.turnstile:
        run = Run(request, pool, has_loop=True)
        runners = Runners(run)
        try:
            run.start()
            await runners.breathe()  # while the worker is busy anyway
            if run.worker.spinner.is_on and _expects_async_calls(request):
                await runners.hand_over()  # likewise
            while not run.is_over:
                if run.events:
                    await _deliver(run, request)
                elif run.scheduler.for_the_loop:
                    await runners.hand_over()
                elif not run.turn(linger=not runners.waiting):
                    if runners.are_alive:
                        run.channel.fit_doorbell()
                    await anyio.wait_readable(run.channel.waitable())
                elif time.monotonic() > runners.breathe_at:
                    await runners.breathe()
        finally:
            run.close()
            runners.cancel()
    if runners.fault:
        raise runners.fault
    if runners.waiting:
        await runners.unwound()
    if run.events:
        await _deliver(run, request)
    return run.record.result()


def _expects_async_calls(request: Request) -> bool:
    tools = map(request.catalogue.get, request.mentions)
    return any(tool and tool.place is Place.LOOP for tool in tools)


async def _deliver(run: Run, request: Request) -> None:
    while run.events and request.on_event:
        pending = request.on_event(run.events.popleft())
        if hasattr(pending, "__await__"):
            await pending


class Runners:
    def __init__(self, run: Run) -> None:
        self.fault: BaseException | None = None
        self.waiting = 0
        """Tools that are waiting for something, which polling here would keep from them."""
        self.breathe_at = 0.0
        self._run = run
        self._one_is_starting = False
        self._handed_back: anyio.Event | None = None
        self._scopes: set[anyio.CancelScope] = set()
        self._tasks: set[object] = set()

    async def breathe(self) -> None:
        await anyio.lowlevel.checkpoint()
        self.breathe_at = time.monotonic() + SLICE_SECONDS

    @property
    def are_alive(self) -> bool:
        return self._one_is_starting or bool(self._scopes)

    async def hand_over(self) -> None:
        """Lets a runner drive until it has to wait. Where tools never do, no descriptor is watched."""
        self._handed_back = anyio.Event()
        self._add()
        await self._handed_back.wait()

    def _wake_caller(self, is_needed: bool) -> None:
        if self._handed_back:
            self._handed_back.set()
            self._handed_back = None
        elif is_needed:
            self._run.channel.ring()

    def _add(self) -> None:
        if not self._one_is_starting:
            self._one_is_starting = True
            loop = anyio.lowlevel.current_token().native_token
            spawn(loop, self._serve, self._run.scheduler.context.copy(), self._tasks)

    async def _serve(self) -> None:
        self._one_is_starting = False
        run = self._run
        with anyio.CancelScope() as scope:
            self._scopes.add(scope)
            try:
                await self._take_calls()
                self._step_aside()
            except BaseException as error:
                if not run.is_over:
                    self.fault, run.is_over = error, True
                self._wake_caller(is_needed=True)
            finally:
                self._scopes.remove(scope)

    async def _take_calls(self) -> None:
        run, scheduler = self._run, self._run.scheduler
        has_waited = False

        def on_suspend() -> None:
            nonlocal has_waited
            has_waited = True
            self.waiting += 1
            self._step_aside()

        while not run.is_over:
            if not scheduler.for_the_loop:
                if run.events or not run.turn(linger=not self.waiting):
                    return
                if time.monotonic() > self.breathe_at:
                    await self.breathe()
                continue
            job = scheduler.for_the_loop.popleft()
            _, function, args, _, _ = job.step
            outcome = scheduler.begin(job) or await attempt(
                scheduler.context.copy(), function, args, on_suspend
            )
            self.waiting -= has_waited
            has_waited = False
            if isinstance(outcome[1], KeyboardInterrupt):
                raise outcome[1]
            if not run.is_over:
                scheduler.advance(job, outcome)

    def _step_aside(self) -> None:
        """Sees that nothing is left undone while this runner waits or ends."""
        run = self._run
        if not run.is_over:
            run.channel.flush()
            if run.scheduler.for_the_loop:
                self._add()
        self._wake_caller(bool(run.is_over or run.events or (run.has_work and not self._one_is_starting)))

    def cancel(self) -> None:
        for scope in self._scopes:
            scope.cancel()

    async def unwound(self) -> None:
        until = time.monotonic() + _UNWINDING_SECONDS
        while self.waiting and time.monotonic() < until:
            await anyio.sleep(0.001)
