"""`tools`, and the calls that a script makes through it."""

from __future__ import annotations

import sys
from _thread import get_ident

from .failures import Slip
from .values import pack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any, NoReturn

    from .bridge import Bridge
    from .reader import Message

_GRACE_SECONDS = 0.5  # for calls under way when the script fails, so that their outcome is known


def running_loop() -> Any:
    asyncio = sys.modules.get("asyncio.events")
    return asyncio and asyncio._get_running_loop()


class Caller:
    """Makes a worker's calls, blocking or awaitable as the script that makes each was compiled."""

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge
        self.is_async: dict[str, bool] = {}  # by the script's file name
        self.unsent: dict[Call, None] = {}
        self.scheduled: set[int] = set()  # sent, neither answered nor cancelled
        self.known: set[str] = set()
        self.tools = Tools(self)
        self._main_thread = get_ident()
        self._futures: Any = None

    def begin(self, known: list[str]) -> None:
        self.known = set(known)
        vars(self.tools).clear()
        self.unsent.clear()

    def finish(self) -> None:
        """Fails for a call that was never awaited, and waits for those that were only scheduled."""
        for call in self.unsent:
            message = f"the call to {call.tool} was never awaited, so it was not made: put `await` before it"
            raise Slip("RuntimeError", message, call.filename, call.line)
        self.bridge.send()
        self.bridge.wait(lambda: self.scheduled.isdisjoint(self.bridge.waiting.copy()))

    def abandon(self) -> None:
        for number in list(self.scheduled):
            self.bridge.cancel(number)
        self.bridge.wait(lambda: not self.scheduled, _GRACE_SECONDS)

    def call(self, tool: str, args: Any, kwargs: Any) -> Any:
        message = {"type": "tool_call", "tool": tool, "kwargs": pack(kwargs)}
        if args:
            message["args"] = pack(list(args))
        frame: Any = sys._getframe(2)
        while frame and (filename := frame.f_code.co_filename) not in self.is_async:
            frame = frame.f_back
        if frame and self.is_async[filename] and (get_ident() == self._main_thread or running_loop()):
            return Call(self, message, filename, frame.f_lineno)
        return self.bridge.exchange(message)

    def call_tool(self, name: str, args: dict[str, Any] | None = None, /, **kwargs: Any) -> Any:
        """Calls the tool of exactly this name."""
        if not isinstance(name, str) or not isinstance(args, dict | None):
            raise TypeError("call_tool takes a tool's name and a dict of arguments")
        return self.call(name, (), {**(args or {}), **kwargs})

    def on_loops(self) -> Any:
        """The `futures` module. Importing it imports asyncio, and teaches its loops to send calls."""
        if self._futures is None:
            from . import futures

            self._futures = futures
        return self._futures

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
    """A call that is sent when awaited or scheduled. To asyncio it is a coroutine."""

    __slots__ = ("_steps", "caller", "filename", "line", "message")

    def __init__(self, caller: Caller, message: Message, filename: str, line: int) -> None:
        self.caller, self.message, self.filename, self.line = caller, message, filename, line
        self._steps: Generator[Any, Any, Any] | None = None
        caller.unsent[self] = None

    @property
    def tool(self) -> str:
        return self.message["tool"]  # type: ignore[no-any-return]

    def claim(self) -> None:
        if self.caller.unsent.pop(self, True):
            raise RuntimeError(f"this call to {self.tool} was already awaited; call the tool again")

    def __await__(self) -> Generator[Any, Any, Any]:
        self.claim()
        loop = running_loop()
        if not loop:
            return self.caller.bridge.exchange(self.message)
        return (yield from self.caller.on_loops().await_reply(self, loop))

    def send(self, value: Any) -> Any:
        self._steps = self._steps or self.__await__()
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        self.caller.unsent.pop(self, None)
        self._steps = self._steps or self.__await__()
        return self._steps.throw(*error)

    def close(self) -> None:
        self.caller.unsent.pop(self, None)
        if self._steps:
            self._steps.close()

    def _not_awaited(self, *_: object) -> NoReturn:
        raise TypeError(f"the call to {self.tool} has no result yet: put `await` before it")

    __getitem__ = __iter__ = __len__ = __contains__ = _not_awaited

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<call to {self.tool}, not awaited>"
