"""The code in a package that is used from its checkout, where the caller's own files lie among it."""

import os
from typing import NamedTuple

_SUFFIXES = (".py", ".pyi", ".pyc", ".so", ".pyx", ".pxd", ".js", ".mjs")


class Sources(NamedTuple):
    read: list[str]
    """Files of code, and subfolders that hold nothing else."""
    listed: list[str]
    """The folders that hold those, which an import must list."""


def sources(package: str) -> Sources:
    """The code in the folder `package`, as it is now.

    Each path costs a mount, so a subfolder of nothing but code is given whole. The package's own folder never
    is, since that is where an application tends to write a database or a key later on.
    """
    return _search(package)[0]


def _search(folder: str) -> tuple[Sources, bool]:
    """The code in `folder`, and whether there is nothing else."""
    found, only_code = Sources([], []), True
    try:
        with os.scandir(folder) as scan:
            entries = list(scan)
    except OSError:
        return found, False
    for entry in entries:
        if entry.is_dir(follow_symlinks=False) and entry.name.isidentifier():
            inner, whole = _search(entry.path)
            found.read.extend([entry.path] if whole else inner.read)
            found.listed.extend([] if whole else inner.listed)
            only_code &= whole
        elif _is_code(entry):
            found.read.append(entry.path)
            only_code &= not entry.is_symlink()  # its target needs a grant of its own
        else:
            only_code = False
    if found.read:
        found.listed.append(folder)
    return found, only_code and bool(found.read)  # an empty folder is waiting for data


def _is_code(entry: os.DirEntry[str]) -> bool:
    """A link counts only if its target would."""
    names = [entry.name]
    if entry.is_symlink():
        names.append(os.path.basename(os.path.realpath(entry.path)))
    if any(name.startswith(".") or not (name.endswith(_SUFFIXES) or name == "py.typed") for name in names):
        return False
    return os.path.isfile(entry.path) if entry.is_symlink() else entry.is_file()
