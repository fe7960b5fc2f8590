"""One run, from taking a worker to the `Result`. A driver calls `turn` until the run is over."""

import math
import os
import select
from collections import deque
from collections.abc import Iterator
from typing import Any

import sandbox
from codemode.runtime import endings
from codemode.runtime.calls.calls import Calls
from codemode.runtime.calls.helpers import Helpers
from codemode.runtime.calls.replies import Replies
from codemode.runtime.calls.scheduler import MAX_BACKLOG, Scheduler
from codemode.runtime.calls.waits import Waits
from codemode.runtime.capture import Capture
from codemode.runtime.concurrency.tasks import TaskRunner
from codemode.runtime.endings import leftovers
from codemode.runtime.limits import MIB
from codemode.runtime.rendering import is_cut
from codemode.runtime.request import Request
from codemode.runtime.result import Event, Result
from codemode.runtime.script import mentioned_tools
from codemode.runtime.transfer import Transfer
from codemode.runtime.workers.channel import READ_BYTES
from codemode.runtime.workers.pool import Pool
from codemode.runtime.workers.protocol import (
    Cancel,
    Done,
    Helper,
    Position,
    ProtocolError,
    Stdin,
    ToolCall,
    unpack,
    unpack_value,
)
from codemode.runtime.workers.worker import State, StopReason
from codemode.tools import encoding
from codemode.tools.pieces import LARGE

_HOLD_MILLISECONDS = 1
_MAX_STARTS = 16  # more than a dead fork server takes with it: its spares, and those ordered as it died


