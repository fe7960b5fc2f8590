"""Answers a resumed script's calls from the record of earlier runs, so that no effect happens twice."""

from collections import deque

from codemode.runtime.result import Call, Result
from codemode.tools import encoding
from codemode.tools.catalogue import Catalogue
from codemode.tools.gate import Refused
from codemode.tools.tool import Tool


class Replay:
    def __init__(self, earlier: Result, catalogue: Catalogue) -> None:
        self._unused: dict[Call, int] = {}  # with the place of each in the record
        self._by_arguments: dict[tuple[str, str], deque[Call]] = {}
        self._reads: deque[Call] = deque()
        self._unsettled: dict[str, dict[Call, None]] = {}
        """By tool, the entries that must be repeated or checked before the tool can be called anew."""
        for call in (*earlier.calls, *earlier.unused_calls):
            tool = catalogue.get(call.tool)
            is_read, has_result = tool and tool.read_only, call.encoded_result is not None
            if not (has_result if is_read else call.took_effect or call.status == "unknown"):
                continue  # It is simply made again.
            self._unused[call] = len(self._unused)
            self._by_arguments.setdefault(_key(call), deque()).append(call)
            if is_read:
                self._reads.append(call)
            elif has_result or not (call.took_effect or call.allows_correction):
                # One whose result was not kept cannot be repeated, so it must be free to be left out.
                self._unsettled.setdefault(call.tool, {})[call] = None

    @property
    def unused(self) -> list[Call]:
        return list(self._unused)

    def answer(self, tool: Tool, call: Call) -> Call | None:
        """The entry that answers `call`, or None if it should be made. Refuses one that may be a repeat."""
        matches = [entry for entry in self._by_arguments.get(_key(call), ()) if entry in self._unused]
        if match := next((entry for entry in matches if entry.encoded_result is not None), None):
            place = self._unused.pop(match)
            self._by_arguments[_key(call)].remove(match)
            if not tool.read_only:
                self._unsettled.get(match.tool, {}).pop(match, None)
                self._forget_reads(before=place)
            return match
        if tool.read_only:
            return None
        if matches and matches[0].took_effect:
            raise Refused(
                f"the earlier call {matches[0]} completed, but its result was not kept, and resuming never "
                "repeats a call. Leave it out, or run without resuming"
            )
        unsettled = self._unsettled.get(tool.name, {})
        if earlier := matches[0] if matches else next(iter(unsettled), None):
            what = (
                "completed, and this one differs from it" if earlier.took_effect else "may have taken effect"
            )
            remedy = "Repeat that call exactly" if earlier.took_effect else "Check whether it did"
            raise Refused(
                f"the earlier call {earlier} {what}, so this call could do the same thing twice. "
                f"{remedy}, or run without resuming to make a new call"
            )
        self._forget_reads(before=float("inf"))
        return None

    def _forget_reads(self, before: float) -> None:
        """What was read before a change must not be given as the answer after it."""
        while self._reads and self._unused.get(self._reads[0], -1) < before:
            self._unused.pop(self._reads.popleft(), None)


def _key(call: Call) -> tuple[str, str]:
    return call.tool, encoding.canonical(call.encoded_arguments)
