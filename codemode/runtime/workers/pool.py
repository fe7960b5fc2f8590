"""Keeps spare workers ready, lends them to runs, and closes them. A worker serves one run or one session."""

import os
import signal
import threading
import time
from collections import deque
from contextlib import suppress

import sandbox
from codemode.runtime.concurrency.cores import Load
from codemode.runtime.concurrency.loops import Loops
from codemode.runtime.concurrency.semaphore import FifoSemaphore
from codemode.runtime.concurrency.threads import Threads
from codemode.runtime.result import Isolation
from codemode.runtime.workers.guests import Guest
from codemode.runtime.workers.preloads import Modules
from codemode.runtime.workers.sources import Source, sources_for
from codemode.runtime.workers.worker import State, Worker

_START_SECONDS = 120
_DYING_SECONDS = 0.05
_TICK_SECONDS = 0.01
_LINGER_SECONDS = 0.3  # The upkeep thread stays awake this long after a run, so the next need not wake it.
_IDLE_PROCESSES = 8  # An idle pool keeps one spare, if that leaves it with no more than these.
_DESCRIPTORS_A_RUN, _DESCRIPTORS_KEPT_FREE = 10, 110  # The latter are for spares, and for the program itself.


class Spares:
    """The spares from one source, oldest and so warmest first. The pool's lock guards them."""

    def __init__(self, source: Source) -> None:
        self.is_in_use = False
        self.source = source
        self._workers: deque[Worker] = deque()

    @property
    def are_low(self) -> bool:
        return len(self._workers) < self.source.spares - 1

    def take(self) -> Worker:
        self.is_in_use = True
        if self.source.refresh():
            self._trim(0)
        if not self._workers:
            self._stock(1, in_a_hurry=True)
        if (worker := self._workers.popleft()).state is State.STARTING:
            self.source.hurry(worker)
        return worker

    def top_up(self) -> None:
        """For runs that come faster than `restock` does."""
        self._stock(len(self._workers) + 1, in_a_hurry=True)

    def restock(self, is_busy: bool) -> None:
        """Also reads the greetings of those that have started, which saves their runs from doing so."""
        for worker in [spare for spare in self._workers if spare.state is State.STARTING]:
            if any(fd == worker.channel.fd for fd, _ in worker.channel.poll(0)):
                try:
                    worker.read_greeting()  # If it has died, the run that takes it finds out why.
                except OSError:
                    self._workers.remove(worker)
                    worker.close()
        if self.is_in_use:
            self._stock(self.source.spares - is_busy, is_busy)  # The last need not take a core from a run.

    def rest(self, count: int) -> None:
        """Keeps just so many until the next run."""
        self.is_in_use = False
        self._trim(count)
        self._stock(count, in_a_hurry=False)

    def _stock(self, count: int, in_a_hurry: bool) -> None:
        if len(self._workers) < count:
            self._workers += self.source.order(count - len(self._workers), in_a_hurry)

    def _trim(self, count: int) -> None:
        while len(self._workers) > count:
            self._workers.pop().close()

    def close(self) -> None:
        self._trim(0)
        self.source.close()


