"""Namespaces and mounts made by bubblewrap. A whole sandbox needs no Python of ours, so it starts fastest."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from sandbox.backends.base import Job, Launcher, helper
from sandbox.backends.mounts import NamespaceBackend, Step
from sandbox.init import linux
from sandbox.supervisor.client import anonymous_file

_BINDS = {"read": "--ro-bind", "write": "--bind", "device": "--dev-bind", "link": "--symlink"}
_OTHERS = {"tmpfs": "--tmpfs", "proc": "--proc", "folder": "--dir", "remount": "--remount-ro"}


@dataclass(frozen=True)
class Bubblewrap(NamespaceBackend):
    name = "bwrap"
    caveats = ("an exit code from 129 to 192 is reported as the signal that it stands for",)

    def options(self, job: Job, carrying: Callable[[bytes], int]) -> list[str]:
        """`carrying` gives a descriptor from which bubblewrap can read some data."""
        scratch, options = job.tmpfs(), self._namespace_options(job)
        options += ["--hostname", "sandbox"] if "--unshare-uts" in options else []
        options += ["--cap-drop", "ALL", "--new-session", "--die-with-parent"]
        for name in linux.SERVER_CAPABILITIES if self.capabilities(job) else ():
            options += ["--cap-add", f"CAP_{name}"]
        for step in self.mounts(job):
            options += _mount_options(step, carrying)
        for name, value in self.environment(job, scratch).items():
            options += ["--setenv", name, value]
        return [*options, "--chdir", job.directory(scratch)]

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

        reports, reporting = os.pipe()
        descriptors.callback(os.close, reports)
        descriptors.callback(os.close, reporting)
        own = {"--json-status-fd": reporting}
        own |= {"--seccomp": carrying(program)} if (program := self.filter(job)) else {}
        options = self.options(job, carrying) + [
            word for option, fd in own.items() for word in (option, str(fd))
        ]
        # In a file, the options stay out of `ps`: they hold the environment.
        arguments = carrying(b"".join(os.fsencode(option) + b"\0" for option in options))
        return Launcher(
            "bubblewrap",
            [helper("bwrap", "bubblewrap"), "--args", str(arguments), "--", *job.command],
            (reporting, *files),
            reports,
            generations=2,  # the monitor outside, and PID 1 inside
            scratch=job.tmpfs(),
            protects_devices=job.plan.writable and os.stat("/dev/null").st_uid == os.geteuid(),
        )


def _mount_options(step: Step, carrying: Callable[[bytes], int]) -> list[str]:
    if step.kind == "file":
        return ["--perms", "0644", "--file", str(carrying(step.detail.encode())), step.path]
    if step.kind in _BINDS:
        return [_BINDS[step.kind], step.detail, step.path]
    return [*(["--size", step.detail] if step.detail else []), _OTHERS[step.kind], step.path]
