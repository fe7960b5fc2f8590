"""Finds out whether forks can be isolated here. Some machines allow a sandbox, but no namespace inside it."""

import os
import select
import socket
import sys
from contextlib import ExitStack

from sandbox import trial
from sandbox.backends.base import Backend
from sandbox.forkserver import ForkServer
from sandbox.needs import Needs, standard_library
from sandbox.paths import within
from sandbox.plan import Plan
from sandbox.policy import Policy

_SERVER = """
import sys
settings, program, sys.argv[1:] = eval(sys.argv[1]), sys.argv[2], sys.argv[3:]
sys.modules["_init"] = package = type(sys)("_init")
package.__path__ = [settings["package"]]
from _init.forkserver import serve
serve(settings, lambda _: (exec(program, {}), sys.stdout.flush()))
"""
_NO_NEEDS = Needs()
_refusals: dict[tuple[Backend, Plan], str | None] = {}


def can_fork(backend: Backend, policy: Policy, needs: Needs = _NO_NEEDS, cwd: str | None = None) -> bool:
    """Whether a `ForkServer` is safe and works. If not, a run needs a whole sandbox.

    `backend`, `policy`, `needs` and `cwd` are those that the server would be given.
    """
    # A server has more power than its forks, so it must never load code that one of them could have changed.
    writable = [*policy.write, *([cwd or "."] if policy.working_directory == "write" else [])]
    roots = [os.path.realpath(path) for path in writable]
    code = [os.path.realpath(path) for path in (*needs.read, *needs.code)] if roots else []
    if any(within(path, roots) for path in code) or any(within(root, code) for root in roots):
        return False
    return not why_no_forks(backend, policy)


def why_no_forks(backend: Backend, policy: Policy) -> str | None:
    """Why a `ForkServer` does not work with `backend` under `policy`, or None if it does."""
    plan = Plan.of(policy, fork_server=True)
    if not backend.can_fork(plan):
        return f"{backend.name} cannot isolate forks"
    if not plan.isolates_forks:
        return None
    if (key := (backend, plan.for_trial())) not in _refusals:
        _refusals[key] = _try(*key)
    return _refusals[key]


def _try(backend: Backend, plan: Plan) -> str | None:
    with ExitStack() as stack:
        listener = stack.enter_context(trial.listening())
        server = ForkServer(
            lambda settings: [
                sys.executable,
                "-I",
                "-S",
                "-c",
                _SERVER,
                repr(settings),
                *trial.program(listener),
            ],
            policy=plan.bare_policy(),
            backend=backend,
            needs=standard_library(sys.executable, os.path.dirname(os.__file__), "_ctypes.*"),
            env={},
        )
        stack.callback(server.close)
        ours, theirs = map(stack.enter_context, socket.socketpair())
        output, writing = os.pipe()
        stack.callback(os.close, output)
        try:
            [fork] = server.fork([(theirs.fileno(), writing, writing)])
        except ConnectionError:
            return _last_line(server.last_words())
        finally:
            theirs.close()
            os.close(writing)
        stack.callback(fork.abandon)
        fork.expect_exit()
        try:
            if _is_greeted(ours):
                fork.exited.result(trial.SECONDS)
        except TimeoutError:
            return f"its trial run did not finish in {trial.SECONDS} s"
        os.set_blocking(output, False)
        try:
            said = os.read(output, 1 << 16).decode(errors="replace")
        except BlockingIOError:
            said = ""
        if not said or "Traceback" in said:
            return _last_line(said or server.last_words())
        return trial.breaches(said, plan)


def _is_greeted(channel: socket.socket) -> bool:
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    try:
        return bool(poll.poll(trial.SECONDS * 1000) and channel.recv(1))
    except ConnectionError:
        return False


def _last_line(complaint: str) -> str:
    return complaint.strip().rpartition("\n")[2] or "its trial run died"
