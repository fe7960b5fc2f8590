"""Runs any command confined by the kernel: it sees what its policy grants, and nothing else."""

from subprocess import DEVNULL, PIPE, STDOUT

from sandbox.backends.base import Backend
from sandbox.command import Completed, run, run_sync
from sandbox.errors import PolicyError, SandboxUnavailable, StartError
from sandbox.futures import loop_inbox, resolved
from sandbox.interpreter import Interpreter, python
from sandbox.launcher import spawn
from sandbox.limits import Limits, parse_size
from sandbox.lookalikes import lookalike_hint
from sandbox.meter import Meter, Sample
from sandbox.needs import Needs, program
from sandbox.pidfd import pidfd_send_signal
from sandbox.policy import Policy
from sandbox.process import Exit, Process, Usage
from sandbox.profile_file import PROFILES
from sandbox.seccomp import fork_seal
from sandbox.selection import Detection, detect, select, selecting

__all__ = [
    "DEVNULL",
    "PIPE",
    "PROFILES",
    "STDOUT",
    "Backend",
    "Completed",
    "Detection",
    "Exit",
    "Interpreter",
    "Limits",
    "Meter",
    "Needs",
    "Policy",
    "PolicyError",
    "Process",
    "Sample",
    "SandboxUnavailable",
    "StartError",
    "Usage",
    "detect",
    "fork_seal",
    "lookalike_hint",
    "loop_inbox",
    "parse_size",
    "pidfd_send_signal",
    "program",
    "python",
    "resolved",
    "run",
    "run_sync",
    "select",
    "selecting",
    "spawn",
]
