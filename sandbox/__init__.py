"""Runs any command confined by the kernel: it sees what its policy grants, and nothing else."""

from importlib import import_module
from subprocess import DEVNULL, PIPE, STDOUT
from typing import TYPE_CHECKING, Any

from sandbox.backends.base import Backend
from sandbox.command import Completed, run, run_sync
from sandbox.command_server import stop_idle_supervisor
from sandbox.errors import PolicyError, SandboxUnavailable, StartError
from sandbox.futures import loop_inbox, resolved
from sandbox.launcher import spawn
from sandbox.limits import Limits, StopReason, parse_size
from sandbox.lookalikes import lookalike_hint
from sandbox.needs import Needs, program
from sandbox.plan import Plan
from sandbox.policy import Policy
from sandbox.process import TERMINAL, Exit, Process, Usage
from sandbox.profile_file import PROFILES
from sandbox.selection import Detection, detect, select, selecting
from sandbox.supervisor.meter import Meter, Sample

if TYPE_CHECKING:
    from sandbox.fork_trial import can_fork, why_no_forks
    from sandbox.forkserver import Fork, Forker, ForkServer
    from sandbox.interpreter import Interpreter, python

# Only Python workers need these, so a command starts without them.
_HOMES = {
    **dict.fromkeys(("can_fork", "why_no_forks"), "fork_trial"),
    **dict.fromkeys(("Fork", "Forker", "ForkServer"), "forkserver"),
    **dict.fromkeys(("Interpreter", "python"), "interpreter"),
}
__all__ = [
    "DEVNULL",
    "PIPE",
    "PROFILES",
    "STDOUT",
    "TERMINAL",
    "Backend",
    "Completed",
    "Detection",
    "Exit",
    "Fork",
    "ForkServer",
    "Forker",
    "Interpreter",
    "Limits",
    "Meter",
    "Needs",
    "Plan",
    "Policy",
    "PolicyError",
    "Process",
    "Sample",
    "SandboxUnavailable",
    "StartError",
    "StopReason",
    "Usage",
    "can_fork",
    "detect",
    "lookalike_hint",
    "loop_inbox",
    "parse_size",
    "program",
    "python",
    "resolved",
    "run",
    "run_sync",
    "select",
    "selecting",
    "spawn",
    "stop_idle_supervisor",
    "why_no_forks",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'sandbox' has no attribute {name!r}")
        globals()[name] = found = getattr(import_module(f"sandbox.{_HOMES[name]}"), name)
        return found
