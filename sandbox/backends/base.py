"""What the launcher asks of a backend."""

import select
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import ClassVar

from sandbox.errors import SandboxUnavailable
from sandbox.layout import Layout
from sandbox.policy import Policy

HOME = ".home"
"""The private home folder's name inside scratch space."""
_MAX_DESCRIPTORS = 1024  # each can hold a pipe or socket buffer that no memory figure counts


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    policy: Policy
    layout: Layout
    env: Mapping[str, str] = field(default_factory=dict)
    streams: tuple[int, int, int] = (subprocess.DEVNULL, subprocess.PIPE, subprocess.PIPE)
    pass_fds: tuple[int, ...] = ()
    fork_server: bool = False

    def environment(self, scratch: str | None) -> dict[str, str]:
        private = {"HOME": f"{scratch}/{HOME}", "TMPDIR": scratch} if scratch else {}
        return {**private, **self.env}

    def directory(self, scratch: str | None) -> str:
        return self.layout.cwd or scratch or "/"

    def start(
        self, launcher: Sequence[str], *own_fds: int, group: int | None = None
    ) -> "subprocess.Popen[bytes]":
        """Starts the launcher in `group` or a new session, with no environment: /proc would show it."""
        stdin, stdout, stderr = self.streams
        return subprocess.Popen(
            launcher,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=(*self.pass_fds, *own_fds),
            env={},
            cwd="/",
            start_new_session=group is None,
            process_group=group,
        )


class Scratch(ABC):
    path: str | None
    """None if the policy gives no scratch space."""

    @abstractmethod
    def is_full(self, top: int) -> bool:
        """`top` is the pid of the sandbox's outermost process."""


class Tree(ABC):
    """A launched sandbox. Only `kill` and `send_signal` are called from other threads."""

    top: "subprocess.Popen[bytes]"
    launchers: int
    """Generations of our own processes above the command."""
    exit_fd: int
    """Becomes readable when the top process exits."""
    scratch: Scratch

    def wait(self, timeout: float | None) -> bool:
        """Whether the top process has exited, waiting up to `timeout` seconds for it."""
        return readable(self.exit_fd, timeout=timeout)

    def scratch_is_full(self) -> bool:
        return self.scratch.is_full(self.top.pid)

    @abstractmethod
    def kill(self) -> None: ...

    @abstractmethod
    def send_signal(self, signal: int) -> None: ...

    @abstractmethod
    def finish(self) -> int | str:
        """Waits until nothing is left. Returns the exit code (negative: a signal), or why nothing started."""


class Backend(ABC):
    name: ClassVar[str]
    can_fork: ClassVar[bool] = True
    """Whether a fork server is safe here."""
    caveats: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def layers(self, policy: Policy) -> tuple[str, ...]:
        """The mechanisms that confine a command under `policy`."""

    @abstractmethod
    def launch(self, job: Job, cleanup: ExitStack) -> Tree:
        """Starts `job`. The calling thread outlives the tree, and then closes `cleanup`."""

    def check(self, layout: Layout) -> None:
        """Raises `SandboxUnavailable` if it cannot enforce `layout`."""
        return

    def fallback(self, failure: str) -> "Backend | None":
        """A variant that is no weaker, and may work where this one failed to start."""
        return None


def readable(*fds: int, timeout: float | None = None) -> bool:
    """Waits for any of `fds`. A pidfd is readable once its process has exited."""
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return bool(poll.poll(None if timeout is None else timeout * 1000))


def rlimits() -> list[tuple[int, int]]:
    import resource

    descriptors = min(_MAX_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    return [(resource.RLIMIT_CORE, 0), (resource.RLIMIT_NOFILE, descriptors)]


def helper(name: str, package: str) -> str:
    """The path of a launcher. PATH is not searched, since a sandboxed command may be able to write to it."""
    folders = "/usr/bin:/bin:/usr/local/bin:/run/wrappers/bin:/run/current-system/sw/bin"
    if found := shutil.which(name, path=folders):
        return found
    raise SandboxUnavailable(f"{name} is not in /usr/bin or /usr/local/bin: install the {package} package")
