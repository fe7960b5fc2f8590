"""macOS's Seatbelt, through /usr/bin/sandbox-exec. Paths go in as parameters, never as profile text."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace

from sandbox.backends.base import Backend, Job, Launcher, Scratch
from sandbox.backends.own_init import init_launcher
from sandbox.errors import SandboxUnavailable
from sandbox.init.setup import Plain
from sandbox.paths import ancestors
from sandbox.plan import Plan

_RULES = {
    "read": "(allow file-read* file-map-executable (subpath {0}))\n(deny file-write* (subpath {0}))",
    "write": "(allow file-read* file-map-executable file-write* (subpath {0}))\n"
    "(deny file-write-unlink (literal {0}))",  # or it could be renamed, with what is protected inside
    "hide": "(deny file-read* file-map-executable file-write* (subpath {0}))",
    "list": "(allow file-read-data (literal {0}))",
    "pass": "(allow file-read-metadata (literal {0}))",
}
# A process pool asks how many semaphores there may be. /dev/stdin and its like are links into /dev/fd.
_PROCESSES = """(allow process-fork)
(allow file-read* file-write-data (subpath "/dev/fd"))
(allow file-read-metadata (literal "/dev/stdin") (literal "/dev/stdout") (literal "/dev/stderr"))
(allow ipc-posix-sem (ipc-posix-name-prefix "/mp-") (ipc-posix-name-prefix "/loky-"))
(allow sysctl-read (sysctl-name "kern.sysv.semmns"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))"""
_OWN_SOCKETS = """(allow system-socket (socket-domain AF_UNIX))
(allow network-bind network-inbound (local unix-socket (subpath (param "SCRATCH"))))
(allow network-outbound (remote unix-socket (subpath (param "SCRATCH"))))"""
# Names are looked up, and certificates judged, by daemons. The keychain's stays out of reach.
_NETWORK = """(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip))
(allow system-socket (socket-domain AF_UNIX))
(allow sysctl-read (sysctl-name-prefix "net.routetable"))
(allow mach-lookup (global-name "com.apple.trustd.agent") (global-name "com.apple.networkd"))
(allow mach-lookup (global-name "com.apple.SystemConfiguration.configd"))
(allow mach-lookup (global-name "com.apple.SystemConfiguration.DNSConfiguration"))"""


@dataclass(frozen=True)
class Seatbelt(Backend):
    name = "sandbox-exec"
    layers = ("seatbelt",)
    caveats = (
        "this backend has not yet run on a Mac; a trial run checks its denials before each first use",
        "a process that leaves both its parent and its process group outlives the run, still confined",
        "scratch space is a private $TMPDIR that the supervisor measures, less files that have been unlinked",
        "it has no loopback, ptys or shared memory of its own, so an allow list and a terminal are refused",
    )

    executable: str = "/usr/bin/sandbox-exec"

    def openings(self, plan: Plan) -> frozenset[str]:
        return plan.openings & {"unix_sockets"} if plan.scratch else frozenset()

    def environment(self, job: Job, scratch: Scratch | None) -> dict[str, str]:
        # Homebrew's git takes its unreadable settings, which may hold credentials, for a fault.
        own = {"GIT_CONFIG_NOSYSTEM": "1"} if job.plan.processes else {}
        if job.plan.processes and scratch:
            # Apple's git, make and cc keep caches. In the user's own, a sandbox could plant a program.
            own |= {"xcrun_db": f"{scratch.path}/.xcrun", "CLANG_MODULE_CACHE_PATH": f"{scratch.path}/.clang"}
        return own | job.environment(scratch)

    def launcher(self, job: Job, descriptors: ExitStack) -> Launcher:
        if not os.access(self.executable, os.X_OK):
            raise SandboxUnavailable(f"{self.executable} is missing: it is part of macOS")
        scratch = job.new_folder()
        text, parameters = profile(job, scratch.path if scratch else None)
        definitions = [f"-D{name}={path}" for name, path in parameters.items()]
        command = [self.executable, "-p", text, *definitions, "--", *job.command]
        plain = Plain(kind="plain", no_new_privs=False)
        return init_launcher(
            replace(job, command=command), self.environment(job, scratch), plain, scratch, descriptors
        )


def profile(job: Job, scratch: str | None) -> tuple[str, dict[str, str]]:
    """The profile's text, and the path that each of its parameters stands for."""
    layout = job.layout
    grants: list[tuple[str, str]] = [(access, path) for path, access in layout.paths.items()]
    grants += [("write", scratch)] if scratch else []
    reached = [*(path for access, path in grants if access != "hide"), *layout.links]
    on_the_way = {*layout.links, *(folder for path in reached for folder in ancestors(path))}
    grants += [("list", path) for path in layout.listed] + [("pass", path) for path in sorted(on_the_way)]
    with open(os.path.join(os.path.dirname(__file__), "seatbelt.sb")) as file:
        lines = [file.read()]
    lines += [_RULES[kind].format(f'(param "P{index}")') for index, (kind, _) in enumerate(grants)]
    lines += [_PROCESSES] if job.plan.processes else []
    lines += [_NETWORK] if job.plan.network else []
    parameters = {f"P{index}": path for index, (_, path) in enumerate(grants)}
    if scratch and "unix_sockets" in job.plan.openings:
        lines.append(_OWN_SOCKETS)
        parameters["SCRATCH"] = scratch
    return "\n".join(lines), parameters
