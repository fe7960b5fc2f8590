"""An event loop on a thread of its own, which runs errands for other threads.

A runner task takes errand after errand, so a new task is needed only when one has to wait.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

import anyio
import anyio.lowlevel

import sandbox
from codemode.runtime.concurrency.tasks import SLICE_SECONDS, Outcome, attempt, spawn

_LINGER_SECONDS = 0.0005


@dataclass(slots=True, eq=False)
class Errand:
    context: Context
    function: Callable[..., Any]
    args: Any
    on_outcome: Callable[[Outcome], object]
    is_cancelled: bool = False
    interrupt: Callable[[], object] = bool

    def cancel(self) -> None:
        self.is_cancelled = True
        self.interrupt()


class LoopThread:
    def __init__(self, kind: str) -> None:
        self._errands: SimpleQueue[Errand] = SimpleQueue()
        self._is_attended = False  # whether a runner is sure to look at the queue again
        self._waiting = 0
        self._tasks: set[object] = set()
        self._running: Future[None] = Future()
        threading.Thread(target=self._live, args=(kind,), name=f"codemode-{kind}", daemon=True).start()
        self._running.result()

    def start(
        self,
        context: Context,
        function: Callable[..., Any],
        args: Any,
        on_outcome: Callable[[Outcome], object],
    ) -> Errand:
        errand = Errand(context, function, args, on_outcome)
        self._errands.put(errand)
        if not self._is_attended:
            self._post(self._attend)
        return errand

    def stop(self) -> None:
        self._post(self._stopped.set)

    def _live(self, kind: str) -> None:
        try:
            anyio.run(self._serve, backend=kind)
        except BaseException as error:
            if self._running.done():
                raise
            self._running.set_exception(error)  # no descriptor for the loop, say

    async def _serve(self) -> None:
        self._post = sandbox.loop_inbox()
        self._loop = anyio.lowlevel.current_token().native_token
        self._stopped = anyio.Event()
        self._running.set_result(None)
        await self._stopped.wait()

    def _attend(self) -> None:
        if not self._is_attended and not self._errands.empty():
            self._is_attended = True
            spawn(self._loop, self._run_errands, Context(), self._tasks)

    def _step_aside(self) -> None:
        self._is_attended = False
        self._attend()

    async def _run_errands(self) -> None:
        """Until its time is up, none comes, or one has had to wait."""
        has_waited = False

        def on_suspend() -> None:
            nonlocal has_waited
            has_waited = True
            self._waiting += 1
            errand.interrupt = lambda: self._post(scope.cancel)
            if errand.is_cancelled:
                scope.cancel()
            self._step_aside()

        until = time.monotonic() + SLICE_SECONDS
        with anyio.CancelScope() as scope:
            while not has_waited and time.monotonic() < until:
                try:
                    errand = self._errands.get(not self._waiting, _LINGER_SECONDS)
                except Empty:
                    break
                if not errand.is_cancelled:
                    errand.on_outcome(await attempt(errand.context, errand.function, errand.args, on_suspend))
        if has_waited:
            self._waiting -= 1
        else:
            self._step_aside()
