"""The one way that a sandboxed process starts."""

import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from subprocess import DEVNULL, PIPE

from sandbox import command_server
from sandbox.backends.base import Backend, Job
from sandbox.errors import SandboxUnavailable
from sandbox.limits import Limits
from sandbox.needs import Needs
from sandbox.plan import Plan
from sandbox.policy import Policy, StrPath
from sandbox.process import TERMINAL, Process
from sandbox.selection import choose, require_platform, selecting
from sandbox.supervisor import client

_INHERITED = ("PATH", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TERM", "NO_COLOR")
_DEFAULT_LIMITS = Limits()
_NO_NEEDS = Needs()


def spawn(
    command: Sequence[StrPath],
    *,
    policy: StrPath | Policy = "read-only",
    backend: str | Backend = "auto",
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    needs: Needs = _NO_NEEDS,
    stdin: int = DEVNULL,
    stdout: int = PIPE,
    stderr: int = PIPE,
    pass_fds: Iterable[int] = (),
    limits: Limits | None = _DEFAULT_LIMITS,
    inherit_env: bool = True,
    terminal_size: tuple[int, int] = (24, 80),
) -> Process:
    """Starts `command`, a list of a program and its arguments, in a sandbox, and returns at once.

    `policy`, `backend`, `cwd` and `env` are as for `run_sync`. With `inherit_env`, the command also gets a
    few of the caller's variables, such as PATH. Without `needs`, the program's own files are found and
    granted. `limits` bound its whole tree, and with None nothing is watched.

    `stdin`, `stdout`, `stderr` and `pass_fds` are given as to `subprocess.Popen`. A stream may also be
    `TERMINAL`, which starts with `terminal_size` rows and columns.
    """
    chosen, job = prepare(command, policy, backend, cwd, env or {}, needs, pass_fds, inherit_env=inherit_env)
    return launch(chosen, job, (stdin, stdout, stderr), limits, terminal_size)


def launch(
    backend: Backend,
    job: Job,
    streams: Sequence[int],
    limits: Limits | None,
    terminal_size: tuple[int, int] = (24, 80),
) -> Process:
    """Starts a job that `prepare` made, as a fork of a command server or else in a whole sandbox."""
    if job.plan.processes or job.plan.writable:
        _refuse_files(streams)
    plan = replace(job.plan, terminal=True) if TERMINAL in streams else job.plan
    if any(fd >= 0 and os.isatty(fd) for fd in (*streams, *job.pass_fds)):
        if plan.terminal:
            raise ValueError("a command with a terminal of its own cannot have one of the caller's too")
        plan = replace(plan, openings=plan.openings - {"ptys"})  # Their calls would change the caller's.
    job = replace(job, plan=plan)
    forked = command_server.fork(backend, job, streams, limits, terminal_size)
    if isinstance(forked, Process):
        return forked
    if plan.needs and (backend.layers or plan.terminal):  # With no sandbox, every host is in reach.
        raise SandboxUnavailable(
            f"{plan.needs} needs a sandbox of a kind that this machine refuses: {forked}"
        )
    return Process(backend, job).launch(streams, limits)


def prepare(
    command: Sequence[StrPath],
    policy: StrPath | Policy,
    backend: str | Backend,
    cwd: StrPath | None,
    env: Mapping[str, str],
    needs: Needs = _NO_NEEDS,
    pass_fds: Iterable[int] = (),
    fork_server: bool = False,
    inherit_env: bool = False,
) -> tuple[Backend, Job]:
    """Checks everything, and works out what the sandbox is to hold."""
    require_platform()
    policy = Policy.load(policy)
    arguments = checked_arguments(command)
    check_environment(env)
    cwd = None if cwd is None else os.path.abspath(cwd)
    if cwd and not os.path.isdir(cwd):
        raise NotADirectoryError(f"the working directory {cwd!r} is not a folder")
    client.current()  # It starts while we do the rest.

    if inherit_env:
        env = {**{name: value for name in _INHERITED if (value := os.environ.get(name)) is not None}, **env}
    # A first use makes a trial run, which hides the time that the search takes.
    with selecting(backend, policy) if isinstance(backend, str) else nullcontext():
        from sandbox.view import view

        arguments[0], layout, variables = view(arguments[0], policy, cwd, env, needs, inherit_env)
    job = Job(arguments, Plan.of(policy, fork_server), layout, {**variables, **env}, tuple(pass_fds))
    return choose(backend, policy, layout), job


def checked_arguments(command: Sequence[StrPath]) -> list[str]:
    if isinstance(command, str | bytes | os.PathLike):
        raise TypeError(
            "a command is a list of arguments, not one string: for a shell, use ['sh', '-c', text]"
        )
    arguments = [os.fsdecode(argument) for argument in command]
    if not arguments or not arguments[0]:
        raise ValueError("the command is empty: name a program")
    if any("\0" in argument for argument in arguments):
        raise ValueError("a command's arguments cannot hold a NUL character")
    return arguments


def check_environment(given: Mapping[str, str]) -> None:
    for name, value in given.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"env must map strings to strings, which it does not for {name!r}")
        # A NUL would also end one of bubblewrap's options and begin another.
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env: {name!r} must be a name without '=', and hold no NUL character")


def _refuse_files(streams: Iterable[int]) -> None:
    """A command could reopen a file through /proc/self/fd with other access, or change its mode."""
    for fd in streams:
        if (
            fd >= 0
            and (info := os.fstat(fd)).st_nlink
            and stat.S_IFMT(info.st_mode) in (stat.S_IFREG, stat.S_IFDIR)
        ):
            raise ValueError(
                "a file as a stream would give the command that whole file: use a pipe, or `run`"
            )
