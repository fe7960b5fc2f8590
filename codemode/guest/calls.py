"""`tools`, and the calls that a script makes through it."""

from __future__ import annotations

import sys
from _thread import _count as other_threads
from _thread import get_ident

from .errors import ToolError
from .failures import Slip
from .values import pack
from .wire import encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any, NoReturn

    from .bridge import Bridge
    from .loops import Link

    Origin = tuple[str, str, int, bool]
    """A call's tool, the script and line that made it, and whether that was on the main thread."""

_GRACE_SECONDS = 0.5  # for calls under way when the script fails, so that their outcome is known
_MAX_NOTES = 20


def running_loop() -> Any:
    # Another thread may be part of the way through importing asyncio.
    getter = getattr(sys.modules.get("asyncio.events"), "_get_running_loop", None)
    return getter and getter()


class Caller:
    """Makes a worker's calls, blocking or awaitable as the script that makes each was compiled."""

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge
        self.is_async: dict[str, bool] = {}  # by the script's file name
        self.is_ending = False  # whether the script's own last line has run
        self.unsent: dict[int, Origin] = {}  # by the id of each Call
        self.forgotten: list[Origin] = []  # calls that were freed unsent, and so can never be awaited
        self.scheduled: set[int] = set()  # sent from an event loop in this run, and not withdrawn
        self.notes: dict[str, int] = {}  # what was dropped, and how many times
        self.errors_seen = 0  # failed calls of this run whose errors are sure to have reached the script
        self.known: set[str] = set()
        self.tools = Tools(self)
        self._main_thread = get_ident()
        self._links: dict[Any, Link] = {}  # by event loop

    def begin(self, known: list[str]) -> None:
        self.known, self.is_ending, self.errors_seen = set(known), False, 0
        vars(self.tools).clear()
        self.unsent.clear()
        self.forgotten.clear()
        self.scheduled.clear()

    def finish(self) -> None:
        """Fails for a call that was never awaited, and waits for those that were only scheduled."""
        if self.forgotten:
            raise _never_awaited(self.forgotten[0])
        if self.unsent:
            for origin in list(self.unsent.values()):
                if origin[3] or not other_threads():  # a daemon may be just about to await its own
                    raise _never_awaited(origin)
        if self.scheduled:
            self.wait_for_scheduled()

    def wait_for_scheduled(self) -> None:
        self._wait_for(self.scheduled.copy(), None)

    def withdraw(self, number: int) -> None:
        if number in self.scheduled:
            self.scheduled.discard(number)
            if number in self.bridge.waiting:
                self.bridge.cancel(number)

    def abandon(self) -> set[int]:
        """Withdraws the calls that a failed script had scheduled, and gives their ids."""
        numbers = self.scheduled.copy()
        for number in sorted(numbers, reverse=True):  # or one could start in the place of another
            self.withdraw(number)
        return numbers

    def wait_briefly(self, numbers: set[int]) -> None:
        self._wait_for(numbers, _GRACE_SECONDS)

    def _wait_for(self, numbers: set[int], seconds: float | None) -> None:
        waiting = self.bridge.waiting
        self.bridge.wait(lambda: numbers.isdisjoint(waiting.copy()), seconds)

    def note(self, sentence: str) -> None:
        self.notes[sentence] = self.notes.get(sentence, 0) + 1

    def take_notes(self) -> list[str]:
        counts, self.notes = list(self.notes.items()), {}
        notes = [f"{note} ({count:,} times)" if count > 1 else note for note, count in counts]
        if len(notes) > _MAX_NOTES:
            left_out = sum(count for _, count in counts[_MAX_NOTES - 1 :])
            notes[_MAX_NOTES - 1 :] = [f"{left_out:,} more notes of these kinds are left out."]
        return [note.encode(errors="replace").decode() for note in notes]

    def call(self, tool: str, args: Any, kwargs: Any) -> Any:
        fields = {"type": "tool_call", "tool": tool, "kwargs": pack(kwargs)}
        if args:
            fields["args"] = pack(list(args))
        message = encode(fields)
        frame: Any = sys._getframe(2)
        while frame and (filename := frame.f_code.co_filename) not in self.is_async:
            frame = frame.f_back
        if frame and self.is_async[filename]:
            is_main = get_ident() == self._main_thread
            if (is_main and not self.is_ending) or running_loop():
                return Call(self, message, (tool, filename, frame.f_lineno, is_main))
        if self.forgotten:
            self.refuse_to_go_on()
        try:
            return self.bridge.exchange(message)
        except ToolError:
            self.count_error()
            raise

    def count_error(self) -> None:
        """On its main line, a script must catch an error or fail. Elsewhere a pool may swallow it."""
        if get_ident() == self._main_thread and not self.is_ending and not running_loop():
            self.errors_seen += 1

    def refuse_to_go_on(self) -> None:
        """The run is bound to fail, and the script may have taken a call for its result. It may clean up."""
        if not self.is_ending and sys.exception() is None:
            raise _never_awaited(self.forgotten[0])

    def call_tool(self, name: str, args: dict[str, Any] | None = None, /, **kwargs: Any) -> Any:
        """Calls the tool of exactly this name."""
        if not isinstance(name, str) or not isinstance(args, dict | None):
            raise TypeError("call_tool takes a tool's name and a dict of arguments")
        return self.call(name, (), {**(args or {}), **kwargs})

    def link(self, loop: Any) -> Link:
        if not (link := self._links.get(loop)):
            from .loops import Link

            for closed in [known for known in list(self._links) if known.is_closed()]:
                self._links.pop(closed, None)
            link = self._links[loop] = Link(self, loop)
        return link

    def find(self, path: str, error: type[Exception]) -> Tools:
        if path not in self.known:
            if problem := self.bridge.ask("find", path):
                raise error(problem)
            self.known.add(path)
        return Tools(self, path)


