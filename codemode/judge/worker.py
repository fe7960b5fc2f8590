"""One sandboxed process with one job, and the wait for its end."""

import os
import select
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Self

import sandbox

_CHUNK = 1 << 16
_TICK = 0.05
_START_SECONDS = 120
# The host keeps the timeout, since it leaves out the wait for a core. This is for a host that has stalled.
_BACKSTOP_FACTOR = 30
_PEAK_SLACK = 6 << 20  # This is for the pages of Python that a fork touches on its way to `exec`.


class Worker:
    """Leaving a `with` block kills it. Only `kill` may be called from another thread than its owner's."""

    process: sandbox.Process
    limits = sandbox.Limits()

    def __init__(self) -> None:
        self.stdout, self.stderr, self._said = bytearray(), bytearray(), bytearray()
        self.scratch: int | None = None
        self.usage = sandbox.Usage()
        self.exit: sandbox.Exit | None = None
        self.limit: sandbox.StopReason | None = None
        """The limit that it passed. It is known once `finish` has returned."""
        self.streams: dict[int, bytearray] = {}
        """Where each descriptor's data goes, until its end."""
        self.far_ends: list[int] = []
        self._pipes: list[int] = []
        self._most_memory: int | None = None
        self._socket, theirs = socket.socketpair()
        try:
            self._socket.setblocking(True)
            theirs.setblocking(True)
            self.far_ends.append(theirs.detach())
            self.streams[self._socket.fileno()] = self._said
            for buffer in (self.stdout, self.stderr):
                reading, writing = os.pipe()
                self._pipes.append(reading)
                self.far_ends.append(writing)
                self.streams[reading] = buffer
        except BaseException:
            self.close()
            raise

    def close_far_ends(self) -> None:
        while self.far_ends:
            os.close(self.far_ends.pop())

    def greet(self) -> bool:
        """Waits until the process is ready for its job. False if it never will be."""
        poll, deadline = select.poll(), time.monotonic() + _START_SECONDS
        poll.register(self._socket, select.POLLIN)
        while not poll.poll(1000 * _TICK):
            if self.process.exited.done() or time.monotonic() > deadline:
                return False
        try:
            if isinstance(self.process, sandbox.Fork):
                is_ready = self.process.attach(self._socket)
            else:
                is_ready = self._socket.recv(1) == b"\n"
        except ConnectionError:
            return False
        if is_ready:
            self.process.mark_ready()
        return is_ready

    def last_words(self) -> str:
        """Why it did not start."""
        self.process.kill()
        self._drain()
        said = self.stderr.decode(errors="replace")
        if isinstance(self.process, sandbox.Fork):
            said = said or self.process.server.last_words()
        return said.strip()[-2000:] or "it died; check `ulimit -n`, `ulimit -u` and memory"

    def begin(self, descriptors: Sequence[int], limits: sandbox.Limits, executes: bool) -> None:
        """Starts the clocks, and hands over the job, which is the first of `descriptors`.

        If the job `executes` another program, the kernel's peak for that starts at what Python held. So the
        memory limit is no lower than this, and does not count from it as it does for Python's own work.
        """
        self.limits = limits
        if executes and limits.memory:
            with closing(self.process.meter()) as meter:
                inherited = meter.sample().peak + 2 * os.fstat(descriptors[0]).st_size + _PEAK_SLACK
            self._most_memory = max(limits.memory, inherited)
            limits = replace(limits, memory=self._most_memory)
        backstop = limits.timeout and min(_BACKSTOP_FACTOR * (limits.timeout + 1), 2**61)
        self.process.begin_run(replace(limits, timeout=backstop))
        socket.send_fds(self._socket, [b"!"], descriptors if isinstance(self.process, sandbox.Fork) else ())

    def read(self, fd: int) -> None:
        try:
            data = os.read(fd, _CHUNK)
        except (ConnectionError, BlockingIOError):
            data = b""
        if not data:
            del self.streams[fd]
            return
        self.streams[fd] += data
        most = self.limits.output
        if most is not None and max(len(self.stdout) + len(self.stderr), len(self._said) - _CHUNK) > most:
            self.streams.clear()
            self.kill("output")

    def _drain(self) -> None:
        """Reads what it has written so far. One read empties a pipe."""
        poll = select.poll()
        for fd in self.streams:
            poll.register(fd, select.POLLIN)
        for _ in range(64):  # A thread that it left running could write for ever.
            if not (ready := [fd for fd, _ in poll.poll(0) if fd in self.streams]):
                return
            for fd in ready:
                if fd in self.streams:
                    self.read(fd)

    def report(self) -> tuple[str, bytes] | None:
        """The verdict and the body that it has sent, once they are whole."""
        header, newline, _ = self._said[:64].partition(b"\n")
        verdict, _, size = header.partition(b" ")
        if not (newline and size.isdigit()) or len(self._said) - len(header) <= int(size):
            return None
        return verdict.decode(errors="replace"), bytes(memoryview(self._said)[len(header) + 1 :][: int(size)])

    def kill(self, limit: sandbox.StopReason | None = None) -> None:
        self.limit = self.limit or limit
        self.process.kill(limit)

    def finish(self) -> None:
        """Takes the kernel's figures, whether it has ended or only waits."""
        process = self.process
        if not process.exited.done() and not self.limit and (usage := process.end_run()):
            self.usage = usage
        else:
            self.await_exit()
        self._drain()
        if self._most_memory and self.usage.peak_memory > self._most_memory:
            self.limit = self.limit or "memory"

    def await_exit(self) -> None:
        """For one that seems to be on its way out. A kill at once could hide the cause."""
        if not self.process.exited.done():
            self.process.expect_exit()
            with suppress(TimeoutError):
                self.process.exited.result(10 * _TICK)
            self.process.kill()
        self.exit = self.process.exited.result()
        self.usage, self.limit = self.exit.usage, self.exit.limit or self.limit

    def close(self) -> None:
        if hasattr(self, "process"):
            self.process.abandon()
        self._socket.close()
        self.close_far_ends()
        while self._pipes:
            os.close(self._pipes.pop())
        if self.scratch is not None:
            os.close(self.scratch)
            self.scratch = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def watch(solution: Worker, tests: Worker | None = None, *, check: Callable[[], None]) -> None:
    """Collects output until the tests, or else the solution, have reported or ended.

    `check` is called now and then, and may raise to stop the wait.
    """
    workers, main = [solution, tests] if tests else [solution], tests or solution
    owners = {fd: worker for worker in workers for fd in worker.streams}
    poll, clock = select.poll(), _Clock(solution, tests)
    for fd in owners:
        poll.register(fd, select.POLLIN)
    try:
        while not (main.report() or main.process.exited.done() or solution.limit):
            if not main.streams:
                main.process.expect_exit()
                with suppress(TimeoutError):
                    main.process.exited.result(_TICK)
            for fd, _ in poll.poll(1000 * _TICK if main.streams else 0):
                if fd in owners[fd].streams:
                    owners[fd].read(fd)
                if fd not in owners[fd].streams:
                    poll.unregister(fd)
            check()
            if solution.process.limit:
                break
            if clock.has_run_out():
                solution.kill("timeout")
    finally:
        clock.close()
    for worker in workers:  # The solution comes first, since it exits when the tests do.
        worker.finish()
    check()


