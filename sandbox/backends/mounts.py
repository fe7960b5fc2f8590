"""What the two namespace backends share: the steps that build a root from a layout, and the filter."""

import os
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from sandbox import seccomp
from sandbox.backends.base import HOME, Backend, Job, Scratch
from sandbox.init import linux
from sandbox.init.setup import ForkNamespaces, ForkSetup
from sandbox.paths import within
from sandbox.plan import Plan

# /dev/full reads as zeros too, but cannot be mapped: a shared mapping of /dev/zero is uncounted memory.
_DEVICES = {"null": "null", "zero": "full", "urandom": "urandom"}
_DEVICE_LINKS = {"random": "urandom", "full": "zero"}
_PROC_LINKS = {"fd": "fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}


class Step(NamedTuple):
    kind: Literal["read", "write", "device", "tmpfs", "proc", "folder", "link", "remount"]
    path: str
    detail: str = ""
    """A bind's source, a link's text or a tmpfs's size."""


@dataclass(frozen=True)
class NamespaceBackend(Backend):
    layers = ("namespaces", "mounts", "seccomp")

    proc: bool = True
    """False where the kernel refuses a fresh /proc, as in a container that masks parts of its own."""

    def fallback(self, failure: str) -> Backend | None:
        return replace(self, proc=False) if self.proc and "proc" in failure else None

    def namespaces(self, job: Job) -> list[str]:
        return list(job.plan.namespaces)

    def filter(self, job: Job) -> bytes:
        return seccomp.launch_filter(job.plan.features | {"namespaces", "truncation"})

    def capabilities(self, job: Job) -> tuple[int, ...]:
        """A server that isolates its forks mounts for them. Only the second lets root be root in a fork."""
        return (linux.CAP_SYS_ADMIN, linux.CAP_SETFCAP) if job.plan.isolates_forks else ()

    def can_fork(self, plan: Plan) -> bool:
        return self.proc or not plan.isolates_forks  # A user namespace is set up through /proc.

    def fork_setup(self, job: Job, scratch: Scratch | None) -> ForkSetup:
        if not job.plan.isolates_forks:
            return super().fork_setup(job, scratch)
        steps: list[Step] = []
        for step in self.mounts(job) if scratch else ():
            if scratch and step.path.startswith(f"{scratch.path}/") and step.kind != "remount":
                moved = [each.path for each in steps if each.kind not in ("link", "folder")]
                steps += [] if within(step.path, moved) else [step]
        return ForkNamespaces(
            kind="namespaces",
            cwd=job.directory(scratch),
            scratch=scratch and (scratch.kind, scratch.path, scratch.size),
            filter=self.filter(replace(job, plan=job.plan.for_fork())),
            calls={"seccomp": seccomp.call_number("seccomp")},
            namespaces=self.namespaces(job),
            has_proc=job.plan.processes,
            steps=[(step.kind, step.path, step.detail) for step in steps],
        )

    def mounts(self, job: Job) -> list[Step]:
        """Parents come before children. A `remount` makes a mount read-only once it has been filled."""
        layout, scratch = job.layout, job.tmpfs()
        covers = [path for path in ("/dev", "/proc") if layout.shows(path)]
        covers += [path for path in layout.having("hide") if path not in layout.hidden_files]
        steps = [Step("tmpfs", path) for path in covers]
        # Such a mount allows no devices, so the file cannot be opened. An empty file would mislead.
        steps += [Step("read", path, "/dev/null") for path in layout.having("hide") if path not in covers]
        steps += [
            Step(access, path, path)
            for path, access in layout.paths.items()
            if access != "hide" and path not in covers
        ]
        steps += [Step("link", path, text) for path, text in layout.links.items() if not layout.shows(path)]
        steps += [Step("device", f"/dev/{name}", f"/dev/{source}") for name, source in _DEVICES.items()]
        steps += [Step("link", f"/dev/{name}", text) for name, text in _DEVICE_LINKS.items()]
        if self.proc and job.plan.processes:
            steps.append(Step("proc", "/proc"))
            steps += [
                Step("link", f"/dev/{name}", f"/proc/self/{text}") for name, text in _PROC_LINKS.items()
            ]
            covers.append("/proc")
        elif job.plan.isolates_forks:  # The server takes it away before it forks.
            steps.append(Step("proc", "/proc"))
            covers.append("/proc")
        elif layout.relocatable and not job.plan.processes:
            steps.append(Step("link", "/proc/self/exe", os.path.realpath(job.command[0])))
        if scratch:
            steps += [
                Step("tmpfs", scratch.path, str(scratch.size)),
                Step("folder", f"{scratch.path}/{HOME}"),
            ]
            if scratch.path != "/dev/shm" and not any(within(path, ["/dev/shm"]) for path in layout.paths):
                steps.append(Step("link", "/dev/shm", scratch.path))
        if "/" not in layout.paths:
            covers.append("/")
        by_path = {step.path: step for step in steps}  # ours replace a grant of the same path
        return [
            *map(by_path.__getitem__, sorted(by_path)),
            *(Step("remount", p) for p in dict.fromkeys(covers)),
        ]
