"""A fork server for workers: a sandboxed Python that forks a warm worker for each order."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from sandbox.backends.base import Backend, Job, identify
from sandbox.errors import PolicyError, SandboxUnavailable
from sandbox.forks import Forked, Server
from sandbox.init import linux
from sandbox.launcher import prepare
from sandbox.needs import Needs
from sandbox.paths import within
from sandbox.plan import Plan
from sandbox.policy import Policy, StrPath
from sandbox.supervisor.meter import Sample

_FOLDER = os.path.dirname(os.path.realpath(linux.__file__))


class ForkServer(Server):
    """A sandboxed Python that forks a warm worker for each order.

    `command` makes its command line from some settings. `backend` confines it under `policy`, and it can also
    read what `needs` lists. `env` is its environment, and `cwd` its working directory.
    """

    def __init__(
        self,
        command: Callable[[dict[str, Any]], Sequence[str]],
        *,
        policy: Policy,
        backend: Backend,
        needs: Needs,
        env: Mapping[str, str],
        cwd: StrPath | None = None,
    ) -> None:
        """Starts the Python that `command` gives for some settings, and does not wait for it to be ready.

        That is to import `forkserver` from the package in `settings["package"]`, and serve with the settings.
        """
        if not backend.can_fork(Plan.of(policy, fork_server=True)):
            raise ValueError(f"forks would not be isolated under {backend.name} with policy {policy.name!r}")
        self.baseline: Sample | None = None
        """What each fork holds at its start."""
        needs |= Needs(read=(_FOLDER,))

        def job_for(orders: int, reports: int) -> tuple[Backend, Job]:
            settings = {"package": _FOLDER, "orders": orders, "reports": reports}
            return prepare(command(settings), policy, backend, cwd, env, needs, (orders, reports), True)

        super().__init__(job_for)
        self._prepare_again = partial(prepare, self.job.command, policy, backend, cwd, env, needs)
        self._granted = [*policy.read, *policy.write]
        self._granted += [] if policy.working_directory == "none" else [os.path.abspath(cwd or ".")]
        self._granted += [path for path in self.job.layout.paths if within(path, self._granted)]
        self._granted += self.job.layout.stand_ins
        self._may_change = bool(self.job.layout.having("write") or policy.hide)
        self._files = identify(self._granted, self.job.layout)

    def fork(self, descriptors: Sequence[Sequence[int]], byte: int = 0) -> list["Fork"]:
        """Orders a worker for each socket, stdout and stderr in `descriptors`.

        `byte` is passed on to the server with the order. A dead server raises ConnectionError.
        """
        forks: list[Fork] = []
        try:
            for _ in descriptors:
                forks.append(Fork(self))
            self.order(forks, descriptors, byte)
        except BaseException:
            for fork in forks:
                fork.abandon()
            raise
        return forks

    def is_outdated(self) -> bool:
        """Whether a new sandbox would differ from its own, which is what its forks get.

        A granted file may have been replaced, or a folder may have gained something to hide or protect.
        """
        if not self._granted:
            return False
        try:
            if identify(self._granted, self.job.layout) != self._files:
                return True
            return self._may_change and self._prepare_again()[1].layout.paths != self.job.layout.paths
        except (OSError, PolicyError, SandboxUnavailable):
            return True


class Forker:
    """Keeps a `ForkServer`, which `start` makes, and replaces it when need be. It is not thread-safe."""

    def __init__(self, start: Callable[[], ForkServer]) -> None:
        self.server: ForkServer | None = None
        self._start = start
        self._retired: list[ForkServer] = []  # These end with their last workers.

    def start(self) -> ForkServer:
        """Starts the server if there is none, and does not wait for it."""
        self.server = self.server or self._start()
        return self.server

    def refresh(self) -> bool:
        """Lets go of a server that has died or is outdated. If it does, drop the unused forks too."""
        if not (self.server and (self.server.process.exited.done() or self.server.is_outdated())):
            return False
        self._retire(self.server)
        return True

    def fork(self, descriptors: Sequence[Sequence[int]], byte: int = 0) -> list["Fork"]:
        """Orders a worker for each socket, stdout and stderr in `descriptors`, and does not wait for them.

        `byte` is passed on to each worker. A server that has just died is replaced.
        """
        server = self.start()
        try:
            return server.fork(descriptors, byte)
        except ConnectionError:
            self._retire(server)
            return self.start().fork(descriptors, byte)

    def _retire(self, server: ForkServer) -> None:
        server.retire()
        self.server = None
        self._retired.append(server)
        for ended in [each for each in self._retired if each.process.exited.done()]:
            self._retired.remove(ended)
            ended.close()

    def close(self) -> None:
        """Kills its servers with all their workers, and waits."""
        servers, self.server, self._retired = (self.server, *self._retired), None, []
        for server in filter(None, servers):
            server.close()


class Fork(Forked):
    """A worker that `server` forks. `ForkServer.fork` makes these."""

    server: ForkServer

    def mark_ready(self) -> None:
        self._watch()
        if not self.server.baseline and (sample := self._meter.sample()).memory:
            self.server.baseline = sample
        self._baseline = self.server.baseline or self._baseline

    def abandon(self) -> None:
        if os.getpid() == self._owner:
            with self._lock:
                self._let_go()
                self._leave_table()  # The supervisor then kills it too, in case we never had hold of it.
