"""What the interpreter does at exit. A worker is killed, not shut down, so it has to do these things itself.

A real shutdown would tear down every preloaded module, and a fork pays for each page that it touches. What
was there before the script is frozen (`gc.freeze`), so the collector sees only what the script has made.
"""

from __future__ import annotations

import gc
import sys
from _io import BufferedRandom, BufferedWriter, TextIOWrapper, _IOBase
from _weakref import CallableProxyType, ProxyType, ReferenceType
from sys import modules
from time import sleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_BUFFERS = (TextIOWrapper, BufferedWriter, BufferedRandom)
_WEAK = (ReferenceType, ProxyType, CallableProxyType)
_PLAIN_DATA = frozenset((dict, list, tuple, set))
_POLL_SECONDS = 0.001
# joblib's pool is a descendant of the standard one, and its thread likewise lasts until the exit.
_PROCESS_POOLS = (
    "concurrent.futures.process",
    "joblib.externals.loky.process_executor",
    "loky.process_executor",
)


def join_threads(is_last: bool) -> None:
    """Waits for the threads that are not daemons, and for all the work that pools were given."""
    if threading := modules.get("threading"):
        if is_last:
            threading._shutdown()  # the interpreter's own first step, which also ends the pools
        else:
            _wait_for_work(threading)


def _wait_for_work(threading: Any) -> None:
    """Leaves pools usable. They have no public way to say that they are idle, so this looks inside them."""
    known = None
    while True:
        thread_pools = modules.get("concurrent.futures.thread")
        process_pools = [modules[name] for name in _PROCESS_POOLS if name in modules]
        workers = set(thread_pools._threads_queues) if thread_pools else set()
        pooled = workers.union(*(pools._threads_wakeups for pools in process_pools))
        kinds = [pools._WorkItem for pools in (thread_pools, *process_pools) if pools and pooled]
        items = {item for item in gc.get_referrers(*kinds) if type(item) in kinds} if kinds else set()
        futures = [item.future for item in items if hasattr(item, "future") and not item.future.done()]
        frames = sys._current_frames()
        # A worker that is not in its own loop is running a task, or the callbacks of a finished one.
        is_busy = any(
            frame.f_code is not thread_pools._worker.__code__  # type: ignore[union-attr]
            for worker in workers.intersection(threading.enumerate())  # a dead one's ident is used again
            if (frame := frames.get(worker.ident))
        )
        del frames
        exempt = {threading.current_thread(), *pooled}
        threads = [thread for thread in threading.enumerate() if not thread.daemon and thread not in exempt]
        if not (futures or is_busy or threads):
            # Work can pass from one to another while we look, so look again and find nothing new.
            if known is not None and items <= known:
                return
            known = items
            continue
        known = None
        del items
        _wait_for(threads, futures)


def _wait_for(threads: list[Any], futures: list[Any]) -> None:
    for thread in threads:
        if thread.is_alive():  # and not still starting
            thread.join()
    for future in futures:
        try:
            future.exception()
        except modules["concurrent.futures"].CancelledError:
            pass
    if not futures:
        sleep(0 if threads else _POLL_SECONDS)


def flush_streams() -> None:
    try:
        _flush((sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))
    except AttributeError:  # the script deleted one
        _flush([getattr(sys, name, None) for name in ("stdout", "stderr", "__stdout__", "__stderr__")])


def flush_c_streams() -> None:
    """Writes out what C code has printed. Libraries that have such code mostly import ctypes."""
    if library := getattr(modules.get("ctypes"), "pythonapi", None):
        library.fflush(None)


def flush_files(kinds: Any = _IOBase) -> None:
    """Flushes every file that scripts have opened."""
    _flush([found for found in gc.get_objects() if issubclass(type(found), kinds)])


def _flush(files: Iterable[Any]) -> None:
    for file in files:
        try:
            file.flush()
        except Exception:  # closed or replaced by the script
            pass


def has_finalizers() -> bool:
    """Whether freeing what the script made could run any code. If not, nobody can tell that it never was."""
    try:
        kinds = set(map(type, gc.get_objects())) - _PLAIN_DATA
    except TypeError:  # a metaclass has made its classes unhashable
        return True
    return any(map(_acts_when_freed, kinds))


def _acts_when_freed(kind: type) -> bool:
    return issubclass(kind, _WEAK) or _has_finalizer(kind)  # a weak reference may have a callback


def _has_finalizer(kind: type) -> bool:
    return True in ["__del__" in vars(base) for base in kind.__mro__]


def finalize(roots: list[Any], may_write: bool) -> None:
    """Frees the script's objects in the interpreter's order. `roots` has the last references to them."""
    if may_write:  # in a cycle, the collector may close a file before the buffer that is in front of it
        flush_files(_BUFFERS)
    gc.collect()  # which also sorts the survivors, so that an object tends to come before those that it holds
    sys.stdout, sys.stderr = getattr(sys, "__stdout__", None), getattr(sys, "__stderr__", None)
    main = id(vars(roots[0]))
    modules.pop("__main__", None)
    while roots:
        roots.pop()
    gc.collect()
    if _runs_on_a_thread(main):  # the interpreter, too, leaves alone what a daemon may still use
        flush_files()
    else:
        roots += _finalize_survivors()


def _runs_on_a_thread(namespace: int) -> bool:
    frame: Any
    for frame in sys._current_frames().values():
        while frame and id(frame.f_globals) != namespace:
            frame = frame.f_back
        if frame:
            return True
    return False


def _finalize_survivors() -> list[Any]:
    """Finalizes what other modules hold, as tearing them down would. Freeing these would do so again."""
    objects = gc.get_objects()
    kinds = {id(type(found)): type(found) for found in objects}
    wanted = {key for key, kind in kinds.items() if _has_finalizer(kind)}
    survivors = [found for found in objects if id(type(found)) in wanted and not gc.is_finalized(found)]
    buffers = [found for found in survivors if issubclass(type(found), _BUFFERS)]
    _flush(buffers)
    for survivor in survivors:
        if type(survivor).__module__ != "_io":  # plain files stay open for the others to write to
            try:
                type(survivor).__del__(survivor)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # not our frame
                sys.__excepthook__(type(error), error, error.__traceback__)
    _flush(buffers)
    return survivors
