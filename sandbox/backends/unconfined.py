"""No confinement at all. It exists as the control for tests of the others, and `auto` never picks it."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass

from sandbox.backends.base import Backend, Job, Tree
from sandbox.backends.planned import PlannedTree
from sandbox.backends.scratch import Folder
from sandbox.init import linux
from sandbox.policy import Policy


@dataclass(frozen=True)
class Unconfined(Backend):
    name = "unsafe-none"
    can_fork = sys.platform == "linux"

    def layers(self, policy: Policy) -> tuple[str, ...]:
        return ()

    def launch(self, job: Job, cleanup: ExitStack) -> Tree:
        if job.fork_server:
            # An ordinary user's workers need this to load their seal. It is set on this thread only.
            linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
        return PlannedTree(job, {}, Folder(job, cleanup), cleanup)