class Tools:
    """All tools, a group of them, or one. Its own attributes are dunders, which no tool is spelt as."""

    __slots__ = ("__caller__", "__dict__", "__name__")

    def __init__(self, caller: Caller, path: str = "") -> None:
        self.__caller__, self.__name__ = caller, path

    def __getattr__(self, name: str) -> Tools:
        if name[:2] == "__":
            raise AttributeError(name)
        path = f"{self.__name__}.{name}" if self.__name__ else name
        found = vars(self)[name] = self.__caller__.find(path, AttributeError)  # the next use skips all this
        return found

    def __getitem__(self, name: str) -> Tools:
        return self.__caller__.find(f"{self.__name__}.{name}" if self.__name__ else name, KeyError)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__caller__.call(self.__name__, args, kwargs)

    def __dir__(self) -> list[str]:
        return self.__caller__.bridge.ask("names", self.__name__)  # type: ignore[no-any-return]

    def __iter__(self) -> Any:
        return iter(dir(self))

    def __repr__(self) -> str:
        return f"<tools.{self.__name__}>" if self.__name__ else "<tools>"


class Call:
    """A call that is sent when awaited or scheduled. To asyncio it is a coroutine.

    Using it as if it were its result is an error, and it has no public attribute that a result might have.
    """

    __slots__ = ("__weakref__", "_caller", "_message", "_origin", "_steps")

    def __init__(self, caller: Caller, message: bytes, origin: Origin) -> None:
        self._caller, self._message = caller, message
        self._steps: Generator[Any, Any, Any] | None = None
        self._origin = caller.unsent[id(self)] = origin

    def __await__(self) -> Generator[Any, Any, Any]:
        caller = self._caller
        if not caller.unsent.pop(id(self), None):
            raise RuntimeError(f"this call to {self._origin[0]} was already awaited; call the tool again")
        if caller.forgotten:
            caller.refuse_to_go_on()
        if loop := running_loop():
            return caller.link(loop).send(self._message).__await__()
        return self._block()

    def _block(self) -> Generator[Any, Any, Any]:
        yield from ()
        try:
            return self._caller.bridge.exchange(self._message)
        except ToolError:
            self._caller.count_error()
            raise

    def send(self, value: Any) -> Any:
        if not self._steps:
            self._steps = self.__await__()
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        self._drop()
        return (self._steps or self._block()).throw(*error)  # which raises before its first line

    def close(self) -> None:
        self._drop()
        if self._steps:
            self._steps.close()

    def _drop(self) -> None:
        if self._caller.unsent.pop(id(self), None):
            tool, _, line, _ = self._origin
            self._caller.note(f"The call to {tool:.200} on line {line} was cancelled before it was made.")

    def __del__(self) -> None:
        if self._caller.unsent.pop(id(self), None):
            self._caller.forgotten.append(self._origin)

    def _not_awaited(self, *_: object) -> NoReturn:
        raise TypeError(f"the call to {self._origin[0]} has no result yet: put `await` before it")

    # Arithmetic, ordering and conversion to a number fail by themselves.
    __str__ = __format__ = __getitem__ = __iter__ = __len__ = __contains__ = _not_awaited
    __hash__ = object.__hash__  # asyncio keeps coroutines in sets and dicts

    def __bool__(self) -> bool:
        if sys._getframe(1).f_globals.get("__package__") != "asyncio":  # which tests it to show a task
            self._not_awaited()
        return True

    def __eq__(self, other: object) -> bool:
        if type(other) is not Call or (other is not self and id(self) in self._caller.unsent):
            self._not_awaited()
        return other is self  # the script is looking for one call among those that it has scheduled

    def __repr__(self) -> str:
        return f"<call to {self._origin[0]}, not awaited>"


def _never_awaited(origin: Origin) -> Slip:
    tool, filename, line, _ = origin
    message = f"the call to {tool} was never awaited, so it was not made: put `await` before it"
    return Slip("RuntimeError", message, filename, line)
