"""What a `CodeMode` and its sessions share: the settings, the pool, and the way from a script to a run."""

import errno
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, TypedDict

import sandbox
from codemode.runtime import drivers
from codemode.runtime.concurrency.threads import on_new_thread
from codemode.runtime.files.content import BadInput, Content, checked_files, require_scratch
from codemode.runtime.files.folder import WorkingFolder
from codemode.runtime.files.stdin import checked_stdin
from codemode.runtime.limits import MAX_SCRIPT_BYTES, Limits
from codemode.runtime.observers import ObserverFactory, Observers, Subject, tracing
from codemode.runtime.request import Request
from codemode.runtime.result import Call, Event, Failure, Isolation, Result
from codemode.runtime.result.ledger import BadLedger, Ledger, read
from codemode.runtime.script import apply_options, clean, is_too_long
from codemode.runtime.session_state import SessionState
from codemode.runtime.workers.guests import Guest, PythonGuest
from codemode.runtime.workers.pool import Pool
from codemode.runtime.workers.preloads import BARE, FULL, PLAIN, Modules, tier_for
from codemode.tools import encoding
from codemode.tools.gate import Gate
from codemode.tools.inventory import Inventory
from codemode.tools.tool import ToolLike

_CLOSED = "this CodeMode is closed; make a new one"


class RunOptions(TypedDict, total=False):
    inputs: Mapping[str, Any] | None
    """Each becomes a global."""
    tools: Iterable[ToolLike]
    """They are added for this run."""
    limits: Limits | None
    """Those that it names replace the usual ones for this run."""
    resume: Result | str | None
    """An earlier run, or its `ledger`. The calls that it made are answered from there."""
    checkpoint: Callable[[str], object] | None
    """It is given lines to store, before and after each call that can have an effect. Joined in order, they
    are a ledger. It may be async. If it raises, the run ends."""
    on_event: Callable[[Event], object] | None
    approve: Callable[[Call], Any] | None
    """It is asked as the CodeMode's own approver is. Where there are two, both must agree."""
    files: Mapping[str, Content] | None
    """They are put in the script's working folder. Each is bytes, text, or a `Path` to copy."""
    stdin: Content | BinaryIO | None
    """Standard input: bytes, text, a `Path`, or a file that is open for reading bytes."""
    plain: bool
    """Whether to run it as `python main.py` or `node main.js` would, with no tools and no value."""


