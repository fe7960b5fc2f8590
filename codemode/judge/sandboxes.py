"""Where the judge's workers come from: a fork server for each kind, or else a whole sandbox for each.

A fork server never learns of a job. Each worker is handed its own, after the fork.
"""

import glob
import json
import os
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import codemode.guest
import sandbox
from codemode.judge import guest
from codemode.judge.go_cache import go_cache
from codemode.judge.languages import find_toolchain
from codemode.judge.worker import Worker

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
_COMMON = (
    "__future__", "bisect", "collections", "copy", "functools", "heapq", "itertools", "math", "operator",
    "random", "string", "typing",
)  # fmt: skip
_MORE = ("dataclasses", "datetime", "decimal", "fractions", "statistics", "traceback")
# With only these modules, and none of these words, a source has no way to a file or a process.
_COMPUTING = frozenset({*_COMMON, "array", "cmath", "enum", "hashlib", "json", "re", "sys", "time"})
_WORDS_THAT_REACH_OUT = re.compile(r"open(?<!\wopen)\b(?!\([01]\b)|__import__|exec\b|\.modules\b")
_IMPORT = re.compile(r"from\s++(\w++)[\w.]*+\s++import\b|import\b((?:[\w., \t]|\\\r?\n)++)")
_NAME = re.compile(r"(?:^|,)[\s\\]*+(\w+)")
_OWNER = re.compile(r"\.(\w++)(?<=[a-z])")  # of an attribute, in reversed text, where the dot comes first
_USUAL_PACKAGES = ("networkx", "numpy", "pandas", "scipy", "sortedcontainers", "sympy")
_OFTEN_UNIMPORTED = ("np", "numpy", "pd", "pandas", "pytest")
_SYSTEM_PACKAGES, _LOCAL_PACKAGES = "/usr/lib*/python3*/*-packages", "/usr/local/lib*/python3*/*-packages"
_BATCH = 4

Tier = Literal["computing", "library", "packages"]


class Kind(NamedTuple):
    """Workers of one kind share a fork server."""

    tier: Tier
    is_trusted: bool = False
    language: str = "python"
    compiles: bool = False


def tier_for(source: str, is_tests: bool = False) -> Tier:
    """The quickest kind of worker that has all that `source` can be seen to use.

    A source that hides what it uses can only be refused it, so nothing is gained by misleading this.
    """
    names = {name for match in _IMPORT.finditer(source) for name in _NAME.findall(match[1] or match[2])}
    if is_tests:  # They may use a module without importing it.
        owners = set(_OWNER.findall(source[::-1]))
        names |= {
            name
            for owner in owners
            if (name := owner[::-1]) in sys.stdlib_module_names or name in _OFTEN_UNIMPORTED
        }
    names -= {"solution", "_judge"}
    if names - sys.stdlib_module_names:
        return "packages"
    return "computing" if names <= _COMPUTING and not _WORDS_THAT_REACH_OUT.search(source) else "library"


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
        self._sources: dict[Kind, _Source] = {}
        self._locks: dict[Kind, threading.Lock] = {}
        self.starts_in_scratch = bool(policy.scratch) and not self._cwd
        self.proven_languages = {"python"}
        """Those in which some program has been seen to work."""
        self.is_closed = False

    def backend(self) -> sandbox.Backend:
        return sandbox.select(self.backend_name, self.policy)

    def source(self, kind: Kind) -> "_Source":
        if kind not in self._sources:
            with self._locks.setdefault(kind, threading.Lock()):
                if kind not in self._sources:
                    self._sources[kind] = self._new_source(kind)
        if self.is_closed:
            self._sources[kind].close()
        return self._sources[kind]

    def _new_source(self, kind: Kind) -> "_Source":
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
        modules: tuple[str, ...] = _COMMON if kind.language == "python" else ()
        if kind.language == "python" and kind.tier != "computing":
            modules += (*_MORE, "unittest") if kind.is_trusted else _MORE
        settings = {"packages": _FOLDERS, "search_path": python.search_path, "locations": python.locations}

        def command(role: dict[str, Any]) -> list[str]:
            is_warm = "fork_server" in role  # A single worker imports only what it needs.
            ahead = {"modules": modules if is_warm else (), "preload": preload if is_warm else ()}
            text = json.dumps(settings | ahead | role)
            return [
                python.executable,
                "-S",
                "-s",
                "-P",
                "-B",
                "-Xutf8",
                f"{_FOLDERS['_judge']}/boot.py",
                text,
            ]

        cwd = self._cwd if policy.working_directory != "none" else None
        options = {
            "policy": policy,
            "backend": backend,
            "cwd": cwd,
            "env": _ENV,
            "needs": python.needs | needs,
        }
        return (_Forks if sandbox.can_fork(backend, policy, python.needs | needs, cwd) else _Source)(
            command, options
        )

    def close(self) -> None:
        self.is_closed = True
        for source in list(self._sources.values()):
            source.close()


