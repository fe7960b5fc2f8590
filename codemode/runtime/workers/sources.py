"""Where workers come from: a fork server, or else a whole sandbox for each."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from subprocess import DEVNULL
from typing import TYPE_CHECKING, Protocol, cast

import sandbox
from codemode.runtime.concurrency.threads import Threads
from codemode.runtime.workers.channel import Channel
from codemode.runtime.workers.guests import Guest, PythonGuest
from codemode.runtime.workers.preloads import FULL, LIGHT, PLAIN, TIERS, Modules
from codemode.runtime.workers.worker import Worker

if TYPE_CHECKING:
    from codemode.runtime.workers.node import NodeGuest


class Source(Protocol):
    """The pool's lock guards it."""

    spares: int
    """How many workers are worth keeping ready while runs keep coming."""
    processes_each: int

    def count_processes(self) -> int:
        """Those that it holds besides its workers'."""

    def start(self) -> None:
        """Starts what its first order would otherwise wait for."""

    def order(self, count: int, in_a_hurry: bool) -> Iterable[Worker]: ...

    def hurry(self, worker: Worker) -> None:
        """Tells a worker that is still starting that a run waits for it."""

    def refresh(self) -> bool:
        """Catches up with the granted files. Says whether the workers ordered so far are out of date."""

    def close(self) -> None:
        """Waits until all its processes have gone."""


class Forks:
    """Orders workers from a fork server."""

    spares = 4

    def __init__(self, start: Callable[[], sandbox.ForkServer], are_isolated: bool) -> None:
        self._forker, self.processes_each = sandbox.Forker(start), 2 if are_isolated else 1

    def count_processes(self) -> int:
        return server.process.launchers + 1 if (server := self._forker.server) else 0

    def start(self) -> None:
        self._forker.start()

    def order(self, count: int, in_a_hurry: bool) -> list[Worker]:
        # A worker rehearses after so many milliseconds with no script. That makes its run quicker, but costs
        # more than it saves, so a busy pool's spares do without.
        patience = 50 if in_a_hurry else 1
        workers: list[Worker] = []
        try:
            for _ in range(count):
                workers.append(Worker(Channel()))
            forks = self._forker.fork([worker.channel.far_ends for worker in workers], patience)
            for worker, fork in zip(workers, forks, strict=True):
                worker.adopt(fork)
        except BaseException:
            for worker in workers:
                worker.close()
            raise
        finally:
            for worker in workers:
                worker.channel.close_far_ends()
        return workers

    def hurry(self, worker: Worker) -> None:
        pass

    def refresh(self) -> bool:
        return self._forker.refresh()

    def close(self) -> None:
        self._forker.close()


class WholeSandboxes:
    """Starts each worker on a thread, since preparing a sandbox takes some milliseconds."""

    spares, processes_each = 2, 3

    def __init__(self, start: Callable[..., sandbox.Process], threads: Threads, has_stdin: bool) -> None:
        """`start` is given the far ends of a channel."""
        self._start, self._threads, self._has_stdin = start, threads, has_stdin
        self._living: set[Future[None]] = set()

    def order(self, count: int, in_a_hurry: bool) -> Iterable[Worker]:
        for _ in range(count):
            worker, gone = Worker(Channel(self._has_stdin)), Future[None]()
            self._living.add(gone)
            gone.add_done_callback(self._living.discard)
            self._threads.start(self._launch, worker, gone)
            yield worker

    def count_processes(self) -> int:
        return 0

    def start(self) -> None:
        pass

    def hurry(self, worker: Worker) -> None:
        pass

    def refresh(self) -> bool:
        return False

    def _launch(self, worker: Worker, gone: Future[None]) -> None:
        worker.launch(partial(self._start, *worker.channel.far_ends))
        worker.channel.close_far_ends()
        if worker.process:
            worker.process.exited.add_done_callback(lambda _: gone.set_result(None))
        else:
            gone.set_result(None)

    def close(self) -> None:
        wait(self._living.copy())


class NodeSandboxes(WholeSandboxes):
    def hurry(self, worker: Worker) -> None:
        """An empty line calls off its rehearsal, which takes far longer than it would save this run."""
        with suppress(OSError):  # If it has died, the run finds out why.
            os.write(worker.channel.fd, b"\n")


def sources_for(
    guest: Guest, policy: sandbox.Policy, backend: sandbox.Backend, threads: Threads
) -> dict[Modules, Source]:
    """One for each set of preloads. Nothing starts until a worker is ordered."""
    cwd = (
        None if policy.working_directory == "none" else os.getcwd()
    )  # A later chdir must not move the grant.

    def start(
        command: Callable[..., list[str]],
        socket: int,
        stdout: int,
        stderr: int,
        stdin: int = DEVNULL,
        others: tuple[int, ...] = (),
    ) -> sandbox.Process:
        return sandbox.spawn(
            command(socket, *others), policy=policy, backend=backend, cwd=cwd, env=guest.env,
            needs=guest.needs, limits=None, inherit_env=False, pass_fds=[socket, *others], stdin=stdin,
            stdout=stdout, stderr=stderr,
        )  # fmt: skip

    if not isinstance(guest, PythonGuest):
        node = cast("NodeGuest", guest)

        def start_node(socket: int, stdout: int, stderr: int, stdin: int) -> sandbox.Process:
            with node.open_bundle() as bundle:
                return start(node.command, socket, stdout, stderr, stdin, bundle)

        plain = WholeSandboxes(partial(start, node.plain_command), threads, has_stdin=True)
        return dict.fromkeys(TIERS, NodeSandboxes(start_node, threads, has_stdin=True)) | {PLAIN: plain}
    if not sandbox.can_fork(backend, policy, guest.needs, cwd):
        starts = {tier: partial(start, partial(guest.command, modules=tier)) for tier in TIERS}
        return {tier: WholeSandboxes(starts[tier], threads, has_stdin=False) for tier in TIERS}
    server = partial(
        sandbox.ForkServer, policy=policy, backend=backend, cwd=cwd, env=guest.env, needs=guest.needs
    )
    are_isolated = sandbox.Plan.of(policy, fork_server=True).isolates_forks
    sources: dict[Modules, Source] = {
        tier: Forks(partial(server, partial(guest.server_command, modules=tier)), are_isolated)
        for tier in TIERS
    }
    # Each of its servers is three processes, and an idle pool has room for two such servers.
    if backend.name == "unshare":
        sources[LIGHT] = sources[FULL]
    return sources
