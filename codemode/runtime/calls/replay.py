"""Answers a resumed script's calls from the record of earlier runs, so that no effect happens twice."""

from collections import deque

from codemode.runtime.result import Call, Result
from codemode.tools import encoding
from codemode.tools.gate import Refused
from codemode.tools.tool import Tool


class Replay:
    def __init__(self, earlier: Result) -> None:
        self._unused: dict[str, dict[Call, None]] = {}
        self._by_arguments: dict[tuple[str, str], deque[Call]] = {}
        for call in (*earlier.calls, *earlier.unused_calls):
            if call.took_effect or call.status == "unknown":  # one that failed is simply tried again
                self._unused.setdefault(call.tool, {})[call] = None
                self._by_arguments.setdefault(_key(call), deque()).append(call)

    @property
    def unused(self) -> list[Call]:
        return [call for calls in self._unused.values() for call in calls]

    def answer(self, tool: Tool, call: Call) -> bytes | None:
        """The recorded result, or None if the call should be made. Refuses one that may be a repeat."""
        unused = self._unused.get(tool.name)
        if not unused:
            return None
        matches = self._by_arguments.get(_key(call), deque())
        match = next((earlier for earlier in matches if earlier.encoded_result is not None), None)
        if match:
            matches.remove(match)
            del unused[match]
            return match.encoded_result
        if matches and matches[0].took_effect:
            raise Refused(
                f"the earlier call {matches[0]} completed, but its result was not kept, and resuming never "
                "repeats a call. Leave it out, or run without resuming"
            )
        if tool.read_only:
            return None
        earlier = matches[0] if matches else next(iter(unused))
        what = "completed, and this one differs from it" if earlier.took_effect else "may have taken effect"
        remedy = "Repeat that call exactly" if earlier.took_effect else "Check whether it did"
        raise Refused(
            f"the earlier call {earlier} {what}, so this call could do the same thing twice. "
            f"{remedy}, or run without resuming to make a new call"
        )


def _key(call: Call) -> tuple[str, str]:
    return call.tool, encoding.canonical(call.encoded_arguments)
