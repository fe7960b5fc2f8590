"""What a sandbox allows, and how a profile builds on the one that it extends."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from sandbox.errors import PolicyError
from sandbox.limits import format_size
from sandbox.profile_file import PROFILES, Network, read_table

StrPath = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """An allow list. Start from `Policy.load`, and widen it with `grant`."""

    name: str = "strict"
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    system: tuple[str, ...] = ()
    """Glob patterns that are readable where they match."""
    network: Network = "deny"
    processes: bool = False
    scratch: int = 0
    """Bytes of private temporary space."""
    packages: bool = False
    """Whether scripts may read every installed Python package."""
    locks: bool = False
    """Whether it may use the file locks through which two sandboxes could signal each other."""
    working_directory: Literal["none", "read", "write"] = "none"

    @property
    def writable(self) -> bool:
        return bool(self.scratch or self.write or self.working_directory == "write")

    @staticmethod
    def load(source: "StrPath | Policy") -> "Policy":
        """A built-in profile by name, or the profile in a TOML file."""
        if isinstance(source, Policy):
            return source
        if not isinstance(source, str | os.PathLike):
            raise PolicyError(f"a policy is a profile's name, a TOML file or a Policy, not {source!r}")
        return _built_in(source) if source in PROFILES else _from_file(os.path.abspath(source))

    def grant(
        self,
        *,
        read: StrPath | Iterable[StrPath] = (),
        write: StrPath | Iterable[StrPath] = (),
        network: Network | bool | None = None,
    ) -> "Policy":
        """A copy that also allows these. The paths must exist, and what is writable is readable."""
        if isinstance(network, bool):
            network = "allow" if network else "deny"
        if network not in (None, "deny", "allow"):
            raise PolicyError(f'network must be "deny" or "allow", not {network!r}')
        return replace(
            self,
            read=_extended(self.read, read, "read"),
            write=_extended(self.write, write, "write"),
            network=network or self.network,
        )

    def describe(self) -> str:
        """One line on what is allowed."""
        reads = ["system folders" if self.system else "the program's own files", *map(repr, self.read)]
        writes = [*map(repr, self.write)]
        if self.working_directory == "read":
            reads.append("the working directory")
        elif self.working_directory == "write":
            writes.append("the working directory (except .git)")
        if self.scratch:
            writes.append(f"{format_size(self.scratch)} in $TMPDIR")
        parts = [
            f"reading {', '.join(reads)}",
            f"writing {', '.join(writes) or 'nothing'}",
            "the network" if self.network == "allow" else "no network",
            "new processes" if self.processes else "no new processes",
        ]
        return f"policy {self.name!r} allows {'; '.join(parts)}"


def _extended(
    granted: tuple[str, ...], paths: StrPath | Iterable[StrPath], where: str, base: str = ""
) -> tuple[str, ...]:
    added = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise PolicyError(f"{where}: {path!r} is not a path")
        added.append(os.path.abspath(os.path.join(base, os.path.expanduser(path))))
        if not os.path.exists(added[-1]):
            raise PolicyError(f"{where}: {added[-1]!r} does not exist; create it, or drop the grant")
    return tuple(dict.fromkeys([*granted, *added]))


@cache
def _built_in(name: str) -> Policy:
    path = os.path.join(os.path.dirname(__file__), "profiles", f"{name}.toml")
    return replace(_from_file(path, is_ours=True), name=name)


def _from_file(path: str, extended_by: tuple[str, ...] = (), is_ours: bool = False) -> Policy:
    table, folder = read_table(path, is_ours), os.path.dirname(path)
    chain = (*extended_by, os.path.realpath(path))
    parent = table.pop("extends", None)
    if parent is None:
        base = Policy()
    elif parent in PROFILES:
        base = _built_in(parent)
    else:
        parent = os.path.join(folder, os.path.expanduser(parent))
        if not os.path.isfile(parent):
            raise PolicyError(
                f"{path}: extends: {parent!r} is neither a file nor one of {', '.join(PROFILES)}"
            )
        if os.path.realpath(parent) in chain:
            raise PolicyError(f"{path}: extends: {parent!r} leads back to this file")
        base = _from_file(parent, chain)
    for key in ("read", "write"):
        table[key] = _extended(getattr(base, key), table.get(key, ()), f"{path}: {key}", folder)
    if not all(map(os.path.isabs, table.get("system", ()))):
        raise PolicyError(f"{path}: system: each pattern must be an absolute path")
    table["system"] = (*base.system, *table.get("system", ()))
    return replace(base, name=path, **table)
