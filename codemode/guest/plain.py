"""Runs a program as `python main.py` would, and exits with its status."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import builtins
import faulthandler
import os
import sys
from _frozen_importlib_external import SourceFileLoader

from . import ending, streams
from .compiler import HELPERS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from .folder import WorkingFolder

_FLUSH_FAILED = 120


class _SourceInMemory(SourceFileLoader):
    """With no scratch space there is no main.py, so `inspect` and `traceback` ask its loader."""

    source = b""

    def get_data(self, path: str) -> bytes:
        return self.source


def run_plain(script: str, roots: list[Any], folder: WorkingFolder | None, may_write: bool) -> NoReturn:
    """`roots` holds `__main__`, and nothing else may, so that the program's objects are freed at its end."""
    source = script.encode(errors="surrogatepass")
    path = f"{folder.path}/main.py" if folder else os.path.abspath("main.py")
    _set_the_scene(vars(roots[0]), source, path, folder)
    status: int | None
    try:
        _discount_our_frames()
        exec(compile(source, path, "exec", dont_inherit=True), vars(roots[0]))
        status = 0
    except BaseException as error:
        roots.append(error)
    if len(roots) > 1:  # It is reported out here, where it is no longer being handled.
        status = _report(roots[1], has_file=folder is not None)
        if isinstance(roots[1], SystemExit):
            roots.pop()
    _exit(status, roots, may_write)


def _set_the_scene(namespace: dict[str, Any], source: bytes, path: str, folder: WorkingFolder | None) -> None:
    for name in (*HELPERS, "tools", "call_tool", "ToolError"):
        vars(builtins).pop(name, None)
    _signal.signal(_signal.SIGURG, _signal.SIG_DFL)
    faulthandler.disable()
    sys.argv = ["main.py"]
    sys.stdout.reconfigure(line_buffering=False, errors="surrogateescape")  # type: ignore[union-attr]
    if folder:
        loader = SourceFileLoader("__main__", path)
        folder.allow_imports()
        _forget_shadowed(folder.path)
        streams.answer_to_names()
    else:
        loader = _SourceInMemory("__main__", path)
        loader.source = source
        streams.answer_to_names((path, source))
    namespace.update(__loader__=loader, __annotations__={}, __builtins__=builtins, __file__=path)
    namespace["__cached__"] = None


def _forget_shadowed(folder: str) -> None:
    """The program's own modules come before any that happen to be preloaded."""
    for entry in os.listdir(folder):
        spec = getattr(sys.modules.get(name := entry.removesuffix(".py")), "__spec__", None)
        if spec and spec.has_location and (name != entry or os.path.exists(f"{folder}/{entry}/__init__.py")):
            for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == name]:
                del sys.modules[loaded]


def _discount_our_frames() -> None:
    """A fork cannot unwind the frames that made it, so they are left out of the recursion limit."""
    get_limit, set_limit = sys.getrecursionlimit, sys.setrecursionlimit
    limit, ours = get_limit(), 1
    while True:  # Calls through C count too, so the depth is found as the lowest limit that is accepted.
        try:
            set_limit(ours + 1)
            break
        except RecursionError:
            ours += 1
    set_limit(limit + ours - 1)
    ours -= 1

    def getrecursionlimit() -> int:
        return get_limit() - ours

    def setrecursionlimit(limit: int, /) -> None:
        set_limit(limit + ours if isinstance(limit, int) and 0 < limit < 2**31 - ours else limit)

    sys.getrecursionlimit, sys.setrecursionlimit = getrecursionlimit, setrecursionlimit


def _report(error: BaseException, has_file: bool) -> int | None:
    """Prints what ended the program, and gives its status. None stands for death by SIGINT."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) & 255
        try:
            print(error.code, file=sys.stderr)
        except Exception:  # The program has closed or replaced the stream.
            pass
        return 1
    error.__traceback__ = frames = error.__traceback__ and error.__traceback__.tb_next  # not our frame
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, frames
    ending.flush_streams()
    try:
        if sys.excepthook is sys.__excepthook__ and not has_file:  # That one reads lines only from files.
            __import__("traceback").print_exception(error)
        else:
            sys.excepthook(type(error), error, frames)
    except SystemExit as stop:
        return _report(stop, has_file)
    except BaseException:
        sys.__excepthook__(type(error), error, frames)
    sys.last_type = sys.last_value = sys.last_traceback = None
    return None if isinstance(error, KeyboardInterrupt) else 1


def _exit(status: int | None, roots: list[Any], may_write: bool) -> NoReturn:
    try:
        ending.join_threads(is_last=True)
        atexit._run_exitfuncs()
        stdout = getattr(sys, "stdout", None)
        try:
            if stdout is not None and not getattr(stdout, "closed", False):
                stdout.flush()
        except Exception as error:
            status = _FLUSH_FAILED
            sys.__excepthook__(type(error), error.with_traceback(None), None)
        del stdout
        if may_write or ending.has_finalizers():
            ending.finalize(roots, may_write)
        ending.flush_streams()
        ending.flush_c_streams()
        if status is None:
            _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
            _signal.raise_signal(_signal.SIGINT)
    finally:
        os._exit(1 if status is None else status)
