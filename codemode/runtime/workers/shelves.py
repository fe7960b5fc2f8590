"""Spare workers, kept by the source that they come from."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

import sandbox
from codemode.runtime.concurrency.threads import Threads
from codemode.runtime.workers.forked import Forker
from codemode.runtime.workers.guests import Guest, PythonGuest
from codemode.runtime.workers.isolated import Starter
from codemode.runtime.workers.preloads import FULL, TIERS, Modules
from codemode.runtime.workers.worker import Worker


class Source(Protocol):
    def order(self, count: int, in_a_hurry: bool) -> Iterable[Worker]: ...

    def close(self) -> None: ...


class Shelf:
    """The spares from one source, oldest and so warmest first. The pool's lock guards it."""

    def __init__(self, source: Source, size: int, batch: int, is_eager: bool = True) -> None:
        """One that `is_eager` starts when the pool is idle, and another only for a run."""
        self.spares: deque[Worker] = deque()
        self.is_started = False
        self._source, self._size, self._batch, self._is_eager = source, size, batch, is_eager

    @property
    def ready_spare(self) -> Worker | None:
        """The one that `take` would give, if it has started."""
        return self.spares[0] if self.spares and self.spares[0].is_ready else None

    def take(self) -> Worker:
        self._stock(1, in_a_hurry=True)
        self.spares[0].hurry()
        return self.spares.popleft()

    @property
    def is_low(self) -> bool:
        return len(self.spares) < self._size - 1

    def refill(self) -> None:
        """For runs that come faster than `restock` does."""
        self._stock(len(self.spares) + self._batch, in_a_hurry=True)

    def meet(self) -> None:
        """Finds the spares that have started, and saves their runs the reading of their first message."""
        for worker in [spare for spare in self.spares if not spare.is_ready]:
            if any(fd == worker.channel.fd for fd, _ in worker.channel.poll(0)):
                try:
                    worker.meet()  # if it has died, the run that takes it finds out why
                except OSError:
                    self.spares.remove(worker)
                    worker.close()

    def restock(self, is_busy: bool) -> None:
        self.meet()
        if self.is_started or (self._is_eager and not is_busy):
            self._stock(self._size - is_busy, is_busy)  # the last spare need not take a core from a run

    def _stock(self, count: int, in_a_hurry: bool) -> None:
        self.is_started = True
        if len(self.spares) < count:
            self.spares += self._source.order(count - len(self.spares), in_a_hurry)

    def close(self) -> None:
        while self.spares:
            self.spares.pop().close()
        self._source.close()


def shelves_for(
    guest: Guest, policy: sandbox.Policy, backend: sandbox.Backend, threads: Threads
) -> dict[Modules, Shelf]:
    """A shelf for each tier. Nothing starts until one is stocked."""
    cwd = None if policy.working_directory == "none" else os.getcwd()  # a later chdir must not move the grant
    spawn = partial(
        sandbox.spawn, policy=policy, backend=backend, cwd=cwd, env=guest.env, needs=guest.needs, limits=None,
        inherit_env=False, stdout=sandbox.DEVNULL,
    )  # fmt: skip

    def whole_sandboxes(command: Callable[[int], list[str]], is_eager: bool) -> Shelf:
        def start_worker(socket: int, stdout: int, stderr: int) -> sandbox.Process:
            return spawn(command(socket), pass_fds=[socket], stdout=stdout, stderr=stderr)

        return Shelf(Starter(start_worker, threads), size=2, batch=1, is_eager=is_eager)

    def start_zygote(python: PythonGuest, modules: Modules, control: int, stderr: int) -> sandbox.Process:
        command = python.command(control, zygote=True, modules=modules)
        return spawn(command, pass_fds=[control], stderr=stderr, fork_server=True)

    if not isinstance(guest, PythonGuest):
        return dict.fromkeys(TIERS, whole_sandboxes(guest.command, is_eager=True))
    if backend.can_fork and not (policy.processes or policy.writable):
        return {tier: Shelf(Forker(partial(start_zygote, guest, tier)), size=4, batch=4) for tier in TIERS}
    return {tier: whole_sandboxes(partial(guest.command, modules=tier), tier is FULL) for tier in TIERS}
