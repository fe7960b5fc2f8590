"""A thread that looks in every tick while runs last, even if their callers' loops are blocked."""

import threading
import time
from collections.abc import Callable

TICK_SECONDS = 0.01
_SESSION_TICK_SECONDS = 0.2  # while no run lasts, but a session's threads may
_LINGER_SECONDS = 0.3  # it stays awake this long after a run, so that the next need not wake it


class Watchdog:
    def __init__(self, look: Callable[[], bool], has_workers: Callable[[], object]) -> None:
        """`look` says whether a run lasts."""
        self._look, self._has_workers = look, has_workers
        self._alarm = threading.Event()
        self._awake_until = 0.0
        self._is_stopped = False
        threading.Thread(target=self._watch, name="codemode-watchdog", daemon=True).start()

    def wake(self) -> None:
        now = time.monotonic()
        was_asleep, self._awake_until = now > self._awake_until, now + _LINGER_SECONDS
        if was_asleep:
            self._alarm.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._alarm.set()

    def _watch(self) -> None:
        while not self._is_stopped:
            if time.monotonic() < self._awake_until:
                time.sleep(TICK_SECONDS)
            else:
                self._alarm.wait(_SESSION_TICK_SECONDS if self._has_workers() else None)
                self._alarm.clear()
                woken_at = self._awake_until - _LINGER_SECONDS
                time.sleep(max(0, woken_at + TICK_SECONDS - time.monotonic()))
            if self._look():
                self._awake_until = time.monotonic() + _LINGER_SECONDS
