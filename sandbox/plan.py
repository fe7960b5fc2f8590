"""What a policy means, decided once. Backends, the trial run and the probes read this, and not the policy."""

from dataclasses import dataclass, replace
from typing import Literal, Self, assert_never

from sandbox.policy import Policy

Namespace = Literal["pid", "ipc", "uts", "cgroup", "net"]
Denial = Literal["reading", "writing", "environment", "network", "processes"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    network: bool
    """Whether it shares the host's network."""
    processes: bool
    writable: bool
    locks: bool
    scratch: int
    fork_server: bool = False

    @classmethod
    def of(cls, policy: Policy, fork_server: bool = False) -> Self:
        match policy.network:
            case "deny":
                network = False
            case "allow":
                network = True
            case other:
                assert_never(other)
        return cls(
            network=network,
            processes=policy.processes,
            writable=policy.writable,
            locks=policy.locks,
            scratch=policy.scratch,
            fork_server=fork_server,
        )

    @property
    def isolates_forks(self) -> bool:
        """Forks that had files or processes to meet through could not share their server's sandbox."""
        return self.fork_server and (self.processes or self.writable)

    @property
    def namespaces(self) -> tuple[Namespace, ...]:
        """Besides the user and mount namespaces, on a backend that has them."""
        own: tuple[Namespace, ...] = ("pid", "ipc", "uts", "cgroup")
        return own if self.network else (*own, "net")

    @property
    def features(self) -> frozenset[str]:
        """Those that are on, among the switches of syscalls.toml."""
        switches = ("network", "processes", "writable", "locks", "fork_server", "isolates_forks")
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
        return replace(self, scratch=1 << 20 if self.writable else 0, fork_server=False)

    def for_fork(self) -> Self:
        """An isolated fork is confined exactly as a whole sandbox is."""
        return replace(self, fork_server=False)

    def bare_policy(self) -> Policy:
        """A policy that has this plan, and grants no path."""
        network: Literal["allow", "deny"] = "allow" if self.network else "deny"
        return Policy(network=network, processes=self.processes, scratch=self.scratch, locks=self.locks)
