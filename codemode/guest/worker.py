"""Serves one run, or the runs of one session."""

from __future__ import annotations

import _thread
import builtins
import gc
import io
import os
import resource
import sys
from time import process_time

from . import failures, precheck
from .bridge import ToolError
from .calls import Caller, Tools
from .compiler import HELPERS, SETTLE, VALUE, Script
from .failures import Slip
from .helpers import Helpers, settle, show_figures
from .position import current_line
from .sketch import sketch
from .values import pack
from .wire import encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from .bridge import Bridge, Message

MIB = 2**20
MEMORY_RESERVE = 16 * MIB  # kept back from the script, to report a MemoryError with
GRACE_SECONDS = 0.5  # for calls under way when the script fails, so that their outcome is known
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Worker:
    def __init__(self, bridge: Bridge, settings: dict[str, Any]) -> None:
        self.bridge = bridge
        self.loop: Any = None
        self._caller = Caller(bridge)
        self._may_write = settings["writable"]
        # A package might need one. A zygote without asyncio is given no script that imports a package.
        self._needs_loop = bool(settings["search_path"] or settings["locations"]) and "asyncio" in sys.modules
        self._main = type(sys)("__main__")
        self._sources: dict[str, str] = {}
        self._filename = ""
        self._address_space = 0
        helpers = Helpers(bridge)
        self._builtins = {
            "tools": Tools(self._caller),
            "call_tool": self._caller.call_tool,
            "ToolError": ToolError,
            SETTLE: settle,
            **{name: getattr(helpers, name) for name in HELPERS if name != "ALL_TOOLS"},
        }

    def serve(self) -> NoReturn:
        while self.serve_one():
            pass
        os._exit(0)

    def serve_one(self) -> bool:
        """Whether another run may follow."""
        bridge = self.bridge
        bridge.wait(bridge.runs.__len__)
        request = bridge.runs.pop()
        if "error" in request:  # a session has no room for this run's inputs
            error = request["error"] | {"limit": "memory"}
            bridge.send(encode({"type": "done", "id": request["id"], "error": error}) + b"\n")
            return True
        self._limit_memory(request.get("address_space"), request.get("memory"))
        done = self._run(request)
        if bridge.fd < 0:  # a process that the script forked has run off its end
            return False
        bridge.send(done)
        return not request["last"]

    def _limit_memory(self, address_space: int | None, memory: int | None) -> None:
        if address_space and memory and not self._address_space:
            self._address_space = address_space
            resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space + MEMORY_RESERVE))
            # Stacks count in full, though they are barely touched.
            _thread.stack_size(min(8, max(1, memory // (128 * MIB))) * MIB)

    def _run(self, request: Message) -> bytes:
        """Runs a script, and gives the `done` message."""
        caller, bridge = self._caller, self.bridge
        bridge.is_open, bridge.spinner.is_on = True, request["spin"]
        caller.known = set(request["tools"])
        caller.unsent.clear()
        vars(builtins).update(self._builtins)
        sys.modules["__main__"] = self._main
        vars(self._main).update(request["inputs"])

        self._cpu_time_before = process_time()
        done: Message = {"type": "done", "id": request["id"]}
        try:
            try:
                self._execute(request, done)
            except SystemExit as stop:
                if stop.code not in (0, None):
                    raise
            self._finish_calls()
            show_figures()
            return self._seal(done, request["last"])
        except BaseException as error:
            return self._fail(error, request)

    def _execute(self, request: Message, done: Message) -> None:
        script = self._compile(request["script"])
        namespace = vars(self._main)
        if script.prelude:
            exec(script.prelude, namespace)
        value = eval(script.code, namespace)
        if script.awaits:
            value = self._drive(value)
        value = namespace.pop(VALUE, value)
        done["threads"] = _thread._count() + 1
        if request["last"] and _thread._count() and "threading" in sys.modules:
            sys.modules["threading"]._shutdown()  # waits for them, as the interpreter does before it exits

        if type(value).__name__ == "coroutine":
            value.close()
            line = script.source.rstrip().count("\n") + 1
            raise Slip(
                "RuntimeError", f"{value.__name__}() never ran: put `await` before it", self._filename, line
            )
        if value is not None:
            done["value"] = pack(value, True)
        elif script.assigned:
            done["assigned"] = pack(sketch(script.assigned, namespace), True)

    def _compile(self, source: str) -> Script:
        filename = self._filename = f"<script {len(self._sources) + 1}>" if self._sources else "<script>"
        self._sources[filename] = source
        if "linecache" in sys.modules:  # for `inspect`, `traceback` and warnings
            sys.modules["linecache"].cache[filename] = len(source), None, source.splitlines(True), filename
        script = Script(source, filename)
        self._caller.is_async[filename] = script.is_async
        if "asyncio" in source:
            self._needs_loop = True
            self._caller.on_loops()
        if "ALL_TOOLS" in source:
            vars(builtins)["ALL_TOOLS"] = self.bridge.ask("all_tools")
        if "tools" in source and "tools" not in vars(self._main) and (uses := precheck.certain_uses(script)):
            problem = self.bridge.ask("check", uses)
            if not problem:
                self._caller.known.update([path for path, _, _ in uses])
            elif not precheck.rebinds_tools(script):
                raise Slip(problem["type"], problem["message"], filename, problem["line"])
        return script

    def _drive(self, coroutine: Any) -> Any:
        if not self._needs_loop:  # only tool calls can be awaited, and with no loop they block
            try:
                while True:
                    coroutine.send(None)
            except StopIteration as stop:
                return stop.value
        if not self.loop:
            self.loop = self._caller.on_loops().asyncio.new_event_loop()
        task = self.loop.create_task(coroutine)
        task._log_traceback = False
        return self.loop.run_until_complete(task)

    def _finish_calls(self) -> None:
        for call in self._caller.unsent:
            message = f"the call to {call.tool} was never awaited, so it was not made: put `await` before it"
            raise Slip("RuntimeError", message, call.filename, call.line)
        if scheduled := self._caller.scheduled:
            self.bridge.send()
            self.bridge.wait(lambda: scheduled.isdisjoint(self.bridge.waiting.copy()))

    def _fail(self, error: BaseException, request: Message) -> bytes:
        ceiling = self._address_space + MEMORY_RESERVE
        if self._address_space:
            resource.setrlimit(resource.RLIMIT_AS, (ceiling, ceiling))
        failure = failures.describe(error, self._sources, self._filename)
        done = {"type": "done", "id": request["id"], "error": failure, "threads": _thread._count() + 1}
        vars(self._main).pop(VALUE, None)
        if scheduled := self._caller.scheduled:
            for number in list(scheduled):
                self.bridge.cancel(number)
            self.bridge.wait(lambda: not scheduled, GRACE_SECONDS)
        sealed = self._seal(done, request["last"])
        if self._address_space:
            resource.setrlimit(resource.RLIMIT_AS, (self._address_space, ceiling))
        return sealed

    def _seal(self, done: Message, is_last: bool) -> bytes:
        done["cpu_time"] = process_time() - self._cpu_time_before
        done["peak_memory"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT
        sealed = encode(done) + b"\n"
        self.bridge.is_open = False
        # The host answers nothing more, so whoever still waits must be told.
        while self.bridge.waiting:
            number, on_reply = self.bridge.waiting.popitem()
            on_reply(
                {"id": number, "error": {"type": "RuntimeError", "message": "the run ended before this call"}}
            )
        self._flush_files(is_last)
        return sealed

    def _flush_files(self, is_last: bool) -> None:
        """A worker is killed, not shut down, so nothing else would write out what is buffered."""
        if is_last and "atexit" in self._sources[self._filename]:
            __import__("atexit")._run_exitfuncs()
        files = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
        if self._may_write:
            if is_last:
                vars(self._main).clear()  # closes archives, which a flush would leave without their index
            files += [found for found in gc.get_objects() if issubclass(type(found), io.IOBase)]
        for file in files:
            try:
                file.flush()  # type: ignore[union-attr]
            except Exception:  # closed or replaced by the script
                pass

    def report_position(self, _signal: int, frame: Any) -> None:
        """Tells the host, which is about to kill us, which line the script is on."""
        line = current_line(frame, self._filename)
        try:
            sys.stdout.flush()
        except Exception:
            pass
        if not self.bridge.sending.locked():
            self.bridge.send(encode({"type": "position", "line": line}) + b"\n")
