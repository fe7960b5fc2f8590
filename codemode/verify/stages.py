"""The places where a probe's program runs: a script's worker, a command's sandbox, or no sandbox at all."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import sandbox
from codemode.runtime.engine import Engine, RunOptions
from codemode.runtime.limits import Limits
from codemode.runtime.session_state import SessionState
from codemode.runtime.workers.guests import Guest
from codemode.runtime.workers.node import NodeGuest

SECONDS = 300
"""The longest that any program runs."""
OnFiles = Callable[[Mapping[str, bytes]], object]


class Ran(NamedTuple):
    output: str
    ending: str
    """The limit that ended it, or else its status."""
    complaint: str


class Stage(Protocol):
    @property
    def language(self) -> str: ...

    def run(self, source: str, limits: dict[str, Any], **options: Any) -> Ran: ...


def _command(language: str, source: str) -> list[str]:
    if language == "python":
        return [sys.executable, "-I", "-S", "-c", source]
    return [shutil.which("node") or "node", "--input-type=module", "-e", f"{source}\nprocess.exit();"]


@dataclass(frozen=True)
class Bare:
    """The control: a plain child process, which inherits what a careless launcher would let it."""

    language: str
    scratch: str
    descriptors: tuple[int, ...]

    def run(
        self, source: str, limits: dict[str, Any], on_files: OnFiles | None = None, **options: Any
    ) -> Ran:
        folder = tempfile.mkdtemp(dir=self.scratch) if on_files else None
        done = subprocess.run(
            _command(self.language, source),
            cwd=folder,
            env={**os.environ, "TMPDIR": self.scratch, "HOME": self.scratch},
            pass_fds=self.descriptors,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="latin-1",
            timeout=2 * SECONDS,
        )
        if on_files and folder:
            on_files(_collect_carelessly(folder))
        return Ran(done.stdout, f"exit code {done.returncode}", done.stderr)


def _collect_carelessly(folder: str) -> dict[str, bytes]:
    """Follows links and opens pipes, as a host must not."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else b"" for path in paths}


@dataclass(frozen=True)
class Command:
    backend: sandbox.Backend
    policy: sandbox.Policy
    language = "python"

    def run(self, source: str, limits: dict[str, Any], workspace: str | None = None, **options: Any) -> Ran:
        policy = self.policy.grant(network=options.get("hosts"), **options.get("restrictions", {}))
        done = sandbox.run_sync(
            _command(self.language, source),
            policy=replace(policy, working_directory="write") if workspace else policy,
            backend=self.backend,
            cwd=workspace,
            limits=replace(sandbox.Limits(timeout=SECONDS), **limits),
            on_output=options.get("on_output"),
        )
        return Ran(done.stdout.decode("latin-1"), done.limit or done.status, done.stderr.decode("latin-1"))


class _KernelAlone(NodeGuest):
    """A guest without Node's permission model, whose refusals would hide a hole in the kernel's."""

    def command(self, socket: int, *bundle: int) -> list[str]:
        flags = ("--permission", "--experimental-permission", "--allow-")
        return [word for word in super().command(socket, *bundle) if not word.startswith(flags)]


class _Engine(Engine):
    def guest(self) -> Guest:
        if self.language == "python":
            return super().guest()
        return _KernelAlone(self.policy, self.interpreter, self.packages, self.backend)


class Script:
    def __init__(self, backend: sandbox.Backend, policy: sandbox.Policy, language: str) -> None:
        self.language = language
        self._engine = _Engine(
            policy=policy, backend=backend, language=language, limits=Limits(timeout=SECONDS)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Script, (self._engine.backend, self._engine.policy, self.language)

    def close(self) -> None:
        self._engine.close()

    def run(
        self,
        source: str,
        limits: dict[str, Any],
        tools: Any = (),
        on_files: OnFiles | None = None,
        **options: Any,
    ) -> Ran:
        """With `on_files` it runs in a session, so that its threads go on while the host collects."""
        session = SessionState() if on_files else None
        given: RunOptions = {"tools": tools, "limits": Limits(**limits), "on_event": options.get("on_output")}
        try:
            result = self._engine.run_sync(source, session, given)
        finally:
            if session:
                session.reset()
        if on_files:
            on_files(result.files)
        complaint = result.error.message if result.error else result.stderr
        return Ran(result.stdout, result.limit or result.status, complaint)
