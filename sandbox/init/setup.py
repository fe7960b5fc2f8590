"""The types of what the host hands to the init. The init itself never imports them, as `typing` is slow."""

from typing import Literal, TypedDict


class Mounts(TypedDict):
    """The init is PID 1 of new namespaces, and builds their root."""

    kind: Literal["mounts"]
    steps: list[tuple[str, str, str]]
    filter: bytes
    calls: dict[str, int]
    """The numbers of the system calls that the init needs to name."""
    capabilities: tuple[int, ...]
    """Those that a fork server keeps."""
    loopback: bool


class Landlock(TypedDict):
    """The init stays outside the command's Landlock domain, as its subreaper and broker."""

    kind: Literal["landlock"]
    abi: int
    rules: list[tuple[str, str]]
    writable: list[str]
    filter: bytes
    broker_filter: bytes
    calls: dict[str, int]


class Plain(TypedDict):
    """The command confines itself, as `sandbox-exec` does, or is not confined."""

    kind: Literal["plain"]
    no_new_privs: bool


Confinement = Mounts | Landlock | Plain


class Setup(TypedDict):
    command: list[str]
    env: dict[str, str]
    cwd: str
    pass_fds: tuple[int, ...]
    scratch: tuple[str, str, int] | None
    """Its kind, path and size."""
    home: str
    confinement: Confinement
    serves: bool
    """Whether it executes nothing, and is a command server on the two `pass_fds`."""


class Inheritance(TypedDict):
    descriptors: list[int]
    """The number that the command is to have for each descriptor that is passed on."""
    rlimits: list[tuple[int, int]]
    umask: int | None


class Request(Inheritance):
    """What the host sends to a command server's fork."""

    command: list[str]
    env: dict[str, str]
    terminal: tuple[list[int], bytes] | None
    """The streams that are a terminal, and its size."""


class SharedForks(TypedDict):
    """Workers stay in their fork server's sandbox, under one more filter."""

    kind: Literal["shared"]
    filter: bytes
    own_pid: bytes
    """The four bytes in `filter` that a worker replaces with its pid."""


class _IsolatedForks(TypedDict):
    cwd: str
    scratch: tuple[str, str, int] | None
    """The server's."""
    filter: bytes
    calls: dict[str, int]


class ForkNamespaces(_IsolatedForks):
    kind: Literal["namespaces"]
    namespaces: list[str]
    has_proc: bool
    executable: str | None
    """Where a sandbox with no /proc is to have /proc/self/exe lead."""
    openings: list[str]
    shared_memory_filter: bytes
    listeners: list[tuple[str, int]]
    """The addresses on which the host is to listen, in the fork's own network."""
    steps: list[tuple[str, str, str]]
    """The outermost of those that fill scratch space."""


class ForkDomain(_IsolatedForks):
    kind: Literal["domain"]
    abi: int
    rules: list[tuple[str, str]]
    writable: list[str]
    broker_filter: bytes
    home: str
    variables: list[str]
    """Those of the environment that name the server's scratch space."""


ForkSetup = SharedForks | ForkNamespaces | ForkDomain
