"""Finds a program, and the installation that it cannot run without.

A working directory may hold anything that an earlier sandbox wrote. So nothing found here is run, and a link,
a `#!` line or a `pyvenv.cfg` in it can lead only to programs: never to other files.
"""

import errno
import os
import re
import sys
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

from sandbox.errors import StartError
from sandbox.layout import Layout
from sandbox.needs import Needs, libraries, program, standard_library
from sandbox.paths import ancestors, within
from sandbox.patterns import compiled, search
from sandbox.policy import Policy
from sandbox.seen import Seen
from sandbox.system import is_application

_MAX_INTERPRETERS = 4


class _Kind(NamedTuple):
    landmark: str
    parts: tuple[str, ...]
    """Never the whole prefix: it may be ~/.local or a project, and tools keep their tokens beside these."""
    closed: tuple[str, ...] = ()
    """Where credentials may lie inside the parts."""


_LIBRARIES = ("lib", "lib64", "libexec", "include")
_INSTALLED = ("bin", *_LIBRARIES, "pyvenv.cfg", "share/zoneinfo", "ssl/openssl.cnf")
_CONDA = ("condabin", "sbin", "share", "ssl/cacert.pem", "etc/profile.d", "*-conda-*")
_VERSIONS = ("versions/*", "versions/*/envs/*")
_KINDS = (
    _Kind("conda-meta", _INSTALLED + _CONDA),
    _Kind("pyvenv.cfg", _INSTALLED),
    _Kind("lib/python*/os.py", _INSTALLED),
    _Kind("lib/pypy*/os.py", _INSTALLED),
    _Kind("lib/node_modules", _INSTALLED),
    _Kind("include/node", _INSTALLED),
    _Kind("lib/rustlib", _INSTALLED),
    _Kind("pkg/tool", ("bin", "pkg", "src", "lib", "api", "misc", "go.env", "VERSION")),
    _Kind("lib/jvm.cfg", (*_INSTALLED, "conf", "jmods", "release"), ("conf/management/*.password",)),
    _Kind("bin/m2.conf", ("bin", "boot", "lib")),
    _Kind("Cellar", (*_INSTALLED, "sbin", "opt", "Cellar", "share")),
    # pyenv, rbenv and their kin: shims that pick among versions.
    _Kind(
        "shims",
        ("shims", "versions", "version", "bin", "libexec", "plugins", "*env.d"),
        tuple(f"{each}/{name}" for each in _VERSIONS for name in ("pip.conf", ".condarc", "etc/npmrc")),
    ),
)


