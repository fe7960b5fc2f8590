"""Keeps spare workers, and watches those in use. A worker serves one run or one session, then dies."""

import os
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Protocol

import sandbox
from codemode.runtime.background import Background
from codemode.runtime.cores import Load
from codemode.runtime.forked import Forker
from codemode.runtime.guests import Guest, PythonGuest
from codemode.runtime.isolated import Starter
from codemode.runtime.preloads import TIERS
from codemode.runtime.result import Isolation
from codemode.runtime.threads import Threads
from codemode.runtime.turnstile import Turnstile
from codemode.runtime.worker import START_SECONDS, Worker

TICK_SECONDS = 0.01
_SESSION_TICK_SECONDS = 0.2  # while no run lasts, but a session's threads may
_LINGER_SECONDS = 0.3  # the watchdog stays awake this long after a run, so that the next need not wake it


class Source(Protocol):
    def order(self, in_a_hurry: bool) -> Worker: ...

    def close(self) -> None: ...


class Shelf:
    """The spares from one source, oldest and so warmest first."""

    def __init__(self, source: Source, size: int) -> None:
        self.source, self.size = source, size
        self.spares: deque[Worker] = deque()

    def stock(self, count: int, in_a_hurry: bool) -> None:
        while len(self.spares) < count:
            self.spares.append(self.source.order(in_a_hurry))

    def meet(self) -> None:
        """Saves a run the reading of its worker's first message."""
        for worker in [spare for spare in self.spares if not spare.is_ready]:
            if any(fd == worker.channel.fd for fd, _ in worker.channel.poll(0)):
                try:
                    worker.meet()  # if it has died, the run that takes it finds out why
                except OSError:
                    self.spares.remove(worker)
                    worker.close()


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
        self._spent: deque[Worker] = deque()
        self._taken: set[Worker] = set()
        self._lock = threading.RLock()
        self._alarm = threading.Event()
        self._awake_until = 0.0
        self._shelves: list[Shelf] = []

        spawn = partial(
            sandbox.spawn, policy=policy, backend=backend, env=guest.env, needs=guest.needs, limits=None,
            inherit_env=False, stdout=sandbox.DEVNULL,
        )  # fmt: skip

        def start_worker(socket: int, stdout: int, stderr: int) -> sandbox.Process:
            return spawn(guest.command(socket), pass_fds=[socket], stdout=stdout, stderr=stderr)

        def start_zygote(
            python: PythonGuest, modules: tuple[str, ...], control: int, stderr: int
        ) -> sandbox.Process:
            command = python.command(control, zygote=True, modules=modules)
            return spawn(command, pass_fds=[control], stderr=stderr, fork_server=True)

        try:
            if (
                isinstance(guest, PythonGuest)
                and backend.can_fork
                and not (policy.processes or policy.writable)
            ):
                for modules in TIERS:
                    self._shelves.append(Shelf(Forker(partial(start_zygote, guest, modules)), 4))
            else:
                self._shelves.append(Shelf(Starter(start_worker, self.threads), 2))
            for shelf in self._shelves:
                shelf.stock(shelf.size, in_a_hurry=False)
            threading.Thread(target=self._watch, name="codemode-watchdog", daemon=True).start()
        except BaseException:
            self.close()
            raise

    def look_for_free_core(self) -> bool:
        self.had_free_core = self._load.leaves_a_core(self.turnstile.inside)
        return self.had_free_core

    def nudge(self, tier: int) -> None:
        """Waking an idle core takes as long as preparing a run, so the two may as well overlap."""
        if self.had_free_core and not self._spent:
            with self._lock:
                if spares := self._shelves[min(tier, len(self._shelves) - 1)].spares:
                    spares[0].nudge()

    def take(self, tier: int) -> Worker:
        shelf = self._shelves[min(tier, len(self._shelves) - 1)]
        with self._lock:
            if self.is_closed:
                raise RuntimeError("this CodeMode is closed; make a new one")
            worker = shelf.spares.popleft() if shelf.spares else shelf.source.order(in_a_hurry=True)
            worker.deadline = time.monotonic() + START_SECONDS
            self._taken.add(worker)
            self.resume(worker)
        return worker

    def resume(self, worker: Worker) -> None:
        """Marks the start of a run."""
        with self._lock:
            worker.is_busy = True

    def tend(self) -> None:
        """Chores for a run to do once its script is sent. Where runs are few, the watchdog has done them."""
        now = time.monotonic()
        was_asleep, self._awake_until = now > self._awake_until, now + _LINGER_SECONDS
        if was_asleep:
            self._alarm.set()
        for shelf in self._shelves:
            if len(shelf.spares) < shelf.size // 2:
                with self._lock, suppress(Exception):  # the run that finds no spare will meet it again
                    self._clear_up()
                    shelf.stock(0 if self.is_closed else shelf.size // 2, in_a_hurry=True)

    def park(self, worker: Worker) -> None:
        """Marks the end of a session's run."""
        with self._lock:
            worker.is_busy = False
            if worker.verdict:
                self.release(worker)

    def dismiss(self, worker: Worker) -> None:
        """Ends a worker from outside its run."""
        if os.getpid() == self.pid:
            with self._lock:
                if worker.is_busy:  # its run is reading the channel, and will close it
                    worker.kill("closed")
                else:
                    self.release(worker)

    def retire(self, worker: Worker) -> None:
        """Leaves the clearing up of a finished worker until its caller has the result."""
        worker.finish()
        self._taken.discard(worker)
        self._spent.append(worker)
        if self.is_closed:
            self._clear_up()

    def release(self, worker: Worker, wait: float = 0) -> None:
        if os.getpid() != self.pid:  # it belongs to the process that we were forked from
            return
        worker.close(wait)
        self._taken.discard(worker)

    def _clear_up(self) -> None:
        with self._lock:
            while self._spent:
                self._spent.popleft().close()

    def _restock(self, is_busy: bool) -> None:
        with self._lock, suppress(Exception):  # the watchdog must go on
            self._clear_up()
            for shelf in () if self.is_closed else self._shelves:
                shelf.meet()
                shelf.stock(shelf.size - is_busy, is_busy)  # the last spare need not take a core from a run

    def _watch(self) -> None:
        while not self.is_closed:
            if time.monotonic() < self._awake_until:
                time.sleep(TICK_SECONDS)
            else:
                self._alarm.wait(_SESSION_TICK_SECONDS if self._taken else None)
                self._alarm.clear()
                continue_at = self._awake_until - _LINGER_SECONDS + TICK_SECONDS
                time.sleep(max(0, continue_at - time.monotonic()))
            is_busy = False
            for worker in self._taken.copy():
                if worker.is_busy:
                    is_busy, self._awake_until = True, time.monotonic() + _LINGER_SECONDS
                try:
                    worker.inspect()
                except Exception:  # out of descriptors, say: a worker that cannot be watched must not run on
                    worker.kill("unwatched")
            self._restock(is_busy)

    def close(self) -> None:
        if os.getpid() != self.pid:
            return
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            for worker in self._taken.copy():
                self.dismiss(worker)
        self._alarm.set()
        self._clear_up()
        self._load.close()
        for shelf in self._shelves:
            while shelf.spares:
                shelf.spares.pop().close()
            shelf.source.close()
        self.threads.close()
        self.background.close()