@dataclass(eq=False, kw_only=True)
class Engine:
    policy: sandbox.Policy
    backend: str | sandbox.Backend
    language: str
    interpreter: str | None = None
    packages: tuple[str, ...] = ()
    limits: Limits = field(default_factory=Limits)
    workers: int = 32
    gate: Gate = field(default_factory=Gate)
    inventory: Inventory = field(default_factory=lambda: Inventory((), None, Gate()))
    observers: list[ObserverFactory] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._pool: Pool | None = None
        self._is_closed = False
        self._locks: dict[int, threading.Lock] = {}  # by pid: a fork may copy one that is held

    @property
    def isolation(self) -> Isolation:
        return (self._opened() or self.open(BARE)).isolation

    def run_sync(self, script: str, session: SessionState | None, options: RunOptions) -> Result:
        preloads = self._preloads_for(script, session, options)
        try:
            pool = self._opened() or self.open(preloads)
            if servers := self.inventory.awaited_by(script):
                servers.result()
            request = self._prepare(pool, script, preloads, session, **options)
            if not (self.observers or tracing.is_on()):
                return request if isinstance(request, Result) else drivers.run_blocking(request, pool)
            with self._observe(script, request, session, pool) as observers:
                if isinstance(request, Request):
                    request = drivers.run_blocking(request._replace(observers=observers.all), pool)
                return observers.set_result(request)
        except OSError as error:
            _name_the_limit(error)
            raise

    async def run(self, script: str, session: SessionState | None, options: RunOptions) -> Result:
        preloads = self._preloads_for(script, session, options)
        try:
            pool = self._opened() or await self.open_async(preloads)
            if servers := self.inventory.awaited_by(script):
                await sandbox.resolved(servers)
            request = self._prepare(pool, script, preloads, session, **options)
            if not (self.observers or tracing.is_on()):
                return request if isinstance(request, Result) else await drivers.run_awaited(request, pool)
            with self._observe(script, request, session, pool) as observers:
                if isinstance(request, Request):
                    request = await drivers.run_awaited(request._replace(observers=observers.all), pool)
                return observers.set_result(request)
        except OSError as error:
            _name_the_limit(error)
            raise

    def _prepare(
        self,
        pool: Pool,
        script: str,
        preloads: Modules,
        session: SessionState | None,
        /,
        inputs: Mapping[str, Any] | None = None,
        tools: Iterable[ToolLike] = (),
        limits: Limits | None = None,
        resume: Result | str | None = None,
        checkpoint: Callable[[str], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        approve: Callable[[Call], Any] | None = None,
        files: Mapping[str, Content] | None = None,
        stdin: Content | BinaryIO | None = None,
        plain: bool = False,
    ) -> Request | Result:
        """The request, or the result of a script that is refused unread."""
        if not (limits is None or isinstance(limits, Limits)):
            raise TypeError(f"limits must be a Limits, not {type(limits).__name__}")
        if not (checkpoint is None or callable(checkpoint)):
            raise TypeError(f"checkpoint must be a function, not {type(checkpoint).__name__}")
        earlier = None if resume is None else self._ledger_of(resume)
        usual = (session and session.limits) or self.limits
        limits = limits.over(usual) if limits else usual
        if session and limits.memory != usual.memory:  # What this run allocates outlasts it.
            session.limits = replace(usual, memory=limits.memory)
        gate = self.gate if approve is None else self.gate.with_approver(approve)
        encoded = encoding.encode_inputs(inputs, doubles_only=self.language != "python") if inputs else b"{}"
        catalogue = self.inventory.catalogue_with(tools) if tools else self.inventory.catalogue()

        if is_too_long(script):
            failure = Failure("LimitExceeded", "A script is at most 1 MiB. Pass large data in as inputs.")
            return _refusal(Result("limit", pool.isolation, error=failure, limit="script"), earlier)
        given = None if files is None else checked_files(files, self.policy)
        source = None if stdin is None else checked_stdin(stdin)
        if plain is not False:
            _check_plain(plain, session, inputs=inputs, tools=tools, resume=resume, checkpoint=checkpoint)
            return Request(
                script, encoded, catalogue, gate, limits, preloads, None, on_event,
                files=self._with_main(script, given or {}), stdin=source, plain=True,
            )  # fmt: skip
        script = clean(script)
        try:
            limits = apply_options(script, limits)
        except ValueError as error:
            return _refusal(
                Result("error", pool.isolation, error=Failure("ValueError", str(error), 1)), earlier
            )
        return Request(
            script, encoded, catalogue, gate, limits, preloads, earlier, on_event, session, (), given, source,
            False, checkpoint,
        )  # fmt: skip

    def _ledger_of(self, resume: object) -> Ledger:
        if not isinstance(resume, Result | str):
            raise TypeError(
                f"resume takes the Result of an earlier run or its ledger, not {type(resume).__name__}"
            )
        ledger = read(resume) if isinstance(resume, str) else resume.record
        if ledger.language not in ("", self.language):  # Each language has values of its own.
            raise BadLedger(
                f"this is the ledger of a {ledger.language:.20} script, and this CodeMode runs "
                f"{self.language}. Resume it in its own language. Nothing was run"
            )
        return ledger

    def _with_main(self, script: str, files: dict[str, bytes | str]) -> dict[str, bytes | str]:
        name = "main.py" if self.language == "python" else "main.js"
        if any(given.partition("/")[0] == name for given in files):
            raise BadInput(f"a plain program is itself {name}, so no other file can have that name")
        return {**files, name: script.encode(errors="surrogatepass")} if self.policy.scratch else files

    def _preloads_for(self, script: str, session: SessionState | None, options: RunOptions) -> Modules:
        if not isinstance(script, str):
            raise TypeError(f"a script is a str, not {type(script).__name__}; read or decode it first")
        if self.language != "python" and options.get("plain"):
            return PLAIN
        return FULL if session else tier_for(script[:MAX_SCRIPT_BYTES], bool(self.policy.scratch))

    def folder_of(self, session: SessionState) -> WorkingFolder:
        """The session's working folder. If it has no worker yet, this blocks while one starts."""
        require_scratch(self.policy)
        while not (folder := session.folder):
            request = Request(
                "", b"{}", self.inventory.catalogue(), self.gate, Limits(), FULL, session=session
            )
            drivers.run_blocking(request, self.open(FULL))
        return folder

    def _observe(
        self, script: str, request: Request | Result, session: SessionState | None, pool: Pool
    ) -> Observers:
        inputs, limits = (request.inputs, request.limits) if isinstance(request, Request) else (None, None)
        subject = Subject(script, self.language, self.policy, pool.isolation, session, inputs, limits)
        if isinstance(request, Request):
            subject.files, subject.stdin = request.files, request.stdin
        return Observers([tracing.Spans, *self.observers] if tracing.is_on() else self.observers, subject)

    def guest(self) -> Guest:
        if self.language == "javascript":
            from codemode.runtime.workers.node import NodeGuest

            return NodeGuest(self.policy, self.interpreter, self.packages, self.backend)
        return PythonGuest(self.policy, self.interpreter, self.packages)

    def _opened(self) -> Pool | None:
        pool = self._pool
        return pool if pool and pool.pid == os.getpid() and not pool.is_closed else None

    def open(self, preloads: Modules | None = None) -> Pool:
        """Starts the pool if need be, ready for scripts that want these preloads, or else for all."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._is_closed:
                raise RuntimeError(_CLOSED)
            if pool := self._opened():
                return pool
            _refuse_green_threads()
            backend = sandbox.select(self.backend, self.policy)
            pool = Pool(self.guest(), self.policy, backend, self.workers)
            stop = weakref.finalize(self, _stop, pool, self.inventory)
            try:
                if preloads is None:
                    pool.start_sources()
                self._try_out(pool, FULL if self.packages else BARE if preloads is None else preloads)
                if preloads is None:
                    pool.rest()
            except BaseException:
                stop.detach()
                pool.close()
                raise
            self._pool, self._stop = pool, stop
            return pool

    async def open_async(self, preloads: Modules | None = None) -> Pool:
        if pool := self._opened():
            return pool
        return await sandbox.resolved(on_new_thread(lambda: self.open(preloads)))

    def _try_out(self, pool: Pool, preloads: Modules) -> None:
        """One real run, so that a sandbox that cannot start is an error here and now."""
        request = Request("", b"{}", self.inventory.catalogue(), self.gate, Limits(), preloads)
        if preloads is PLAIN:
            request = request._replace(files=self._with_main("", {}), plain=True)
        if error := drivers.run_blocking(request, pool).error:
            raise sandbox.SandboxUnavailable(f"an empty script failed in the sandbox: {error.message}")

    def close(self) -> None:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            self._is_closed = True
        if self._pool:
            self._stop()
        self.inventory.close()


def _stop(pool: Pool, inventory: Inventory) -> None:
    if pool.pid == os.getpid():
        pool.close()
        inventory.close()


def _check_plain(plain: object, session: SessionState | None, **conveniences: object) -> None:
    if plain is not True:
        raise TypeError(f"plain must be True or False, not {plain!r:.100}")
    if session:
        raise BadInput("a plain program ends its process, so it cannot run in a session; run it by itself")
    for name in filter(conveniences.get, conveniences):
        raise BadInput(f"a plain program takes no `{name}`; give it `stdin` or `files`, or drop `plain`")


def _refusal(result: Result, earlier: Ledger | None) -> Result:
    if earlier:  # so that resuming this result still repeats nothing
        result.record = earlier
    return result


def _name_the_limit(error: OSError) -> None:
    if error.errno == errno.EMFILE:
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        error.strerror = (
            f"Too many open files: this program has used the {most:,} descriptors that `ulimit -n` allows, "
            "and each session or run holds five or more. Raise that limit, or close some sessions"
        )


def _refuse_green_threads() -> None:
    monkey, patcher = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if (monkey and monkey.is_anything_patched()) or (patcher and patcher.already_patched):
        raise RuntimeError(
            "codemode needs real threads and `select.poll`, which gevent or eventlet has replaced in this "
            "program. Run it in a process of its own, as `codemode serve` does, and call that"
        )
