"""One worker: a sandboxed process, the channel to it, and where it is in its life."""

import enum
import os
import signal
import threading
from collections.abc import Callable
from typing import Literal

import sandbox
from codemode.guest.spinning import Spinner
from codemode.runtime.files.folder import WorkingFolder
from codemode.runtime.limits import Limits
from codemode.runtime.workers.channel import READ_BYTES, Channel
from codemode.runtime.workers.protocol import Decoder, Message, ProtocolError

StopReason = sandbox.StopReason | Literal["tool_calls", "ledger", "protocol", "start", "closed"]
"""To the sandbox's limits the runtime adds those on calls, and three reasons that are no limit."""


class State(enum.Enum):
    STARTING = "it has been ordered, and has not yet greeted us"
    READY = "it waits for a script, as a spare or between a session's runs"
    RUNNING = "it has a script"
    EXITING = "its socket has ended, and the supervisor is to say why"
    CLOSED = "the host has let go of it"


class Worker:
    """It exists as soon as its channel does, so a run can take one whose process is still on its way.

    Only its owner uses it: the pool, a session or a run. Any thread may `stop` it.
    """

    folder: WorkingFolder | None = None

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.state = State.STARTING
        self.process: sandbox.Process | None = None
        self.spinner = Spinner()
        self.runs = 0
        self.last_id = 0
        self.offence = ""
        """What it sent that broke the protocol."""
        self._stop_reason: StopReason | None = None
        self._failure: BaseException | None = None
        self._decoder = Decoder()
        self._approvals = 0
        self._lock = threading.RLock()  # It keeps a stop from coming between a launch and our knowing of it.

    def launch(self, start: Callable[[], sandbox.Process]) -> None:
        with self._lock:
            try:
                if not self._stop_reason:
                    self.adopt(start())
            except BaseException as error:
                self._failure = error

    def adopt(self, process: sandbox.Process) -> None:
        self.process = process
        # The socket may never end by itself, since a fork of the host can hold its other end.
        process.exited.add_done_callback(self.channel.hang_up)

    def read_greeting(self) -> bool:
        """Call it once the socket is readable. The greeting comes before any script could forge it."""
        with self._lock:
            process = self.process
            try:
                if isinstance(process, sandbox.Fork):
                    is_ready = process.attach(self.channel.socket)
                else:
                    is_ready = os.read(self.channel.fd, READ_BYTES) == b'{"type":"ready"}\n'
            except ConnectionResetError:
                is_ready = False
            if is_ready and process and not self._stop_reason:
                process.mark_ready()
                self.state = State.READY
                return True
            if process and (self._stop_reason or isinstance(process, sandbox.Fork)):
                process.kill()  # A whole sandbox ends by itself, and its exit may then say why.
            self._await_exit()
            return False

    def open_folder(self, size: int) -> bool:
        """Takes hold of its scratch space of `size` bytes. False if it has died, or is about to."""
        assert self.process
        try:
            if not self.folder and (scratch := self.process.open_scratch()) is not None:
                self.folder = WorkingFolder(scratch, size)
        except (ProcessLookupError, FileNotFoundError, PermissionError):
            self.kill()
            return False
        return True

    def begin_run(self, limits: Limits, is_plain: bool = False) -> None:
        assert self.process
        self.runs += 1
        self.state, self._approvals = State.RUNNING, 0
        # The guest answers this signal with its line.
        self.process.begin_run(limits, 0 if is_plain else signal.SIGURG)

    def receive(self) -> list[Message]:
        """Call it once the socket is readable."""
        try:
            data = os.read(self.channel.fd, READ_BYTES)
        except ConnectionResetError:
            data, self.channel.is_broken = b"", True
        if not data:
            assert self.process
            self.process.expect_exit()
            self._await_exit()
        return self._decoder.feed(data)

    def claim_id(self, id: int) -> None:
        if id <= self.last_id:
            raise ProtocolError("a request whose id it had used before")
        self.last_id = id

    def pause_clock(self) -> None:
        """Keeps the wait for an approval, which may overlap others, out of the run's timeout."""
        assert self.process
        self._approvals += 1
        if self._approvals == 1:
            self.process.pause_clock()

    def resume_clock(self) -> None:
        assert self.process
        self._approvals -= 1
        if not self._approvals:
            self.process.resume_clock()

    def end_run(self) -> sandbox.Usage | None:
        """The run's usage, or None if the worker has passed a limit or died."""
        assert self.process
        if self._stop_reason or not (usage := self.process.end_run()):
            self.kill()
            return None
        self.state = State.READY
        return usage

    @property
    def stop_reason(self) -> StopReason | None:
        return self._stop_reason or (self.process.limit if self.process else None)

    def stop(self, reason: StopReason, offence: str = "") -> None:
        """The first reason stands."""
        with self._lock:
            if not self.stop_reason:
                self._stop_reason, self.offence = reason, offence
            self.kill()

    def kill(self) -> None:
        if self.process:
            self.process.kill()

    def _await_exit(self) -> None:
        self.state = State.EXITING
        self.channel.ignore(self.channel.fd)
        self.channel.open_doorbell()

    def has_exited(self) -> bool:
        return self.state is State.CLOSED or not self.process or self.process.exited.done()

    @property
    def exit(self) -> sandbox.Exit | None:
        return self.process.exited.result() if self.process and self.process.exited.done() else None

    def failure_to_start(self, stderr: str) -> BaseException:
        if self._failure:
            return self._failure
        said = stderr or (self.exit and self.exit.error)
        if self._stop_reason:
            said = "it took too long"
        elif isinstance(self.process, sandbox.Fork):
            said = said or self.process.server.last_words()
            said = said or "the fork server could not fork; check `ulimit -n`, `ulimit -u` and memory"
        return sandbox.SandboxUnavailable(f"a worker failed to start: {(said or 'it died').strip()[-2000:]}")

    def close(self) -> None:
        with self._lock:
            self.state, self._stop_reason = State.CLOSED, self.stop_reason or "closed"
            if self.process:
                self.process.abandon()
            if self.folder:
                self.folder.close()
            self.channel.close()
