"""Hands the ledger to the caller a line at a time, so that the process may die at any point."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from codemode.runtime.calls.scheduler import WAIT, Step, run_hook
from codemode.runtime.result import Call
from codemode.runtime.result.ledger import Entry, Ledger, Writer, entry_of
from codemode.tools.tool import Place


class Inline(partial[None]):
    """A store that is quick enough to be called on the run's own thread, which spares it two wake-ups."""


class Checkpoints:
    def __init__(
        self, store: Callable[[str], object], ledger: Callable[[], Ledger], wake: Callable[[Call], None]
    ) -> None:
        self._store, self._ledger, self._wake = store, ledger, wake
        self._writer: Writer | None = None
        self._changed: dict[Call, bool] = {}  # with whether its tool is about to start
        self._queue: list[Call] | None = None
        """The calls that wait for the line that is being stored, if one is."""

    def note(self, call: Call) -> None:
        """For a change that can wait for the next line."""
        if call.began:
            self._changed[call] = False

    def save(self, call: Call, is_starting: bool = False) -> Generator[Step, Any, None]:
        """Ends once a stored line holds the call. Those that come while one is stored share the next."""
        self._changed[call] = is_starting
        while self._queue is not None:
            self._queue.append(call)
            yield WAIT
        if call in self._changed:
            self._queue = []
            store, line = self._store, self._next_line()
            if isinstance(store, Inline):
                _, error = yield Step("checkpoint", Place.INLINE, store, (line,), store)
            else:
                _, error = yield from run_hook("checkpoint", store, line)
            if error is not None:
                raise CheckpointFailed from error
            queue, self._queue = self._queue, None
            for waiting in queue:
                self._wake(waiting)

    def _next_line(self) -> str:
        changed, self._changed = self._changed, {}
        entries = [_entry(call, is_starting) for call, is_starting in changed.items()]
        if self._writer:
            return self._writer.changes(entries)
        self._writer, ledger = Writer(), self._ledger()
        latest = {entry.began: entry for entry in (*ledger.saved_entries(), *entries)}
        return self._writer.whole(ledger, list(latest.values()))


class CheckpointFailed(RuntimeError):
    """The function that stores the ledger raised this exception's cause."""

    def __str__(self) -> str:
        return f"the run was stopped, because its ledger could not be saved: {self.__cause__!r}"


def _entry(call: Call, is_starting: bool) -> Entry:
    entry = entry_of(call)
    if is_starting:
        entry.status, entry.error, entry.was_dropped, entry.turn = "unknown", None, False, 0
    return entry
