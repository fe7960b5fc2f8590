"""Runs a whole program on its standard input: Python in this process, and anything else in its place."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would be one more module in every fork.
import os
import resource
import sys
from typing import TYPE_CHECKING, NoReturn

from .reports import Job
from .solution import new_module

if TYPE_CHECKING:
    from codemode.guest.folder import WorkingFolder
    from codemode.guest.plain import run_plain
    from codemode.guest.streams import become_stdin
else:
    from _guest.folder import WorkingFolder
    from _guest.plain import run_plain
    from _guest.streams import become_stdin

_STACK_BYTES = 256 << 20


def _prepare(job: Job) -> WorkingFolder | None:
    """A job has files only if there is scratch space for them."""
    become_stdin(job.attachment)
    if not job["files"]:
        return None
    folder = WorkingFolder([])
    try:
        folder.enter()
        for path, (data, mode) in job["files"].items():
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
                file.write(data)
    except OSError as error:
        job.conclude("error", f"cannot write the program's files: {error}")
    return folder


def execute(job: Job) -> NoReturn:
    """Runs each of the job's commands in turn. The last takes this process over."""
    _prepare(job)
    os.set_inheritable(job.socket, False)
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores them, which a program would inherit.
        _signal.signal(number, _signal.SIG_DFL)
    most = resource.getrlimit(resource.RLIMIT_STACK)[1]
    if most == resource.RLIM_INFINITY or most >= _STACK_BYTES:  # Contest programs recurse deeply.
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, most))
    *earlier, last = job["commands"]
    env = {name: os.environ[name] for name in ("HOME", "TMPDIR") if name in os.environ}
    env |= {name: value.replace("{scratch}", os.getcwd()) for name, value in job["env"].items()}
    try:
        for command in earlier:
            if status := os.waitpid(os.posix_spawn(command[0], command, env), 0)[1]:
                raise OSError(f"{command[0]} ended with status {os.waitstatus_to_exitcode(status)}")
        os.execve(last[0], last, env)
    except OSError as error:
        # A compiler may succeed and make no program, as Go's does for a package other than main.
        job.conclude("unstarted" if os.path.isabs(last[0]) else "error", f"cannot start {last[0]}: {error}")


def run_python(job: Job) -> NoReturn:
    """Behaves as `python main.py` does, without the cost of starting an interpreter."""
    folder = _prepare(job)
    os.close(job.socket)
    new_module("__main__")
    run_plain(job["solution"], [sys.modules["__main__"]], folder, may_write=folder is not None)
