"""Namespaces made by util-linux's `unshare`, and the same mounts as bubblewrap's, made by our own init."""

from contextlib import ExitStack

from sandbox.backends.base import Job, Launcher, helper
from sandbox.backends.mounts import NamespaceBackend


class Unshare(NamespaceBackend):
    name = "unshare"

    def launcher(self, job: Job, descriptors: ExitStack) -> Launcher:
        wrapper = [helper("unshare", "util-linux"), "--user", "--map-current-user", "--keep-caps", "--mount"]
        wrapper += [*(f"--{name}" for name in self.namespaces(job)), "--fork", "--kill-child", "--"]
        return self.own_init(job, wrapper, descriptors)
