"""The host's handle on a sandboxed process, whether it was spawned or forked."""

import marshal
import math
import os
import signal as signals
import sys
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from subprocess import DEVNULL, PIPE, STDOUT
from typing import IO, TYPE_CHECKING, Any, Literal, Self

from sandbox.backends.base import Backend, Job, Launcher
from sandbox.backends.base import Scratch as ScratchSpace
from sandbox.errors import SandboxUnavailable, StartError
from sandbox.limits import Limits, StopReason
from sandbox.supervisor import client, messages, procfs, table
from sandbox.supervisor.meter import Meter, Sample, TreeMeter
from sandbox.supervisor.scratch import Scratch, gauge_for
from sandbox.supervisor.table import DEADLINE, NO_LIMIT, REASON, REASONS, STATE

if TYPE_CHECKING:
    from sandbox.init.setup import Inheritance
    from sandbox.supervisor.messages import Launch

TERMINAL = -4
"""As a stream: a terminal of the command's own, whose other end is `Process.terminal`."""
_MAX_DESCRIPTORS = 1024
_PEAK_SLACK = 1 << 20  # A peak this near to what is held now is not worth a call to the kernel.


@dataclass(slots=True)
class Usage:
    """What a run cost: `wall_time` and `cpu_time` in seconds, and `peak_memory` in bytes."""

    wall_time: float = 0.0
    cpu_time: float = 0.0
    peak_memory: int = 0


@dataclass(frozen=True)
class Exit:
    """How a process ended, by its `status`.

    `exit_code` is as a shell gives it, `signal` is the one that killed it, and `limit` the one that it
    passed. `usage` is what it cost. `error` says why it never started, and `starved` how long it waited for a
    core.
    """

    status: Literal["exited", "signaled", "timeout", "limit", "unstarted"]
    exit_code: int
    """As a shell gives it: 128 + n after signal n."""
    signal: int | None
    limit: StopReason | None
    usage: Usage
    error: str | None = None
    """Why it is "unstarted". The launcher may have said more on stderr."""
    starved: float = 0.0
    """After a timeout on Linux, the longest that any of its threads had waited for a core, in all."""


