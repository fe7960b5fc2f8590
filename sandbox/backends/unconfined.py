"""No confinement at all. It exists as the control for tests of the others, and `auto` never picks it."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass

from sandbox.backends.base import Backend, Job, Launcher
from sandbox.backends.own_init import init_launcher
from sandbox.init.setup import Plain
from sandbox.plan import Plan


@dataclass(frozen=True)
class Unconfined(Backend):
    name = "unsafe-none"
    layers = ()

    def can_fork(self, plan: Plan) -> bool:
        return sys.platform == "linux" and not plan.isolates_forks  # Forking without exec is unsafe on macOS.

    def launcher(self, job: Job, descriptors: ExitStack) -> Launcher:
        # An ordinary user's forks need no_new_privs to load their filter.
        plain = Plain(kind="plain", no_new_privs=job.plan.fork_server)
        scratch = job.new_folder()
        return init_launcher(job, job.environment(scratch), plain, scratch, descriptors)
