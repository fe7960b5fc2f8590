"""Workers that each have a whole sandbox, started ahead on a thread."""

import os
import signal
import socket
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress

import sandbox
from codemode.runtime.concurrency.threads import Threads
from codemode.runtime.workers.channel import READ_BYTES, Channel
from codemode.runtime.workers.worker import Worker

Launch = Callable[[int, int, int], sandbox.Process]
"""Starts a worker, given its socket, stdout and stderr."""


class Starter:
    def __init__(self, launch: Launch, threads: Threads) -> None:
        self._launch, self._threads = launch, threads
        self._living: set[Future[None]] = set()

    def order(self, count: int, in_a_hurry: bool) -> Iterable[Worker]:
        return (self._start() for _ in range(count))

    def _start(self) -> Worker:
        worker = IsolatedWorker(Channel())
        self._living.add(worker.gone)
        worker.gone.add_done_callback(self._living.discard)
        self._threads.start(worker.launch, self._launch)
        return worker

    def close(self) -> None:
        wait(self._living.copy())


class IsolatedWorker(Worker):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self.gone: Future[None] = Future()
        self._process: sandbox.Process | None = None
        self._failure: BaseException | None = None

    def launch(self, launch: Launch) -> None:
        far_socket, stdout, stderr = self.channel.far_ends
        with self._lock:  # so that a kill cannot come between the launch and our knowing the process
            try:
                self._process = None if self.verdict else launch(far_socket, stdout, stderr)
            except BaseException as error:
                self._failure = error
            finally:
                os.close(stdout)
                os.close(stderr)
        if self._process:
            self._process.exited.add_done_callback(self._report_exit)
        else:
            os.close(far_socket)
            self.gone.set_result(None)

    def _report_exit(self, exited: Future[sandbox.Exit]) -> None:
        """We hold the far end as a zygote would, so that the socket ends only once the whole tree has."""
        with socket.socket(fileno=self.channel.far_ends[0]) as far_end, suppress(Exception):
            end = exited.result()
            status = -end.signal if end.signal else end.exit_code
            far_end.send(b'\n{"type":"exit","status":%d}\n' % status, socket.MSG_DONTWAIT)
        self.gone.set_result(None)

    def _greet(self) -> bytes:
        data = os.read(self.channel.fd, READ_BYTES)
        with self._lock:
            if self._process and not self._meter:
                self._meter = self._process.meter(has_started=True)
                _, self.resident, tasks = self._meter.sample()
                self.own_threads = max(0, tasks - 1)
        return data

    def hurry(self) -> None:
        if not self.is_ready:  # a rehearsal takes longer than it saves
            self.nudge()

    def why_unstarted(self) -> BaseException | str:
        return self._failure or ""

    def _new_meter(self) -> sandbox.Meter | None:
        return self._process.meter() if self._process else None

    def _scratch_is_full(self) -> bool:
        return self._process is not None and self._process.scratch_is_full()

    def _signal(self, number: int) -> None:
        if self._process and number == signal.SIGKILL:
            self._process.kill()
        elif self._process:
            self._process.send_signal(number)
