"""Lets a framework stop a script at one call, to ask a person, and go on later with no call made twice.

The script is killed, and later run again with its earlier calls answered from a journal. That differs
from `resume=`, which repairs a script: here a failure is replayed too, so the same path is taken.
"""

import base64
import builtins
import math
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio

from codemode.facade import CodeMode
from codemode.integrations.specs import Spec
from codemode.runtime.result import Event, Result
from codemode.tools import encoding
from codemode.tools.arguments import Arguments
from codemode.tools.images import Image

Entry = dict[str, str]
"""A call's `tool` and `arguments`, then its `value` or `error` once made. Plain, to suit checkpoints."""

_REORDERING_SECONDS = 1
_POLL_SECONDS = 0.005
_STOPPING = "the script is being stopped"
_ERRORS = {  # those that take just a message
    kind.__name__: kind
    for kind in vars(builtins).values()
    if isinstance(kind, type)
    and issubclass(kind, BaseException)
    and not issubclass(kind, UnicodeError | BaseExceptionGroup)
}


class Diverged(Exception):
    """A script did not repeat itself. The message is for the model."""


def arguments_of(entry: Entry) -> Arguments:
    return encoding.decode(entry["arguments"].encode())  # type: ignore[no-any-return]


def built_in_kind(error: BaseException) -> type[BaseException]:
    return next(kind for kind in type(error).__mro__ if kind in _ERRORS.values())


def settled(entry: Entry, outcome: Any) -> Entry:
    """`entry`, with the value that its call gave or the exception that it raised."""
    call = {"tool": entry["tool"], "arguments": entry["arguments"]}
    if isinstance(outcome, Exception):
        message = outcome.args[0] if isinstance(outcome, KeyError) and outcome.args else outcome
        return call | {"error": built_in_kind(outcome).__name__, "message": encoding.plain(str(message))}
    if isinstance(outcome, Image):  # so that the model still gets it as one
        call["image"] = outcome.mime_type
    try:
        return call | {"value": encoding.encode(outcome).decode()}
    except (TypeError, ValueError) as error:
        return settled(entry, TypeError(f"{entry['tool']} completed, but its result is of no use: {error}"))


class Attempt:
    """One run of a script. A call that raises one of `stops` ends it, and `run` raises that exception."""

    def __init__(self, mode: CodeMode, journal: Iterable[Entry], stops: tuple[type[Exception], ...]) -> None:
        self.journal = list(journal)
        self.stopped_at = -1
        """The place in the journal of the call that stopped the script."""
        self._mode, self._stops = mode, stops
        self._stop: Exception | None = None
        self._under_way = 0
        self._room = mode.limits.ledger or math.inf
        self._unclaimed: dict[str, dict[str, deque[int]]] = defaultdict(dict)
        for place, entry in enumerate(self.journal):
            self._unclaimed[entry["tool"]].setdefault(_key(entry), deque()).append(place)
            self._room -= len(entry.get("value", ""))

    async def run(
        self, script: str, specs: Iterable[Spec], call: Callable[[str, Arguments], Awaitable[Any]]
    ) -> Result:
        async def handle(name: str, arguments: Arguments) -> Any:
            entry = _entry(name, arguments)
            with anyio.move_on_after(_REORDERING_SECONDS):  # replies come at once now, so calls may overtake
                while self._differs(entry):
                    await anyio.sleep(_POLL_SECONDS)
            place = self._claim(entry)
            if self._is_made(place):
                return self._replay(place)
            if not self._stop:
                with self._making(place):
                    return self._record(place, await call(name, arguments))
            while self._under_way:  # their outcomes belong in the journal
                await anyio.sleep(_POLL_SECONDS)
            raise RuntimeError(_STOPPING)

        tools = [spec.tool(handle) for spec in specs]
        return self._unless_stopped(await self._mode.run(script, tools=tools, on_event=self._watch))

    def run_sync(self, script: str, specs: Iterable[Spec], call: Callable[[str, Arguments], Any]) -> Result:
        def handle(name: str, arguments: Arguments) -> Any:
            place = self._claim(_entry(name, arguments))
            if self._is_made(place):
                return self._replay(place)
            if not self._stop:
                with self._making(place):
                    return self._record(place, call(name, arguments))
            raise RuntimeError(_STOPPING)

        tools = [spec.tool(handle) for spec in specs]
        return self._unless_stopped(self._mode.run_sync(script, tools=tools, on_event=self._watch))

    @property
    def stopping_call(self) -> Entry:
        return self.journal[self.stopped_at]

    def _differs(self, entry: Entry) -> bool:
        """Whether this is a new call to a tool whose earlier calls have not all come again."""
        earlier = self._unclaimed[entry["tool"]]
        return bool(earlier) and _key(entry) not in earlier

    def _claim(self, entry: Entry) -> int:
        if self._differs(entry):
            self._stop = self._stop or Diverged(
                f"The script was paused for approval and then run again, but this time it called "
                f"{entry['tool']} with other arguments, so it was stopped. These calls were made:\n"
                + "\n".join(self._made()[-20:])
            )
        elif earlier := self._unclaimed[entry["tool"]]:
            places = earlier[key := _key(entry)]
            if len(places) == 1:
                del earlier[key]
            return places.popleft()
        self.journal.append(entry)
        return len(self.journal) - 1

    def _made(self) -> list[str]:
        return [f"- {call['tool']} {call['arguments']:.200}" for call in self.journal if "value" in call]

    def _is_made(self, place: int) -> bool:
        return "value" in self.journal[place] or "error" in self.journal[place]

    def _replay(self, place: int) -> Any:
        entry = self.journal[place]
        if "error" in entry:
            raise _ERRORS[entry["error"]](entry["message"])
        value = encoding.decode(entry["value"].encode())
        return Image(base64.b64decode(value["data"]), entry["image"]) if "image" in entry else value

    @contextmanager
    def _making(self, place: int) -> Iterator[None]:
        """Records a call's error. One that stops the script is held back, and leaves the call unmade."""
        unmade = self.journal[place]
        self.journal[place] = settled(unmade, RuntimeError("this call may or may not have been made"))
        self._under_way += 1
        try:
            yield
        except self._stops as stop:
            self.journal[place] = unmade
            if not self._stop:
                self._stop, self.stopped_at = stop, place
        except Exception as error:
            self.journal[place] = settled(unmade, error)
            raise
        finally:
            self._under_way -= 1

    def _record(self, place: int, value: Any) -> Any:
        entry = settled(self.journal[place], value)
        self._room -= len(entry.get("value", ""))
        if self._room < 0:
            entry = settled(entry, RuntimeError("this call completed earlier, but its result was not kept"))
        self.journal[place] = entry
        return value

    def _watch(self, _: Event) -> None:
        """Raising here kills the script, which could catch an error from the call itself."""
        if self._stop and not self._under_way:
            raise self._stop

    def _unless_stopped(self, result: Result) -> Result:
        if self._stop:
            raise self._stop
        return result


def _entry(tool: str, arguments: Arguments) -> Entry:
    return {"tool": tool, "arguments": encoding.encode(arguments).decode()}


def _key(entry: Entry) -> str:
    return encoding.canonical(entry["arguments"].encode())
