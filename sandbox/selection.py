"""Finds the backends that work here, by launching a real sandbox and seeing it deny something."""

import os
import sys
from dataclasses import dataclass
from functools import cache
from subprocess import DEVNULL, PIPE

from sandbox import backends
from sandbox.backends.base import Backend, Job
from sandbox.errors import SandboxUnavailable
from sandbox.interpreter import python
from sandbox.layout import Layout, resolve
from sandbox.limits import Limits
from sandbox.policy import Policy, StrPath
from sandbox.process import Process

# Runs inside. Our own source file stands for every file outside, and a pipe is the control.
_PROBE = """
import posix, sys, _socket
def denied(attempt):
    try:
        attempt()
    except OSError:
        return True
posix.pipe()
print(*[name for name, attempt in {
    "reading": lambda: open(sys.argv[1], "rb"),
    "writing": lambda: posix.open(sys.argv[1], posix.O_WRONLY),
    "network": lambda: _socket.socket().bind(("127.0.0.1", 0)),
    "processes": lambda: posix.fork() or posix._exit(0),
}.items() if denied(attempt)])
"""

_REMEDIES = {
    ("RTM_NEWADDR", "uid map", "uid_map", "setgroups"): (
        "user namespaces are restricted, as on Ubuntu 23.10 and later: use the landlock backend, "
        "or install bubblewrap and load its bwrap-userns-restrict AppArmor profile"
    ),
    (
        "Unknown option",
        "unrecognized option",
    ): "too old: install bubblewrap 0.7, or util-linux 2.35, or later",
    ("syscall: Function not implemented",): "the kernel is too old: it takes Linux 5.12 or later",
    (
        "ermissions to creat",
        "slave",
        "pivot_root",
        "unshare failed",
        "new namespace",
        "propagation",
        "mount",
    ): (
        "namespaces are refused, as under Docker's default profile or on WSL1: use the landlock backend, "
        "or allow unprivileged user namespaces"
    ),
}


@dataclass(frozen=True)
class Detection:
    name: str
    usable: bool
    reason: str | None
    """Why it is not usable, and what to change."""
    enforces: tuple[str, ...]
    caveats: tuple[str, ...]


def detect(policy: StrPath | Policy = "read-only") -> list[Detection]:
    """Each backend, in the order that `auto` tries them, and whether it can enforce `policy` here."""
    policy, found = Policy.load(policy), []
    for name in backends.NAMES[:-1]:
        try:
            backend = _tested(name, policy)
            found.append(Detection(name, True, None, backend.layers(policy), backend.caveats))
        except SandboxUnavailable as error:
            found.append(Detection(name, False, str(error), (), ()))
    return found


def select(backend: str | Backend = "auto", policy: StrPath | Policy = "strict") -> Backend:
    """The named backend, or the first that can enforce `policy`. Raises SandboxUnavailable with remedies."""
    return choose(backend, Policy.load(policy), None)


def choose(backend: str | Backend, policy: Policy, layout: Layout | None) -> Backend:
    require_platform()
    automatic = backends.LINUX if sys.platform == "linux" else ("sandbox-exec",)
    failures = []
    for each in automatic if backend == "auto" else (backend,):
        try:
            chosen = each if isinstance(each, Backend) else _tested(each, policy)
            if layout:
                chosen.check(layout)
            return chosen
        except SandboxUnavailable as error:
            failures.append(f"\n  {getattr(each, 'name', each)}: {error}")
    raise SandboxUnavailable(f"no sandbox can enforce policy {policy.name!r} here:{''.join(failures)}")


def require_platform() -> None:
    if sys.platform not in ("linux", "darwin"):
        raise SandboxUnavailable(
            "sandboxes need Linux or macOS: on Windows, install and run this inside WSL2"
        )


def _tested(name: str, policy: Policy) -> Backend:
    require_platform()
    if name in (backends.LINUX if sys.platform != "linux" else ("sandbox-exec",)):
        raise SandboxUnavailable(f"it exists only on {'macOS' if name == 'sandbox-exec' else 'Linux'}")
    backend = backends.create(name)
    if name == "unsafe-none":
        return backend
    # Only these traits change how a sandbox is built, so policies that share them share a probe.
    scratch = 1 << 20 if policy.writable else 0
    outcome = _probe(backend, Policy(network=policy.network, processes=policy.processes, scratch=scratch))
    if isinstance(outcome, str):
        raise SandboxUnavailable(outcome)
    return outcome


@cache
def _probe(backend: Backend, policy: Policy) -> Backend | str:
    """The backend, or the variant of it, that works; or else why none does."""
    interpreter = python()
    canary = os.path.realpath(__file__)
    command = [interpreter.executable, "-I", "-S", "-c", _PROBE, canary]
    layout = resolve(policy, interpreter.needs, None)
    job = Job(command, policy, layout, {}, (DEVNULL, PIPE, PIPE), (), fork_server=False)
    try:
        with Process(backend, job, Limits(timeout=30)) as process:
            exit = process.exited.result()
            said, complaint = (
                _available(stream.fileno()) for stream in (process.stdout, process.stderr) if stream
            )
    except SandboxUnavailable as error:
        return str(error)
    if exit.status == "timeout":  # a busy machine, perhaps, so this is raised and not remembered
        raise SandboxUnavailable("its trial run did not finish in 30 s")
    if exit.exit_code:
        failure = complaint.strip().rpartition("\n")[2] or exit.error or f"exit code {exit.exit_code}"
        if variant := backend.fallback(failure):
            return _probe(variant, policy)
        remedies = [remedy for signs, remedy in _REMEDIES.items() if any(sign in failure for sign in signs)]
        return "; ".join([failure, *remedies[:1]])
    expected = {
        "reading": True,
        "writing": True,
        "network": policy.network == "deny",
        "processes": not policy.processes,
    }
    if breaches := [name for name, due in expected.items() if due and name not in said.split()]:
        return f"it started, but did not deny {', '.join(breaches)}: use another backend"
    return backend


def _available(fd: int) -> str:
    os.set_blocking(fd, False)
    try:
        return os.read(fd, 1 << 16).decode(errors="replace")
    except BlockingIOError:
        return ""
