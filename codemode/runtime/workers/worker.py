"""The host's handle on one worker, and the limits that are enforced on it from outside."""

import math
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import sandbox
from codemode.guest.spinning import Spinner
from codemode.runtime.limits import Limits
from codemode.runtime.workers.channel import Channel
from codemode.runtime.workers.protocol import Decoder

START_SECONDS = 120
_LAST_WORDS_SECONDS = 0.02  # for a script that is out of time to say which line it is on
_CROWDED_LAST_WORDS_SECONDS = 0.2  # it may have to wait for a core first
_REAPING_SECONDS = 2
_CLOSING_SECONDS = 0.25


class Worker(ABC):
    """It exists as soon as its channel does. The process may still be on its way."""

    address_space: int | None = None
    """What it has mapped before any script, if the kernel is to limit what a script adds."""
    resident = 0
    own_threads = 0
    """Threads that the interpreter itself runs besides the script's."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.decoder = Decoder()
        self.spinner = Spinner()
        self.is_ready = False
        self.is_busy = False
        self.runs = 0
        self.last_id = 0
        self.began = time.monotonic()
        self.deadline = math.inf
        self.verdict: str | None = None
        """Why it is being killed: a limit's name, "start", "closed", or what it sent."""
        self.cpu_time = 0.0
        self.peak_memory = 0
        self.limits: Limits | None = None
        self._cpu_time_before: float | None = None
        self._meter: sandbox.Meter | None = None
        self._condemned_at = 0.0
        self._exited_at = math.inf
        self._stops = 0
        self._time_left: float | None = None
        self._lock = threading.RLock()  # between the run and the watchdog

    @abstractmethod
    def _greet(self) -> bytes:
        """Reads the socket for the first time."""

    @abstractmethod
    def why_unstarted(self) -> BaseException | str: ...

    @abstractmethod
    def _signal(self, number: int) -> None: ...

    @abstractmethod
    def _new_meter(self) -> sandbox.Meter | None: ...

    def _let_go(self) -> None:
        return

    def _scratch_is_full(self) -> bool:
        return False

    def meet(self) -> bool:
        """Reads its first message, which comes before any script. False if it ended without being ready."""
        self.is_ready = self._greet().startswith(b'{"type":"ready"}\n')
        return self.is_ready

    def nudge(self) -> None:
        """Tells a spare that a script is about to come."""
        self.channel.send(b"\n", b"", b"")
        self.channel.flush()

    def hurry(self) -> None:
        """A run has taken it."""
        return

    def finish(self) -> None:
        """After its one run."""
        self.kill("closed")

    def begin(self, limits: Limits) -> None:
        with self._lock:
            self.runs += 1
            self.limits, self._cpu_time_before, self.cpu_time, self.peak_memory = limits, None, 0.0, 0
            self.began = time.monotonic()
            self.deadline = self.began + (limits.timeout or math.inf)

    def rest(self) -> None:
        """Ends a run. Threads that it left behind stay under its other limits."""
        with self._lock:
            self.deadline, self._time_left = math.inf, None

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Keeps the time in this block, which may overlap others like it, out of the run's timeout."""
        with self._lock:
            if not self._stops:
                self._time_left, self.deadline = self.deadline - time.monotonic(), math.inf
            self._stops += 1
        try:
            yield
        finally:
            with self._lock:
                self._stops -= 1
                if not self._stops and self._time_left is not None:
                    self.deadline = time.monotonic() + self._time_left

    def kill(self, verdict: str) -> None:
        with self._lock:
            self._condemn(verdict)
            self._signal(signal.SIGKILL)
            if not self.is_ready:
                self.channel.hang_up()

    def note_exit(self) -> None:
        """Its socket should end next. It will not if that is forged, or a fork of ours holds the far end."""
        self._exited_at = min(self._exited_at, time.monotonic())

    def _condemn(self, verdict: str) -> None:
        if not self.verdict:
            self.verdict, self._condemned_at = verdict, time.monotonic()

    def inspect(self, is_crowded: Callable[[], bool]) -> None:
        """One look by the watchdog."""
        with self._lock:
            now = time.monotonic()
            if self.channel.is_closed:
                return
            if now > self._exited_at + _CLOSING_SECONDS:
                self._signal(signal.SIGKILL)
                self.channel.hang_up()
            elif self.verdict:
                grace = _CROWDED_LAST_WORDS_SECONDS if is_crowded() else _LAST_WORDS_SECONDS
                if now > self._condemned_at + grace:
                    self.kill(self.verdict)
                if now > self._condemned_at + _REAPING_SECONDS:
                    self.channel.hang_up()
            elif not self.limits:
                if now > self.deadline:
                    self.kill("start")
            elif breach := self._breach(self.limits, now):
                self._condemn(breach)
                self._signal(signal.SIGURG if breach in ("timeout", "cpu_time") else signal.SIGKILL)

    def _breach(self, limits: Limits, now: float) -> str | None:
        if now > self.deadline:
            return "timeout"
        self._meter = self._meter or self._new_meter()
        if not self._meter:
            return None
        most_memory = limits.memory and limits.memory + self.resident
        most_tasks = limits.processes and limits.processes + self.own_threads
        cpu_time, memory, tasks = self._meter.sample(most_memory, most_tasks)
        if self._cpu_time_before is None:  # taken here to keep it off the run's path, at the cost of one tick
            self._cpu_time_before = cpu_time
        self.cpu_time, self.peak_memory = cpu_time - self._cpu_time_before, max(memory, self.peak_memory)
        if most_memory and memory > most_memory:
            return "memory"
        if most_tasks and tasks > most_tasks:
            return "processes"
        if self._scratch_is_full():
            return "scratch"
        return "cpu_time" if limits.cpu_time and self.cpu_time > limits.cpu_time else None

    def close(self, wait: float = 0) -> None:
        with self._lock:
            if self.channel.is_closed:
                return
            self._condemn("closed")
            self._signal(signal.SIGKILL)
            if wait and self.is_ready:
                self.channel.wait_for_hang_up(wait)
            self.channel.close()
            self._let_go()