class _Clock:
    """Counts the time that a solution computes or sleeps, and not its waits for a core or for the tests."""

    def __init__(self, solution: Worker, tests: Worker | None) -> None:
        self._workers = [solution, tests] if tests else [solution]
        self._timeout = solution.limits.timeout
        self._began = self._looked_at = time.monotonic()
        self._asleep = 0.0
        self._meters: list[sandbox.Meter] = []

    def has_run_out(self) -> bool:
        now = time.monotonic()
        if not self._timeout or now < self._looked_at + _TICK:
            return False
        if sys.platform != "linux":
            return now > self._began + self._timeout
        self._meters = self._meters or [worker.process.meter() for worker in self._workers]
        samples = [meter.sample() for meter in self._meters]
        if not any(_wants_a_core(pid) for meter in self._meters for pid in meter.pids):
            # A longer gap means that the host was held up, and the program may have waited for it to read.
            self._asleep += min(now - self._looked_at, 3 * _TICK)
        self._looked_at = now
        return min(now - self._began, self._asleep + samples[0].cpu_time) > self._timeout

    def close(self) -> None:
        for meter in self._meters:
            meter.close()


def _wants_a_core(pid: int) -> bool:
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/stat", "rb", buffering=0) as file:
                if file.read(256).rpartition(b") ")[2][:1] == b"R":
                    return True
    return False
