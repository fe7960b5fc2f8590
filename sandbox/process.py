"""One running sandbox. A thread of its own starts it, holds it to its limits and reaps it."""

import os
import signal as signals
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Literal, Self

from sandbox.backends.base import Backend, Job, Tree
from sandbox.errors import StartError
from sandbox.limits import Limits
from sandbox.meter import Meter, children

_TICK = 0.01


@dataclass(frozen=True)
class Usage:
    wall_time: float
    cpu_time: float
    peak_memory: int
    """Like `cpu_time`, sampled every 10 ms, and only where there are limits."""


@dataclass(frozen=True)
class Exit:
    status: Literal["exited", "signaled", "timeout", "limit", "unstarted"]
    exit_code: int
    """As a shell gives it: 128 + n after signal n."""
    signal: int | None
    limit: str | None
    """The field of `Limits` that ended it, or "scratch"."""
    usage: Usage
    error: str | None = None
    """Why it is "unstarted". The launcher may have said more on stderr."""


class Process:
    """A command in its sandbox, made by `spawn`. Leaving a `with` block kills whatever still runs."""

    stdin: IO[bytes] | None
    stdout: IO[bytes] | None
    stderr: IO[bytes] | None

    def __init__(self, backend: Backend, job: Job, limits: Limits | None) -> None:
        self.backend = backend
        self.exited: Future[Exit] = Future()
        """Set once the whole tree has gone and its scratch space is removed."""
        self.exited.set_running_or_notify_cancel()
        self._program = job.command[0]
        self._is_alone = bool(backend.layers(job.policy)) and not (job.policy.processes or job.fork_server)
        self._owner = os.getpid()
        # Keeps `_tree` from being closed under a kill. Signal handlers re-enter.
        self._lock = threading.RLock()
        self._tree: Tree | None = None
        self._killed = False
        self._limit: str | None = None
        launched: Future[None] = Future()
        # The parent-death signal fires when the thread that started a process ends, so this one lasts.
        threading.Thread(target=self._live, args=(job, limits, launched), name="sandbox", daemon=True).start()
        try:
            launched.result()
        except BaseException:
            self.kill()
            launched.exception()  # the caller may close the job's descriptors only after this
            raise

    def kill(self, limit: str | None = None) -> None:
        """Kills the whole tree, without waiting. With `limit`, the exit says that this limit ended it."""
        if os.getpid() == self._owner:
            with self._lock:
                if not self._killed:
                    self._killed, self._limit = True, limit
                if self._tree:
                    self._tree.kill()

    def send_signal(self, signal: int) -> None:
        """Signals the command itself, and none of its children."""
        if signal not in signals.valid_signals():
            raise ValueError(f"{signal!r} is not a signal")
        if os.getpid() == self._owner:
            with self._lock:
                if self._tree:
                    self._tree.send_signal(signal)

    def wait(self, timeout: float | None = None) -> Exit:
        """Raises TimeoutError if it still runs after `timeout` seconds, and StartError if it never ran."""
        if os.getpid() != self._owner and not self.exited.done():
            raise RuntimeError("this sandbox belongs to the process that this one was forked from")
        exit = self.exited.result(timeout)
        if exit.error:
            raise StartError(f"cannot start {self._program!r}: {exit.error}")
        return exit

    def meter(self, has_started: bool = False) -> Meter:
        """Of the whole tree. A command that `has_started` and can start no others is cheaper to follow."""
        if has_started and self._is_alone:
            pids = [self.pid]
            for _ in range(self._launchers):
                pids = [child for pid in pids for child in children(pid)]
            if len(pids) == 1:
                return Meter(pids[0])
        return Meter(self.pid, tree=True, launchers=self._launchers)

    def scratch_is_full(self) -> bool:
        """For a caller that gave `limits=None` and does the watching itself, from one thread at a time."""
        with self._lock:
            return self._tree is not None and self._tree.scratch_is_full()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        for stream in filter(None, (self.stdin, self.stdout, self.stderr)):
            try:
                stream.close()
            except BrokenPipeError:
                pass
        if os.getpid() == self._owner:
            self.exited.exception()

    def _live(self, job: Job, limits: Limits | None, launched: Future[None]) -> None:
        try:
            with ExitStack() as cleanup:
                started = time.monotonic()
                tree = self.backend.launch(job, cleanup)
                self.pid, self._launchers = tree.top.pid, tree.launchers
                self.stdin, self.stdout, self.stderr = tree.top.stdin, tree.top.stdout, tree.top.stderr
                with self._lock:
                    self._tree = tree
                    if self._killed:
                        tree.kill()
                cleanup.callback(self._release)
                launched.set_result(None)
                exit = self._supervise(tree, limits, started)
        except BaseException as error:
            (self.exited if launched.done() else launched).set_exception(error)
        else:
            self.exited.set_result(exit)

    def _release(self) -> None:
        with self._lock:
            self._tree = None

    def _supervise(self, tree: Tree, limits: Limits | None, started: float) -> Exit:
        try:
            cpu_time, peak_memory = self._watch(tree, limits, started) if limits else (0.0, 0)
            tree.wait(None)
        except BaseException:  # a tree that cannot be watched must not run on
            tree.kill()
            raise
        finally:
            code = tree.finish()
        usage = Usage(time.monotonic() - started, cpu_time, peak_memory)
        if isinstance(code, str):
            if not self._killed:
                return Exit("unstarted", 127, None, None, usage, code)
            code = -signals.SIGKILL
        limit = self._limit or ("scratch" if limits and code and tree.scratch_is_full() else None)
        exit_code, signal = (128 - code, -code) if code < 0 else (code, None)
        if limit:
            return Exit("timeout" if limit == "timeout" else "limit", exit_code, signal, limit, usage)
        return Exit("signaled" if signal else "exited", exit_code, signal, None, usage)

    def _watch(self, tree: Tree, limits: Limits, started: float) -> tuple[float, int]:
        """Returns the CPU time and peak memory, once the tree has exited or been killed."""
        meter, cpu_time, peak_memory = self.meter(), 0.0, 0
        deadline = started + (limits.timeout or float("inf"))
        while not self._killed and not tree.wait(max(0, min(_TICK, deadline - time.monotonic()))):
            cpu_time, memory, tasks = meter.sample(limits.memory, limits.processes)
            peak_memory = max(peak_memory, memory)
            used = {"timeout": time.monotonic() - started, "cpu_time": cpu_time, "memory": memory}
            for name, amount in (*used.items(), ("processes", tasks)):
                if (limit := getattr(limits, name)) is not None and amount > limit:
                    self.kill(name)
            if not self._killed and tree.scratch_is_full():
                self.kill("scratch")
        return cpu_time, peak_memory
