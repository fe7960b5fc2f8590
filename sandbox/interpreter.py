"""A Python interpreter with some of its packages, as a sandbox must see them."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from sandbox.needs import Needs, libraries, standard_library
from sandbox.policy import StrPath
from sandbox.sources import sources


@dataclass(frozen=True)
class Interpreter:
    """What a sandbox must know to run a Python. `python` makes one.

    `executable` is its path, `version` its version, and `needs` the files that it must be able to read.
    `search_path` and `locations` say where its packages are, and `preload` names those that were asked for.
    """

    executable: str
    version: tuple[int, ...]
    needs: Needs
    search_path: tuple[str, ...]
    """Site folders, for a guest that runs with `-I -S` to append to `sys.path`."""
    locations: Mapping[str, str] = field(hash=False)
    """The `__init__.py` or module file of each top-level name that lies outside `search_path`."""
    preload: tuple[str, ...]
    """Import names of the packages that were asked for."""


def python(
    executable: StrPath | None = None, packages: Iterable[str] = (), all_packages: bool = False
) -> Interpreter:
    """Describes the Python at `executable`, by default this one, with `packages` and what they require.

    With `all_packages`, every installed package is readable too. Another interpreter is run outside any
    sandbox to describe itself, so name only one that you trust.
    """
    found = shutil.which(os.path.expanduser(executable)) if executable else sys.executable
    if not found:
        raise ValueError(f"no interpreter at {executable!r}: give the path of a CPython 3.11 or later")
    names = (packages,) if isinstance(packages, str) else tuple(packages)
    return _python(os.path.abspath(found), names, all_packages)


@cache
def _python(executable: str, packages: tuple[str, ...], all_packages: bool) -> Interpreter:
    from sandbox import survey  # only here, so that commands start without it

    if executable == sys.executable:
        facts = survey.survey(list(packages), all_packages)
    else:
        facts = _ask(executable, survey.__file__, packages, all_packages)
    if name := facts.get("missing"):
        raise ValueError(f"package {name!r} is not installed: run `{executable} -m pip install` for it")
    executable = facts.get("executable", executable)  # a pyenv shim hands over to the real one
    folders, read = tuple(facts["search_path"]), facts["read"]
    code = [path for package in facts["code"] for path in sources(package).read]
    modules = [
        os.path.join(folder, name)
        for path in read + code
        for folder, _, names in (os.walk(path) if os.path.isdir(path) else [("", [], [path])])
        for name in names
        if name.endswith(".so")
    ]
    read += libraries(executable, modules) if modules else []
    read += filter(os.path.isabs, facts["time_zones"])  # `zoneinfo` passes over the others
    if all_packages:
        read += folders
        if os.path.isdir(f"{facts['prefix']}/conda-meta"):  # conda's packages share their libraries
            read.append(f"{facts['prefix']}/lib")
    needs = standard_library(executable, facts["stdlib"]) | Needs(
        read=tuple(read), listed=folders, code=tuple(facts["code"])
    )
    version, preload = tuple(facts["version"]), tuple(facts["preload"])
    return Interpreter(executable, version, needs, folders, facts["locations"], preload)


def _ask(executable: str, script: str, packages: tuple[str, ...], all_packages: bool) -> dict[str, Any]:
    command = [executable, "-E", "-P", script, json.dumps([packages, all_packages])]
    try:
        # Versions before 3.11 refuse -P.
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=True)
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError) as error:
        raise ValueError(
            f"{executable!r} did not answer as CPython 3.11 or later: name one that is"
        ) from error
