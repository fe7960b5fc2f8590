"""Namespaces and mounts made by bubblewrap. It needs no Python of ours inside, so it starts fastest."""

import json
import os
import resource
import signal
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from sandbox.backends.base import Job, Tree, helper, readable, rlimits
from sandbox.backends.mounts import NamespaceBackend, Step
from sandbox.backends.scratch import Tmpfs, tmpfs_path
from sandbox.errors import SandboxUnavailable
from sandbox.init import linux
from sandbox.meter import children

_CLONE_NEWNS = 0x20000
_BINDS = {"read": "--ro-bind", "write": "--bind", "device": "--dev-bind", "link": "--symlink"}
_OTHERS = {"tmpfs": "--tmpfs", "proc": "--proc", "folder": "--dir", "seal": "--remount-ro"}


@dataclass(frozen=True)
class Bubblewrap(NamespaceBackend):
    name = "bwrap"
    caveats = ("an exit code from 129 to 192 is reported as the signal that it stands for",)

    def options(self, job: Job) -> list[str]:
        scratch = tmpfs_path(job)
        options = ["--unshare-user", *(f"--unshare-{name}" for name in self.namespaces(job))]
        options += ["--hostname", "sandbox"] if "--unshare-uts" in options else []
        options += ["--cap-drop", "ALL", "--new-session", "--die-with-parent"]
        for step in self.mounts(job):
            options += _mount_options(step)
        for name, value in job.environment(scratch).items():
            options += ["--setenv", name, value]
        return [*options, "--chdir", job.directory(scratch)]

    def launch(self, job: Job, cleanup: ExitStack) -> Tree:
        if job.policy.writable and os.stat("/dev/null").st_uid == os.geteuid():
            _protect_devices()
        return _BubblewrapTree(job, self.options(job), self.filter(job), cleanup)


def _mount_options(step: Step) -> list[str]:
    if step.kind in _BINDS:
        return [_BINDS[step.kind], step.detail, step.path]
    return [*(["--size", step.detail] if step.detail else []), _OTHERS[step.kind], step.path]


def _protect_devices() -> None:
    """Makes /dev read-only for this thread alone, and so for the bubblewrap that it starts.

    Bubblewrap cannot bind a device read-only, and root needs no capability to chmod the host's /dev/null.
    """
    try:
        linux.call("unshare", _CLONE_NEWNS)
        flags = linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY | linux.MS_NOSUID
        linux.call("mount", None, "/dev", None, flags, None)
    except OSError as error:
        raise SandboxUnavailable(
            f"as root, bubblewrap would leave the host's device files open to chmod ({error}): "
            "run as an ordinary user, or use the unshare backend"
        ) from None


def _guard(gate: int) -> "subprocess.Popen[bytes]":
    """A process that kills its own group, and the pid that it is sent, if we die.

    Bubblewrap arms its parent-death signal only after mounting, so our death before that would leave the
    command running unwatched. The guard holds the gate's other end, so that our death does not open it.
    """
    command = ["/bin/sh", "-c", "read init; read _; kill -KILL $init 0 2>&-"]
    return subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=gate, stderr=gate, env={}, cwd="/", process_group=0
    )


class _BubblewrapTree(Tree):
    launchers = 2  # the monitor outside, and PID 1 inside

    def __init__(self, job: Job, options: list[str], program: bytes, cleanup: ExitStack) -> None:
        self.scratch = Tmpfs(job, cleanup)
        self._init: int | None = None
        self._reports = b""
        with ExitStack() as passed:

            def carrying(data: bytes) -> int:
                passed.callback(os.close, fd := linux.call("memfd_create", b"bwrap", 1))
                with open(fd, "wb", closefd=False) as file:
                    file.write(data)
                    file.seek(0)
                return fd

            self._status, reporting = os.pipe()
            cleanup.callback(os.close, self._status)
            passed.callback(os.close, reporting)
            gate, opening = os.pipe()
            passed.callback(os.close, gate)
            passed.callback(os.close, opening)
            guard = cleanup.enter_context(_guard(opening))
            cleanup.callback(guard.kill)
            own = {"--json-status-fd": reporting, "--block-fd": gate}
            own |= {"--seccomp": carrying(program)} if program else {}
            options = options + [word for option, fd in own.items() for word in (option, str(fd))]
            # In a file, the options stay out of `ps`: they hold the environment.
            arguments = carrying(b"".join(os.fsencode(option) + b"\0" for option in options))
            launcher = [helper("bwrap", "bubblewrap"), "--args", str(arguments), "--", *job.command]
            self.top = job.start(launcher, arguments, *own.values(), group=guard.pid)
            try:
                self._watch(cleanup)
                if self._init is not None and guard.stdin:
                    guard.stdin.write(b"%d\n" % self._init_pid)
            except BaseException:
                os.killpg(guard.pid, signal.SIGKILL)  # PID 1 leaves the group only after the gate
                self.top.wait()
                raise
            os.write(opening, b"!")

    def _watch(self, cleanup: ExitStack) -> None:
        """Takes hold of PID 1 while it waits at the gate, before there is a command."""
        self.exit_fd = linux.pidfd_open(self.top.pid)
        cleanup.callback(os.close, self.exit_fd)
        os.set_blocking(self._status, False)
        while b"\n" not in self._reports:
            readable(self.exit_fd, self._status)
            if not self._read_reports():
                return
        self._init_pid = json.loads(self._reports.partition(b"\n")[0])["child-pid"]
        with suppress(ProcessLookupError):  # its set-up failed
            self._init = linux.pidfd_open(self._init_pid)
            cleanup.callback(os.close, self._init)
            for limit, value in rlimits():
                resource.prlimit(self._init_pid, limit, (value, value))

    def _read_reports(self) -> bool:
        try:
            self._reports += (data := os.read(self._status, 4096))
        except BlockingIOError:
            return False
        return bool(data)

    def kill(self) -> None:
        if self._init is not None:
            with suppress(ProcessLookupError):
                linux.pidfd_send_signal(self._init, signal.SIGKILL)

    def send_signal(self, signal: int) -> None:
        while self._init is not None and not readable(self._init, timeout=0):
            if command := children(self._init_pid)[:1]:
                with suppress(ProcessLookupError):
                    os.kill(command[0], signal)
                return
            readable(self._init, timeout=0.001)  # it is still mounting

    def finish(self) -> int | str:
        code = self.top.wait()
        if self._init is not None:
            # The monitor leaves with the command, and PID 1 only after the last process in its namespace.
            self.kill()
            readable(self._init)
            with suppress(OSError):  # it is ours to reap only if we are PID 1 or a subreaper
                os.waitid(3, self._init, os.WEXITED | os.WNOHANG)  # P_PIDFD
        self._read_reports()
        # Bubblewrap reports an exit code only if it executed the command.
        if b'"exit-code"' in self._reports:
            code = json.loads(self._reports.splitlines()[-1])["exit-code"]
        elif 0 <= code <= 128:
            return "bubblewrap could not start it"
        return 128 - code if 128 < code <= 128 + signal.SIGRTMAX else code
