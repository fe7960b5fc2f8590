"""Namespaces and mounts made by bubblewrap. A whole sandbox needs no Python of ours, so it starts fastest."""

import errno
import os
import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache

from sandbox.backends.base import Job, Launcher, helper
from sandbox.backends.mounts import NamespaceBackend, Step
from sandbox.errors import SandboxUnavailable, StartError
from sandbox.init import linux
from sandbox.layout import Layout
from sandbox.supervisor.client import anonymous_file

_BINDS = {"read": "--ro-bind", "write": "--bind", "device": "--dev-bind", "link": "--symlink"}
_MAX_OPENED = 200  # One message to the supervisor carries at most 253 descriptors.
_OTHERS = {"tmpfs": "--tmpfs", "proc": "--proc", "folder": "--dir", "remount": "--remount-ro"}


class Bubblewrap(NamespaceBackend):
    name = "bwrap"
    caveats = ("an exit code from 129 to 192 is reported as the signal that it stands for",)

    def options(
        self, job: Job, carrying: Callable[[bytes], int], opened: Mapping[str, int] | None = None
    ) -> list[str]:
        """`carrying` gives a descriptor that holds some data. Paths in `opened` are bound by descriptor."""
        scratch, options = job.tmpfs(), self._namespace_options(job)
        options += ["--hostname", "sandbox"] if "--unshare-uts" in options else []
        options += ["--cap-drop", "ALL", "--new-session", "--die-with-parent"]
        for name in linux.SERVER_CAPABILITIES if self.capabilities(job) else ():
            options += ["--cap-add", f"CAP_{name}"]
        options += ["--as-pid-1"] if job.plan.fork_server else []  # It reaps its own children.
        for step in self.mounts(job):
            if opened and step.kind in ("read", "write") and step.detail in opened:
                options += [f"{_BINDS[step.kind]}-fd", str(opened[step.detail]), step.path]
            else:
                options += _mount_options(step, carrying)
        for name, value in self.environment(job, scratch).items():
            options += ["--setenv", name, value]
        return [*options, "--chdir", job.directory(scratch)]

    def check(self, layout: Layout) -> None:
        super().check(layout)
        if layout.nested and not _binds_fds():
            raise SandboxUnavailable(
                f"this bubblewrap would follow a link that another sandbox put at {layout.nested[0]!r}: "
                "install version 0.10 or your system's security update, or use the unshare backend"
            )
        if len(layout.nested) > _MAX_OPENED:
            raise SandboxUnavailable(
                f"over {_MAX_OPENED} paths are protected or lead to one: use the unshare backend, or name "
                "whole folders"
            )

    def _namespace_options(self, job: Job) -> list[str]:
        return ["--unshare-user", *(f"--unshare-{name}" for name in self.namespaces(job))]

    def launcher(self, job: Job, descriptors: ExitStack) -> Launcher:
        if job.serves:  # It is a Python that is never in the sandbox's mounts, so it makes those itself.
            wrapper = [helper("bwrap", "bubblewrap"), *self._namespace_options(job), "--die-with-parent"]
            wrapper += ["--dev-bind", "/", "/", "--cap-add", "ALL", "--as-pid-1", "--"]
            return self.own_init(job, wrapper, descriptors)
        files: list[int] = []

        def carrying(data: bytes) -> int:
            descriptors.callback(os.close, fd := anonymous_file(data))
            files.append(fd)
            return fd

        opened = {path: _open_real(path, descriptors) for path in job.layout.nested}
        reports, reporting = os.pipe()
        descriptors.callback(os.close, reports)
        descriptors.callback(os.close, reporting)
        own = {"--json-status-fd": reporting}
        own |= {"--seccomp": carrying(program)} if (program := self.filter(job)) else {}
        options = self.options(job, carrying, opened) + [
            word for option, fd in own.items() for word in (option, str(fd))
        ]
        # In a file, the options stay out of `ps`: they hold the environment.
        arguments = carrying(b"".join(os.fsencode(option) + b"\0" for option in options))
        return Launcher(
            "bubblewrap",
            [helper("bwrap", "bubblewrap"), "--args", str(arguments), "--", *job.command],
            (reporting, *files, *opened.values()),
            reports,
            generations=1 if job.plan.fork_server else 2,  # the monitor outside, and PID 1 inside
            scratch=job.tmpfs(),
            protects_devices=job.plan.writable and os.stat("/dev/null").st_uid == os.geteuid(),
        )


@cache
def _binds_fds() -> bool:
    """It does from version 0.10, and in the older ones that distributions have patched."""
    usage = subprocess.run([helper("bwrap", "bubblewrap"), "--help"], capture_output=True, env={})
    return b"--ro-bind-fd" in usage.stdout


def _open_real(path: str, descriptors: ExitStack) -> int:
    """`path` was a real path, so a link on the way is one that another sandbox has just put there."""
    descriptors.callback(os.close, fd := os.open(path, os.O_PATH))
    if os.readlink(f"/proc/self/fd/{fd}") != path:
        raise StartError(errno.ELOOP, f"{path!r} was replaced by a symbolic link as the sandbox started")
    return fd


def _mount_options(step: Step, carrying: Callable[[bytes], int]) -> list[str]:
    if step.kind == "file":
        return ["--perms", "0644", "--ro-bind-data", str(carrying(step.detail.encode("latin-1"))), step.path]
    if step.kind == "closed":
        return ["--perms", "0111", "--tmpfs", step.path]
    if step.kind in _BINDS:
        return [_BINDS[step.kind], step.detail, step.path]
    return [*(["--size", step.detail] if step.detail else []), _OTHERS[step.kind], step.path]
