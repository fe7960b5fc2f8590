"""Namespaces and mounts made by bubblewrap. It needs no Python of ours inside, so it starts fastest."""

import os
from contextlib import ExitStack
from dataclasses import dataclass

from sandbox.backends.base import Job, Launcher, helper
from sandbox.backends.mounts import NamespaceBackend, Step
from sandbox.init import linux
from sandbox.supervisor.client import anonymous_file

_BINDS = {"read": "--ro-bind", "write": "--bind", "device": "--dev-bind", "link": "--symlink"}
_CAPABILITIES = {linux.CAP_SYS_ADMIN: "CAP_SYS_ADMIN", linux.CAP_SETFCAP: "CAP_SETFCAP"}
_OTHERS = {"tmpfs": "--tmpfs", "proc": "--proc", "folder": "--dir", "remount": "--remount-ro"}


@dataclass(frozen=True)
class Bubblewrap(NamespaceBackend):
    name = "bwrap"
    caveats = ("an exit code from 129 to 192 is reported as the signal that it stands for",)

    def options(self, job: Job) -> list[str]:
        scratch = job.tmpfs()
        options = ["--unshare-user", *(f"--unshare-{name}" for name in self.namespaces(job))]
        options += ["--hostname", "sandbox"] if "--unshare-uts" in options else []
        options += ["--cap-drop", "ALL", "--new-session", "--die-with-parent"]
        options += [
            word for number in self.capabilities(job) for word in ("--cap-add", _CAPABILITIES[number])
        ]
        for step in self.mounts(job):
            options += _mount_options(step)
        for name, value in job.environment(scratch).items():
            options += ["--setenv", name, value]
        return [*options, "--chdir", job.directory(scratch)]

    def launcher(self, job: Job, descriptors: ExitStack) -> Launcher:
        def carrying(data: bytes) -> int:
            descriptors.callback(os.close, fd := anonymous_file(data))
            return fd

        reports, reporting = os.pipe()
        descriptors.callback(os.close, reports)
        descriptors.callback(os.close, reporting)
        own = {"--json-status-fd": reporting}
        own |= {"--seccomp": carrying(program)} if (program := self.filter(job)) else {}
        options = self.options(job) + [word for option, fd in own.items() for word in (option, str(fd))]
        # In a file, the options stay out of `ps`: they hold the environment.
        arguments = carrying(b"".join(os.fsencode(option) + b"\0" for option in options))
        return Launcher(
            "bubblewrap",
            [helper("bwrap", "bubblewrap"), "--args", str(arguments), "--", *job.command],
            (arguments, *own.values()),
            reports,
            generations=2,  # the monitor outside, and PID 1 inside
            scratch=job.tmpfs(),
            protects_devices=job.plan.writable and os.stat("/dev/null").st_uid == os.geteuid(),
        )


def _mount_options(step: Step) -> list[str]:
    if step.kind in _BINDS:
        return [_BINDS[step.kind], step.detail, step.path]
    return [*(["--size", step.detail] if step.detail else []), _OTHERS[step.kind], step.path]
