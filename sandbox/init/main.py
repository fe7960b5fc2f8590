"""Confines and starts the command, and outlives everything that it starts.

The end of its socket means "kill the tree". Its answer there is `error TEXT`, or `exit` and four figures: the
exit code (negative for a signal), the tree's CPU time and peak memory, and whether scratch space was full.
If the host still holds the scratch folder, the answer is `held` and the same figures, and the init stays to
remove that folder.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import enum
import marshal
import os
import resource
import sys

from . import cleanup, linux, root, ruleset
from .attend import attend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from .broker import Broker
    from .setup import Setup


def main() -> NoReturn:
    channel = int(sys.argv[1])
    os.set_inheritable(channel, False)
    with open(int(sys.argv[2]), "rb") as file:
        setup: Setup = marshal.loads(file.read())
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # PID 1 is deaf to signals that it has no handler for
    if setup["serves"]:  # Python's own files will be out of reach by the time that these are needed.
        from . import commands, forkserver, isolation  # noqa: F401
    scratch, kind = setup["scratch"], "exit"
    folder = scratch[1] if scratch and scratch[0] == "folder" else None
    try:
        try:
            _prepare(setup)
            code = _run(setup, channel)
        finally:
            if setup["confinement"]["kind"] != "mounts":  # The kernel does this for a PID 1.
                cleanup.kill_descendants()
            is_full = bool(scratch and cleanup.is_full(*scratch))
            if folder and not cleanup.remove_unless_held(folder):
                kind = "held"
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        report = f"{kind} {code} {usage.ru_utime + usage.ru_stime} {usage.ru_maxrss} {is_full:d}"
    except OSError as error:
        report = f"error {error}"
    try:
        os.write(channel, os.fsencode(report))
    finally:
        if folder and kind == "held":
            cleanup.remove_unless_held(folder, wait=True)
        os._exit(0)


def _prepare(setup: Setup) -> None:
    if setup["confinement"]["kind"] == "mounts":
        root.enter(setup["confinement"]["steps"])
        if setup["confinement"]["loopback"]:
            linux.bring_up_loopback()
        linux.prctl(linux.PR_SET_DUMPABLE, 0)
        return
    if sys.platform == "linux":
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    if setup["scratch"]:
        cleanup.make_folder(setup["scratch"][1], setup["home"])


def _run(setup: Setup, channel: int) -> int:
    confinement, broker = setup["confinement"], None
    if confinement["kind"] == "landlock" and confinement["broker_filter"]:
        from .broker import Broker

        scratch = setup["scratch"] and setup["scratch"][1]
        broker = Broker(confinement["broker_filter"], confinement["calls"], confinement["writable"], scratch)
    if confinement["kind"] != "plain":
        # Ours go too: we act for the command, and must be able to do no more than it.
        linux.drop_privileges(confinement["capabilities"] if confinement["kind"] == "mounts" else ())
    elif confinement["no_new_privs"]:
        linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)

    failures, failure = os.pipe()  # closed by a successful exec
    command = os.fork()
    if command == 0:
        try:
            _confine(setup, broker)
            if not setup["serves"]:
                os.execve(setup["command"][0], setup["command"], setup["env"])
            for fd in (channel, failures, failure):
                os.close(fd)
            failure = 2
            _serve(*setup["pass_fds"])
        except BaseException as error:
            os.write(failure, os.fsencode(str(error)))
        finally:
            os._exit(127)
    os.close(failure)
    if message := os.read(failures, 4096):
        raise OSError(os.fsdecode(message))
    # The other ends must see end of file when the command closes these.
    for fd in (0, 1, 2, *setup["pass_fds"]):
        os.close(fd)
    try:
        return attend(command, broker, channel)
    finally:
        cleanup.kill(-command)  # all that macOS, with no subreaper, lets us find


def _serve(orders: int, reports: int) -> NoReturn:
    from . import commands, forkserver

    forkserver.serve(
        {"orders": orders, "reports": reports}, lambda _: commands.execute(forkserver.WORKER_SOCKET)
    )


def _confine(setup: Setup, broker: Broker | None) -> None:
    """Runs in the forked child. Each step gives up something that the one before it needed."""
    confinement = setup["confinement"]
    os.setsid()
    os.chdir(setup["cwd"])
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
        _signal.signal(number, _signal.SIG_DFL)
    if sys.platform == "linux":
        linux.prctl(linux.PR_SET_PDEATHSIG, _signal.SIGKILL)
    if confinement["kind"] == "landlock":
        ruleset.restrict(confinement["abi"], confinement["rules"])
    if broker:
        broker.attach()
    if confinement["kind"] != "plain":
        linux.Filter(confinement["filter"], confinement["calls"]["seccomp"]).load()