class Pool:
    def __init__(self, guest: Guest, policy: sandbox.Policy, backend: sandbox.Backend, workers: int) -> None:
        self.pid = os.getpid()
        self.language = guest.language
        self.policy = policy
        self.isolation = Isolation(backend.name, (*backend.layers, *guest.layers))
        self.places = FifoSemaphore(min(workers, _runs_that_descriptors_allow()))
        """A run holds one while it lasts."""
        self.threads = Threads()
        self.loops = Loops()
        self.is_closed = False
        self.had_free_core = False
        self._load = Load()
        sources = sources_for(guest, policy, backend, self.threads)
        spares = {source: Spares(source) for source in sources.values()}
        self._spares = {preloads: spares[source] for preloads, source in sources.items()}
        self._all_spares = list(spares.values())
        self._latest: Spares | None = None
        self._lent: dict[Worker, float] = {}  # to runs, with when each was taken
        self._parked: set[Worker] = set()  # with sessions, between their runs
        self._finished: deque[Worker] = deque()
        self._lock = threading.RLock()
        self._alarm = threading.Event()
        self._awake_until = 0.0
        threading.Thread(target=self._keep_up, name="codemode-pool", daemon=True).start()

    def start_sources(self) -> None:
        """Starts the smallest, and then as many as an idle pool has room for, the slowest to start first."""
        smallest, *others = (spares.source for spares in self._all_spares)
        with self._lock:
            smallest.start()
            for source in reversed(others):
                if self._has_room_for(smallest.count_processes() + source.processes_each):
                    source.start()

    def rest(self) -> None:
        """Lets its spares go, but for one of the kind that was last used."""
        with self._lock, suppress(Exception):  # The run that finds no spare will meet the error again.
            for spares in () if self.is_closed else self._all_spares:
                spares.rest(int(spares is self._latest and self._has_room_for(spares.source.processes_each)))

    def _has_room_for(self, processes: int) -> bool:
        held = 1 + sum(spares.source.count_processes() for spares in self._all_spares)  # 1 is the supervisor.
        return held + processes <= _IDLE_PROCESSES

    def look_for_free_core(self) -> bool:
        self.had_free_core = self._load.leaves_a_core(self.places.held)
        return self.had_free_core

    def add_place(self) -> bool:
        """For a run that only waits for a person, and so is not to count. False if descriptors forbid it."""
        if has_room := self.places.places < _runs_that_descriptors_allow():
            self.places.resize(1)
        return has_room

    def take(self, preloads: Modules) -> Worker:
        with self._lock:
            if self.is_closed:
                raise RuntimeError("this CodeMode is closed; make a new one")
            self._latest = self._spares[preloads]
            worker = self._latest.take()
            self._lent[worker] = time.monotonic()
        return worker

    def top_up(self, preloads: Modules) -> None:
        """A run calls this once its script is sent. Where runs are few, the upkeep thread has done it all."""
        self._wake()
        if (spares := self._spares[preloads]).are_low:
            with self._lock, suppress(Exception):  # The run that finds no spare will meet the error again.
                self._close_finished()
                if not self.is_closed:
                    spares.top_up()

    def resume(self, worker: Worker) -> None:
        """Marks the start of a session's later run."""
        with self._lock:
            self._parked.discard(worker)
            self._lent[worker] = 0.0

    def park(self, worker: Worker) -> None:
        """Marks the end of a session's run."""
        with self._lock:
            self._lent.pop(worker, None)
            self._parked.add(worker)
            if worker.stop_reason:  # It was dismissed just now.
                self.dismiss(worker)

    def release(self, worker: Worker, has_finished: bool) -> None:
        """Ends a run's worker. The channel of one that has finished is closed after the run has returned."""
        if os.getpid() != self.pid:  # It belongs to the process that we were forked from.
            return
        if has_finished and worker.process:
            worker.process.abandon()
            self._finished.append(worker)
        else:
            worker.stop("closed")
            if worker.state is State.RUNNING:  # so that a cancelled script has stopped by the time we return
                worker.channel.wait_for_hang_up(_DYING_SECONDS)
            worker.close()
        self._lent.pop(worker, None)
        if self.is_closed:
            self._close_finished()
            sandbox.stop_idle_supervisor()
        self._wake()

    def dismiss(self, worker: Worker) -> None:
        """Ends a worker from outside its run."""
        if os.getpid() == self.pid:
            with self._lock:
                if worker in self._lent:  # Its run is reading the channel, and will release it.
                    worker.stop("closed")
                else:
                    self._parked.discard(worker)
                    worker.close()

    def _close_finished(self) -> None:
        with self._lock:
            while self._finished:
                self._finished.popleft().close()

    def _wake(self) -> None:
        now = time.monotonic()
        was_asleep, self._awake_until = now > self._awake_until, now + _LINGER_SECONDS
        if was_asleep:
            self._alarm.set()

    def _keep_up(self) -> None:
        """The upkeep thread does the chores that would otherwise fall on a run. It enforces no limit."""
        while not self.is_closed:
            if time.monotonic() > self._awake_until:
                if not self._lent:
                    self.rest()
                self._alarm.wait()
                self._alarm.clear()
            time.sleep(_TICK_SECONDS)
            with self._lock, suppress(Exception):  # The run that finds no spare will meet the error again.
                self._close_finished()
                self._chase_starts()
                for spares in () if self.is_closed else self._all_spares:
                    spares.restock(is_busy=bool(self._lent))

    def _chase_starts(self) -> None:
        now = time.monotonic()
        for worker, since in self._lent.copy().items():
            if not worker.runs:
                self._awake_until = now + _LINGER_SECONDS
                if now > since + _START_SECONDS:
                    worker.stop("start")
                elif now > since + 1 and worker.process:  # Someone may have stopped it, or its fork server.
                    worker.process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        if os.getpid() != self.pid:
            return
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            for worker in (*self._lent.copy(), *self._parked):
                self.dismiss(worker)
        self._alarm.set()
        self._close_finished()
        self._load.close()
        for spares in self._all_spares:
            spares.close()
        self.threads.close()
        self.loops.close()
        sandbox.stop_idle_supervisor()


def _runs_that_descriptors_allow() -> int:
    import resource

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(1, (most - _DESCRIPTORS_KEPT_FREE) // _DESCRIPTORS_A_RUN) if most > 0 else 2**31
