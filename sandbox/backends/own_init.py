"""Launches a job through `sandbox.init`, for the backends that have no init of their own."""

import marshal
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from sandbox.backends.base import HOME, Job, Launcher, Scratch
from sandbox.init.setup import Confinement, Setup
from sandbox.supervisor.client import anonymous_file

_BOOT = "import sys; sys.path.append(sys.argv[3]); from init.main import main; main()"
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def init_launcher(
    job: Job,
    env: dict[str, str],
    confinement: Confinement,
    scratch: Scratch | None,
    descriptors: ExitStack,
    wrapper: Sequence[str] = (),
) -> Launcher:
    setup = Setup(
        command=list(job.command),
        env=env,
        cwd=job.directory(scratch),
        pass_fds=job.pass_fds,
        scratch=scratch and (scratch.kind, scratch.path, scratch.size),
        home=HOME,
        confinement=confinement,
        serves=job.serves,
    )
    descriptors.callback(os.close, file := anonymous_file(marshal.dumps(dict(setup))))
    ours, theirs = (descriptors.enter_context(end) for end in socket.socketpair())
    theirs.setblocking(True)  # whatever the program's default timeout is
    init = [sys.executable, "-I", "-S", "-c", _BOOT, str(theirs.fileno()), str(file), _PACKAGE]
    generations = 2 if wrapper else 1
    return Launcher("init", [*wrapper, *init], (theirs.fileno(), file), ours.fileno(), generations, scratch)