class Run:
    is_over = False
    patience: float | None = None
    """The most seconds that the driver may wait before the next turn."""

    _is_paused = False
    _parked_result: Result | None = None

    # What the run has learnt.
    _done: Done | None = None
    _value: Any = None
    _assigned: dict[str, Any] | None = None
    _usage: sandbox.Usage | None = None
    """Set if the worker finished within its limits, and is alive."""
    _line: int | None = None
    """Where the script was when its time ran out."""
    _starts = 0
    _stop_reason: StopReason | None = None
    _chore: Iterator[object] | None = None
    """Long work on a large message. Each turn does a step of it, so that other runs are served meanwhile."""

    # Most scripts make no call, so these are made for the first.
    _replies: Replies | None = None
    _helpers: Helpers | None = None
    _calls: Calls | None = None
    _scheduler: Scheduler | None = None
    _waits: Waits | None = None
    _transfer: Transfer | None = None

    def __init__(self, request: Request, pool: Pool, tasks: TaskRunner | None) -> None:
        """`tasks` is the caller's event loop, if it has one."""
        self.events: deque[Event] | None = deque() if request.on_event else None
        self._request, self._pool, self._tasks = request, pool, tasks
        self._output = Capture(request.limits.output, self.events)
        if pool.policy.scratch or request.plain or request.stdin is not None or pool.language != "python":
            self._transfer = Transfer(request)
        self._take_worker()

    @classmethod
    def open(cls, request: Request, pool: Pool, tasks: TaskRunner | None) -> "Run":
        """A new run, or the paused one of a session that `request` resumes."""
        session = request.session
        parked = session and session.run_to_resume(request.script, request.resume)
        if session and isinstance(parked, Run):
            session.lend_worker(pool)
            session.parked = None
            parked._go_on(request, tasks)
            return parked
        return cls(request, pool, tasks)

    def _go_on(self, request: Request, tasks: TaskRunner | None) -> None:
        assert self._scheduler
        assert self._calls
        self._request = request._replace(limits=self._request.limits, resume=self._request.resume)
        self.events = self._output.events = deque() if request.on_event else None
        self.is_over = self._is_paused = False
        self._parked_result = None
        self._scheduler.go_on(tasks)
        self._calls.serve(request, self.events)
        self._worker.resume_clock()

    def _take_worker(self) -> None:
        request = self._request
        worker = (
            request.session.lend_worker(self._pool) if request.session else self._pool.take(request.preloads)
        )
        self._worker, self._channel = worker, worker.channel
        self._runs_before, self._id_before = worker.runs, worker.last_id
        self._starts += 1

    def start(self) -> None:
        if self._worker.state is State.READY:
            if not self._worker.stop_reason:  # Otherwise it is dying, and its socket is about to end.
                self._begin()
        elif self._worker.state is not State.STARTING:
            self._see_to_exit()
        self._pool.top_up(self._request.preloads)  # while the worker is busy

    def _begin(self) -> None:
        scratch = self._pool.policy.scratch
        if not self._transfer:
            self._send_script()
        elif not scratch or self._worker.open_folder(scratch):
            self._start_chore(self._move_in(self._transfer))

    def _move_in(self, transfer: Transfer) -> Iterator[object]:
        yield from transfer.move_in(self._worker)
        self._send_script(transfer.header(self._worker, self._pool.policy))

    def _end(self) -> None:
        if self._transfer:
            self._start_chore(self._move_out(self._transfer))
        else:
            self.is_over = True

    def _move_out(self, transfer: Transfer) -> Iterator[object]:
        yield from transfer.move_out(self._worker)
        self.is_over = True

    def _send_script(self, extras: dict[str, bool] | None = None) -> None:
        request, worker, catalogue = self._request, self._worker, self._request.catalogue
        mentions = mentioned_tools(request.script, catalogue)
        worker.begin_run(request.limits, request.plain)
        header = {
            "type": "run",
            "id": worker.runs,
            "script": request.script,
            # These two only spare the worker from asking.
            "tools": mentions,
            "parameters": {
                path: None if tool.parameters.takes_others else list(tool.parameters.names)
                for path in mentions
                if (tool := catalogue.get(path)) and not catalogue.hides(tool)
            },
            "last": not request.session,
            "spin": self._pool.had_free_core,  # Looking afresh can wait until the script is on its way.
        }
        if extras:
            header |= extras
        self._channel.send(encoding.encode(header)[:-1] + b',"inputs":', request.inputs, b"}\n")
        self._channel.flush()
        if worker.process and not request.session:
            worker.process.mark_last_run()
        worker.spinner.is_on = self._pool.look_for_free_core()

    def turn(self, linger: bool, block: bool = False) -> bool:
        """Does all that can be done now. False if there was nothing, and the driver should wait.

        To `linger` is to hold the thread for a moment first, which costs less than a wait on an event loop.
        """
        channel, worker = self._channel, self._worker
        if self._chore:
            self._continue_chore()
            return True
        if channel.backlog:
            channel.flush()
        had_work = self._has_work()
        if had_work or not linger or channel.backlog:
            ready = channel.poll(0)
        elif worker.spinner.is_on:
            ready = worker.spinner.spin(channel.poll)
        else:
            ready = channel.poll(_HOLD_MILLISECONDS if self._pool.places.held == 1 else 0)
        if block and not ready and not had_work:
            ready = channel.poll(None if self.patience is None else math.ceil(self.patience * 1000))
        try:
            for fd, events in reversed(ready):  # Output comes first: it was printed before the call after it.
                if fd == channel.fd:
                    if events != select.POLLOUT:
                        self._read_messages()
                elif fd == channel.doorbell:
                    channel.answer_doorbell()
                else:
                    self._read_output(fd)
            if worker.state is State.EXITING and not self._chore:
                self._see_to_exit()
            elif worker.state is State.RUNNING and not (self._done or worker.stop_reason):
                self._work()
        except ProtocolError as error:
            worker.stop("protocol", str(error))
        if (scheduler := self._scheduler) and (scheduler.waiting or scheduler.approvals or self._waits):
            self._review_waits(scheduler)
            return had_work or bool(ready) or self.is_over or self._has_work()
        self.patience = None
        return had_work or bool(ready)

    def _review_waits(self, scheduler: Scheduler) -> None:
        assert self._calls
        worker = self._worker
        waits = self._waits = self._waits or Waits(self._calls, scheduler, worker, self._pool)
        is_served = worker.state is State.RUNNING and not (worker.stop_reason or self._chore)
        if waits.review(is_served, self._has_work):
            self._pause()
        self.patience = waits.patience
        if not (scheduler.waiting or scheduler.approvals):
            self._waits = None

    def _pause(self) -> None:
        self._drain_output()
        if self._request.session:
            self._worker.pause_clock()
            self.is_over = self._is_paused = not self._worker.stop_reason
        else:
            self._usage = self._worker.end_run()
            self.is_over = self._is_paused = bool(self._usage)  # Without one, its exit will say why.

    def fall_asleep(self) -> int:
        """A descriptor for an event loop to wait on, which is readable when there is work for `turn`."""
        if self._scheduler and self._scheduler.is_busy:
            self._channel.open_doorbell()
            self._scheduler.is_asleep = True
        return self._channel.waitable()

    def _start_chore(self, chore: Iterator[object]) -> None:
        self._chore = chore
        self._continue_chore()  # Most take one step.

    def _continue_chore(self) -> None:
        chore = self._chore
        assert chore
        try:
            next(chore)
        except StopIteration:
            if self._chore is chore:  # Its last step may have started another.
                self._chore = None
        except ProtocolError as error:
            self._chore = None
            self._worker.stop("protocol", str(error))

    def _has_work(self) -> bool:
        if not ((self._scheduler and self._scheduler.has_work) or (self._helpers and self._can_answer())):
            return False
        return self._worker.state is State.RUNNING and not self._worker.stop_reason

    def _can_answer(self) -> bool:
        return bool(self._helpers and self._helpers.questions) and self._channel.backlog < MAX_BACKLOG

    def _work(self) -> None:
        if self._scheduler:
            self._scheduler.work()
        if self._helpers and self._can_answer():
            self._chore = self._helpers.answer_one()
        if self._channel.backlog:
            self._channel.flush()

    def _read_output(self, fd: int) -> None:
        data = os.read(fd, READ_BYTES)
        if not data:
            self._channel.ignore(fd)
        elif not self._output.add("stdout" if fd == self._channel.stdout else "stderr", data):
            self._worker.stop("output")

    def _drain_output(self) -> None:
        """Reads what is in the pipes. A script's leftover threads could keep them full for ever."""
        channel = self._channel
        for _ in range(MIB // READ_BYTES):
            pipes = [fd for fd, _ in channel.poll(0) if fd == channel.stdout or fd == channel.stderr]
            for fd in pipes:
                self._read_output(fd)
            if not pipes:
                return

    def _read_messages(self) -> None:
        worker = self._worker
        if worker.state is State.STARTING:
            if worker.read_greeting():
                self._begin()
            return
        for message in worker.receive():
            if worker.stop_reason:  # All that it can still tell us is where it was.
                if type(message) is Position:
                    self._line = message.line
                    worker.kill()
            elif self._done or (self._request.plain and type(message) is not Stdin):
                raise ProtocolError("a message out of turn")
            else:
                _HANDLERS[type(message)](self, message)

    def _on_tool_call(self, message: ToolCall) -> None:
        self._worker.claim_id(message.id)
        if not (self._calls and self._scheduler):
            request = self._request
            most_at_once, has_hooks = request.limits.concurrent_calls, request.gate.has_hooks
            scheduler = Scheduler(self._pool, self._worker, self._tasks, most_at_once, has_hooks)
            self._calls = Calls(
                request, self._pool.language, self._open_replies(), self.events, scheduler.wake
            )
            self._scheduler = scheduler
        job = self._calls.admit(message)
        if isinstance(job, str):
            self._worker.stop(job)
        else:
            self._scheduler.add(job)

    def _on_helper(self, message: Helper) -> None:
        self._worker.claim_id(message.id)
        self._helpers = self._helpers or Helpers(self._request, self._pool.language, self._open_replies())
        self._helpers.queue(message)

    def _open_replies(self) -> Replies:
        self._replies = self._replies or Replies(self._channel, self._pool.language)
        return self._replies

    def _on_cancel(self, message: Cancel) -> None:
        if self._scheduler:
            self._scheduler.cancel(message.id)

    def _on_position(self, message: Position) -> None:
        """The script may have sent itself the signal that asks for this."""

    def _on_stdin(self, message: Stdin) -> None:
        if not self._transfer:
            raise ProtocolError("a message out of turn")
        self._transfer.hand_over_stdin(self._worker)

    def _on_done(self, done: Done) -> None:
        if done.id != self._worker.runs:
            raise ProtocolError("a message out of turn")
        self._assigned = unpack(done.assigned, dict) if done.assigned else None
        self._done = done
        # A script that has left a pending call behind must still not seem to have succeeded.
        self._is_paused = bool(
            self._calls and self._calls.pending and not (done.error or self._request.session)
        )
        self._drain_output()
        usage = self._worker.end_run()
        if self._pool.policy.processes and self._worker.process and not self._request.session:
            done.notes += leftovers.on_processes(self._worker.process.left_running())
        if len(done.value) > LARGE:
            self._chore = self._take_large_value(done, usage)
        else:
            self._value = unpack(done.value) if done.value else None
            self._usage = usage
            if usage:  # Without one, its exit will say why.
                self._end()

    def _take_large_value(self, done: Done, usage: sandbox.Usage | None) -> Iterator[object]:
        self._value = yield from unpack_value(done.value)
        self._usage = usage
        if usage:
            self._end()

    def _see_to_exit(self) -> None:
        """The worker's socket has ended. The run is over once the supervisor has said how the worker did."""
        worker, session = self._worker, self._request.session
        if not worker.has_exited():
            return
        if not self._channel.is_closed:
            self._drain_output()
        script_was_sent = worker.runs > self._runs_before
        may_have_begun = worker.stop_reason or worker.last_id > self._id_before or not self._channel.is_broken
        if script_was_sent and may_have_begun:
            self._end()
        elif session and self._runs_before:
            limit = worker.stop_reason
            is_limit = limit not in (None, "closed")
            raise session.lose(f"went past its {limit} limit between runs" if is_limit else "has died")
        elif worker.stop_reason not in (None, "start"):
            self.is_over = True
        elif worker.stop_reason or self._starts >= _MAX_STARTS or self._output.text("stderr"):
            raise worker.failure_to_start(self._output.text("stderr"))
        else:  # A spare died while it waited, with the script unread.
            worker.runs = 0
            self._give_back_worker()
            self._take_worker()
            self.start()

    def close(self) -> None:
        """Every way out comes here, before any await."""
        self.is_over = True
        if self._waits:
            self._waits.close()
            self._waits = None
        if self._calls:
            self._calls.close()
        if self._is_paused and (session := self._request.session) and not self._worker.stop_reason:
            if not self._parked_result:
                self._stop_reason = None
                self._parked_result = self.result()
                session.park(self)
                self._pool.park(self._worker)
            return
        self.discard()
        self._stop_reason = self._worker.stop_reason
        self._give_back_worker()

    def discard(self) -> None:
        """Lets go of all but the worker."""
        if self._scheduler:
            self._scheduler.close()
        if self._transfer:
            self._chore = None  # It may hold descriptors.
            self._transfer.close()

    def _give_back_worker(self) -> None:
        worker, session = self._worker, self._request.session
        if session and session.take_back(worker, worker.state is State.READY and self._leaves_it_usable()):
            self._pool.park(worker)
        else:
            self._pool.release(worker, has_finished=bool(self._usage))

    def _leaves_it_usable(self) -> bool:
        """A run that failed to move its files in never reached the worker."""
        worker = self._worker
        return not worker.stop_reason and (bool(self._usage) or 0 < worker.runs == self._runs_before)

    def result(self) -> Result:
        if self._parked_result:
            return self._parked_result
        request, worker, done, reason = self._request, self._worker, self._done, self._stop_reason
        ending: endings.Ending = "ok", None, None
        exit_code = None
        if self._is_paused and not reason:
            done, ending = None, ("paused", None, None)
        elif request.plain and not reason and worker.exit and not worker.exit.error:
            ending, exit_code = endings.exited(worker.exit), worker.exit.exit_code
        elif not done or reason not in (None, "closed"):
            done, ending = (
                None,
                endings.stopped(reason, worker.offence, worker.exit, request.limits, self._line),
            )
        elif done.error:
            files = worker.folder.names if worker.folder else ()
            ending = endings.raised(done.error, request, self._pool.language, self._pool.policy, files)
        status, error, limit = ending
        result = Result(
            status,
            self._pool.isolation,
            self._value if status == "ok" else None,
            "",
            "",
            error,
            limit,
            usage=self._usage or (worker.exit.usage if worker.exit else sandbox.Usage()),
            notes=done.notes if done else [],
            assigned=self._assigned or {},
            output_tokens=request.limits.output_tokens,
            in_session=request.session is not None,
            exit_code=exit_code,
            script=request.script,
            language=self._pool.language,
            errors_seen=done.errors_seen if done else 0,
        )
        self._output.report(result)
        if self._transfer:
            self._transfer.report(result)
        if worker.process and (refused := worker.process.take_refused_hosts()):
            result.refused_hosts = refused
            result.notes.append(
                f"The sandbox refused to reach {', '.join(refused[:10])}: not on its allow list."
            )
        if self._calls:
            self._calls.report(result)
        elif request.resume:
            result.unused_calls, result.run_id = request.resume.entries, request.resume.run
        if done and done.error:
            result.notes += endings.lessons_of(done.error, request, result.calls, self._pool.language)
        if self._replies:
            self._replies.report(result)
        if request.session:
            self._update_session(result)
        return result

    def _update_session(self, result: Result) -> None:
        session, done = self._request.session, self._done
        assert session
        result.keeps_files = bool(self._worker.folder and self._usage and not self._stop_reason)
        if session.lost and self._worker.folder and self._worker.folder.has_files:
            result.notes.append("The session's files are gone: later scripts will not find them.")
        if self._helpers and result.ok:
            session.store = self._helpers.store
        if result.calls:
            session.remember(self._request.script, result.calls)
        size = sum(map(len, self._output.data.values())) + (
            len(done.value) + len(done.assigned) if done else 0
        )
        if result.output_tokens and size > result.output_tokens // 2:
            if is_cut(result):
                session.last_cut = result
            vars(result).pop("text", None)  # so that notes can still be added


_HANDLERS: dict[type, Any] = {
    ToolCall: Run._on_tool_call,
    Helper: Run._on_helper,
    Cancel: Run._on_cancel,
    Position: Run._on_position,
    Stdin: Run._on_stdin,
    Done: Run._on_done,
}
"""What a worker may say while its script runs."""
