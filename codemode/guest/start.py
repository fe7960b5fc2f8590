"""Readies the interpreter for scripts, then becomes a fork server or a single worker."""

from __future__ import annotations

import builtins
import faulthandler
import gc
import os
import sys

from .bridge import Bridge
from .calls import Tools
from .imports import AfterImport
from .rehearsal import rehearse
from .seeds import import_and_find_generators
from .worker import Worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn


def start(settings: dict[str, Any]) -> NoReturn:
    _imitate_a_plain_run(settings)
    _adapt_libraries(settings)
    for name in settings["modules"]:
        try:
            __import__(name)
        except ImportError:  # some builds leave a module out
            pass
    gc.freeze()
    gc.enable()
    settings["reseeding"] = import_and_find_generators(
        settings["preload"], lambda name: _preload(name, settings)
    )

    if "fork_server" in settings:
        from .forks import serve

        serve(settings)

    bridge = Bridge(settings["socket"])
    rehearse(settings, lambda: bridge.poll(0))  # called off if the host has spoken
    os.set_inheritable(bridge.fd, False)
    os.register_at_fork(after_in_child=bridge.disown)
    worker = Worker(bridge, settings)
    bridge.send(b'{"type":"ready"}\n')
    worker.serve()


def _preload(name: str, settings: dict[str, Any]) -> None:
    """The host reports what we print as we exit, so a failure is put in a few words."""
    try:
        __import__(name)
    except Exception as error:
        problem = f"`packages` has {name}, and importing it raised {type(error).__name__}: {error!s:.500}"
        if not (settings["writable"] and settings["processes"]):
            problem += '\nMany packages need to write files or start processes: pass policy="data".'
        sys.exit(problem)


def _imitate_a_plain_run(settings: dict[str, Any]) -> None:
    sys.argv = ["script"]
    if os.path.exists(f"{(prefix := os.path.dirname(os.path.dirname(sys.executable)))}/pyvenv.cfg"):
        sys.prefix = sys.exec_prefix = prefix  # as `site` would have set them
    # bubblewrap and the interpreter add the first two, and libc has read the last by now.
    for name in ("PWD", "LC_CTYPE", "LD_BIND_NOW"):
        os.environ.pop(name, None)
    vars(builtins).update(exit=sys.exit, quit=sys.exit, help=_help)  # -S leaves these out
    sys.stdout = sys.__stdout__ = _open_stream(1, "<stdout>")  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _open_stream(2, "<stderr>")  # type: ignore[misc]
    faulthandler.enable()
    if not settings["processes"]:
        os.system = _refuse_command  # type: ignore[assignment]


def _open_stream(fd: int, name: str) -> Any:
    """A stream remembers whether it can seek. A fork's will be a pipe, so it is opened on one."""
    original, (reading, writing) = os.dup(fd), os.pipe()
    os.dup2(writing, fd)
    stream: Any = open(fd, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
    stream.buffer.raw.name = name
    os.dup2(original, fd)
    for spare in (original, reading, writing):
        os.close(spare)
    return stream


def _help(subject: Any) -> None:
    if isinstance(subject, Tools):
        print(vars(builtins)["describe_tool"](subject) if subject.__name__ else "\n".join(dir(subject)))
    else:
        __import__("pydoc").help(subject)


def _refuse_command(command: str) -> int:
    # The real one hides the kernel's refusal in its return value.
    raise PermissionError(1, "Operation not permitted")


def _adapt_libraries(settings: dict[str, Any]) -> None:
    if settings["processes"] and (sys.version_info >= (3, 14) or sys.platform == "darwin"):
        import multiprocessing.context

        # The defaults there, forkserver and spawn, cannot find a function that a script has defined.
        context: Any = multiprocessing.context._default_context  # type: ignore[attr-defined]
        context._default_context = multiprocessing.get_context("fork")
    if settings["processes"]:
        AfterImport("subprocess", _let_children_find_packages)
    if settings["search_path"]:
        AfterImport("matplotlib", _show_figures_as_images)
    if not settings["writable"]:
        AfterImport("sqlite3", _sort_in_memory)


def _let_children_find_packages(subprocess: Any) -> None:
    """multiprocessing and joblib pass our flags on, and with -I and -S a child would have no packages."""
    flags = subprocess._args_from_interpreter_flags
    subprocess._args_from_interpreter_flags = lambda: [flag for flag in flags() if flag not in ("-I", "-S")]


def _show_figures_as_images(matplotlib: Any) -> None:
    if os.environ.get("MPLBACKEND") == "agg":  # or else the script has chosen
        matplotlib.rcParams["backend"] = "module://_guest.matplotlib_backend"


def _sort_in_memory(sqlite3: Any) -> None:
    """Makes sqlite keep large sorts in memory, since it has no folder to spill to."""
    connect = sqlite3.connect

    def connect_in_memory(*args: Any, **kwargs: Any) -> Any:
        connection = connect(*args, **kwargs)
        # What a factory makes is left alone: it may not be ready, and this would drop its temporary tables.
        if len(args) < 6 and kwargs.get("factory", sqlite3.Connection) is sqlite3.Connection:
            connection.execute("PRAGMA temp_store = MEMORY")
        return connection

    sqlite3.connect = sqlite3.dbapi2.connect = connect_in_memory
