"""Readies the interpreter for scripts, then becomes a zygote or a single worker."""

from __future__ import annotations

import builtins
import faulthandler
import gc
import os
import sys

from .bridge import Bridge
from .calls import Tools
from .rehearsal import rehearse
from .worker import Worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn


def start(settings: dict[str, Any]) -> NoReturn:
    _imitate_a_plain_run(settings)
    for name in settings["modules"]:
        try:
            __import__(name)
        except ImportError:  # some builds leave a module out
            pass
    for name in settings["preload"]:
        __import__(name)
    _adapt_libraries(settings)

    if settings["seal"]:
        from .zygote import Zygote

        Zygote(settings).serve()

    bridge = Bridge(settings["socket"])
    rehearse(settings, lambda: bridge.poll(0))  # a nudge says that a run is waiting
    os.set_inheritable(bridge.fd, False)
    os.register_at_fork(after_in_child=bridge.disown)
    worker = Worker(bridge, settings)
    gc.freeze()
    bridge.send(b'{"type":"ready"}\n')
    worker.serve()


def _imitate_a_plain_run(settings: dict[str, Any]) -> None:
    sys.argv = ["script"]
    # bubblewrap and the interpreter add the first two, and libc has read the others by now.
    for name in ("PWD", "LC_CTYPE", "MALLOC_ARENA_MAX", "LD_BIND_NOW"):
        os.environ.pop(name, None)
    vars(builtins).update(exit=sys.exit, quit=sys.exit, help=_help)  # -S leaves these out
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    if not settings["processes"]:
        os.system = _refuse_command  # type: ignore[assignment]


def _help(subject: Any) -> None:
    if isinstance(subject, Tools):
        print(vars(builtins)["describe_tool"](subject) if subject.__name__ else "\n".join(dir(subject)))
    else:
        __import__("pydoc").help(subject)


def _refuse_command(command: str) -> int:
    # The real one hides the kernel's refusal in its return value.
    raise PermissionError(1, "Operation not permitted")


def _adapt_libraries(settings: dict[str, Any]) -> None:
    if settings["processes"] and sys.version_info >= (3, 14):
        import multiprocessing.context

        # The newer default, forkserver, binds a unix socket.
        context: Any = multiprocessing.context._default_context  # type: ignore[attr-defined]
        context._default_context = multiprocessing.get_context("fork")
    if not settings["writable"]:
        sys.meta_path.insert(0, SortInMemory())


class SortInMemory:
    """Makes sqlite keep large sorts in memory once it is imported, since it has no folder to spill to."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name != "sqlite3":
            return
        sys.meta_path.remove(self)
        import _sqlite3

        connect = _sqlite3.connect

        def connect_in_memory(*args: Any, **kwargs: Any) -> Any:
            connection = connect(*args, **kwargs)
            connection.execute("PRAGMA temp_store = MEMORY")
            return connection

        _sqlite3.connect = connect_in_memory
