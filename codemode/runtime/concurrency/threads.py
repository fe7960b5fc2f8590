"""Threads for blocking work. They are daemons, so that a tool that hangs cannot keep the program alive."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Inbox = SimpleQueue[tuple[Callable[..., Any], tuple[Any, ...]] | None]
_MAX_IDLE = 32


class Threads:
    def __init__(self) -> None:
        self._idle: list[_Inbox] = []
        self._is_closed = False

    def start(self, function: Callable[..., Callable[[], object] | None], *args: Any) -> None:
        """Runs `function`, and then what it returns, by when its thread is free for the next job."""
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), name="codemode-tool", daemon=True).start()
        inbox.put((function, args))

    def _serve(self, inbox: _Inbox) -> None:
        while job := inbox.get():
            afterwards = job[0](*job[1])
            if len(self._idle) < _MAX_IDLE:
                self._idle.append(inbox)
            else:
                inbox.put(None)
            if afterwards:
                afterwards()
            if self._is_closed:
                return
            del job, afterwards

    def close(self) -> None:
        self._is_closed = True
        for inbox in self._idle.copy():
            inbox.put(None)


def on_new_thread(function: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="codemode-start", daemon=True).start()
    return future
