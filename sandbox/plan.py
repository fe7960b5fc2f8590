"""What a policy means, decided once. Backends, the trial run and the probes read this, and not the policy."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

from sandbox.policy import Network, Policy

Namespace = Literal["pid", "ipc", "uts", "cgroup", "net"]
Denial = Literal["reading", "writing", "environment", "network", "processes"]
Opening = Literal["loopback", "unix_sockets", "ptys", "shared_memory"]
Role = Literal["whole", "sharing_server", "isolating_server", "fork"]
"""A sandbox is started whole, or is a fork server, or is one of the forks that such a server isolates."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a backend must enforce. `Plan.of` derives it from a policy.

    `network`, `processes`, `writable` and `locks` say which kinds of system call are allowed, and `scratch`
    is the bytes of temporary space. `hosts` may be reached through the proxy. `openings` and `terminal` are
    what the sandbox has of its own, and `role` says whether it is whole, a fork server or a fork.
    """

    network: bool
    """Whether it shares the host's network."""
    processes: bool
    writable: bool
    locks: bool
    scratch: int
    hosts: tuple[str, ...] = ()
    """Those that it may reach, through a proxy that listens on its own loopback."""
    openings: frozenset[Opening] = frozenset()
    """What it may have of its own, where the backend can keep that apart from the host's."""
    terminal: bool = False
    """Whether a terminal that is the command's own is among its streams."""
    role: Role = "whole"

    @classmethod
    def of(cls, policy: Policy, fork_server: bool = False) -> Self:
        """The plan for a sandbox under `policy`, or with `fork_server`, for a server of such sandboxes."""
        network, hosts = policy.network == "allow", () if isinstance(policy.network, str) else policy.network
        # Forks that had files, processes or sockets to meet through could not share their server's sandbox.
        can_meet = policy.processes or policy.writable or hosts
        server: Role = "isolating_server" if can_meet else "sharing_server"
        openings = {name for name in get_args(Opening) if policy.processes and getattr(policy, name)}
        openings = openings - {"loopback"} if network else openings | ({"loopback"} if hosts else set())
        return cls(
            network=network,
            processes=policy.processes,
            writable=policy.writable,
            locks=policy.locks,
            scratch=policy.scratch,
            hosts=hosts,
            openings=frozenset(openings),
            role=server if fork_server else "whole",
        )

    @property
    def fork_server(self) -> bool:
        """Whether it is the plan of a fork server."""
        return self.role in ("sharing_server", "isolating_server")

    @property
    def isolates_forks(self) -> bool:
        """Whether it is that of a server which gives each fork a sandbox of its own."""
        return self.role == "isolating_server"

    @property
    def needs(self) -> str | None:
        """What it cannot do without, and only an isolated fork can have."""
        return "an allow list of hosts" if self.hosts else "a terminal" if self.terminal else None

    @property
    def namespaces(self) -> tuple[Namespace, ...]:
        """Besides the user and mount namespaces, on a backend that has them."""
        own: tuple[Namespace, ...] = ("pid", "ipc", "uts", "cgroup")
        return own if self.network else (*own, "net")

    @property
    def features(self) -> frozenset[str]:
        """Those that are on, among the switches of syscalls.toml."""
        switches = ("network", "processes", "writable", "locks", "terminal", "fork_server", "isolates_forks")
        return frozenset(name for name in switches if getattr(self, name))

    @property
    def denials(self) -> tuple[Denial, ...]:
        """What a trial run must be seen to refuse."""
        allowed: dict[Denial, bool] = {
            "reading": False,
            "writing": False,
            "environment": False,
            "network": self.network,
            "processes": self.processes,
        }
        return tuple(name for name, is_allowed in allowed.items() if not is_allowed)

    def for_trial(self) -> Self:
        """Plans that build a sandbox in the same way share a trial run."""
        return replace(self, scratch=1 << 20 if self.writable else 0, terminal=False, role="whole")

    def for_fork(self) -> Self:
        """The same plan, for a fork that its server isolates."""
        return replace(self, role="fork")

    def bare_policy(self) -> Policy:
        """A policy that has this plan, and grants no path."""
        network: Network = "allow" if self.network else self.hosts
        openings: dict[str, Any] = {name: name in self.openings for name in get_args(Opening)}
        return Policy(
            network=network, processes=self.processes, scratch=self.scratch, locks=self.locks, **openings
        )
