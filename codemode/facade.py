"""`CodeMode`: tools, a policy and a warm pool, behind one object."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import sandbox
from codemode.model_tool import ModelTool
from codemode.runner import Finished, Runner
from codemode.runtime.concurrency.cores import cores
from codemode.runtime.concurrency.threads import on_new_thread
from codemode.runtime.engine import Engine
from codemode.runtime.languages import LANGUAGES
from codemode.runtime.limits import Limits
from codemode.runtime.result import Call, Isolation
from codemode.session import Session
from codemode.tools.catalogue import Catalogue
from codemode.tools.gate import Gate
from codemode.tools.inventory import Inventory
from codemode.tools.tool import Tool, ToolLike

if TYPE_CHECKING:
    from codemode.tools.description import Mode

_DEFAULT_LIMITS = Limits()


class CodeMode(Runner):
    """Runs scripts that call your tools, each in a fresh sandboxed process. Threads and tasks can share one.

    `tools` are the functions and `Tool` objects that scripts may call, and `mcp_servers` adds those of MCP
    servers, in the form of a client's `mcpServers`. Tools run outside the sandbox.

    `policy` says what a script may read, write and reach: a profile's name, a TOML file or a `Policy`.
    `packages` names installed packages that scripts may import, which are loaded ahead of time. `limits`
    bound each run.

    `language` is "python" or "javascript", and `interpreter` is the path of the CPython or Node to use.
    `backend` names the kind of sandbox; "auto" takes the first that works. At most `workers` scripts run at
    once, and the rest wait in order.

    A call is refused if its tool matches a pattern in `deny`. If it matches one in `ask`, it goes ahead only
    when `approve(call)` returns True; with no `ask`, that is asked about all but your read-only tools.
    `before(call)` may return other arguments, and `after(call, result)` another result. `audit_log` is a file
    to which a record of each run and call is appended.
    """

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
        self.language, self.backend, self.interpreter = language, backend, interpreter
        self.workers = workers or max(32, 8 * cores())
        self.gate = Gate(deny=deny, ask=ask, approve=approve, before=before, after=after)
        engine = Engine(
            policy=self.policy,
            backend=backend,
            language=language,
            interpreter=os.fspath(interpreter) if interpreter else None,
            packages=self.packages,
            limits=limits,
            workers=self.workers,
            gate=self.gate,
            inventory=Inventory(tools, mcp_servers, self.gate),
        )
        super().__init__(engine, None)
        self.observers = engine.observers
        if audit_log is not None:
            from codemode.runtime.observers.audit import AuditLog

            self.observers.append(AuditLog(audit_log, self.policy))

    @property
    def catalogue(self) -> Catalogue:
        """The tools as they are now. With MCP servers, this connects to them first."""
        return self._engine.inventory.catalogue()

    @property
    def isolation(self) -> Isolation:
        """The backend that confines the scripts, and the kernel's mechanisms that it uses."""
        return self._engine.isolation

    def session(self, *, tools: Iterable[ToolLike] = ()) -> Session:
        """Runs whose variables last from one to the next. `tools` are added for these runs alone."""
        return Session(self._engine, tools)

    def tool(
        self, *, tools: Iterable[ToolLike] = (), mode: "Mode" = "only", budget: int | None = None
    ) -> ModelTool:
        """What a model is given. It keeps nothing between calls.

        `tools` are added to the CodeMode's own for it alone, such as those of one user.
        Use the `mode` "on" if the model has the tools too. `budget` is the description's size in tokens.
        """
        return ModelTool(self._engine, mode, budget=budget, tools=tools)

    def close(self) -> Finished:
        """Kills every worker. Any task or thread may call it, and may await it or not."""
        self._engine.close()
        return Finished()

    def __enter__(self) -> Self:
        self._engine.open()
        return self

    async def __aenter__(self) -> Self:
        try:
            await self._engine.open_async()
        except BaseException:
            on_new_thread(self.close)  # After a cancellation the opening goes on, and must be undone.
            raise
        return self
