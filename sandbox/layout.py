"""Turns a policy, a program's needs and a working directory into real paths, each with its access."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from sandbox import git
from sandbox.errors import PolicyError
from sandbox.needs import Needs
from sandbox.paths import within
from sandbox.policy import Policy
from sandbox.seen import Seen
from sandbox.sources import sources
from sandbox.system import system_folders

Access = Literal["read", "write", "hide"]

_NAME_RESOLUTION = ("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/services", "/etc/protocols")
_TRUST_ROOTS = (
    "/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/pki/tls/certs", "/etc/pki/ca-trust", "/etc/ca-certificates",
    "/usr/local/ssl/cert.pem", "/usr/local/etc/openssl@3/cert.pem", "/opt/homebrew/etc/openssl@3/cert.pem",
)  # fmt: skip


@dataclass(frozen=True)
class Layout:
    paths: Mapping[str, Access]
    """Real paths, parents first. The nearest entry at or above a path decides its access."""
    links: Mapping[str, str]
    """Symbolic links on the way to those paths, with their text."""
    listed: tuple[str, ...]
    cwd: str | None
    """None where the sandbox starts in `closed_cwd`, in its scratch space, or else in `/`."""
    relocatable: bool = False
    """Whether the program finds libraries relative to its own path, which the loader asks /proc for."""
    named: tuple[str, ...] = ()
    """The real paths that the policy grants to read, and its working directory if that is read-only."""
    writable: tuple[str, ...] = ()
    """The real paths that the policy grants to write."""
    hidden_files: frozenset[str] = frozenset()
    """The hidden paths that are no folders."""
    guarded: Mapping[str, str | None] = field(default_factory=dict)
    """What the host may run unasked, among the writable paths. A symbolic link comes with its text."""
    repository: str | None = None
    """The top of the work tree that the working directory lies below."""
    unmatched: tuple[tuple[str, str], ...] = ()
    """The entries that matched nothing, each after `hide` or `protect`."""
    closed_cwd: str | None = None
    """The caller's choice of working directory, if the policy cannot read it. Only grants show there."""
    stand_ins: Mapping[str, bytes] = field(default_factory=dict)
    """Read-only files that a backend with mounts shows with this content in place of their own."""

    def access(self, path: str) -> Access | None:
        return nearest(path, self.paths)

    def shows(self, path: str) -> bool:
        return self.access(path) in ("read", "write")

    def having(self, access: Access) -> list[str]:
        return [path for path, granted in self.paths.items() if granted == access]

    @property
    def protected(self) -> list[str]:
        """Read-only paths inside writable ones."""
        return [path for path in self.having("read") if within(path, self.writable)]

    @property
    def nested(self) -> list[str]:
        """The shown paths that lie in writable folders, where another sandbox could swap one for a link."""
        shown = (path for path, access in self.paths.items() if access != "hide" and path != "/")
        return [path for path in shown if within(os.path.dirname(path), self.writable)]

    @property
    def untrusted(self) -> tuple[str, ...]:
        """The folders in which this sandbox, or an earlier one, may have put anything."""
        return (*self.writable, self.cwd) if self.cwd else self.writable


def resolve(policy: Policy, needs: Needs, cwd: str | None) -> Layout:
    """What is granted, before `protections.restricted` takes parts of it back."""
    return granted(Seen(), policy, needs, cwd)


def granted(seen: Seen, policy: Policy, needs: Needs, cwd: str | None) -> Layout:
    """`resolve`, for a caller that has more to look at."""
    if policy.working_directory != "none":
        cwd = cwd or os.getcwd()
    for package in needs.code:
        code = sources(os.path.realpath(package))
        needs |= Needs(read=tuple(code.read), listed=tuple(code.listed))
    return seen.recall(_layout, policy, needs, cwd, os.path.expanduser("~"))


def _layout(seen: Seen, policy: Policy, needs: Needs, cwd: str | None, home: str) -> Layout:
    links = dict(needs.links)

    def present(paths: Iterable[str]) -> list[str]:
        found = []
        for path in paths:
            try:
                real, hops = seen.follow(path)
            except OSError:
                continue
            found.append(real)
            links.update(hops)
        return found

    read, write = _granted(seen, policy, cwd, links)
    start, top, history = None, None, list[str]()
    if policy.working_directory != "none":
        assert cwd
        home = seen.real(home) or home
        start = _working_directory(seen, policy, cwd, home, read + write, links)
        top, history = git.repository(seen, start, home)
        (write if policy.working_directory == "write" else read).append(start)
    named = tuple(read)
    system = system_folders(policy.system)
    hidden = [path for path in present(system.hide + needs.hide) if not within(path, read + write)]
    read += history + present(system.read + (_TRUST_ROOTS if policy.network != "deny" else ()))
    read += present(_NAME_RESOLUTION if policy.network == "allow" else ())  # For a list, the proxy resolves.
    needed, listed = present(needs.read), present(needs.listed)
    present(needs.code)  # for the links on the way
    hidden = [path for path in hidden if path not in needed]

    wanted: dict[str, Access] = dict.fromkeys(read + needed, "read")
    wanted.update(dict.fromkeys(write, "write"))
    wanted.update(dict.fromkeys(hidden, "hide"))
    paths: dict[str, Access] = {}
    for path in sorted(wanted):
        inherited = nearest(path, paths) or "hide"
        if inherited != wanted[path] and (inherited != "write" or path in named):
            paths[path] = wanted[path]
    closed = None
    if start is None and cwd and (real := seen.real(cwd)):
        start, closed = (real, None) if nearest(real, paths) in ("read", "write") else (None, real)
    return Layout(
        paths,
        links,
        tuple(listed),
        start,
        relocatable=any("/bin/../" in path for path in needs.read),
        named=named,
        writable=tuple(write),
        hidden_files=frozenset(path for path in hidden if not seen.is_folder(path)),
        repository=top,
        closed_cwd=closed,
    )


def nearest(path: str, paths: Mapping[str, Access]) -> Access | None:
    """The access of the nearest entry at or above `path`."""
    while path and path not in paths:
        path = path.rpartition("/")[0]
    return paths.get(path or "/")


def _granted(
    seen: Seen, policy: Policy, cwd: str | None, links: dict[str, str]
) -> tuple[list[str], list[str]]:
    """The real paths that the policy grants by name, to read and to write."""
    try:
        followed = {path: seen.follow(path) for path in (*policy.read, *policy.write)}
    except OSError as error:
        raise PolicyError(f"policy {policy.name!r} grants {error.filename!r}: {error.strerror}") from None
    write = [followed[path][0] for path in policy.write]
    workspace = [seen.follow(cwd)[0]] if cwd and policy.working_directory == "write" else []
    for path, (real, hops) in followed.items():
        for root in write + workspace:
            if not within(real, [root]) and any(within(link, [root]) for link in hops):
                raise PolicyError(
                    f"{path!r} follows a link in {root!r}, which a sandboxed command could have made; "
                    f"if you mean {real!r}, grant that"
                )
        links.update(hops)
    return [followed[path][0] for path in policy.read], write


def _working_directory(
    seen: Seen, policy: Policy, cwd: str, home: str, granted: list[str], links: dict[str, str]
) -> str:
    real, hops = seen.follow(cwd)
    links.update(hops)
    writes = policy.working_directory == "write"
    named = [seen.follow(path)[0] for path in policy.write] if writes else granted
    if within(home, [real]) and not within(real, named):
        raise PolicyError(
            f"the working directory {real!r} would expose the whole home folder; run in a project's folder, "
            f"or grant it by name with {'write' if writes else 'read'}=[{real!r}]"
        )
    return real
