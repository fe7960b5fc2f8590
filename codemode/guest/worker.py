"""Serves one run, or the runs of one session."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import builtins
import gc
import io
import sys
from _thread import _count as other_threads
from os import _exit
from resource import RUSAGE_SELF, getrusage
from sys import modules
from time import process_time

from . import failures, precheck
from .calls import Caller
from .ceiling import Ceiling
from .compiler import CO_COROUTINE, HELPERS, SETTLE, VALUE, Script
from .errors import ToolError
from .failures import Slip
from .helpers import Helpers, settle, show_figures
from .position import current_line
from .sketch import sketch
from .values import pack
from .wire import encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any, NoReturn

    from .bridge import Bridge
    from .reader import Message

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Worker:
    """The latest to be made owns the process's `__main__` and the built-ins that scripts are given."""

    def __init__(self, bridge: Bridge, settings: dict[str, Any]) -> None:
        self.bridge = bridge
        self.loop: Any = None
        self._caller = Caller(bridge)
        self._ceiling = Ceiling()
        self._may_write = settings["writable"]
        # A package might need one. A zygote without asyncio is given no script that imports a package.
        self._needs_loop = bool(settings["search_path"] or settings["locations"]) and "asyncio" in modules
        self._sources: dict[str, str] = {}
        self._filename = ""
        self._cpu_time_before = 0.0
        modules["__main__"] = type(sys)("__main__")
        self._namespace = vars(modules["__main__"])
        helpers = Helpers(bridge)
        vars(builtins).update(
            {name: getattr(helpers, name) for name in HELPERS if name != "ALL_TOOLS"} | {SETTLE: settle},
            tools=self._caller.tools,
            call_tool=self._caller.call_tool,
            ToolError=ToolError,
        )
        _signal.signal(_signal.SIGURG, self._report_position)

    def serve(self) -> NoReturn:
        while self.serve_one():
            pass
        _exit(0)

    def serve_one(self) -> bool:
        """Whether another run may follow."""
        bridge = self.bridge
        bridge.wait(bridge.runs.__len__)
        request = bridge.runs.pop()
        if "error" in request:  # a session has no room for this run's inputs
            error = request["error"] | {"limit": "memory"}
            bridge.send(encode({"type": "done", "id": request["id"], "error": error}) + b"\n")
            return True
        if request["address_space"] and not self._ceiling.height:
            self._ceiling.fix(request["address_space"], request["memory"])
        bridge.is_open, bridge.spinner.is_on = True, request["spin"]
        self._caller.begin(request["tools"])
        self._namespace |= request["inputs"]
        self._cpu_time_before = process_time()
        try:
            done = self._seal(self._execute(request), request)
        except BaseException as error:
            with self._ceiling:
                done = self._seal(self._fail(error), request)
        if bridge.fd < 0:  # a process that the script forked has run off its end
            return False
        bridge.send(done)
        return not request["last"]

    def _execute(self, request: Message) -> Message:
        outcome: Message = {}
        try:
            script = self._compile(request["script"], request["checked"])
            value = self._evaluate(script)
            outcome["threads"] = other_threads() + 1
            if other_threads() and request["last"] and "threading" in modules:
                modules["threading"]._shutdown()  # waits for them, as the interpreter does before it exits
            if value is not None:
                outcome["value"] = pack(value, True)
            elif script.assigned:
                outcome["assigned"] = pack(sketch(script.assigned, self._namespace), True)
        except SystemExit as stop:
            if stop.code not in (0, None):
                raise
        if self._caller.unsent or self._caller.scheduled:
            self._caller.finish()
        if "matplotlib.pyplot" in modules:
            show_figures()
        return outcome

    def _compile(self, source: str, is_checked: bool) -> Script:
        """`is_checked` says that the host saw nothing amiss in how the text uses `tools`."""
        filename = self._filename = f"<script {len(self._sources) + 1}>" if self._sources else "<script>"
        self._sources[filename] = source
        if "linecache" in modules:  # for `inspect`, `traceback` and warnings
            modules["linecache"].cache[filename] = len(source), None, source.splitlines(True), filename
        needs_check = not is_checked and "tools" not in self._namespace
        script = Script(source, filename, needs_tree=needs_check)
        self._caller.is_async[filename] = script.is_async
        if "asyncio" in source:
            self._needs_loop = True
            self._caller.on_loops()
        if "ALL_TOOLS" in source:
            vars(builtins)["ALL_TOOLS"] = self.bridge.ask("all_tools")
        if needs_check:
            precheck.check(script, self._caller)
        return script

    def _evaluate(self, script: Script) -> Any:
        if script.awaits:
            value = self._drive(_await_in_turn(script.parts, self._namespace))
        else:
            for code in script.parts:
                value = eval(code, self._namespace)
        value = self._namespace.pop(VALUE, value)
        if type(value).__name__ == "coroutine":
            value.close()
            message = f"{value.__name__}() never ran: put `await` before it"
            raise Slip("RuntimeError", message, script.filename, script.source.rstrip().count("\n") + 1)
        return value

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

    def _fail(self, error: BaseException) -> Message:
        failure = failures.describe(error, self._sources, self._filename)
        outcome = {"error": failure, "threads": other_threads() + 1}
        self._namespace.pop(VALUE, None)
        self._caller.abandon()
        return outcome

    def _seal(self, outcome: Message, request: Message) -> bytes:
        """The `done` message."""
        done = {
            "type": "done",
            "id": request["id"],
            "cpu_time": process_time() - self._cpu_time_before,
            "peak_memory": getrusage(RUSAGE_SELF).ru_maxrss * _RSS_UNIT,
            **outcome,
        }
        sealed = encode(done) + b"\n"
        self.bridge.close()
        self._flush_files(request["last"])
        return sealed

    def _flush_files(self, is_last: bool) -> None:
        """A worker is killed, not shut down, so nothing else would write out what is buffered."""
        if is_last and "atexit" in self._sources[self._filename]:
            __import__("atexit")._run_exitfuncs()
        files = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
        if self._may_write:
            if is_last:
                self._namespace.clear()  # closes archives, which a flush would leave without their index
            files += [found for found in gc.get_objects() if issubclass(type(found), io.IOBase)]
        for file in files:
            try:
                file.flush()  # type: ignore[union-attr]
            except Exception:  # closed or replaced by the script
                pass

    def _report_position(self, _number: int, frame: Any) -> None:
        """Tells the host, which is about to kill us, which line the script is on."""
        line = current_line(frame, self._filename)
        try:
            sys.stdout.flush()
        except Exception:
            pass
        if not self.bridge.sending.locked():
            self.bridge.send(encode({"type": "position", "line": line}) + b"\n")


async def _await_in_turn(parts: list[CodeType], namespace: dict[str, Any]) -> Any:
    """In one task, so that the parts share their context variables."""
    for code in parts:
        value = eval(code, namespace)
        if code.co_flags & CO_COROUTINE:
            value = await value
    return value
