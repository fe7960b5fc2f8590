"""Namespaces made by util-linux's `unshare`, and the same mounts as bubblewrap's, made by our own init."""

from contextlib import ExitStack
from dataclasses import dataclass

from sandbox import seccomp
from sandbox.backends.base import Job, Tree, helper
from sandbox.backends.mounts import NamespaceBackend
from sandbox.backends.planned import PlannedTree
from sandbox.backends.scratch import Tmpfs


@dataclass(frozen=True)
class Unshare(NamespaceBackend):
    name = "unshare"

    def launch(self, job: Job, cleanup: ExitStack) -> Tree:
        wrapper = [helper("unshare", "util-linux"), "--user", "--map-current-user", "--keep-caps", "--mount"]
        wrapper += [*(f"--{name}" for name in self.namespaces(job)), "--fork", "--kill-child", "--"]
        plan = {
            "mounts": [tuple(step) for step in self.mounts(job)],
            "filter": self.filter(job),
            "calls": {"seccomp": seccomp.call_number("seccomp")},
        }
        return PlannedTree(job, plan, Tmpfs(job, cleanup), cleanup, wrapper)
