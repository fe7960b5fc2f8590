"""What the host learns of a run, and the `Result` that comes of it."""

import time
from collections import deque
from typing import Any

from codemode.runtime import endings
from codemode.runtime.calls.album import Album
from codemode.runtime.calls.helpers import Helpers
from codemode.runtime.calls.replies import Replies
from codemode.runtime.calls.steps import Calls
from codemode.runtime.capture import Capture
from codemode.runtime.rendering import is_cut
from codemode.runtime.request import Request
from codemode.runtime.result import Event, Result, Usage
from codemode.runtime.seat import Seat
from codemode.runtime.workers.pool import Pool
from codemode.runtime.workers.protocol import Done
from codemode.runtime.workers.worker import Worker


class Record:
    done: Done | None = None
    value: Any = None
    assigned: dict[str, Any] | None = None
    line: int | None = None
    """Where the script was when its time ran out."""
    exit_status: int | None = None
    verdict: str | None = None

    def __init__(self, request: Request, pool: Pool, worker: Worker, events: deque[Event] | None) -> None:
        self._request, self._pool, self._worker = request, pool, worker
        self._album = Album()
        replies = Replies(worker.channel, pool.language, self._album.add)
        self.helpers = Helpers(request, pool.language, self._album, replies)
        self.output = Capture(request.limits.output, events)
        self.calls = Calls(request, worker, replies, events)

    def result(self) -> Result:
        request, worker, done, album = self._request, self._worker, self.done, self._album
        ending: endings.Ending = "ok", None, None
        if not done or self.verdict not in (None, "closed"):
            done, ending = None, endings.killed(self.verdict, self.exit_status, request.limits, self.line)
        elif done.error:
            ending = endings.raised(done.error, request, self._pool.language, self._pool.policy)
        status, error, limit = ending
        wall_time = time.monotonic() - worker.began
        if done:  # the worker's own figures are finer than the watchdog's, but may only add to them
            usage = Usage(
                wall_time, max(worker.cpu_time, done.cpu_time), max(worker.peak_memory, done.peak_memory)
            )
        else:
            usage = Usage(wall_time, worker.cpu_time, worker.peak_memory)
        result = Result(
            status,
            self._pool.isolation,
            None if error else self.value,
            self.output.text("stdout"),
            self.output.text("stderr"),
            error,
            limit,
            self.calls.ledger,
            list(album.images.values()),
            usage,
            [f"{album.left_out} more images were left out."] * bool(album.left_out)
            + (done.notes if done else []),
            self.assigned or {},
            self.calls.replay.unused if self.calls.replay else (),
            request.limits.output_tokens,
            request.seat is not None,
        )
        if request.seat:
            self._remember(request.seat, result)
        return result

    def _remember(self, seat: Seat, result: Result) -> None:
        if not result.error:
            seat.store = self.helpers.store
        size = len(result.stdout) + len(result.stderr)
        size += len(self.done.value) + len(self.done.assigned) if self.done else 0
        if result.output_tokens and size > result.output_tokens // 2 and is_cut(result):
            seat.last_cut = result
        vars(result).pop("text", None)  # so that notes can still be added
