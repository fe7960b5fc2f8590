"""Turns this interpreter into a fork server, whose forks are workers. It never sees a script itself."""

from __future__ import annotations

import gc
import os
import sys

from .bridge import Bridge
from .rehearsal import rehearse
from .worker import Worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn


def serve(settings: dict[str, Any]) -> NoReturn:  # type: ignore[misc]
    # The server's loop is the sandbox's own, and its folder becomes a package as ours did.
    package = sys.modules["_init"] = type(sys)("_init")
    package.__path__ = [settings["fork_server"]["package"]]
    forkserver = __import__("_init.forkserver").forkserver

    gc.collect()
    gc.freeze()  # Each rehearsal would otherwise go through all that `packages` have made.
    for _ in range(9):  # so that the interpreter specialises our bytecode once, not in each fork
        rehearse(settings)
    first = Worker(Bridge(forkserver.WORKER_SOCKET), settings)

    def work(patience: int) -> None:
        """Runs in each fork, which rehearses if no script comes within `patience` milliseconds."""
        for reseed in settings["reseeding"]:
            reseed()
        worker = first
        if not first.bridge.poll(patience):
            rehearse(settings, lambda: first.bridge.poll(0))
            worker = Worker(Bridge(forkserver.WORKER_SOCKET), settings)
        if settings["processes"]:
            os.register_at_fork(after_in_child=worker.bridge.disown)
        worker.serve()

    forkserver.serve(settings["fork_server"], work)
