"""The sandbox that each kind of worker gets, and the command that starts it there."""

import glob
import json
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import codemode.guest
import sandbox
from codemode.judge import guest
from codemode.judge.go_cache import go_cache
from codemode.judge.kinds import COMMON, Kind
from codemode.judge.languages import find_toolchain
from codemode.judge.sources import Forks, Source

_FOLDERS = {
    name: os.path.dirname(os.path.realpath(package.__file__ or ""))
    for name, package in {"_guest": codemode.guest, "_judge": guest}.items()
}
_ENV = {
    # Both sides must order a set of strings alike, as one process would, and a grade must be repeatable.
    "PYTHONHASHSEED": "0",
    "LD_BIND_NOW": "1",  # Each fork is then spared looking up the symbols that it uses first.
    **{f"{library}_NUM_THREADS": "1" for library in ("OPENBLAS", "OMP", "MKL")},
    "MPLBACKEND": "agg",
}
_FLAGS = ("-S", "-s", "-P", "-B", "-Xutf8")
_MORE = ("dataclasses", "datetime", "decimal", "fractions", "statistics", "traceback")
_USUAL_PACKAGES = ("networkx", "numpy", "pandas", "scipy", "sortedcontainers", "sympy")
_SYSTEM_PACKAGES, _LOCAL_PACKAGES = "/usr/lib*/python3*/*-packages", "/usr/local/lib*/python3*/*-packages"


class Sandboxes:
    """Starts workers of any kind, for any thread. Nothing runs until a worker is wanted."""

    def __init__(
        self, policy: sandbox.Policy, backend: str, interpreter: str | None, packages: Sequence[str] | None
    ) -> None:
        self.policy, self.backend_name, self._interpreter = policy, backend, interpreter
        if packages is None:
            packages = [name for name in _USUAL_PACKAGES if interpreter is None and find_spec(name)]
            self._preload = tuple({"numpy"} & {*packages})  # The others would slow every fork that has them.
        else:  # A name that is not installed is refused at once.
            self._preload = sandbox.python(interpreter, packages).preload
        self._packages = tuple(packages)
        self._cwd = None if policy.working_directory == "none" else os.getcwd()
        self._sources: dict[Kind, Source] = {}
        self._locks: dict[Kind, threading.Lock] = {}
        self.starts_in_scratch = bool(policy.scratch) and not self._cwd
        self.proven_languages = {"python"}
        """Those in which some program has been seen to work."""
        self.is_closed = False

    def backend(self) -> sandbox.Backend:
        return sandbox.select(self.backend_name, self.policy)

    def source(self, kind: Kind) -> Source:
        if kind not in self._sources:
            with self._locks.setdefault(kind, threading.Lock()):
                if kind not in self._sources:
                    self._sources[kind] = self._new_source(kind)
        if self.is_closed:
            self._sources[kind].close()
        return self._sources[kind]

    def _new_source(self, kind: Kind) -> Source:
        policy, needs = self.policy, sandbox.Needs(read=tuple(_FOLDERS.values()))
        if kind.language != "python":
            data = sandbox.Policy.load("data")
            policy = replace(
                policy, processes=True, scratch=policy.scratch or data.scratch,
                system=policy.system or data.system, working_directory="none",
            )  # fmt: skip
        elif kind.tier == "computing" and not (policy.write or self._cwd):
            policy = replace(policy, processes=False, scratch=0, system=(), locks=False)
        if policy.system and not (policy.packages or kind.is_trusted):
            needs |= sandbox.Needs(hide=tuple(glob.glob(_SYSTEM_PACKAGES) + glob.glob(_LOCAL_PACKAGES)))
        if kind.compiles and kind.language == "go":
            policy = replace(policy, locks=True)
        backend = sandbox.select(self.backend_name, policy)
        if kind.language != "python":
            toolchain = find_toolchain(kind.language, self.backend_name)
            needs |= toolchain.needs
            if kind.compiles and kind.language == "go":
                needs |= sandbox.Needs(read=(go_cache(toolchain, backend),))
        packages, preload = (self._packages, self._preload) if kind.tier == "packages" else ((), ())
        python = sandbox.python(self._interpreter, packages, all_packages=policy.packages or kind.is_trusted)
        modules: tuple[str, ...] = COMMON if kind.language == "python" else ()
        if kind.language == "python" and kind.tier != "computing":
            modules += (*_MORE, "unittest") if kind.is_trusted else _MORE
        settings = {"packages": _FOLDERS, "search_path": python.search_path, "locations": python.locations}

        def command(role: dict[str, Any]) -> list[str]:
            is_warm = "fork_server" in role  # A single worker imports only what it needs.
            ahead = {"modules": modules if is_warm else (), "preload": preload if is_warm else ()}
            text = json.dumps(settings | ahead | role)
            return [python.executable, *_FLAGS, f"{_FOLDERS['_judge']}/boot.py", text]

        cwd = self._cwd if policy.working_directory != "none" else None
        needs = python.needs | needs
        options = {"policy": policy, "backend": backend, "cwd": cwd, "env": _ENV, "needs": needs}
        return (Forks if sandbox.can_fork(backend, policy, needs, cwd) else Source)(command, options)

    def close(self) -> None:
        self.is_closed = True
        for source in list(self._sources.values()):
            source.close()