class Installs:
    """Gathers what programs need beyond `layout`."""

    def __init__(self, seen: Seen, layout: Layout) -> None:
        self.seen, self.layout = seen, layout
        self.read: dict[str, None] = {}
        self.hide: list[str] = []
        self.links: dict[str, str] = {}
        self.env: dict[str, str] = {}
        self._prefixes: dict[str, bool] = {}

    def needs(self) -> Needs:
        env, links = tuple(self.env.items()), tuple(self.links.items())
        return Needs(read=tuple(self.read), hide=tuple(self.hide), env=env, links=links)

    def is_trusted(self, path: str) -> bool:
        """Whether no sandbox can have had a say in where `path` leads."""
        real, links = self.seen.follow(path)
        return not any(within(hop, self.layout.untrusted) for hop in (*links, real))

    def is_shown(self, path: str) -> bool:
        real, links = self.seen.follow(path)
        return self.layout.shows(real) and all(e in self.layout.links or self.layout.shows(e) for e in links)

    def grant(self, path: str) -> bool:
        """Grants `path` if it is there, and says whether the sandbox will see it."""
        if not self.seen.real(path):
            return False
        if not self.is_trusted(path):
            return self.is_shown(path)
        real, links = self.seen.follow(path)
        self.links.update(links)
        self.read[real] = None
        return True

    def grant_parts(self, prefix: str, parts: tuple[str, ...], closed: tuple[str, ...] = ()) -> None:
        """Grants the `parts` of `prefix`, but for those that a link leads out of it."""
        if not (real := self.seen.real(prefix)):
            return
        for pattern in parts:
            for part in self.seen.glob(prefix, pattern):
                if within(self.seen.real(part) or "", [real]):
                    self.grant(part)
        self.hide += [path for pattern in closed for path in self.seen.glob(real, pattern)]

    def add_program(self, path: str, vouched: bool = True) -> bool:
        """Grants the executable at `path` with its installation. Says whether it belongs to a known one.

        One that only an untrusted file leads to is granted in no other case.
        """
        real, links = self.seen.follow(path)
        for link in links:  # A virtual environment is told by the link to its interpreter.
            if self.seen.real(link) == real:
                self.add_installation(link)
        is_installed = self.add_installation(real)
        if is_installed or self.layout.shows(real):
            self.links.update(links)
            self.grant(real)
        elif vouched and self.grant(path):
            self.add_libraries(os.path.dirname(real))
        return is_installed

    def add_installation(self, file: str) -> bool:
        """Grants the installation that `file` lies in, and says whether there is one."""
        if self.layout.shows(file):
            return False
        for folder in ancestors(file)[:-1]:
            prefix, name = os.path.split(folder)
            if name in ("bin", "lib", "libexec", "shims", "condabin") and self._add_prefix(prefix):
                return True
        return False

    def add_libraries(self, folder: str) -> None:
        """Grants what lies beside a `bin` of no known kind, unless that is the caller's own work."""
        prefix, name = os.path.split(folder)
        home = self.seen.real(os.path.expanduser("~")) or "/"
        if (
            name in ("bin", "sbin")
            and not within(home, [prefix])
            and not self.seen.ask(is_application, prefix)
        ):
            self.grant_parts(prefix, (*_LIBRARIES, "share") if prefix.startswith("/opt/") else _LIBRARIES)

    def add_base(self, venv: str) -> None:
        """Grants the Python that a virtual environment was made from, by a link or by a copy."""
        home = re.search(r"^home *= *(/[^\0\r\n]*)", self.seen.text(f"{venv}/pyvenv.cfg"), re.MULTILINE)
        pythons = [f"{home[1].rstrip()}/{name}" for name in ("python3", "python")] if home else []
        for python in filter(self.seen.is_program, [f"{venv}/bin/python", *pythons]):
            self.add_program(python, vouched=False)

    def _add_prefix(self, prefix: str) -> bool:
        if prefix not in self._prefixes:
            kind = next((kind for kind in _KINDS if self.seen.glob(prefix, kind.landmark)), None)
            if kind and kind.landmark == "shims" and not self.seen.is_folder(f"{prefix}/versions"):
                kind = None
            self._prefixes[prefix] = kind is not None
            if kind:
                self.grant_parts(prefix, kind.parts, kind.closed)
            if kind and kind.landmark == "pyvenv.cfg":
                self.add_base(prefix)
            if kind and kind.landmark == "shims":
                self._add_version_manager(prefix)
        return self._prefixes[prefix]

    def _add_version_manager(self, prefix: str) -> None:
        for manager in self.seen.glob(prefix, "libexec/*env"):
            if (name := os.path.basename(manager)).isalpha():
                self.env[f"{name.upper()}_ROOT"] = prefix
        for version in self.seen.entries(f"{prefix}/versions"):
            if version.is_symlink() and (real := self.seen.real(version.path)) and not within(real, [prefix]):
                self.links.update(self.seen.follow(version.path)[1])
                self._add_prefix(real)


def folders_of(search_path: str, cwd: str | None) -> list[str]:
    """The folders on a PATH. A relative one counts only where the command starts in `cwd`."""
    folders = search_path.split(os.pathsep)
    return [os.path.join(cwd or "", each) for each in dict.fromkeys(folders) if cwd or os.path.isabs(each)]


def locate(name: str, search_path: str, cwd: str | None) -> str:
    """The absolute path of the program called `name`, as a shell in `cwd` would find it."""
    if "/" not in name:
        for folder in folders_of(search_path, cwd):
            if os.access(path := os.path.join(folder, name), os.X_OK) and not os.path.isdir(path):
                return path
        raise StartError(
            errno.ENOENT, f"cannot start {name!r}: it is not on PATH{_if_command_line(name, cwd)}"
        )
    path = os.path.abspath(os.path.join(cwd or "/", name))
    if not os.path.exists(path):
        raise StartError(
            errno.ENOENT, f"cannot start {name!r}: there is no file {path!r}{_if_command_line(name, cwd)}"
        )
    if not os.path.isfile(path) or not os.access(path, os.X_OK):
        raise StartError(errno.EACCES, f"cannot start {name!r}: it is not an executable file")
    return path


