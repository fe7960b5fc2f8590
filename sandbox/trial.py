"""A backend's trial run: a real sandbox, which must be seen to deny what its policy does."""

import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import DEVNULL, PIPE
from typing import IO

from sandbox.backends.base import Backend, Job
from sandbox.errors import SandboxUnavailable
from sandbox.layout import resolve
from sandbox.limits import Limits
from sandbox.needs import standard_library
from sandbox.plan import Plan
from sandbox.policy import Policy
from sandbox.process import Process
from sandbox.supervisor import client

SECONDS = 30
# Runs inside. This file stands for every file outside and the host for every process. A pipe is the control.
_PROGRAM = """
import posix, sys, _socket
def denied(attempt):
    try:
        attempt()
    except OSError:
        return True
def read_environment(pid):
    if sys.platform != "darwin":
        return open(f"/proc/{pid}/environ", "rb").read()
    import ctypes
    name, size = (ctypes.c_int * 3)(1, 49, pid), ctypes.c_size_t(1 << 18)  # CTL_KERN, KERN_PROCARGS2
    found = ctypes.create_string_buffer(size.value)
    if ctypes.CDLL(None).sysctl(name, 3, found, ctypes.byref(size), None, ctypes.c_size_t(0)):
        raise OSError
posix.pipe()
print(*[name for name, attempt in {
    "reading": lambda: open(sys.argv[1], "rb"),
    "writing": lambda: posix.open(sys.argv[1], posix.O_WRONLY),
    "network": lambda: _socket.socket().connect((b"127.0.0.1", int(sys.argv[3]))),
    "processes": lambda: posix.fork() or posix._exit(0),
    "environment": lambda: read_environment(int(sys.argv[2])),
}.items() if denied(attempt)])
"""

_RESTRICTED = (
    "user namespaces are restricted, as on Ubuntu 23.10 and later: use the landlock backend, "
    "or install bubblewrap and load its bwrap-userns-restrict AppArmor profile"
)
_OLD_HELPER = "too old: install bubblewrap 0.7, or util-linux 2.35, or later"
_OLD_KERNEL = "the kernel is too old: it takes Linux 5.12 or later"
_REFUSED = (
    "namespaces are refused, as under Docker's default profile or on WSL1: use the landlock backend, "
    "or allow unprivileged user namespaces"
)
# Each remedy, and what a launcher says when it applies. The first that fits is given.
_REMEDIES = {
    _RESTRICTED: "RTM_NEWADDR|uid map|uid_map|setgroups",
    _OLD_HELPER: "Unknown option|unrecognized option",
    _OLD_KERNEL: "syscall: Function not implemented",
    _REFUSED: "ermissions to creat|slave|pivot_root|unshare( failed|:)|new namespace|propagation|mount",
}

_verdicts: dict[tuple[Backend, Plan], Backend | str] = {}
"""The backend if it passed, else a variant of it to try, else why it failed."""


def proven(backend: Backend, plan: Plan) -> Backend:
    """`backend`, or the variant of it that works here. Raises SandboxUnavailable with the remedy."""
    with under_way(backend, plan):
        pass
    verdict = _verdicts.get((backend, plan.for_trial()), f"its trial run did not finish in {SECONDS} s")
    if isinstance(verdict, str):
        raise SandboxUnavailable(verdict)
    return verdict if verdict == backend else proven(verdict, plan)


@contextmanager
def under_way(backend: Backend, plan: Plan) -> Iterator[None]:
    """Starts the trial unless it has been made, and judges it when the block ends."""
    plan = plan.for_trial()
    if (backend, plan) in _verdicts:
        yield
        return
    client.current()  # It starts while we prepare the job.
    with listening() as listener:
        try:
            job = _job(plan, listener)
            process = Process(backend, job).launch((DEVNULL, PIPE, PIPE), Limits(timeout=SECONDS))
        except SandboxUnavailable as error:
            _verdicts[backend, plan] = str(error)
            raise
        with process:
            yield
            if process.exited.result().status != "timeout":  # a busy machine, perhaps, so not remembered
                _verdicts[backend, plan] = _judge(process, plan)


def listening() -> socket.socket:
    """It stands for the whole network. A host with no loopback gives one that nothing can reach."""
    listener = socket.socket()
    with suppress(OSError):
        listener.bind(("127.0.0.1", 0))
        listener.listen()
    return listener


def _job(plan: Plan, listener: socket.socket) -> Job:
    # Each library is a mount, and the other modules have dozens.
    extensions = "*" if sys.platform == "darwin" else "_socket*"
    needs = standard_library(sys.executable, os.path.dirname(os.__file__), extensions)
    command = [sys.executable, "-I", "-S", "-c", *program(listener)]
    return Job(command, plan, resolve(Policy(), needs, None))


def _judge(process: Process, plan: Plan) -> Backend | str:
    if (exit := process.exited.result()).exit_code:
        complaint = _available(process.stderr).strip().rpartition("\n")[2]
        failure = complaint or exit.error or f"exit code {exit.exit_code}"
        remedies = [remedy for remedy, signs in _REMEDIES.items() if re.search(signs, failure)]
        return process.backend.fallback(failure) or "; ".join([failure, *remedies[:1]])
    breach = breaches(_available(process.stdout), plan)
    return f"{breach}: use another backend" if breach else process.backend


def program(listener: socket.socket) -> list[str]:
    """Its source and its arguments."""
    return [_PROGRAM, os.path.realpath(__file__), str(os.getpid()), str(listener.getsockname()[1])]


def breaches(output: str, plan: Plan) -> str | None:
    """What the program's output shows to be wrong, if anything."""
    allowed = [name for name in plan.denials if name not in output.split()]
    return f"it started, but did not deny {', '.join(allowed)}" if allowed else None


def _available(pipe: IO[bytes] | None) -> str:
    """Without waiting for end of file, since a fork of this program may hold the pipe open."""
    assert pipe
    os.set_blocking(pipe.fileno(), False)
    return (pipe.read(1 << 16) or b"").decode(errors="replace")
