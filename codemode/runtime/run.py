"""The run loop that every interface reaches. A driver calls `turn` until the end, and does the waiting."""

import os
import select
import time
from collections import deque

from codemode.runtime.calls.scheduler import MAX_BACKLOG, Scheduler
from codemode.runtime.lease import Lease
from codemode.runtime.limits import MIB
from codemode.runtime.record import Record
from codemode.runtime.request import Request
from codemode.runtime.result import Event
from codemode.runtime.workers.channel import READ_BYTES
from codemode.runtime.workers.pool import Pool
from codemode.runtime.workers.protocol import (
    Cancel,
    Done,
    Exit,
    Helper,
    Message,
    Position,
    ProtocolError,
    ToolCall,
    unpack,
)
from codemode.tools import encoding

_BATCH_SECONDS = 0.0004
_HOLD_MILLISECONDS = 1


class Run:
    is_over = False
    _flush_due = 0.0

    def __init__(self, request: Request, pool: Pool, has_loop: bool) -> None:
        self.events: deque[Event] | None = deque() if request.on_event else None
        self._request, self._pool, self._has_loop = request, pool, has_loop
        self._lease = Lease(request, pool)
        self._attach()

    def _attach(self) -> None:
        request, pool, worker = self._request, self._pool, self._lease.worker
        self.worker, self.channel = worker, worker.channel
        self._has_begun, self._id_before = False, worker.last_id
        try:
            if worker.is_ready and not worker.verdict and not worker.channel.is_closed:
                self._send_script()  # first, so that the worker wakes while we do the rest
            self.record = Record(request, pool, worker, self.events)
            self.scheduler = Scheduler(pool, worker, request.limits.concurrent_calls, self._has_loop)
        except BaseException:
            pool.release(worker)
            raise

    def start(self) -> None:
        """Does what can wait until the worker is busy."""
        if self.worker.is_ready and not self._has_begun:
            self._end_of_file()
        self._pool.tend(self._request.tier)

    def _send_script(self) -> None:
        request, worker, limits = self._request, self.worker, self._request.limits
        worker.begin(limits)
        self._has_begun = True
        header = {
            "type": "run",
            "id": worker.runs,
            "script": request.script,
            "tools": request.mentions,  # saves it asking
            "parameters": {
                path: None if tool.parameters.takes_others else list(tool.parameters.names)
                for path in request.mentions
                if (tool := request.catalogue.get(path)) and not request.catalogue.hides(tool)
            },
            "last": not request.seat,
            "spin": self._pool.had_free_core,  # looking afresh can wait until the script is on its way
            "memory": limits.memory,
            "address_space": worker.address_space and limits.memory and worker.address_space + limits.memory,
        }
        self.channel.send(encoding.encode(header)[:-1] + b',"inputs":', request.inputs, b"}\n")
        self.channel.flush()
        worker.spinner.is_on = self._pool.look_for_free_core()

    @property
    def has_work(self) -> bool:
        if self.worker.verdict:
            return False
        return self.scheduler.has_work or self._can_answer

    @property
    def _can_answer(self) -> bool:
        return bool(self.record.helpers.questions) and self.channel.backlog < MAX_BACKLOG

    def turn(self, linger: bool, block: bool = False) -> bool:
        """Does all that can be done now. False if there was nothing, and the driver should wait.

        To `linger` is to hold the thread for a moment first, which costs less than a wait on an event loop.
        """
        channel = self.channel
        had_work = self.has_work
        if channel.backlog and not had_work:
            channel.flush()
            had_work = self.has_work
        if had_work or not linger or channel.backlog:
            ready = channel.poll(0)
        elif self.worker.spinner.is_on:
            ready = self.worker.spinner.spin(channel.poll)
        else:
            ready = channel.poll(_HOLD_MILLISECONDS if self._pool.turnstile.inside == 1 else 0)
        if block and not ready and not had_work:
            ready = channel.poll()
        try:
            for fd, events in reversed(ready):  # output first: it was printed before the call that follows it
                if fd == channel.fd:
                    if events != select.POLLOUT:
                        self._read_messages()
                elif fd == channel.doorbell:
                    os.read(fd, READ_BYTES)
                else:
                    self._read_output(fd)
            if not self.is_over and self.has_work:
                self.scheduler.work()
                if self._can_answer:
                    self.record.helpers.answer_one()
            if channel.backlog and not self.is_over:
                self._flush()
        except ProtocolError as error:
            self.worker.kill(str(error))
        return had_work or bool(ready)

    def _flush(self) -> None:
        """Waking the worker costs as much as five quick calls, so replies wait a moment for the next ones."""
        now = time.monotonic()
        if now > self._flush_due or not self.scheduler.for_the_loop:
            self._flush_due = now + _BATCH_SECONDS
            self.channel.flush()

    def _read_output(self, fd: int) -> None:
        data = os.read(fd, READ_BYTES)
        if not data:
            self.channel.ignore(fd)
        elif not self.record.output.add("stdout" if fd == self.channel.stdout else "stderr", data):
            self.worker.kill("output")

    def _drain_output(self) -> None:
        """Reads what is in the pipes. A script's leftover threads could keep them full for ever."""
        for _ in range(MIB // READ_BYTES):
            pipes = [fd for fd, _ in self.channel.poll(0) if fd in (self.channel.stdout, self.channel.stderr)]
            for fd in pipes:
                self._read_output(fd)
            if not pipes:
                return

    def _read_messages(self) -> None:
        worker = self.worker
        if not worker.is_ready:
            return self._send_script() if worker.meet() and not worker.verdict else self._end_of_file()
        try:
            data = os.read(self.channel.fd, READ_BYTES)
        except ConnectionResetError:
            data, self.channel.is_broken = b"", True
        if not data:
            return self._end_of_file()
        for message in worker.decoder.feed(data):
            self._dispatch(message)
        return None

    def _dispatch(self, message: Message) -> None:
        """The table of what a worker may say, and when."""
        worker = self.worker
        if type(message) is Exit:
            self.record.exit_status = message.status
            worker.note_exit()
        elif worker.verdict:
            if type(message) is Position:
                self.record.line = message.line
                worker.kill(worker.verdict)
        elif self.record.done or self.record.exit_status is not None:
            raise ProtocolError("a message out of turn")
        elif type(message) is ToolCall or type(message) is Helper:
            if message.id <= worker.last_id:
                raise ProtocolError("a request whose id it had used before")
            worker.last_id = message.id
            if isinstance(message, Helper):
                self.record.helpers.queue(message)
            elif job := self.record.calls.admit(message):
                self.scheduler.add(job)
        elif type(message) is Cancel:
            self.scheduler.cancel(message.id)
        elif type(message) is Done and message.id == worker.runs:
            self._finish(message)
        elif type(message) is not Position:
            raise ProtocolError("a message out of turn")

    def _finish(self, done: Done) -> None:
        self.record.value = unpack(bytes(done.value)) if done.value else None
        self.record.assigned = unpack(bytes(done.assigned), dict) if done.assigned else None
        self._drain_output()
        if done.threads > (self._request.limits.processes or done.threads):  # too briefly for the watchdog
            self.worker.kill("processes")
        self.worker.rest()
        if not self.worker.verdict:
            self.record.done, self.is_over = done, True

    def _end_of_file(self) -> None:
        channel = self.channel
        if not channel.is_closed:
            self._drain_output()
        script_was_read = self._has_begun and (self.worker.last_id > self._id_before or not channel.is_broken)
        if not script_was_read and self._lease.renew(self.record.output.text("stderr")):
            self._attach()
        else:
            self.is_over = True

    def close(self) -> None:
        """Every way out comes here, before any await."""
        self.is_over = True
        self.scheduler.close()
        self.record.calls.close()
        self.record.verdict = self.worker.verdict
        self._lease.end(is_done=self.record.done is not None)