class _Source:
    """Starts a whole sandbox for each worker."""

    def __init__(self, command: Callable[[dict[str, Any]], list[str]], options: dict[str, Any]) -> None:
        self._command, self._options = command, options
        self._is_closed = False

    def prepare(self) -> None:
        """Begins what the next worker will need, without waiting."""

    def ready_worker(self, descriptors: Sequence[int]) -> Worker:
        """A worker that waits for `begin`, with the same `descriptors`."""
        for is_last_try in (False, True):  # A spare may have died with its server.
            worker = self._take(descriptors)
            try:
                if worker.greet():
                    return worker
                self._check_open()
                if is_last_try:
                    raise sandbox.SandboxUnavailable(f"a worker failed to start: {worker.last_words()}")
                self._give_up_on(worker)
            except BaseException:
                worker.close()
                raise
            worker.close()
        raise AssertionError

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("this judge is closed")

    def _give_up_on(self, worker: Worker) -> None:
        pass

    def _take(self, descriptors: Sequence[int]) -> Worker:
        self._check_open()
        worker = Worker()
        socket, stdout, stderr = worker.far_ends
        try:
            worker.process = sandbox.spawn(
                self._command({"descriptors": [socket, *descriptors]}), **self._options, limits=None,
                inherit_env=False, pass_fds=[socket, *descriptors], stdout=stdout, stderr=stderr,
            )  # fmt: skip
        except BaseException:
            worker.close()
            raise
        worker.close_far_ends()
        return worker

    def close(self) -> None:
        self._is_closed = True


class _Forks(_Source):
    """Keeps a few forks ready."""

    def __init__(self, command: Callable[[dict[str, Any]], list[str]], options: dict[str, Any]) -> None:
        super().__init__(command, options)
        start = partial(sandbox.ForkServer, lambda server: command({"fork_server": server}), **options)
        self._forker = sandbox.Forker(start)
        self._spares: deque[Worker] = deque()
        self._lock = threading.Lock()

    def prepare(self) -> None:
        with self._lock:
            self._top_up()

    def _take(self, descriptors: Sequence[int]) -> Worker:
        with self._lock:
            self._top_up()
            return self._spares.popleft()

    def _top_up(self) -> None:
        self._check_open()
        if self._forker.refresh():
            self._drop_spares()
        if len(self._spares) >= _BATCH // 2:
            return
        workers: list[Worker] = []
        try:
            for _ in range(_BATCH):
                workers.append(Worker())
            forks = self._forker.fork([worker.far_ends for worker in workers])
        except BaseException:
            for worker in workers:
                worker.close()
            raise
        for worker, fork in zip(workers, forks, strict=True):
            worker.process = fork
            worker.close_far_ends()
        self._spares += workers

    def _give_up_on(self, worker: Worker) -> None:
        with self._lock:  # The others of its order are likely to be no better.
            self._drop_spares()

    def _drop_spares(self) -> None:
        while self._spares:
            self._spares.pop().close()

    def close(self) -> None:
        with self._lock:
            super().close()
            self._drop_spares()
            self._forker.close()
