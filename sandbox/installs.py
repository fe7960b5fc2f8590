"""Finds a command's program, and the installation that it cannot run without.

A working directory may hold anything that an earlier sandbox wrote. So nothing found here is run, and a link,
a `#!` line or a `pyvenv.cfg` in it can lead only to programs: never to other files.
"""

import errno
import glob
import os
import re
import shutil
import sys

from sandbox.errors import StartError
from sandbox.layout import Layout
from sandbox.needs import Needs, program, standard_library
from sandbox.paths import ancestors, follow, within
from sandbox.policy import Policy

_MAX_INTERPRETERS = 4
# A folder with one of these, and a `bin`, is a Python, conda or Node installation.
_LANDMARKS = ("pyvenv.cfg", "conda-meta", "lib/python3*/os.py", "lib/node_modules", "include/node")
# Never the whole prefix: it may be ~/.local, or a project.
_INSTALLED = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg", "share/zoneinfo", "ssl/openssl.cnf")
# pyenv, rbenv and their kin: shims that pick among versions.
_VERSION_MANAGER = ("shims", "versions", "version", "bin", "libexec", "plugins", "pyenv.d", "rbenv.d")


def locate(name: str, search_path: str, cwd: str) -> str:
    """The absolute path of the program called `name`, as a shell in `cwd` would find it."""
    if "/" not in name:
        folders = [folder for folder in search_path.split(os.pathsep) if os.path.isabs(folder)]
        if found := shutil.which(name, path=os.pathsep.join(folders)):
            return found
        raise StartError(errno.ENOENT, f"cannot start {name!r}: it is not on PATH")
    path = os.path.abspath(os.path.join(cwd, name))
    if not os.path.exists(path):
        raise StartError(errno.ENOENT, f"cannot start {name!r}: there is no file {path!r}")
    if not os.path.isfile(path) or not os.access(path, os.X_OK):
        raise StartError(errno.EACCES, f"cannot start {name!r}: it is not an executable file")
    return path


def discover(path: str, search_path: str, policy: Policy, layout: Layout, cwd: str) -> Needs:
    """What the program at `path` needs beyond `layout`, with the interpreters that its `#!` line leads to."""
    untrusted = layout.having("write") + ([layout.cwd] if layout.cwd else [])
    needs, vouched = Needs(), True
    pending = [path]
    for path in pending:
        real, links = follow(path)
        vouched = vouched and not any(within(hop, untrusted) for hop in (*links, real))
        hops = [hop for hop in (*links, real) if os.path.isfile(hop)]
        if not policy.system:
            needs |= _bare(path, real, policy)
        elif not all(map(layout.shows, hops)) or not all(
            hop in layout.links or layout.shows(hop) for hop in links
        ):
            installed = [part for hop in hops if not layout.shows(hop) for part in _installation(hop)]
            needs |= Needs(read=(path, *installed)) | (Needs() if installed else program(path))
        if policy.system and vouched and _is_rustup(real):
            needs |= _rustup(os.path.dirname(real))
        if not (vouched or layout.shows(real) or _installation(real) or _on_path(real, search_path)):
            raise StartError(
                errno.EACCES, f"cannot start {pending[0]!r}: it leads to {real!r}; grant read access to that"
            )
        if len(pending) <= _MAX_INTERPRETERS:
            pending += _interpreters(real, search_path, cwd)
    return needs


def _is_rustup(real: str) -> bool:
    rustup = f"{os.path.dirname(real)}/rustup"
    return os.path.exists(rustup) and os.path.samefile(real, rustup)


def _rustup(proxies: str) -> Needs:
    """cargo and rustc are proxies, which look for their toolchain in the home folder that we replace."""
    home = os.path.abspath(os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup"))
    return Needs(read=(proxies, home), env=(("RUSTUP_HOME", home),))


def _on_path(real: str, search_path: str) -> bool:
    return os.path.dirname(real) in map(
        os.path.realpath, filter(os.path.isabs, search_path.split(os.pathsep))
    )


def _bare(path: str, real: str, policy: Policy) -> Needs:
    """One program for a policy that has no system folders."""
    version = re.fullmatch(r"python3\.\d+t?", os.path.basename(real))
    for lib in ("lib64", "lib") if version else ():
        stdlib = os.path.normpath(f"{real}/../../{lib}/{os.path.basename(real)}")
        if os.path.isfile(f"{stdlib}/os.py"):
            return standard_library(path, stdlib)
    return program(path)


def _installation(file: str) -> list[str]:
    """The parts of the installation that `file` belongs to, if it is in one."""
    for folder in ancestors(file)[:-1]:
        prefix, name = os.path.split(folder)
        if name == "shims" and os.path.isdir(f"{prefix}/versions"):
            return _parts(prefix, _VERSION_MANAGER)
        if name in ("bin", "lib") and any(glob.glob(f"{glob.escape(prefix)}/{mark}") for mark in _LANDMARKS):
            return _parts(prefix, _INSTALLED)
    return []


def _parts(prefix: str, names: tuple[str, ...]) -> list[str]:
    parts = [f"{prefix}/{name}" for name in names]
    return [part for part in parts if within(os.path.realpath(part), [prefix])]


def _machine(path: str) -> bytes:
    """An ELF header's magic number, word size, byte order and processor."""
    with open(path, "rb") as file:
        header = file.read(20)
    return header[:6] + header[18:]


def _interpreters(script: str, search_path: str, cwd: str) -> list[str]:
    if not os.access(script, os.R_OK):
        return []
    with open(script, "rb") as file:
        line = file.readline(256)
    if not line.startswith(b"#!") or b"\0" in line:
        if sys.platform == "linux" and _machine(script) != _machine(sys.executable):
            # Left to libc, such a file would be handed to a shell, and its failure look like the program's.
            raise StartError(
                errno.ENOEXEC,
                f"cannot start {script!r}: it is no program for this machine, and has no #! line",
            )
        return []
    first, *rest = re.findall(r"[^ \t\n]+", os.fsdecode(line[2:])) or [""]
    names = [os.path.join(cwd, first)]
    if os.path.basename(first) == "env":
        names += [word for word in rest if not word.startswith("-") and "=" not in word][:1]
    try:
        return [locate(name, search_path, cwd) for name in names]
    except StartError as error:
        advice = "; the file has Windows line endings" if line.endswith(b"\r\n") else ""
        raise StartError(error.errno, f"in the #! line of {script!r}: {error.strerror}{advice}") from None
