"""What a sandbox allows, and how a profile builds on the one that it extends."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from dataclasses import field as dataclass_field
from functools import cache
from typing import Any, Literal, get_args

from sandbox import checks
from sandbox.errors import PolicyError
from sandbox.limits import format_size, parse_size
from sandbox.patterns import alternatives, escaped, is_pattern
from sandbox.profile_file import PROFILES, read_table

StrPath = str | os.PathLike[str]
Network = Literal["deny", "allow"] | tuple[str, ...]
WorkingDirectory = Literal["none", "read", "write"]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What a sandbox may read, write, reach and start. Begin with `Policy.load`, and widen it with `grant`.

    `read` and `write` are absolute paths, and `system` is glob patterns to read. Inside those, `hide` stays
    unreadable and `protect` read-only. `working_directory` is the access to that folder, `scratch` is the
    bytes of private temporary space, and `packages` opens every installed Python package to scripts.

    `network` is "deny", "allow" or the hosts to allow. `processes` lets new ones start, and such a sandbox
    may then have its own `loopback`, `unix_sockets`, `ptys` and `shared_memory`. `locks` allows all file
    locks. `name` is for messages, and `files` are the profiles that it was read from, which stay read-only.

    Every way to make one, `dataclasses.replace` included, raises `PolicyError` for a malformed field.
    """

    name: str = "strict"
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()
    """Paths or patterns that stay unreadable inside what is granted. A relative one matches at any depth."""
    protect: tuple[str, ...] = ()
    """The same, for what stays read-only."""
    system: tuple[str, ...] = ()
    """Glob patterns that are readable where they match."""
    network: Network = "deny"
    """Or the only hosts that it may reach, such as `("example.com", "*.example.org:443")`."""
    processes: bool = False
    scratch: int = 0
    """Bytes of private temporary space."""
    packages: bool = False
    """Whether scripts may read every installed Python package."""
    locks: bool = False
    """Whether it may use the file locks through which two sandboxes could signal each other."""
    working_directory: WorkingDirectory = "none"
    loopback: bool = True
    """This and the next three say what a sandbox with `processes` may have of its own."""
    unix_sockets: bool = True
    ptys: bool = True
    shared_memory: bool = True
    files: tuple[str, ...] = dataclass_field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        checks.text("name", self.name)
        for field in ("read", "write", "system", "files"):
            object.__setattr__(self, field, checks.absolute_paths(field, getattr(self, field)))
        for field in ("hide", "protect"):
            object.__setattr__(self, field, checks.patterns(field, _expanded(field, getattr(self, field))))
        for field in ("processes", "packages", "locks", "loopback", "unix_sockets", "ptys", "shared_memory"):
            checks.flag(field, getattr(self, field))
        checks.size("scratch", self.scratch)
        object.__setattr__(self, "network", _checked_network(self.network))
        checks.choice("working_directory", self.working_directory, get_args(WorkingDirectory))

    @property
    def writable(self) -> bool:
        """Whether it allows writing anywhere, if only in scratch space."""
        return bool(self.scratch or self.write or self.working_directory == "write")

    @staticmethod
    def load(source: "StrPath | Policy") -> "Policy":
        """The policy that `source` names: a built-in profile or a TOML file. A `Policy` stands for itself."""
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
        network: Network | Iterable[str] | bool | None = None,
        hide: StrPath | Iterable[StrPath] = (),
        protect: StrPath | Iterable[StrPath] = (),
    ) -> "Policy":
        """A copy that may also `read` and `write` these paths, which must exist, and has this `network`.

        `hide` and `protect` take paths or patterns that stay unreadable, or read-only, inside those.
        """
        if isinstance(network, bool):
            network = "allow" if network else "deny"
        read, write, hide, protect = (
            [paths] if isinstance(paths, str | os.PathLike) else paths
            for paths in (read, write, hide, protect)
        )
        return replace(
            self,
            read=_extended(self.read, read, "read"),
            write=_extended(self.write, write, "write"),
            hide=_narrowed(self.hide, hide, "hide"),
            protect=_narrowed(self.protect, protect, "protect"),
            network=_widened(self.network, network),
        )

    def describe_network(self) -> str:
        """A few words on what it may reach."""
        if isinstance(self.network, str):
            return "the network" if self.network == "allow" else "no network"
        return f"no network but {', '.join(self.network)}"

    def describe(self) -> str:
        """One line on what is allowed."""
        reads = ["system folders" if self.system else "the program's own files", *map(repr, self.read)]
        writes = [*map(repr, self.write)]
        if self.working_directory == "read":
            reads.append("the working directory")
        elif self.working_directory == "write":
            writes.append(
                "the working directory (except .git and the settings of shells, editors and agents)"
            )
        if self.scratch:
            writes.append(f"{format_size(self.scratch)} in $TMPDIR")
        parts = [
            f"reading {', '.join(reads)}{_but(self.hide)}",
            f"writing {', '.join(writes) or 'nothing'}{_but(self.protect)}",
            self.describe_network(),
            "new processes" if self.processes else "no new processes",
        ]
        return f"policy {self.name!r} allows {'; '.join(parts)}"