def _if_command_line(name: str, cwd: str | None) -> str:
    """Advice for a name with spaces, unless it seems to be one path."""
    first, space, _ = name.partition(" ")
    if space and ("/" not in first or os.path.isfile(os.path.join(cwd or "/", first))):
        return "; give each argument apart, or put `sh -c` before a whole command line"
    return ""


def python_packages(name: str, search_path: str, cwd: str) -> list[str]:
    """If the program called `name` is Python or runs on it: the packages beside it, and their libraries."""
    seen, path = Seen(), locate(name, search_path, cwd)
    programs = [path, *_interpreters(seen, real := seen.follow(path)[0], search_path, cwd)]
    if not os.path.basename(programs[-1]).startswith("python"):
        return []
    # A link to the interpreter makes a virtual environment, while one to a script only leads to its own.
    prefixes = {os.path.dirname(os.path.dirname(e)) for e in (programs[-1], real if programs[1:] else path)}
    folders = [e for prefix in sorted(prefixes) for e in seen.glob(prefix, "lib*/python3*/*-packages")]
    modules = search(map(os.path.realpath, folders), compiled(("*.so",))).paths
    return folders + libraries(programs[-1], modules)


def discover(seen: Seen, path: str, search_path: str, policy: Policy, layout: Layout, cwd: str) -> Needs:
    """What the program at `path` needs beyond `layout`, with the interpreters that its `#!` line leads to."""
    installs, needs, vouched = Installs(seen, layout), [], True
    pending = [path]
    for path in pending:
        real = seen.follow(path)[0]
        vouched = vouched and installs.is_trusted(path)
        is_shown = installs.is_shown(path)
        is_installed = not is_shown and installs.add_program(path, vouched)
        if not (vouched or is_installed or layout.shows(real) or _on_path(real, search_path)):
            raise StartError(
                errno.EACCES, f"cannot start {pending[0]!r}: it leads to {real!r}; grant read access to that"
            )
        if not policy.system:
            needs.append(_bare(path, real))
        elif not (is_shown or is_installed):
            needs.append(program(path))
        if len(pending) <= _MAX_INTERPRETERS:
            pending += _interpreters(seen, real, search_path, cwd)
    return reduce(or_, needs, installs.needs() if policy.system else Needs())


def _on_path(real: str, search_path: str) -> bool:
    return os.path.dirname(real) in map(os.path.realpath, folders_of(search_path, None))


def _bare(path: str, real: str) -> Needs:
    """One program for a policy that has no system folders."""
    version = re.fullmatch(r"python3\.\d+t?", os.path.basename(real))
    for lib in ("lib64", "lib") if version else ():
        stdlib = os.path.normpath(f"{real}/../../{lib}/{os.path.basename(real)}")
        if os.path.isfile(f"{stdlib}/os.py"):
            return standard_library(path, stdlib)
    return program(path)


def _machine(header: bytes) -> bytes:
    """An ELF header's magic number, word size, byte order and processor."""
    return header[:6] + header[18:20]


@cache
def _our_machine() -> bytes:
    return _machine(Seen().read(sys.executable, 20))


def named_interpreters(start: bytes) -> list[str]:
    """The program on the `#!` line of a file that starts so, and after `env` the name that it looks up."""
    line = start.partition(b"\n")[0]
    if not line.startswith(b"#!") or b"\0" in line:
        return []
    first, *rest = re.findall(r"[^ \t]+", os.fsdecode(line[2:])) or [""]
    later = [word for word in rest if not word.startswith("-") and "=" not in word]
    return [first, *later[:1]] if os.path.basename(first) == "env" else [first]


def _interpreters(seen: Seen, script: str, search_path: str, cwd: str) -> list[str]:
    if not os.access(script, os.R_OK):
        return []
    start = seen.read(script, 256)
    if not (names := named_interpreters(start)):
        if sys.platform == "linux" and _machine(start) != _our_machine():
            # Left to libc, such a file would be handed to a shell, and its failure look like the program's.
            raise StartError(
                errno.ENOEXEC,
                f"cannot start {script!r}: it is no program for this machine, and has no #! line",
            )
        return []
    try:
        return [locate(name, search_path, cwd) for name in (os.path.join(cwd, names[0]), *names[1:])]
    except StartError as error:
        advice = "; the file has Windows line endings" if start.partition(b"\n")[0].endswith(b"\r") else ""
        raise StartError(error.errno, f"in the #! line of {script!r}: {error.strerror}{advice}") from None
