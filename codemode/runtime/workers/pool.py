"""Owns every worker, from the shelf to its end. A worker serves one run or one session, then dies."""

import os
import threading
import time
from collections import deque
from contextlib import suppress

import sandbox
from codemode.runtime.concurrency.background import Background
from codemode.runtime.concurrency.cores import Load
from codemode.runtime.concurrency.threads import Threads
from codemode.runtime.concurrency.turnstile import Turnstile
from codemode.runtime.result import Isolation
from codemode.runtime.workers.guests import Guest
from codemode.runtime.workers.preloads import FULL, Modules
from codemode.runtime.workers.shelves import shelves_for
from codemode.runtime.workers.watchdog import Watchdog
from codemode.runtime.workers.worker import START_SECONDS, Worker


class Pool:
    def __init__(self, guest: Guest, policy: sandbox.Policy, backend: sandbox.Backend, workers: int) -> None:
        self.pid = os.getpid()
        self.language = guest.language
        self.policy = policy
        self.isolation = Isolation(backend.name, (*backend.layers(policy), *guest.layers))
        self.turnstile = Turnstile(workers)
        self.threads = Threads()
        self.background = Background()
        self.is_closed = False
        self.had_free_core = False
        self._load = Load()
        self._by_tier = shelves_for(guest, policy, backend, self.threads)
        self._shelves = list(dict.fromkeys(self._by_tier.values()))
        self._taken: set[Worker] = set()
        self._spent: deque[Worker] = deque()
        self._lock = threading.RLock()
        self._watchdog = Watchdog(self._look, self._taken.__len__)

    def stock(self) -> None:
        """Does now what the watchdog would once the pool is idle."""
        with self._lock:
            for shelf in self._shelves:
                shelf.restock(is_busy=False)

    def look_for_free_core(self) -> bool:
        self.had_free_core = self._load.leaves_a_core(self.turnstile.inside)
        return self.had_free_core

    def stand_in(self, tier: Modules) -> Modules:
        """The tier to serve a script from. The full one will do for any, while its spares keep up."""
        if self._by_tier[tier].is_started:
            return tier
        with self._lock:
            self._by_tier[FULL].meet()
            return FULL if self._by_tier[FULL].ready_spare else tier

    def expect(self, tier: Modules) -> None:
        """Waking an idle core takes as long as preparing a run, so the two may as well overlap."""
        if self.had_free_core and not self._spent:
            with self._lock:
                if spare := self._by_tier[tier].ready_spare:
                    spare.nudge()

    def take(self, tier: Modules) -> Worker:
        with self._lock:
            if self.is_closed:
                raise RuntimeError("this CodeMode is closed; make a new one")
            worker = self._by_tier[tier].take()
            worker.deadline = time.monotonic() + START_SECONDS
            worker.is_busy = True
            self._taken.add(worker)
        return worker

    def tend(self, tier: Modules) -> None:
        """Chores for a run to do once its script is sent. Where runs are few, the watchdog has done them."""
        self._watchdog.wake()
        if (shelf := self._by_tier[tier]).is_low:
            with self._lock, suppress(Exception):  # the run that finds no spare will meet it again
                self._clear_up()
                if not self.is_closed:
                    shelf.refill()

    def resume(self, worker: Worker) -> None:
        """Marks the start of a session's later run."""
        with self._lock:
            worker.is_busy = True

    def park(self, worker: Worker) -> None:
        """Marks the end of a session's run."""
        with self._lock:
            worker.is_busy = False
            if worker.verdict:
                self.release(worker)

    def retire(self, worker: Worker) -> None:
        """Leaves the clearing up of a finished worker until its caller has the result."""
        worker.finish()
        self._taken.discard(worker)
        self._spent.append(worker)
        if self.is_closed:
            self._clear_up()

    def release(self, worker: Worker, wait: float = 0) -> None:
        if os.getpid() == self.pid:  # else it belongs to the process that we were forked from
            worker.close(wait)
            self._taken.discard(worker)

    def dismiss(self, worker: Worker) -> None:
        """Ends a worker from outside its run."""
        if os.getpid() == self.pid:
            with self._lock:
                if worker.is_busy:  # its run is reading the channel, and will close it
                    worker.kill("closed")
                else:
                    self.release(worker)

    def _clear_up(self) -> None:
        with self._lock:
            while self._spent:
                self._spent.popleft().close()

    def _look(self) -> bool:
        is_busy = False
        for worker in self._taken.copy():
            is_busy |= worker.is_busy
            try:
                worker.inspect(self._load.is_crowded)
            except Exception:  # out of descriptors, say: a worker that cannot be watched must not run on
                worker.kill("unwatched")
        with self._lock, suppress(Exception):  # the watchdog must go on
            self._clear_up()
            for shelf in () if self.is_closed else self._shelves:
                shelf.restock(is_busy)
        return is_busy

    def close(self) -> None:
        if os.getpid() != self.pid:
            return
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            for worker in self._taken.copy():
                self.dismiss(worker)
        self._watchdog.stop()
        self._clear_up()
        self._load.close()
        for shelf in self._shelves:
            shelf.close()
        self.threads.close()
        self.background.close()
