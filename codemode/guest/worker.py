"""Serves one run, or the runs of one session."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import builtins
import gc
import sys
from _thread import _count as other_threads
from os import _exit, close, environ
from sys import modules

from . import ending, failures, precheck, streams
from .calls import Caller
from .compiler import HELPERS, VALUE, compile_script
from .errors import ToolError
from .failures import Slip
from .figures import show_figures
from .folder import WorkingFolder
from .helpers import Helpers
from .plain import run_plain
from .position import current_line
from .sketch import sketch
from .toplevel import TopLevel
from .values import pack, safe_repr, usual_form
from .wire import encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from .bridge import Bridge
    from .compiler import Script
    from .reader import Message

# With nothing writable, a buffered file can only be one that a script put in front of its own output.
_FILE_MAKERS = frozenset(("open", "fdopen", "TextIOWrapper", "BufferedWriter"))


class Worker:
    """The latest to be made owns the built-ins that scripts are given."""

    def __init__(self, bridge: Bridge, settings: dict[str, Any]) -> None:
        self.bridge = bridge
        self._caller = Caller(bridge)
        self.top_level = TopLevel(self._caller)
        self._may_write = self._has_files = settings["writable"]
        self._has_c_code = bool(settings["search_path"])
        self._lists_tools = self._has_stdin = False
        self._missing_names = settings["missing_names"]
        self._folder: WorkingFolder | None = None
        self._sources: dict[str, str] = {}
        self._filename = ""
        self._failure: Message | None = None
        self._exit_code: object = 0  # of a process that the script forked
        self._roots: list[Any] = []
        """The module `__main__`, and then any exception that ended the last run."""
        helpers = Helpers(bridge)
        vars(builtins).update(
            {name: getattr(helpers, name) for name in HELPERS if name != "ALL_TOOLS"},
            tools=self._caller.tools,
            call_tool=self._caller.call_tool,
            ToolError=ToolError,
        )
        _signal.signal(_signal.SIGURG, self._report_position)

    def serve(self) -> NoReturn:
        gc.freeze()  # from here on, the collector sees only what scripts make
        while True:
            self.serve_one()

    def serve_one(self) -> None:
        """After the last run, this waits to be killed."""
        bridge = self.bridge
        if not self._roots:
            modules["__main__"] = type(sys)("__main__")
            self._roots.append(modules["__main__"])
        bridge.wait(bridge.runs.__len__)
        request = bridge.runs.pop()
        is_last = request["last"]
        if "plain" in request or self._has_stdin:
            self._take_extras(request)
        bridge.is_open, bridge.spinner.is_on = True, request["spin"]
        self._caller.begin(request["tools"])
        self._failure = None
        try:
            outcome = self._run(request)
        except BaseException as error:
            outcome = self._fail(error, is_last)
        if self._has_files and not is_last:
            ending.flush_files()
        if is_last:
            self._shut_down()
        ending.flush_streams()
        if self._has_c_code:
            ending.flush_c_streams()
        if bridge.fd < 0:  # a process that the script forked has run off its end
            self._exit_forked()
        if self._caller.errors_seen:
            outcome += b',"errors_seen":%d' % self._caller.errors_seen
        notes = b',"notes":' + encode(self._caller.take_notes()) if self._caller.notes else b""
        done = b'{"type":"done","id":%d%b%b}\n' % (request["id"], outcome, notes)
        if is_last:
            bridge.send_last(done)
        bridge.close(done)

    def _take_extras(self, request: Message) -> None:
        """Sees to the folder and standard input. For a plain program, it never returns."""
        if "TMPDIR" in environ and not self._folder:
            self._folder = WorkingFolder(self._missing_names)
        if self._folder and request.get("folder"):
            self._folder.enter()
        if request.get("stdin"):
            streams.receive_stdin(self.bridge)
        elif self._has_stdin:
            streams.drop_stdin()
        self._has_stdin = request.get("stdin", False)
        if request.get("plain"):
            close(self.bridge.fd)  # The host now waits for our exit, and hears nothing that we could say.
            run_plain(request["script"], self._roots, self._folder, self._may_write)

    def _run(self, request: Message) -> bytes:
        """Runs the script and the work that it leaves. Gives the fields that its value adds to `done`."""
        namespace = vars(self._roots[0])
        namespace |= request.pop("inputs")
        script = self._compile(request, namespace)
        exit_functions = "atexit" in script.names and atexit._ncallbacks()
        has_exited = False
        try:
            if script.awaits:
                self.top_level.run(eval(script.code, namespace), script.names_asyncio())
            else:
                eval(script.code, namespace)
        except SystemExit as stop:
            if not (stop.code is None or (isinstance(stop.code, int) and stop.code == 0)):
                raise
            has_exited = True
        value = namespace.pop(VALUE, None)
        if type(value).__name__ == "coroutine":
            _refuse_unawaited(value, script)
        self._finish_work(request["last"])
        self._caller.finish()
        if exit_functions is not False and not request["last"] and atexit._ncallbacks() > exit_functions:
            self._caller.note(
                "A session never exits, so its atexit functions will not run. Call them yourself."
            )
        if "matplotlib.pyplot" in modules:
            show_figures()
            if not request["last"]:
                modules["matplotlib.pyplot"].close("all")  # as in a notebook, each run starts a new figure
        if value is not None:
            return b',"value":' + encode(pack(value, self._describe, lambda item: _form_of(item, script)))
        if not has_exited and (names := script.assigned()):
            return b',"assigned":' + encode(pack(sketch(names, namespace), safe_repr))
        return b""

    def _describe(self, part: Any) -> str:
        """A last line may give any object by chance, as a plot's does, and that is no reason to fail."""
        self._caller.note(
            f"The value shows a {type(part).__name__:.100} as its repr, since that is not data."
        )
        return safe_repr(part)

    def _compile(self, request: Message, namespace: dict[str, Any]) -> Script:
        filename = self._filename = f"<script {len(self._sources) + 1}>" if self._sources else "<script>"
        if source := request["script"]:  # The host starts a session with an empty one, to put files in it.
            self._sources[filename] = source
        if "linecache" in modules:  # for `inspect`, `traceback` and warnings
            modules["linecache"].cache[filename] = len(source), None, source.splitlines(True), filename
        script = compile_script(source, filename)
        self._caller.is_async[filename] = script.has_async or script.names_asyncio()
        self._has_files = self._has_files or not _FILE_MAKERS.isdisjoint(script.names)
        self._has_c_code = self._has_c_code or "ctypes" in script.names
        if self._lists_tools or "ALL_TOOLS" in script.names:
            self._lists_tools = True  # a function that names it may be called in a later run
            vars(builtins)["ALL_TOOLS"] = self.bridge.ask("all_tools")
        if "tools" in script.names and "tools" not in namespace:
            precheck.check(script, self._caller, request["parameters"])
        return script

    def _finish_work(self, is_last: bool) -> None:
        self._caller.is_ending = True
        if loop := self.top_level.loop:
            loop.finish(has_failed=self._failure is not None)
            if is_last:
                loop.close()
        if other_threads():
            ending.join_threads(is_last)

    def _fail(self, error: BaseException, is_last: bool) -> bytes:
        """Finishes the work that a failed script leaves. Gives the field that its error adds to `done`."""
        self._failure = failures.describe(error, self._sources, self._filename)
        vars(self._roots[0]).pop(VALUE, None)
        if is_last and not isinstance(error, SystemExit):
            self._roots.append(error)  # the interpreter keeps it, with its frames, until it finalizes
        if self.bridge.fd < 0:
            self._exit_code = error.code if isinstance(error, SystemExit) else self._failure["traceback"]
        withdrawn = self._caller.abandon()
        try:
            self._finish_work(is_last)
        except BaseException:  # the first error is the one to report
            pass
        self._caller.wait_briefly(withdrawn)
        return b',"error":' + encode(self._failure)

    def _shut_down(self) -> None:
        atexit._run_exitfuncs()
        # C code may write to a file as it frees an object, with no finalizer to show for it.
        if self._may_write or ending.has_finalizers():
            ending.flush_streams()
            ending.finalize(self._roots, self._may_write)
        if self._caller.scheduled and not self._failure:
            self._caller.wait_for_scheduled()

    def _exit_forked(self) -> NoReturn:
        code = self._exit_code
        if not isinstance(code, int):
            print(code, file=sys.stderr, flush=True)
        _exit(code & 255 if isinstance(code, int) else 1)

    def _report_position(self, _number: int, frame: Any) -> None:
        """Tells the host, which is about to kill us, which line the script is on."""
        line = current_line(frame, self._filename)
        try:
            if self._failure:  # the script failed, and then its threads held the run
                print(self._failure["traceback"], file=sys.stderr, flush=True)
            sys.stdout.flush()
        except Exception:
            pass
        if not self.bridge.sending.locked():
            self.bridge.send(encode({"type": "position", "line": line}) + b"\n")


def _form_of(item: Any, script: Script) -> Any:
    """`usual_form`, for a part of the script's value."""
    if type(item).__name__ == "coroutine":
        _refuse_unawaited(item, script)
    return usual_form(item)


def _refuse_unawaited(coroutine: Any, script: Script) -> None:
    if getattr(coroutine, "cr_frame", None) and not coroutine.cr_suspended:
        coroutine.close()
        message = f"{coroutine.__name__}() never ran: put `await` before it"
        raise Slip("RuntimeError", message, script.filename, script.statements[-1].lineno)
