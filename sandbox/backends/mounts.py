"""What the two namespace backends share: the steps that build a root from a layout, and the filter."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

from sandbox import seccomp
from sandbox.backends.base import HOME, Backend, Job, Launcher, Scratch
from sandbox.backends.own_init import init_launcher
from sandbox.init import linux, ruleset
from sandbox.init.setup import ForkNamespaces, ForkSetup, Mounts
from sandbox.paths import within
from sandbox.plan import Plan

# /dev/full reads as zeros too, but cannot be mapped: a shared mapping of /dev/zero is uncounted memory.
_DEVICES = {"null": "null", "zero": "full", "urandom": "urandom"}
_DEVICE_LINKS = {"random": "urandom", "full": "zero"}
_HOSTS = "127.0.0.1 localhost sandbox\n::1 localhost\n"
_PROC_LINKS = {"fd": "fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}


class Step(NamedTuple):
    kind: Literal["read", "write", "device", "tmpfs", "closed", "proc", "folder", "file", "link", "remount"]
    """A `closed` folder is an empty tmpfs that cannot be listed. A `file` is a read-only mount."""
    path: str
    detail: str = ""
    """A bind's source, a file's bytes as Latin-1, a link's text, or a tmpfs's size."""


@dataclass(frozen=True)
class NamespaceBackend(Backend):
    layers = ("namespaces", "mounts", "seccomp")

    proc: bool = True
    """False where the kernel refuses a fresh /proc, as in a container that masks parts of its own."""

    def fallback(self, failure: str) -> Backend | None:
        return replace(self, proc=False) if self.proc and "proc" in failure else None

    def namespaces(self, job: Job) -> list[str]:
        return list(job.plan.namespaces)

    def environment(self, job: Job, scratch: Scratch | None) -> dict[str, str]:
        if not job.plan.hosts:
            return job.environment(scratch)
        from sandbox.network import route

        return {**route.variables(job.plan.hosts), **job.environment(scratch)}

    def openings(self, plan: Plan) -> frozenset[str]:
        if plan.role not in ("fork", "isolating_server"):  # The others need steps that only a fork takes.
            return plan.openings & {"loopback"}
        found = {*plan.openings, *(["tracing"] if plan.processes else [])}
        return frozenset(found - (set() if _can_tell_sockets_apart() else {"unix_sockets"}))

    def filter(self, job: Job) -> bytes:
        features = {*job.plan.features, *self.openings(job.plan), "namespaces", "truncation"}
        features |= {"own_sockets"} if features & {"loopback", "unix_sockets"} else set()
        features |= {"terminal"} if "ptys" in features else set()
        return seccomp.launch_filter(frozenset(features))

    def capabilities(self, job: Job) -> tuple[int, ...]:
        """A server that isolates its forks makes their mounts and their network."""
        return tuple(linux.SERVER_CAPABILITIES.values()) if job.plan.isolates_forks else ()

    def own_init(self, job: Job, wrapper: list[str], descriptors: ExitStack) -> Launcher:
        """`wrapper` makes the namespaces, and starts our init as their PID 1 with every capability."""
        mounts = Mounts(
            kind="mounts",
            steps=[(step.kind, step.path, step.detail) for step in self.mounts(job)],
            filter=b""
            if job.serves
            else self.filter(job),  # Only our init runs there; its forks load theirs.
            calls={"seccomp": seccomp.call_number("seccomp")},
            capabilities=self.capabilities(job),
            loopback=job.plan.role == "whole" and "loopback" in self.openings(job.plan),
        )
        scratch = job.tmpfs()
        return init_launcher(job, self.environment(job, scratch), mounts, scratch, descriptors, wrapper)

    def can_fork(self, plan: Plan) -> bool:
        return self.proc or not plan.isolates_forks  # A user namespace is set up through /proc.

    def fork_setup(self, job: Job, scratch: Scratch | None) -> ForkSetup:
        if not job.plan.isolates_forks:
            return super().fork_setup(job, scratch)
        listeners, steps = [], list[Step]()
        if job.plan.hosts:
            from sandbox.network import route

            listeners = route.listeners(job.plan.hosts)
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
            executable=_executable(job),
            openings=sorted(self.openings(job.plan)),
            shared_memory_filter=seccomp.shared_memory_filter(),
            listeners=listeners,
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
        elif executable := _executable(job):
            steps.append(Step("link", "/proc/self/exe", executable))
        openings = self.openings(job.plan)
        if "ptys" in openings:  # Each fork mounts its own there.
            steps += [Step("folder", "/dev/pts"), Step("link", "/dev/ptmx", "pts/ptmx")]
        if "ptys" in openings or job.plan.terminal:  # The command has a session to itself, so not the host's.
            steps.append(Step("device", "/dev/tty", "/dev/tty"))
        if "loopback" in openings and not layout.shows("/etc/hosts") and "/etc/hosts" not in layout.links:
            steps.append(Step("file", "/etc/hosts", _HOSTS))
        steps += [Step("file", path, data.decode("latin-1")) for path, data in layout.stand_ins.items()]
        if (cwd := layout.closed_cwd) and not layout.shows(cwd):
            # A listing that came back empty would pass for the truth.
            if not any(within(path, [cwd]) for path in ("/tmp", "/dev/shm", *(step.path for step in steps))):
                steps.append(Step("closed", cwd))
                covers.append(cwd)
            else:
                steps.insert(0, Step("folder", cwd))
        if scratch:
            ways = _ways(steps, scratch.path)
            covers += ways
            steps += [Step("tmpfs", path) for path in ways]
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


def _ways(steps: list[Step], scratch: str) -> list[str]:
    """The folders in scratch space that only lead to grants. Left writable, they would swallow files."""
    inside = [step for step in steps if step.path.startswith(f"{scratch}/")]
    tops = {"/".join(step.path.split("/")[: scratch.count("/") + 2]) for step in inside}
    return sorted(tops - {step.path for step in inside if step.kind != "folder"} - {f"{scratch}/{HOME}"})


def _executable(job: Job) -> str | None:
    """Where /proc/self/exe must lead, for a program that needs it in a sandbox with no /proc."""
    return os.path.realpath(job.command[0]) if job.layout.relocatable and not job.plan.processes else None


@cache
def _can_tell_sockets_apart() -> bool:
    """No mount stops a connection to a Unix socket of the host's. Only Landlock does, from Linux 7.1."""
    try:
        return ruleset.kernel_abi() >= ruleset.SOCKET_PATH_ABI
    except OSError:
        return False