class Process:
    """A command in its sandbox, or a fork server's worker. Leaving a `with` block kills whatever still runs.

    `spawn` makes one, from the `backend` that confines it and the `job` that it runs.

    A command is under its limits from its launch. A worker gets them for each run: call `mark_ready` once it
    has started, and then `begin_run` and `end_run` around each piece of work.
    """

    pid: int
    stdin: IO[bytes] | None = None
    stdout: IO[bytes] | None = None
    stderr: IO[bytes] | None = None
    terminal: IO[bytes] | None = None

    _meter = Meter(0)
    _launched: Future[None] | None = None
    _scratch = Scratch()
    scratch_space: ScratchSpace | None = None
    _baseline = Sample(tasks=1)  # what a worker holds before its first run
    _is_lost = False
    _cpu_time_before = 0.0
    _time_left = NO_LIMIT

    def __init__(self, backend: Backend, job: Job) -> None:
        self.backend = backend
        self.exited: Future[Exit] = Future()
        """Set once the whole tree has gone and its scratch space is removed."""
        self.exited.set_running_or_notify_cancel()
        self._job, self._owner = job, os.getpid()
        self._began = time.monotonic()
        while not self._supervisor().register(self):
            pass

    def place(self, client: client.Client, id: int, row: "table.Row") -> None:
        """Takes the `client` of its supervisor, and its `id` and `row` in that one's table."""
        self._client, self._id, self._row = client, id, row

    @property
    def launchers(self) -> int:
        """How many processes of our own stand above it."""
        return self._generations

    def _supervisor(self) -> client.Client:
        return client.current()

    @property
    def limit(self) -> StopReason | None:
        """The limit that it has passed, if any. It may take a moment more to die."""
        return REASONS[int(self._row[REASON])]

    def kill(self, limit: StopReason | None = None) -> None:
        """Kills the whole tree, without waiting. With `limit`, the exit says that this limit ended it."""
        if os.getpid() == self._owner and not self.exited.done():
            table.record(self._row, limit)
            self._kill()

    def send_signal(self, signal: int) -> None:
        """Sends `signal` to the command itself, and to none of its children."""
        if signal not in signals.valid_signals():
            raise ValueError(f"{signal!r} is not a signal")
        if os.getpid() == self._owner:
            self._send_signal(signal)

    def wait(self, timeout: float | None = None) -> Exit:
        """Raises TimeoutError if it still runs after `timeout` seconds, and StartError if it never ran."""
        if os.getpid() != self._owner and not self.exited.done():
            raise RuntimeError("this sandbox belongs to the process that this one was forked from")
        self.expect_exit()
        exit = self.exited.result(timeout)
        if exit.error:
            raise StartError(f"cannot start {self._job.command[0]!r}: {exit.error}")
        return exit

    def was_lost(self) -> bool:
        """Whether it was killed because the supervisor or its fork server died. It may wait a moment."""
        return self._is_lost

    def expect_exit(self) -> None:
        """Asks for `exited` to be set as soon as it has ended. A fork's may otherwise be a few ms late."""

    def take_refused_hosts(self) -> list[str]:
        """Each `host:port` that its allow list has refused since the last call, and at most 100 of them."""
        return []

    def meter(self) -> Meter:
        """A new meter of the whole tree."""
        return TreeMeter(self.pid, self._generations, self._job.plan.network)

    def mark_ready(self) -> None:
        """What it holds now is its own, and is not counted against the limits of its runs."""
        self._meter, plan = self.meter(), self._job.plan
        if self.backend.layers and not plan.processes:  # One process is cheaper to follow than a tree.
            self._follow(procfs.descend(self.pid, self._generations)[-1])
        self._scratch = gauge_for(self.scratch_space)
        self._baseline = self._meter.sample()

    def open_scratch(self) -> int | None:
        """A new descriptor of a ready worker's scratch folder, or None if it has none. The caller closes it.

        The files outlast the worker while it is open. They are the sandbox's, so follow no link among them.
        """
        if not (scratch := self.scratch_space):
            return None
        if scratch.kind == "folder":
            return hold(scratch.path)
        line = procfs.descend(self.pid, self._generations)
        if len(line) <= self._generations:  # A launcher's root may still be the host's.
            raise ProcessLookupError("the sandbox's command is not running")
        return hold(f"/proc/{line[-1]}/root{scratch.path}")

    def begin_run(self, limits: Limits, warning: int = 0) -> None:
        """Starts a run under `limits`. A `warning` is a signal to send it shortly before a kill for time."""
        row, meter, baseline = self._row, self._meter, self._baseline
        if (last := meter.last).peak > last.memory + _PEAK_SLACK:
            row[table.OLD_PEAK] = 0 if meter.forget_peak() else last.peak
        self._cpu_time_before = cpu_time = meter.cpu_time()
        self._began = now = time.monotonic()
        self._set_limits(limits, cpu_time, baseline.memory, baseline.tasks - 1)
        row[DEADLINE], row[table.WARNING], row[table.PEAK] = now + (limits.timeout or NO_LIMIT), warning, 0
        header = self._client.header
        header[table.LATEST_START] = now
        if header[table.IS_DOZING]:
            header[table.IS_DOZING] = 0
            self._client.send(messages.WAKE)

    def mark_last_run(self) -> None:
        """Puts the kernel's own limit, which can never be raised again, behind this run's CPU time."""
        row = self._row
        if row[table.MOST_CPU_TIME] < NO_LIMIT and row[table.PID] and sys.platform == "linux":
            _limit_cpu_time(self._command_pid(), row[table.MOST_CPU_TIME])

    def _command_pid(self) -> int:
        return self._meter.pid

    def pause_clock(self) -> None:
        """Keeps the time from now until `resume_clock` out of the run's timeout."""
        self._time_left = self._row[DEADLINE] - time.monotonic()
        if self._time_left > 0:
            self._row[DEADLINE] = NO_LIMIT

    def resume_clock(self) -> None:
        """Has the run's timeout count again, after `pause_clock`."""
        if self._row[STATE] == table.RUNNING:
            self._row[DEADLINE] = time.monotonic() + self._time_left

    def end_run(self) -> Usage | None:
        """Takes the kernel's figures for the run. Threads that it leaves stay under its other limits.

        Gives None if it has passed a limit, for which it is now killed, or has died. `exited` then says more.
        """
        row, meter = self._row, self._meter
        meter.departed_cpu_time = max(meter.departed_cpu_time, row[table.DEPARTED_CPU_TIME])
        sample, now = meter.sample(row[table.MOST_MEMORY], row[table.MOST_TASKS]), time.monotonic()
        peak = max(table.peak_of(row, sample), int(row[table.PEAK]))
        limit = table.breach(row, sample, now)
        if limit or row[REASON] or self._scratch.is_full(meter.pids, at_once=True):
            row[table.PEAK] = peak
            self.kill(limit or "scratch")
            return None
        if meter.is_gone:
            return None
        row[DEADLINE], row[STATE] = NO_LIMIT, table.RESTING
        return Usage(now - self._began, sample.cpu_time - self._cpu_time_before, peak)

    def left_running(self) -> list[int]:
        """After `end_run`, the ids of the other processes that it found alive in the sandbox."""
        return self._meter.descendants()

    def abandon(self) -> None:
        """Kills it and gives back its descriptors, without waiting. A fork's `exited` is then never set."""
        self.kill()
        self._meter.close()
        self._scratch.close()
        for stream in filter(None, (self.stdin, self.stdout, self.stderr, self.terminal)):
            with suppress(BrokenPipeError):
                stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        try:
            if os.getpid() == self._owner:
                self.exited.exception()
        finally:
            self.abandon()

    def hear(self, kind: str, *details: Any) -> None:
        """Takes a message of this `kind`, with its `details`, from the supervisor, on the client's thread."""
        if kind == "started" and self._launched:
            self.pid, self._began = details
            self._launched.set_result(None)
        elif kind == "ended":
            self._finish(*details)
        else:
            self._is_lost = kind == "lost"
            number, text = details or (None, "the supervisor died")
            self._finish(-signals.SIGKILL, self._cpu_time_before, 0, time.monotonic())
            if self._launched and not self._launched.done():
                self._launched.set_exception(OSError(number, text) if number else SandboxUnavailable(text))

    def _finish(self, code: int | str, cpu_time: float, peak_memory: int, ended: float) -> None:
        self._leave_table()
        usage = Usage(ended - self._began, max(0.0, cpu_time - self._cpu_time_before), peak_memory)
        self.exited.set_result(_exit(code, self.limit, usage, self._row[table.STARVED]))

    def _leave_table(self) -> None:
        shared, self._row = self._row, list(self._row)
        shared[table.ID] = 0
        self._client.forget(self._id)

    def _follow(self, pid: int) -> None:
        self._meter, self._row[table.PID] = Meter(pid, self._job.plan.network), pid
        self._meter.open()

    def _set_limits(self, limits: Limits, cpu_time: float = 0, memory: int = 0, tasks: int = 0) -> None:
        """Each limit counts from the figure given."""
        row = self._row
        row[table.MOST_CPU_TIME] = cpu_time + (limits.cpu_time or NO_LIMIT)
        row[table.MOST_MEMORY] = memory + (limits.memory or NO_LIMIT)
        row[table.MOST_TASKS] = tasks + (limits.processes or NO_LIMIT)
        row[STATE] = table.RUNNING

    def _kill(self) -> None:
        self._client.send(messages.KILL, self._id)

    def _send_signal(self, signal: int) -> None:
        self._client.send(messages.SIGNAL, self._id, signal)

    def launch(self, streams: Sequence[int], limits: Limits | None, forks: int | None = None) -> Self:
        """Has the supervisor start the job under `limits`, with `streams` as its stdin, stdout and stderr.

        A fork server reports its workers on the socket `forks`.
        """
        self._launched = Future()
        try:
            with ExitStack() as descriptors:
                launcher = self.backend.launcher(self._job, descriptors)
                self._generations, self.scratch_space = launcher.generations, launcher.scratch
                inherited = [*self._job.pass_fds, *launcher.descriptors]
                request = _request(
                    self._job, launcher, inherited, limits, self.backend.openings(self._job.plan)
                )
                descriptors.callback(os.close, file := client.anonymous_file(marshal.dumps(dict(request))))
                fds = [file, *self._open_streams(streams, descriptors), *inherited, launcher.reports]
                fds += [] if forks is None else [forks]
                if limits:
                    self._set_limits(limits)
                self._client.send(messages.LAUNCH, self._id, len(fds), fds)
            self._launched.result()
        except BaseException:
            self.abandon()
            raise
        return self

    def _open_streams(self, streams: Sequence[int], descriptors: ExitStack) -> list[int]:
        """The command's ends. Each stream is given as to `subprocess.Popen`."""
        fds: list[int] = []
        for name, stream in zip(("stdin", "stdout", "stderr"), streams, strict=True):
            if stream == PIPE:
                reading, writing = os.pipe()
                ours, stream = (writing, reading) if name == "stdin" else (reading, writing)
                descriptors.callback(os.close, stream)
                setattr(self, name, open(ours, "wb" if name == "stdin" else "rb"))  # noqa: SIM115
            elif stream == DEVNULL:
                descriptors.callback(os.close, stream := os.open(os.devnull, os.O_RDWR))
            fds.append(fds[1] if stream == STDOUT else stream)
        return fds


