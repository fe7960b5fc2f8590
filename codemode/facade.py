"""`CodeMode`: tools, a policy and a warm pool, behind one object."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import sandbox
from codemode.model_tool import ModelTool
from codemode.runner import Finished, Runner
from codemode.runtime import blocking
from codemode.runtime.concurrency.cores import cores
from codemode.runtime.concurrency.threads import on_new_thread
from codemode.runtime.languages import LANGUAGES
from codemode.runtime.limits import Limits
from codemode.runtime.request import Request
from codemode.runtime.result import Call, Isolation
from codemode.runtime.witnesses import Summons
from codemode.runtime.workers.guests import Guest, PythonGuest
from codemode.runtime.workers.pool import Pool
from codemode.runtime.workers.preloads import BARE, FULL, Modules
from codemode.session import Session
from codemode.tools.catalogue import Catalogue
from codemode.tools.gate import Gate
from codemode.tools.inventory import Inventory
from codemode.tools.tool import Tool, ToolLike

if TYPE_CHECKING:
    from codemode.tools.description import Mode
    from codemode.tools.mcp_servers import McpServers

_DEFAULT_LIMITS = Limits()


class CodeMode(Runner):
    """Runs scripts that call `tools`, each in a fresh sandboxed process. Safe to share."""

    def __init__(
        self,
        tools: Iterable[ToolLike] = (),
        *,
        policy: str | os.PathLike[str] | sandbox.Policy = "strict",
        packages: Iterable[str] = (),
        limits: Limits = _DEFAULT_LIMITS,
        backend: str = "auto",
        language: str = "python",
        interpreter: str | os.PathLike[str] | None = None,
        workers: int | None = None,
        approve: Callable[[Call], Any] | None = None,
        ask: Iterable[str | Tool] = (),
        deny: Iterable[str | Tool] = (),
        before: Callable[[Call], Any] | None = None,
        after: Callable[[Call, Any], Any] | None = None,
        mcp_servers: Mapping[str, Any] | None = None,
        audit_log: str | os.PathLike[str] | None = None,
    ) -> None:
        if language not in LANGUAGES:
            raise ValueError(f"language must be one of {', '.join(LANGUAGES)}, not {language!r}")
        if workers is not None and (type(workers) is not int or workers < 1):
            raise ValueError(f"workers must be a whole number from 1 up, not {workers!r}")
        if not isinstance(limits, Limits):
            raise TypeError(f"limits must be a Limits, not {type(limits).__name__}")
        self.policy = sandbox.Policy.load(policy)
        self.packages = (packages,) if isinstance(packages, str) else tuple(packages)
        self.limits = limits
        self.language = language
        self.workers = workers or max(32, 8 * cores())
        self.gate = Gate(deny=deny, ask=ask, approve=approve, before=before, after=after)
        self.witnesses: list[Summons] = []
        if audit_log is not None:
            from codemode.runtime.witnesses.audit import AuditLog

            self.witnesses.append(AuditLog(audit_log, self.policy))
        self._backend = backend
        self._interpreter = os.fspath(interpreter) if interpreter else None
        self._inventory = Inventory(tools, mcp_servers, self.gate)
        self._pool: Pool | None = None
        self._is_closed = False
        self._locks: dict[int, threading.Lock] = {}  # by pid: a fork may copy one that is held

    @property
    def catalogue(self) -> Catalogue:
        """The tools as they are now. With MCP servers, this connects to them first."""
        return self._inventory.catalogue()

    @property
    def isolation(self) -> Isolation:
        return (self._opened() or self._open(BARE)).isolation

    def session(self) -> Session:
        """Runs whose variables last from one to the next."""
        return Session(self)

    def tool(self, *, mode: "Mode" = "only") -> ModelTool:
        """What a model is given. It keeps nothing between calls. Use "on" if the model has the tools too."""
        return ModelTool(self, None, mode)

    def _opened(self) -> Pool | None:
        pool = self._pool
        return pool if pool and pool.pid == os.getpid() and not pool.is_closed else None

    def _open(self, tier: Modules | None = None) -> Pool:
        """Ready for scripts of this tier, or else of all."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._is_closed:
                raise RuntimeError("this CodeMode is closed; make a new one")
            if pool := self._opened():
                return pool
            backend = sandbox.select(self._backend, self.policy)
            pool = Pool(self._guest(), self.policy, backend, self.workers)
            stop = weakref.finalize(self, _stop, pool, self._inventory.servers)
            try:
                if tier is None:
                    pool.stock()
                self._try_out(pool, FULL if tier is None or self.packages else tier)
            except BaseException:
                stop()
                raise
            self._pool, self._stop = pool, stop
            return pool

    def _try_out(self, pool: Pool, tier: Modules) -> None:
        """One real run, so that a sandbox that cannot start is an error here and now."""
        request = Request("", b"{}", self.catalogue, self.gate, _DEFAULT_LIMITS, None, None, None, tier)
        if error := blocking.drive(request, pool).error:
            raise sandbox.SandboxUnavailable(f"an empty script failed in the sandbox: {error.message}")

    def _guest(self) -> Guest:
        if self.language == "javascript":
            from codemode.runtime.workers.node import NodeGuest

            return NodeGuest(self.policy, self._interpreter, self.packages, self._backend)
        return PythonGuest(self.policy, self._interpreter, self.packages)

    async def _open_async(self, tier: Modules | None = None) -> Pool:
        return await sandbox.resolved(on_new_thread(lambda: self._open(tier)))

    @property
    def _mode(self) -> "CodeMode":
        return self

    def close(self) -> Finished:
        """Kills every worker. Any task or thread may call it, and may await it or not."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            self._is_closed = True
        if self._pool:
            self._stop()
        self._inventory.close()
        return Finished()

    def __enter__(self) -> Self:
        self._open()
        return self

    async def __aenter__(self) -> Self:
        try:
            await self._open_async()
        except BaseException:
            on_new_thread(self.close)  # after a cancellation the opening goes on, and must be undone
            raise
        return self


def _stop(pool: Pool, servers: "McpServers | None") -> None:
    if pool.pid == os.getpid():
        pool.close()
        if servers:
            servers.close()
