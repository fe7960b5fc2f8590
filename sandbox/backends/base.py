"""What the launcher asks of a backend."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from sandbox import seccomp
from sandbox.errors import SandboxUnavailable
from sandbox.layout import Layout
from sandbox.plan import Plan

if TYPE_CHECKING:
    from sandbox.init.setup import ForkSetup

HOME = ".home"
"""The private home folder's name inside scratch space."""


class Scratch(NamedTuple):
    kind: Literal["tmpfs", "folder"]
    path: str
    size: int


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    plan: Plan
    layout: Layout
    env: Mapping[str, str] = field(default_factory=dict)
    pass_fds: tuple[int, ...] = ()
    serves: bool = False
    """Whether it is a command server, which executes nothing itself."""

    def environment(self, scratch: Scratch | None) -> dict[str, str]:
        private = {"HOME": f"{scratch.path}/{HOME}", "TMPDIR": scratch.path} if scratch else {}
        return {**private, **self.env}

    def directory(self, scratch: Scratch | None) -> str:
        return self.layout.cwd or self.layout.closed_cwd or (scratch.path if scratch else "/")

    def tmpfs(self) -> Scratch | None:
        path = "/dev/shm" if self.layout.shows("/tmp") else "/tmp"
        return Scratch("tmpfs", path, self.plan.scratch) if self.plan.scratch else None

    def new_folder(self) -> Scratch | None:
        """For a backend with no mounts. The init makes and removes it, so none is left however we end."""
        if not self.plan.scratch:
            return None
        import tempfile

        path = f"{os.path.realpath(tempfile.gettempdir())}/sandbox_{os.urandom(8).hex()}"
        return Scratch("folder", path, self.plan.scratch)


class Launcher(NamedTuple):
    """The program that builds a job's sandbox and starts its command, for the supervisor to run."""

    kind: Literal["bubblewrap", "init"]
    command: list[str]
    descriptors: tuple[int, ...]
    """What it inherits besides the job's."""
    reports: int
    """Where the supervisor hears how the command ended."""
    generations: int
    """Of our own processes above the command."""
    scratch: Scratch | None
    protects_devices: bool = False


class Backend(ABC):
    """One way to confine a process. `select` gives one, which can be passed wherever its `name` can."""

    name: ClassVar[str]
    layers: ClassVar[tuple[str, ...]]
    """The mechanisms that confine a command."""
    caveats: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def launcher(self, job: Job, descriptors: ExitStack) -> Launcher:
        """How to start `job`. `descriptors` closes those that this opens, once the supervisor has them."""

    def environment(self, job: Job, scratch: Scratch | None) -> dict[str, str]:
        """The variables that `job` starts with, given its `scratch` space."""
        return job.environment(scratch)

    def openings(self, plan: Plan) -> frozenset[str]:
        """What a sandbox with this `plan` gets of its own here, among the switches of syscalls.toml."""
        return frozenset()

    def needs_fork(self, plan: Plan) -> bool:
        """Whether a command with this `plan` would get less in a whole sandbox than in an isolated fork."""
        return bool(plan.needs) or self.openings(plan.for_fork()) != self.openings(plan)

    def contents(self, job: Job) -> Hashable:
        """What `job` sees. Jobs with the same plan and contents can use one sandbox's mounts or rules."""
        layout = job.layout
        paths, links = tuple(layout.paths.items()), tuple(layout.links.items())
        program = layout.relocatable and job.command[0]
        return (
            paths,
            links,
            layout.listed,
            layout.cwd,
            layout.closed_cwd,
            program,
            identify([*layout.paths, *layout.stand_ins], layout),
        )

    def can_fork(self, plan: Plan) -> bool:
        """Whether it has a way to confine the forks of a fork server with this `plan`."""
        return False

    def fork_setup(self, job: Job, scratch: Scratch | None) -> "ForkSetup":
        """How the fork server that is `job`, and has `scratch`, is to confine its forks."""
        filter, own_pid = seccomp.worker_filter()
        return {"kind": "shared", "filter": filter, "own_pid": own_pid}

    def check(self, layout: Layout) -> None:
        """Raises `SandboxUnavailable` if it cannot enforce `layout`."""
        return

    def fallback(self, failure: str) -> "Backend | None":
        """A variant that is no weaker, and may work where this one failed with the message `failure`."""
        return None


def identify(paths: Iterable[str], layout: Layout) -> tuple[tuple[int, int, int], ...]:
    """A mount or a rule does not pass to a file that takes another's name. These numbers then change.

    A hidden or protected file loses its mount when replaced, so its inode number can come round again.
    """
    covered = {*layout.having("hide"), *layout.protected, *layout.stand_ins}
    found = ((path, os.stat(path)) for path in paths)
    return tuple(
        (info.st_dev, info.st_ino, info.st_ctime_ns if path in covered else 0) for path, info in found
    )


def helper(name: str, package: str) -> str:
    """The path of a launcher. PATH is not searched, since a sandboxed command may be able to write to it."""
    folders = "/usr/bin:/bin:/usr/local/bin:/run/wrappers/bin:/run/current-system/sw/bin"
    if found := shutil.which(name, path=folders):
        return found
    raise SandboxUnavailable(f"{name} is not in /usr/bin or /usr/local/bin: install the {package} package")