def hold(folder: str, within: int | None = None) -> int:
    """Opens a scratch folder, with the lock that keeps its init from removing it."""
    import fcntl

    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY, dir_fd=within)
    with suppress(BlockingIOError):  # The sandbox has locked it, and so given up what it leaves there.
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return fd


def _exit(code: int | str, limit: StopReason | None, usage: Usage, starved: float) -> Exit:
    if isinstance(code, str):
        return Exit("unstarted", 127, None, None, usage, code)
    exit_code, signal = (128 - code, -code) if code < 0 else (code, None)
    if limit:
        status: Literal["timeout", "limit"] = "timeout" if limit == "timeout" else "limit"
        return Exit(status, exit_code, signal, limit, usage, starved=starved)
    return Exit("signaled" if signal else "exited", exit_code, signal, None, usage)


def inheritance(descriptors: Sequence[int], limits: Limits | None) -> "Inheritance":
    """What a command gets from its parent: its streams, these `descriptors`, kernel limits and our umask."""
    import resource

    most_descriptors = min(_MAX_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    rlimits = [(resource.RLIMIT_CORE, 0), (resource.RLIMIT_NOFILE, most_descriptors)]
    if limits and limits.cpu_time:
        rlimits.append((resource.RLIMIT_CPU, _backstop(limits.cpu_time)))
    umask = procfs.read("self/status").partition(b"\nUmask:")[2][:5]  # `os.umask` cannot read it unchanged.
    return {
        "descriptors": [0, 1, 2, *descriptors],
        "rlimits": rlimits,
        "umask": int(umask, 8) if umask else None,
    }


def _request(
    job: Job, launcher: Launcher, inherited: list[int], limits: Limits | None, openings: Collection[str]
) -> "Launch":
    scratch = launcher.scratch
    return {
        **inheritance(inherited, limits),
        "command": launcher.command,
        "launcher": launcher.kind,
        "generations": launcher.generations,
        "protects_devices": launcher.protects_devices,
        "timeout": (limits and limits.timeout) or NO_LIMIT,
        "scratch": scratch and (scratch.kind, scratch.path, scratch.size),
        "has_network": job.plan.network,
        "has_own_sockets": not job.plan.network and ("loopback" in openings or "unix_sockets" in openings),
    }


def _backstop(cpu_time: float) -> int:
    """The seconds after which the kernel kills any one process, should the supervisor have failed to."""
    import resource

    most = resource.getrlimit(resource.RLIMIT_CPU)[1]
    return min(math.ceil(cpu_time) + 1, 2**31 if most == resource.RLIM_INFINITY else most)


def _limit_cpu_time(pid: int, cpu_time: float) -> None:
    import resource

    with suppress(ProcessLookupError, PermissionError):
        resource.prlimit(pid, resource.RLIMIT_CPU, (_backstop(cpu_time),) * 2)
