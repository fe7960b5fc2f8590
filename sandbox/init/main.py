"""Confines and starts the command, relays signals to it, and outlives everything that it starts.

The host sends a plan and then signal numbers, one a byte; end of file means "kill the tree". The answer is
a line: `exit CODE` (negative for a signal) or `error TEXT`. Before it, `full` says that scratch is full.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import enum
import marshal
import os
import resource
import select
import sys

from . import cleanup, linux, root, ruleset

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from .supervisor import Supervisor


def main() -> "NoReturn":
    channel = int(sys.argv[1])
    plan = marshal.loads(_receive(channel, int.from_bytes(_receive(channel, 8), "little")))
    for fd in (channel, *plan["host"]):
        os.set_inheritable(fd, False)
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # PID 1 is deaf to signals that it has no handler for
    report = ""
    try:
        if "mounts" in plan:
            root.enter(plan["mounts"])
            linux.prctl(linux.PR_SET_DUMPABLE, 0)
        else:
            if sys.platform == "linux":
                linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
            if plan["scratch"]:
                os.mkdir(plan["scratch"], 0o700)
                os.mkdir(f"{plan['scratch']}/{plan['home']}")
        report = f"exit {_run(plan, channel)}"
        if "mounts" in plan and plan["scratch"] and not os.statvfs(plan["scratch"]).f_bavail:
            report = "full\n" + report
    except OSError as error:
        report = f"error {error}"
    finally:
        if "mounts" not in plan:  # otherwise the kernel does this as PID 1 exits
            cleanup.kill_descendants()
            if plan["scratch"]:
                cleanup.remove_tree(plan["scratch"])
    try:
        os.write(channel, os.fsencode(report + "\n"))
    finally:
        os._exit(0)


def _receive(channel: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(channel, size - len(data)) or os._exit(1)
    return data


def _run(plan: "dict[str, Any]", channel: int) -> int:
    supervisor = None
    if plan.get("supervised"):
        from .supervisor import Supervisor

        supervisor = Supervisor(plan)
    if "filter" in plan:
        linux.drop_privileges()  # ours too: we act for the command, and must be able to do no more than it
    wakeups, wake = os.pipe()
    os.set_blocking(wake, False)
    _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())

    failures, failure = os.pipe()  # closed by a successful exec
    command = os.fork()
    if command == 0:
        try:
            _become_command(plan, supervisor)
        except BaseException as error:
            os.write(failure, os.fsencode(str(error)))
        finally:
            os._exit(127)
    os.close(failure)
    if message := os.read(failures, 4096):
        raise OSError(os.fsdecode(message))
    # The other ends must see end of file when the command closes these.
    for fd in (0, 1, 2, *plan["pass_fds"]):
        os.close(fd)
    try:
        return _attend(command, channel, wakeups, plan["host"], supervisor)
    finally:
        cleanup.kill(-command)  # all that macOS, with no subreaper, lets us find


def _attend(
    command: int, channel: int, wakeups: int, host: list[int], supervisor: "Supervisor | None"
) -> int:
    poll = select.poll()
    for fd in (channel, wakeups, *host, *([supervisor.listen()] if supervisor else [])):
        poll.register(fd, select.POLLIN)
    while True:
        for fd, events in poll.poll():
            if fd == wakeups:
                os.read(wakeups, 4096)
                while (child := os.waitpid(-1, os.WNOHANG))[0]:
                    if child[0] == command:
                        return os.waitstatus_to_exitcode(child[1])
            elif fd == channel and (signals := os.read(channel, 64)):
                for number in signals:
                    os.kill(command, number)
            elif fd == channel or fd in host:
                return -9
            elif supervisor and events & select.POLLIN:
                supervisor.answer()
            else:
                poll.unregister(fd)


def _become_command(plan: "dict[str, Any]", supervisor: "Supervisor | None") -> None:
    """Runs in the forked child. Each step gives up something that the one before it needed."""
    os.setsid()
    os.chdir(plan["cwd"])
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
        _signal.signal(number, _signal.SIG_DFL)
    if sys.platform == "linux":
        linux.prctl(linux.PR_SET_PDEATHSIG, _signal.SIGKILL)
    if "landlock" in plan:
        ruleset.restrict(*plan["landlock"])
    if supervisor:
        supervisor.attach()
    for limit, value in plan["rlimits"]:
        resource.setrlimit(limit, (value, value))
    if plan.get("filter"):
        linux.load_filter(plan["filter"], plan["calls"]["seccomp"])
    os.execve(plan["command"][0], plan["command"], plan["env"])
