"""Landlock and seccomp, with no namespaces: for containers and systems that refuse those."""

import os
from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from sandbox import seccomp
from sandbox.backends.base import HOME, Backend, Job, Launcher, Scratch
from sandbox.backends.own_init import init_launcher
from sandbox.errors import SandboxUnavailable
from sandbox.init import ruleset, setup
from sandbox.layout import Layout
from sandbox.paths import within
from sandbox.plan import Plan

# /dev/zero is read-only, since a shared mapping of it is uncounted memory.
_DEVICES = [("write", "/dev/null"), ("read", "/dev/zero"), ("read", "/dev/random"), ("read", "/dev/urandom")]
_MACHINE_FACTS = ("/proc/cpuinfo", "/proc/meminfo", "/proc/stat")
# These programs take an unreadable settings file for a fault, where a missing one is none.
_SETTINGS = {
    "/etc/ssl/openssl.cnf": {"OPENSSL_CONF": "/dev/null"},
    "/etc/gitconfig": {"GIT_CONFIG_NOSYSTEM": "1"},
    "/usr/local/etc/gitconfig": {"GIT_CONFIG_NOSYSTEM": "1"},
}


def _kernel_abi() -> int:
    try:
        return ruleset.kernel_abi()
    except OSError as error:
        raise SandboxUnavailable(
            f"the kernel offers no Landlock ({os.strerror(error.errno or 0)}): use Linux 5.13 or later with "
            "`landlock` in its lsm= boot option, and a container runtime that passes its calls on"
        ) from None


@dataclass(frozen=True)
class Landlock(Backend):
    name = "landlock"
    layers = ("landlock", "seccomp")
    caveats = (
        "paths outside the policy can be stat'ed, though not read",
        "scratch space is a $TMPDIR that the supervisor measures; /tmp, /dev/shm and /proc are closed",
        "a writable folder is refused if it holds anything hidden or protected, such as .git",
    )

    abi: int = field(default_factory=_kernel_abi)

    def check(self, layout: Layout) -> None:
        if hidden := [path for path in layout.having("hide") if within(path, layout.writable)]:
            raise SandboxUnavailable(
                f"Landlock cannot hide {hidden[0]!r} in a writable folder: move it out, or make only the "
                "folders beside it writable"
            )
        if protected := layout.protected:
            raise SandboxUnavailable(
                f"Landlock cannot keep {protected[0]!r} read-only in a writable folder. Make only the "
                "folders beside it writable. Or let the command change what is protected, though the host "
                f"may then run what it writes there: write={protected!r}, or --write for each"
            )
        if layout.shows("/dev") or layout.shows("/proc"):
            raise SandboxUnavailable(
                "Landlock cannot keep /dev and /proc out of a grant: grant narrower paths"
            )

    def launcher(self, job: Job, descriptors: ExitStack) -> Launcher:
        scratch = job.new_folder()
        env = self.environment(job, scratch)
        return init_launcher(job, env, self.confinement(job, scratch), scratch, descriptors)

    def environment(self, job: Job, scratch: Scratch | None) -> dict[str, str]:
        env = job.environment(scratch)
        for file, variables in _SETTINGS.items():
            if _reads_settings(job, file) and not job.layout.shows(os.path.realpath(file)):
                env = {**variables, **env}
        return env

    def contents(self, job: Job) -> Hashable:
        """The rules name the neighbours of what is hidden, so they change with the folders around that."""
        above = {folder for path in job.layout.having("hide") for folder in PurePath(path).parents}
        changes = [os.stat(folder).st_mtime_ns for folder in sorted(above) if job.layout.shows(str(folder))]
        return super().contents(job), tuple(changes)

    def confinement(self, job: Job, scratch: Scratch | None) -> setup.Landlock:
        since = {"truncation": ruleset.TRUNCATION_ABI, "signal_scope": ruleset.SCOPE_ABI}
        features = job.plan.features.union(feature for feature, abi in since.items() if self.abi >= abi)
        writable = job.layout.having("write")
        rules = [*_DEVICES, *(("write", path) for path in writable + ([scratch.path] if scratch else []))]
        rules += [("write", "/dev/tty")] if job.plan.terminal else []  # Its session has no other terminal.
        rules += [("list", path) for path in job.layout.listed]
        rules += [("read", path) for path in _MACHINE_FACTS if job.plan.processes and os.path.exists(path)]
        rules += [("read", "/proc")] if job.plan.isolates_forks else []  # for the broker of each fork
        for path in job.layout.having("read"):
            rules += _around(path, job.layout.having("hide"))
        return setup.Landlock(
            kind="landlock",
            abi=self.abi,
            rules=rules,
            writable=writable,
            filter=b"" if job.serves and job.plan.fork_server else seccomp.launch_filter(features),
            broker_filter=seccomp.broker_filter(features),
            calls={
                name: seccomp.call_number(name) for name in ("seccomp", *seccomp.brokered_calls(features))
            },
        )

    def can_fork(self, plan: Plan) -> bool:
        return True

    def fork_setup(self, job: Job, scratch: Scratch | None) -> setup.ForkSetup:
        if not job.plan.isolates_forks:
            return super().fork_setup(job, scratch)
        whole = self.confinement(replace(job, plan=job.plan.for_fork()), None)
        servers_own = ["/proc", *([scratch.path] if scratch else [])]
        environment = job.environment(scratch)
        return setup.ForkDomain(
            kind="domain",
            cwd=job.directory(scratch),
            scratch=scratch and (scratch.kind, scratch.path, scratch.size),
            filter=whole["filter"],
            calls=whole["calls"],
            abi=self.abi,
            rules=list(dict.fromkeys(_widen(rule, servers_own) for rule in whole["rules"])),
            writable=whole["writable"],
            broker_filter=whole["broker_filter"],
            home=HOME,
            variables=[name for name, value in environment.items() if scratch and scratch.path in value],
        )


def _widen(rule: tuple[str, str], closed: list[str]) -> tuple[str, str]:
    """A fork is under its server's rules too, so its own need only keep it out of what is `closed`.

    A few wide rules do that, and load far sooner than the many narrow ones.
    """
    parts = rule[1].split("/")
    for length in range(2, len(parts) + 1):
        folder = "/".join(parts[:length])
        if not any(within(path, [folder]) or within(folder, [path]) for path in closed):
            return "write", folder
    return rule


def _reads_settings(job: Job, file: str) -> bool:
    """A lone program's environment stays exactly as given, unless it is Node, which aborts on that file."""
    is_node = os.path.basename(job.command[0]).startswith("node")
    return os.path.exists(file) and (job.plan.processes or (is_node and "openssl" in file))


def _around(path: str, hidden: list[str]) -> Iterator[tuple[str, str]]:
    """Rules for reading `path` but not `hidden`. Landlock has no denials, so it grants their neighbours."""
    if not any(within(each, [path]) for each in hidden):
        yield "read", path
    elif path not in hidden:
        yield "list", path
        for entry in os.scandir(path):
            if not entry.is_symlink():
                yield from _around(entry.path, hidden)
