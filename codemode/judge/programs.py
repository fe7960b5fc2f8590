"""Compiles a source once, and runs the program as often as it is wanted."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import sandbox
from codemode.guest.folder import WORK
from codemode.judge.go_cache import go_cache
from codemode.judge.jobs import Jobs
from codemode.judge.kinds import Kind, tier_for
from codemode.judge.languages import OUT, TABLE, LanguageUnavailable, find_toolchain, java_main
from codemode.judge.task import MIB, as_bytes
from codemode.judge.worker import Worker
from codemode.runtime.files import tree

COMPILER_LIMITS = sandbox.Limits(timeout=90, cpu_time=60, memory=2048 * MIB, processes=256, output=16 * MIB)
MAX_FILES_BYTES = 256 * MIB
_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")


class Program:
    """`source` in `language`. Each of its processes starts in a folder that holds `files`."""

    _is_trial = False

    def __init__(
        self, jobs: Jobs, language: str, source: str, files: Mapping[str, bytes] | None = None
    ) -> None:
        self._jobs, self._name, self._language, self._source = jobs, language, TABLE[language], source
        self._files = {path: (data, 0o644) for path, data in (files or {}).items()}
        name = self._language.source
        self._file = name if isinstance(name, str) else name(source)
        self._words: dict[str, object] = {"source": self._file}
        if language == "python":
            # A file may be a module, and what that imports cannot be seen from here.
            self.kind = Kind("packages" if files else tier_for(source))
        else:
            self.kind = Kind("library", language=language)
            self._toolchain = find_toolchain(language, jobs.sandboxes.backend_name)
            self._files[self._file] = as_bytes(source), 0o644

    @property
    def is_compiled(self) -> bool:
        return bool(self._language.compile)

    @contextmanager
    def compiling(self, limits: sandbox.Limits = COMPILER_LIMITS) -> Iterator[Worker]:
        """The compiler or the syntax check, once it has ended. If it succeeded, the program can be run."""
        kind = self.kind._replace(compiles=self._name == "go")
        if self._name == "go":
            self._jobs.sandboxes.source(kind)  # One thread makes the cache, and the others wait here.
            self._words["cache"] = go_cache(self._toolchain, self._jobs.sandboxes.backend())
        commands = self._language.compile or (self._language.check or "",)
        job = self._job(commands, {**self._files, f"{OUT}/.keep": (b"", 0o644)})
        with self._finished(kind, job, b"", limits, keep_files=self.is_compiled) as worker:
            if self.is_compiled and succeeded(worker):
                made = read_files(worker, OUT)
                del self._files[self._file]
                self._files |= {path: (data, 0o755) for path, data in made.items()}
                self._words["main"] = java_main(made, self._file) if self._name == "java" else ""
            yield worker

    @contextmanager
    def running(self, stdin: bytes, limits: sandbox.Limits, keep_files: bool = False) -> Iterator[Worker]:
        """The program, once it has ended. With `keep_files`, `read_files` can read what it left."""
        kind = self.kind
        if self._name == "python":
            kind = Kind("library") if keep_files and kind.tier == "computing" else kind
            files = self._files
            if kind.tier != "computing" and self._jobs.sandboxes.starts_in_scratch:
                files = {self._file: (as_bytes(self._source), 0o644), **files}
            job = {"role": "run_python", "solution": self._source, "files": files}
        else:
            # A runtime that gave up before the kernel saw the limit passed would be taken for a crash.
            self._words["heap"] = min(max(2 * (limits.memory or 2**62) // MIB, 64), 32_000)
            job = self._job((self._language.run,), self._files)
        with self._finished(kind, job, stdin, limits, keep_files) as worker:
            yield worker

    def _job(self, commands: tuple[str, ...], files: Mapping[str, tuple[bytes, int]]) -> dict[str, Any]:
        path = os.pathsep.join(dict.fromkeys([os.path.dirname(self._toolchain.path), *_SYSTEM_PATH]))
        return {
            "role": "execute",
            "commands": [self._toolchain.command(command, **self._words) for command in commands],
            "env": {"PATH": path, "LANG": "C.UTF-8", **self._language.env},
            "files": files,
        }

    @contextmanager
    def _finished(
        self, kind: Kind, job: dict[str, Any], stdin: bytes, limits: sandbox.Limits, keep_files: bool
    ) -> Iterator[Worker]:
        with self._jobs.finished(kind, job, stdin, limits, keep_files) as worker:
            # The socket is closed before the program starts, so the program cannot have sent this.
            if (report := worker.report()) and not worker.limit:
                said = report[1].decode(errors="replace")
                if report[0] == "unstarted":
                    raise LanguageUnavailable(said)
                worker.stderr += said.encode()
                worker.exit = sandbox.Exit("exited", 126, None, None, worker.usage)
            if not (succeeded(worker) or worker.limit or self._is_trial):
                self._try_the_toolchain()
            yield worker

    def _try_the_toolchain(self) -> None:
        """Raises LanguageUnavailable if no program can work, so that no solution is blamed for that."""
        if self._name in self._jobs.sandboxes.proven_languages:
            return
        trial = Program(self._jobs, self._name, self._language.empty)
        trial._is_trial = True
        for step in (trial.compiling, partial(trial.running, b"", COMPILER_LIMITS)):
            with step() as worker:
                if not succeeded(worker):
                    said = worker.stderr[-500:].decode(errors="replace")
                    raise LanguageUnavailable(f"even an empty {self._name} program fails here: {said!r}")
        self._jobs.sandboxes.proven_languages.add(self._name)


def succeeded(worker: Worker) -> bool:
    return not worker.limit and worker.exit is not None and worker.exit.exit_code == 0


def read_files(worker: Worker, *paths: str) -> dict[str, bytes]:
    """The regular files at or under `paths` in the scratch space of a worker that has ended.

    No link is followed. Files that would take the total past `MAX_FILES_BYTES` are left out.
    """
    found: dict[str, bytes] = {}
    room, prefixes = MAX_FILES_BYTES, tuple(f"{path}/" for path in paths)
    for entry in tree.walk(worker.scratch, WORK) if worker.scratch is not None else ():
        if entry and entry.info.st_size <= room and f"{entry.path}/".startswith(prefixes):
            with suppress(OSError), open(tree.open_regular(entry.parent, entry.name)[0], "rb") as file:
                found[entry.path] = file.read(entry.info.st_size)
                room -= entry.info.st_size
    return found
