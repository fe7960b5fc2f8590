"""Turns a policy, a program's needs and a working directory into real paths, each with its access."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from sandbox import git
from sandbox.errors import PolicyError
from sandbox.needs import Needs
from sandbox.paths import follow, within
from sandbox.policy import Policy
from sandbox.sources import sources
from sandbox.system import system_folders

Access = Literal["read", "write", "hide"]

# Name resolution and trust roots.
_NETWORK_FILES = (
    "/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/services", "/etc/protocols",
    "/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/pki/tls/certs", "/etc/pki/ca-trust", "/etc/ca-certificates",
    "/usr/local/ssl/cert.pem", "/usr/local/etc/openssl@3/cert.pem",
)  # fmt: skip


@dataclass(frozen=True)
class Layout:
    paths: Mapping[str, Access]
    """Real paths, parents first. The nearest entry at or above a path decides its access."""
    links: Mapping[str, str]
    """Symbolic links on the way to those paths, with their text."""
    listed: tuple[str, ...]
    cwd: str | None
    """None where the sandbox starts in its scratch space, or else in `/`."""
    relocatable: bool = False
    """Whether the program finds libraries relative to its own path, which the loader asks /proc for."""

    def access(self, path: str) -> Access | None:
        return _nearest(path, self.paths)

    def shows(self, path: str) -> bool:
        return self.access(path) in ("read", "write")

    def having(self, access: Access) -> list[str]:
        return [path for path, granted in self.paths.items() if granted == access]

    @property
    def protected(self) -> list[str]:
        """Read-only paths inside writable ones."""
        writable = self.having("write")
        return [path for path in self.having("read") if within(path, writable)]


def resolve(policy: Policy, needs: Needs, cwd: str | None) -> Layout:
    links: dict[str, str] = {}
    plain: set[str] = set()

    def present(paths: Iterable[str]) -> list[str]:
        found = []
        for path in paths:
            try:
                real, hops = follow(path, plain)
            except OSError:
                continue
            found.append(real)
            links.update(hops)
        return found

    read, write = _granted(policy, cwd, links)
    start = None
    if policy.working_directory != "none":
        start = _working_directory(policy, cwd or os.getcwd(), read + write, links)
        read += git.shared_repository(start)
        (write if policy.working_directory == "write" else read).append(start)
    system = system_folders(policy.system)
    hidden = [path for path in present(system.hide) if not within(path, read + write)]
    read += present(system.read + (_NETWORK_FILES if policy.network == "allow" else ()))
    needed, listed = present(needs.read), present(needs.listed)
    for package in present(needs.code):
        code = sources(package)
        needed += present(code.read)
        listed += code.listed
    hidden += [path for path in present(needs.hide) if not within(path, read + write)]
    hidden = [path for path in hidden if path not in needed]

    wanted: dict[str, Access] = dict.fromkeys(read + needed, "read")
    wanted.update(dict.fromkeys(write, "write"))
    wanted.update(dict.fromkeys(hidden, "hide"))
    paths: dict[str, Access] = {}
    for path in sorted(wanted):
        inherited = _nearest(path, paths) or "hide"
        if inherited not in (wanted[path], "write"):
            paths[path] = wanted[path]
    for root in write:
        paths.update(git.protections(root, write))
    paths.update({path: "write" for path in write if _nearest(path, paths) != "write"})  # named inside .git
    if start is None and cwd and _nearest(real := os.path.realpath(cwd), paths) in ("read", "write"):
        start = real
    relocatable = any("/bin/../" in path for path in needs.read)
    return Layout(dict(sorted(paths.items())), links, tuple(listed), start, relocatable)


def _nearest(path: str, paths: Mapping[str, Access]) -> Access | None:
    while path and path not in paths:
        path = path.rpartition("/")[0]
    return paths.get(path or "/")


def _granted(policy: Policy, cwd: str | None, links: dict[str, str]) -> tuple[list[str], list[str]]:
    """The real paths that the policy grants by name, to read and to write."""
    try:
        followed = {path: follow(path) for path in (*policy.read, *policy.write)}
    except OSError as error:
        raise PolicyError(f"policy {policy.name!r} grants {error.filename!r}: {error.strerror}") from None
    write = [followed[path][0] for path in policy.write]
    workspace = [os.path.realpath(cwd or ".")] if policy.working_directory == "write" else []
    for path, (real, hops) in followed.items():
        for root in write + workspace:
            if not within(real, [root]) and any(within(link, [root]) for link in hops):
                raise PolicyError(
                    f"{path!r} follows a link in {root!r}, which a sandboxed command could have made; "
                    f"if you mean {real!r}, grant that"
                )
        links.update(hops)
    return [followed[path][0] for path in policy.read], write


def _working_directory(policy: Policy, cwd: str, granted: list[str], links: dict[str, str]) -> str:
    real, hops = follow(cwd)
    links.update(hops)
    writes = policy.working_directory == "write"
    named = [os.path.realpath(path) for path in policy.write] if writes else granted
    if within(os.path.realpath(os.path.expanduser("~")), [real]) and not within(real, named):
        raise PolicyError(
            f"the working directory {real!r} would expose the whole home folder; run in a project's folder, "
            f"or grant it by name with {'write' if writes else 'read'}=[{real!r}]"
        )
    return real
