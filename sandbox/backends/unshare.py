"""Namespaces made by util-linux's `unshare`, and the same mounts as bubblewrap's, made by our own init."""

from contextlib import ExitStack
from dataclasses import dataclass

from sandbox import seccomp
from sandbox.backends.base import Job, Launcher, helper
from sandbox.backends.mounts import NamespaceBackend
from sandbox.backends.own_init import init_launcher
from sandbox.init.setup import Mounts


@dataclass(frozen=True)
class Unshare(NamespaceBackend):
    name = "unshare"

    def launcher(self, job: Job, descriptors: ExitStack) -> Launcher:
        wrapper = [helper("unshare", "util-linux"), "--user", "--map-current-user", "--keep-caps", "--mount"]
        wrapper += [*(f"--{name}" for name in self.namespaces(job)), "--fork", "--kill-child", "--"]
        mounts = Mounts(
            kind="mounts",
            steps=[(step.kind, step.path, step.detail) for step in self.mounts(job)],
            filter=self.filter(job),
            calls={"seccomp": seccomp.call_number("seccomp")},
            capabilities=self.capabilities(job),
        )
        return init_launcher(job, mounts, job.tmpfs(), descriptors, wrapper)
