"""Answers a resumed script's calls from the ledger, so that no effect happens twice.

A script that was paused or cut off, and is unchanged, first catches up: it gets the replies that it got
before, failures too, in the same order, and nothing new is done until it has had them all. An edited script,
and one that strays while catching up, has each call matched by its tool and arguments alone.
"""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from operator import attrgetter
from typing import Any

from codemode.runtime.calls.scheduler import WAIT, Step
from codemode.runtime.result import Call
from codemode.runtime.result.ledger import Ledger, digest
from codemode.tools import encoding
from codemode.tools.catalogue import Catalogue
from codemode.tools.gate import Refused
from codemode.tools.tool import Tool

_PATIENCE_SECONDS = 1  # for the next call in order, while another is held back for it
_Key = tuple[str, str]


class Replay:
    def __init__(
        self,
        ledger: Ledger,
        script: str,
        catalogue: Catalogue,
        clock: Iterator[int],
        wake: Callable[[Call], None],
    ) -> None:
        self._clock, self._wake = clock, wake
        self._unused: dict[Call, None] = {}
        self._reads: set[Call] = set()
        self._stale_before: float = 0
        """What was read before a change must not be given as the answer after it."""
        self._answers: dict[_Key, deque[Call]] = defaultdict(deque)
        self._waiting: dict[_Key, deque[Call]] = defaultdict(deque)
        self._unrepeatable: dict[_Key, Call] = {}
        self._unsettled: dict[str, dict[Call, None]] = defaultdict(dict)
        """By tool, the entries that must be repeated or checked before the tool can be called anew."""

        self._expected: dict[_Key, deque[Call]] = defaultdict(deque)
        self._early: dict[Call, Call] = {}  # calls that came before their turn, by their entries
        self._new: list[Call] = []
        self._progress_at = 0.0

        is_exact = ledger.is_unfinished and ledger.script == digest(script)
        carried, in_order, unmade = set(ledger.carried), [], []
        for entry in ledger.entries:
            tool, key = catalogue.get(entry.tool), _key(entry)
            is_read = bool(tool and tool.read_only)
            if entry.was_dropped:
                if not (entry.pause_id and ledger.is_unfinished):
                    unmade.append(entry)
                    continue
                self._waiting[key].append(entry)
                self._unsettled[entry.tool][entry] = None
            elif entry.encoded_result is not None or (is_exact and entry.encoded_error is not None):
                self._answers[key].append(entry)
                if is_read:
                    self._reads.add(entry)
                elif _may_have_acted(entry) and not entry.allows_correction:
                    self._unsettled[entry.tool][entry] = None
            elif _may_have_acted(entry) and not is_read:
                self._unused[entry] = None
                self._unrepeatable.setdefault(key, entry)
                # One whose result was not kept cannot be repeated, so it must be free to be left out.
                if not (entry.took_effect or entry.allows_correction):
                    self._unsettled[entry.tool][entry] = None
                continue
            else:
                unmade.append(entry)
                continue
            self._unused[entry] = None
            if is_exact and entry.turn and entry not in carried:
                self._expected[key].append(entry)
                in_order.append(entry)
        self._turns = deque(sorted(in_order, key=attrgetter("turn")))
        # One that was cancelled, or had failed before a later call began, may have been replaced by another.
        latest = {tool: max(entry.began for entry in entries) for tool, entries in self._unsettled.items()}
        self._unmade = Counter(
            _key(entry)
            for entry in (() if self._waiting else unmade)
            if entry.is_new and not entry.was_cancelled
            if (entry.ended or math.inf) > latest.get(entry.tool, 0)
        )
        """The calls that had no effect, and that the script wanted as well as those that may have had one."""

    @property
    def unused(self) -> list[Call]:
        return list(filter(self._can_answer, self._unused))

    @property
    def patience(self) -> float | None:
        """The seconds until it is time to `stop_catching_up`, if any call is held back."""
        if self._early or self._new:
            return self._progress_at + _PATIENCE_SECONDS - time.monotonic()
        return None

    def answer(self, tool: Tool, call: Call) -> Generator[Step, Any, Call | None]:
        """The entry that answers `call`, or None if it should be made. Refuses one that may be a repeat."""
        key = _key(call)
        entry = (yield from self._await_turn(key, call)) if self._turns else None
        if not entry:
            yield from self._await_catching_up(call)
            if entry := self._first(self._answers.get(key)) or self._first(self._waiting.get(key)):
                self._use(entry, call)
        if entry and not entry.was_dropped:
            if not tool.read_only:
                self._stale_before = max(self._stale_before, entry.ended)
            return entry
        if entry:
            yield from self._await_catching_up(call)
        elif not self.admits(call):
            raise self._refusal_of(call)
        if not tool.read_only:
            self._stale_before = math.inf
        return None

    def _await_turn(self, key: _Key, call: Call) -> Generator[Step, Any, Call | None]:
        self._progress_at = time.monotonic()
        if not (expected := self._expected.get(key)):
            return None
        entry = expected.popleft()
        if entry is not self._turns[0]:
            self._early[entry] = call
            yield WAIT
            if not self._turns:
                return None
        self._use(self._turns.popleft(), call)
        if not self._turns:
            self.stop_catching_up()
        elif following := self._early.pop(self._turns[0], None):
            self._wake(following)
        return entry

    def _await_catching_up(self, call: Call) -> Generator[Step, Any, None]:
        if self._turns:
            self._new.append(call)
            yield WAIT

    def stop_catching_up(self) -> None:
        for call in sorted((*self._early.values(), *self._new), key=attrgetter("id")):
            self._wake(call)
        self._turns.clear()
        self._early.clear()
        self._new.clear()

    def _can_answer(self, entry: Call) -> bool:
        return entry in self._unused and not (entry in self._reads and entry.began < self._stale_before)

    def _first(self, entries: deque[Call] | None) -> Call | None:
        while entries:
            if self._can_answer(entry := entries.popleft()):
                return entry
        return None

    def _use(self, entry: Call, call: Call) -> None:
        """From here on, `call` stands for the entry in the ledger."""
        del self._unused[entry]
        self._unsettled[entry.tool].pop(entry, None)
        call.began = entry.began
        if entry.was_dropped:
            call.pause_id, call.paused_by = entry.pause_id, entry.paused_by
            call.rewritten_digest, call.turn = entry.rewritten_digest, next(self._clock)

    def admits(self, call: Call) -> bool:
        """Whether a call that no entry answers is sure not to repeat one."""
        if (key := _key(call)) in self._unrepeatable:
            return False
        if self._unmade[key]:
            self._unmade[key] -= 1
            return True
        return not self._unsettled.get(call.tool)

    def _refusal_of(self, call: Call) -> Refused:
        earlier = self._unrepeatable.get(_key(call))
        if earlier and earlier.took_effect:
            return Refused(
                f"the earlier call {earlier} completed, but its result was not kept, and resuming never "
                "repeats a call. Leave it out, or run without resuming"
            )
        earlier = earlier or next(iter(self._unsettled[call.tool]))
        if earlier.was_dropped:
            return Refused(
                f"the script was paused at {earlier}, and this call differs from it, so no approval covers "
                "it. Repeat that call exactly, with arguments that do not depend on the time or on chance"
            )
        what = "completed, and this one differs from it" if earlier.took_effect else "may have taken effect"
        remedy = "Repeat that call exactly" if earlier.took_effect else "Check whether it did"
        return Refused(
            f"the earlier call {earlier} {what}, so this call could do the same thing twice. "
            f"{remedy}, or run without resuming to make a new call"
        )


def _may_have_acted(call: Call) -> bool:
    return call.took_effect or call.status == "unknown"


def _key(call: Call) -> _Key:
    return call.tool, encoding.canonical(call.encoded_arguments)
