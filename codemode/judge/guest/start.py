"""Readies the interpreter, then becomes a fork server or a single worker. A worker does one job."""

from __future__ import annotations

import _socket
import builtins
import marshal
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from . import program, solution, tests
from .reports import Job

_ROLES: dict[str, Callable[[Job], NoReturn]] = {
    "serve": solution.serve,
    "check_syntax": solution.check_syntax,
    "call": solution.call,
    "run_python": program.run_python,
    "execute": program.execute,
    "run_apart": tests.run_apart,
    "run_together": tests.run_together,
    "compare": tests.compare,
}


def start(settings: dict[str, Any]) -> NoReturn:
    sys.argv = ["main.py"]
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # -S leaves these out.
    for name in ("PWD", "LC_CTYPE", "LD_BIND_NOW"):
        os.environ.pop(name, None)
    for name in settings["modules"]:
        __import__(name)
    reseeding = []
    if settings["preload"]:
        reseeding = __import__("_guest.seeds").seeds.import_and_find_generators(settings["preload"])
    if "fork_server" not in settings:
        socket, *descriptors = settings["descriptors"]
        os.write(socket, b"\n")
        os.read(socket, 1)  # The host has started the clocks.
        _work(socket, *descriptors)

    package = sys.modules["_init"] = type(sys)("_init")
    package.__path__ = [settings["fork_server"]["package"]]
    forkserver = __import__("_init.forkserver").forkserver
    _reopen_stdout_on_a_pipe()

    def work(_: int) -> None:
        for reseed in reseeding:
            reseed()
        socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, forkserver.WORKER_SOCKET)
        if ancillary := socket.recvmsg(1, _socket.CMSG_SPACE(8))[1]:
            _work(socket.detach(), *memoryview(ancillary[0][2]).cast("i"))

    forkserver.serve(settings["fork_server"], work)
    raise AssertionError("a fork server never returns")


def _reopen_stdout_on_a_pipe() -> None:
    """A stream remembers whether it can seek, and a fork's will be a pipe."""
    reading, writing = os.pipe()
    os.dup2(writing, 1)
    sys.stdout = sys.__stdout__ = open(1, "w", encoding="utf-8", errors="surrogateescape", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    os.close(reading)
    os.close(writing)


def _work(socket: int, instructions: int, attachment: int) -> NoReturn:
    # The host wrote this file, and only this process can have read it.
    job = Job(marshal.loads(os.pread(instructions, os.fstat(instructions).st_size, 0)))
    os.close(instructions)
    job.socket, job.attachment = socket, attachment
    _ROLES[job["role"]](job)
