"""Polls for a moment before either side sleeps: being woken takes longer than most replies do."""

from os import sched_yield
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

SPIN_SECONDS = 0.001
_STALL_SECONDS = 0.001
_REST = 50  # times a stall, which keeps stalls to 2% of a run


class Spinner:
    def __init__(self) -> None:
        self.is_on = False
        self._resting_until = 0.0

    def spin(self, poll: "Callable[[int], list[tuple[int, int]]]") -> list[tuple[int, int]]:
        if (ready := poll(0)) or (now := monotonic()) < self._resting_until:
            return ready
        until = now + SPIN_SECONDS
        while not ready and now < until:
            sched_yield()
            before, now = now, monotonic()
            if now - before > _STALL_SECONDS:
                # The core was not free after all, and a sleeper would get it sooner.
                self._resting_until = now + _REST * (now - before)
            ready = poll(0)
        return ready