def _checked_network(network: object) -> object:
    if isinstance(network, str) or not isinstance(network, Iterable):
        if network not in ("deny", "allow"):
            raise PolicyError(f"network: {network!r} is not 'deny' or 'allow', nor a list of hosts")
        return network
    from sandbox.network.hosts import AllowList

    AllowList.parse(hosts := checks.items("network", network))
    return tuple(dict.fromkeys(hosts)) or "deny"


def _widened(network: Network, more: Any) -> Any:
    """A list of hosts adds to a list, and replaces anything else."""
    if more is None:
        return network
    if isinstance(network, tuple) and isinstance(more, Iterable) and not isinstance(more, str):
        return (*network, *checks.items("network", more))
    return more


def _but(patterns: tuple[str, ...]) -> str:
    return f", but not {', '.join(map(repr, patterns))}" if patterns else ""


def _expanded(field: str, entries: object) -> list[str]:
    """Each choice in braces becomes an entry of its own. The full path of a file is left as it is."""
    found = []
    for each in checks.items(field, entries):
        entry = checks.path(field, each)
        try:
            is_plain = "{" not in entry or (entry.startswith("/") and os.path.lexists(entry))
            found += [entry] if is_plain else alternatives(entry)
        except ValueError as error:
            raise PolicyError(f"{field}: {entry!r} {error}") from None
    return found


def _narrowed(patterns: tuple[str, ...], more: object, field: str, base: str = "") -> tuple[str, ...]:
    """An entry that starts with `./`, `../` or `~` names one place, as those of `read` do."""
    added = []
    for each in _expanded(field, more):
        entry = os.path.expanduser(checks.path(field, each))
        if entry.partition("/")[0] in ("", ".", ".."):
            folder = os.path.abspath(base)
            entry = os.path.normpath(os.path.join(escaped(folder) if is_pattern(entry) else folder, entry))
            if not is_pattern(entry) and not os.path.lexists(entry):
                raise PolicyError(f"{field}: {entry!r} does not exist; create it, or drop the entry")
        added.append(entry)
    return tuple(dict.fromkeys([*patterns, *added]))


def _extended(granted: tuple[str, ...], paths: object, field: str, base: str = "") -> tuple[str, ...]:
    added = []
    for path in checks.items(field, paths):
        added.append(os.path.abspath(os.path.join(base, os.path.expanduser(checks.path(field, path)))))
        if not os.path.exists(added[-1]):
            raise PolicyError(f"{field}: {added[-1]!r} does not exist; create it, or drop the grant")
    return tuple(dict.fromkeys([*granted, *added]))


@cache
def _built_in(name: str) -> Policy:
    path = os.path.join(os.path.dirname(__file__), "profiles", f"{name}.toml")
    return replace(_from_file(path), name=name, files=())


def _from_file(path: str, extended_by: tuple[str, ...] = ()) -> Policy:
    table = read_table(path)
    try:
        base = _parent(table.pop("extends"), path, extended_by) if "extends" in table else Policy()
        return _applied(table, base, path)
    except PolicyError as error:
        raise PolicyError(f"{path}: {error}") from None


def _parent(name: object, path: str, extended_by: tuple[str, ...]) -> Policy:
    """The policy that the file at `path` extends."""
    if name in PROFILES:
        return _built_in(name)
    parent = os.path.join(os.path.dirname(path), os.path.expanduser(checks.text("extends", name)))
    if not os.path.isfile(parent):
        raise PolicyError(f"extends: {parent!r} is neither a file nor one of {', '.join(PROFILES)}")
    chain = (*extended_by, os.path.realpath(path))
    if os.path.realpath(parent) in chain:
        raise PolicyError(f"extends: {parent!r} leads back to this file")
    return _from_file(parent, chain)


def _applied(table: dict[str, Any], base: Policy, path: str) -> Policy:
    """`base` with the keys of the file at `path`. Lists are added to, and other values are replaced."""
    keys = ["extends", *(field.name for field in fields(Policy) if field.name not in ("name", "files"))]
    for key in table:
        if key not in keys:
            raise PolicyError(f"unknown key {key!r}; the keys are {', '.join(keys)}")
    for key in ("read", "write"):
        table[key] = _extended(getattr(base, key), table.get(key, ()), key, os.path.dirname(path))
    for key in ("hide", "protect"):
        table[key] = _narrowed(getattr(base, key), table.get(key, ()), key, os.path.dirname(path))
    table["network"] = _widened(base.network, table.get("network"))
    table["system"] = (*base.system, *checks.items("system", table.get("system", ())))
    if isinstance(table.get("scratch"), str):
        try:
            table["scratch"] = parse_size(table["scratch"])
        except ValueError as error:
            raise PolicyError(f"scratch: {error}") from None
    return replace(base, name=path, files=(*base.files, path), **table)
