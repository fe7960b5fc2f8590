"""The system folders of a policy: with what the programs in /usr/local need, and without applications."""

import glob
import os
import re
import stat
import sys
from functools import cache
from typing import NamedTuple

from sandbox.paths import within

_LOCAL = "/usr/local"
_PROGRAM_PARTS = ("bin", "lib", "lib64", "libexec", "include", "share")
# Packages keep their files in these, and some people keep an application beside them.
_SHARED = ("/usr/share", "/usr/lib", "/usr/local/lib")
# A folder with one of these at its top is a checkout or a deployment.
_PRIVATE_FILES = frozenset({
    ".env", ".env.local", ".env.production", ".envrc", ".git", ".hg", ".venv", ".htpasswd",
    "Dockerfile", "docker-compose.yml", "compose.yaml", "manage.py", "settings.py", "wp-config.php",
    "db.sqlite3", "credentials.json", "secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml",
})  # fmt: skip
# So is one with one of these, unless it belongs to an installed program, as /usr/share/yarn does.
_PROJECT_FILES = frozenset({
    "pyproject.toml", "requirements.txt", "setup.py", "app.py", "main.py", "package.json", "Gemfile",
    "composer.json", "go.mod", "Cargo.toml", "pom.xml",
    "config.json", "config.toml", "config.yaml", "config.yml",
})  # fmt: skip


class System(NamedTuple):
    read: tuple[str, ...]
    hide: tuple[str, ...]
    """Applications inside `read`."""


@cache
def system_folders(patterns: tuple[str, ...]) -> System:
    read = [path for pattern in patterns for path in glob.glob(pattern)]
    hide = [
        entry.path
        for folder in _SHARED
        if folder in read
        for entry in _entries(folder)
        if entry.is_dir(follow_symlinks=False) and entry.path not in read and is_application(entry.path)
    ]
    if f"{_LOCAL}/bin" in read:
        read += _local_programs(read)
    return System(tuple(read), tuple(hide))


def _local_programs(granted: list[str]) -> list[str]:
    """What the programs in /usr/local/bin keep elsewhere in /usr/local: data, and the targets of links."""
    found = [
        entry.path
        for entry in _entries(f"{_LOCAL}/share")
        if entry.is_dir(follow_symlinks=False)
        and _names_a_program(entry.path, f"{_LOCAL}/bin")
        and not is_application(entry.path)
    ]
    for link in filter(os.DirEntry.is_symlink, _entries(f"{_LOCAL}/bin")):
        real = os.path.realpath(link.path)
        if not within(real, [_LOCAL]) or within(real, granted):
            continue
        if not os.path.isfile(real) or not os.access(real, os.X_OK):
            continue
        found.append(link.path)
        prefix, folder = os.path.split(os.path.dirname(real))
        if folder == "bin" and prefix != _LOCAL and not is_application(prefix):
            parts = (f"{prefix}/{part}" for part in _PROGRAM_PARTS)
            found += [part for part in parts if within(os.path.realpath(part), [prefix])]
    return list(dict.fromkeys(found))


def is_application(folder: str) -> bool:
    """Whether `folder` looks like someone's checkout or deployment, and not an installed program."""
    try:
        names, mode = os.listdir(folder), os.stat(folder).st_mode
    except PermissionError:  # the sandbox runs as this user, so it cannot look inside either
        return False
    except OSError:
        return True
    if not mode & stat.S_IROTH or not _PRIVATE_FILES.isdisjoint(names) or _holds_the_caller(folder):
        return True
    return not _PROJECT_FILES.isdisjoint(names) and not _names_a_program(folder, "/usr/bin", f"{_LOCAL}/bin")


def _holds_the_caller(folder: str) -> bool:
    """Whether the running program is kept there. In a `lib` folder it would be an installed package's."""
    return os.path.dirname(folder).endswith("/share") and within(_main_file(), [folder])


@cache
def _main_file() -> str:
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return os.path.realpath(file) if file else ""


def _names_a_program(folder: str, *bins: str) -> bool:
    name = os.path.basename(folder)
    names = {name, re.sub(r"-?[\d.]+$", "", name)}  # as in cmake-3.31
    return any(os.path.isfile(f"{each}/{name}") for each in bins for name in names)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as scan:
            return list(scan)
    except OSError:
        return []
