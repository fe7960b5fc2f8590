"""MCP servers as tools. The connections live on a private trio thread, so any event loop can call them."""

import json
import logging
import os
import re
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import trio

from codemode.tools import progress
from codemode.tools.catalogue import as_attributes
from codemode.tools.extras import require
from codemode.tools.mcp.config import Server, check_disabled_tools, parse_servers
from codemode.tools.mcp.listing import Listed
from codemode.tools.mcp.results import value_of, value_schema
from codemode.tools.tool import OutcomeUnknown, Tool
from sandbox.futures import resolved

if TYPE_CHECKING:
    from codemode.tools.mcp.connection import Connection

_log = logging.getLogger("codemode")

# All in seconds.
_GRACE = 1.0  # that opening waits for the other servers, after the latest to be ready
_GLANCE = 0.25  # in which a server that is still at work must show it
_MAX_WAIT = 10.0  # for a server that is not required: in opening, and before a script that names it
_FIRST_RETRY, _LAST_RETRY = 1.0, 300.0


@dataclass(frozen=True)
class Offer:
    """What the servers offer at one moment."""

    tools: Mapping[str, tuple[Tool, ...]] = field(default_factory=dict)
    """By server, for those that have come up. A tool is named `server.tool`."""
    down: Mapping[str, str] = field(default_factory=dict)
    """The other servers, each with a sentence on why."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The tools that cannot be offered, each with its fault."""
    instructions: Mapping[str, str] = field(default_factory=dict)
    unasked: frozenset[str] = frozenset()
    """The tools for resources that no entry has asked for."""


_NOTHING = Offer()


class _ServerTool(Tool):
    reports_progress = True

    def __init__(self, *, is_trusted: bool, **definition: Any) -> None:
        super().__init__(**definition)
        self._is_trusted = is_trusted

    @property
    def is_known_harmless(self) -> bool:
        """A server must not be able to excuse its own tools from approval."""
        return self.read_only and self._is_trusted


class McpServers:
    """The servers of `mapping`, which is a client's `mcpServers`. Nothing starts before `open`."""

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        self._servers = parse_servers(mapping)
        # By pid: a fork copies neither the thread nor a lock's holder, so it connects for itself.
        self._locks: dict[int, threading.Lock] = {}
        self._hubs: dict[int, _Hub] = {}
        if self._servers:
            require("mcp", extra="mcp")

    @property
    def offer(self) -> Offer:
        """The same object until something changes."""
        hub = self._hubs.get(os.getpid())
        return hub.offer if hub else _NOTHING

    def open(self) -> None:
        """Starts the servers side by side. A ConnectionError names each `required` one that failed."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._servers and os.getpid() not in self._hubs:
                hub = _Hub(self._servers)
                try:
                    hub.ready.result()
                except BaseException:
                    hub.close()
                    raise
                self._hubs[os.getpid()] = hub

    def awaited_by(self, script: str) -> Future[None] | None:
        """Tries now the servers that are down and that `script` seems to name. Gives the wait for them."""
        if not (down := self.offer.down):
            return None
        spellings = {name: f"{re.escape(name)}|{re.escape(as_attributes(name))}" for name in down}
        named = [name for name in down if re.search(rf"(tools\.|[\"'`])({spellings[name]})[.\"'`)]", script)]
        return self._hubs[os.getpid()].hurry(named) if named else None

    def close(self) -> None:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if hub := self._hubs.pop(os.getpid(), None):
                hub.close()


class _Member:
    """A server, until it first comes up. From then on its calls reconnect it as they need."""

    def __init__(self, connection: "Connection", server: Server) -> None:
        self.connection, self.server = connection, server
        self.why_down: str | None = f"MCP server {connection.name!r} is still starting"
        self.error: Exception | None = None
        self.tried = trio.Event()
        """Set once the attempt that is under way, or else the next, is over."""
        self.wanted = trio.Event()
        self.is_trying = True

    async def try_now(self) -> None:
        if self.is_trying:  # This attempt may have begun before the fault was mended.
            await self.tried.wait()
        if isinstance(self.error, ConnectionError):
            self.wanted.set()
            await self.tried.wait()

    @property
    def is_starting(self) -> bool:
        return self.why_down is not None and self.error is None


class _Hub:
    def __init__(self, servers: dict[str, Server]) -> None:
        self.offer = _NOTHING
        self.ready: Future[None] = Future()
        self._members: dict[str, _Member] = {}
        self._tools: dict[str, tuple[Tool, ...]] = {}
        self._latest_up: float | None = None
        self._news = trio.Event()
        self._running = threading.Event()
        self._thread = threading.Thread(
            target=trio.run, args=(self._main, servers), name="codemode-mcp", daemon=True
        )
        self._thread.start()
        self._running.wait()

    def close(self) -> None:
        try:
            self._token.run_sync_soon(self._nursery.cancel_scope.cancel)
        except trio.RunFinishedError:
            pass
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def hurry(self, names: list[str]) -> Future[None]:
        async def wait() -> None:
            with trio.move_on_after(_MAX_WAIT):
                async with trio.open_nursery() as nursery:
                    for name in names:
                        nursery.start_soon(self._members[name].try_now)

        closed = RuntimeError("this CodeMode is closed; make a new one")
        return self._submit(wait, trio.CancelScope(), closed, closed)

    async def _main(self, servers: dict[str, Server]) -> None:
        self._token = trio.lowlevel.current_trio_token()
        async with trio.open_nursery() as self._nursery:
            self._running.set()
            try:
                await self._open(servers)
            except Exception as error:
                self.ready.set_exception(error)
            else:
                self.ready.set_result(None)
                await trio.sleep_forever()

    async def _open(self, servers: dict[str, Server]) -> None:
        from codemode.tools.mcp.connection import Connection

        for name, server in servers.items():
            self._members[name] = _Member(Connection(name, server, self._nursery, self._on_listing), server)
            self._nursery.start_soon(self._bring_up, self._members[name])
        self._publish()
        members, deadline = self._members.values(), trio.current_time() + _MAX_WAIT
        while any(member.server.required and member.is_starting for member in members):
            await self._news.wait()
        if failed := [member.why_down for member in members if member.server.required and member.why_down]:
            raise ConnectionError("\n".join(sorted(failed)))
        with trio.move_on_at(deadline):
            await self._wait_for_the_rest()
        for member in members:
            if isinstance(member.error, ValueError):
                raise member.error
            if member.is_starting:
                _log.warning("%s; its tools will be added when it is ready", member.why_down)

    async def _wait_for_the_rest(self) -> None:
        """Once some server is up, the others are waited for only while they show signs of work."""
        while starting := [member.connection for member in self._members.values() if member.is_starting]:
            news = self._news
            with trio.move_on_at(float("inf") if self._latest_up is None else self._latest_up + _GRACE):
                await news.wait()
            if not news.is_set():
                before = [connection.work_done() for connection in starting]
                with trio.move_on_after(_GLANCE):
                    await news.wait()
                if not news.is_set() and before == [connection.work_done() for connection in starting]:
                    return

    async def _bring_up(self, member: _Member) -> None:
        connection, delay = member.connection, _FIRST_RETRY
        while True:
            try:
                await connection.connected()
                check_disabled_tools(connection.name, member.server, connection.offered)
            except (ConnectionError, ValueError) as error:
                # Opening raises these two kinds, so they need no line in the log.
                is_raised = not self.ready.done() and (
                    member.server.required or isinstance(error, ValueError)
                )
                if str(error) != member.why_down and not is_raised:
                    _log.warning("%s", error)
                member.why_down, member.error = str(error), error
            else:
                member.why_down, member.error, self._latest_up = None, None, trio.current_time()
            self._publish()
            member.tried.set()
            if not isinstance(member.error, ConnectionError):
                return
            member.tried, member.wanted = trio.Event(), trio.Event()
            member.is_trying = False
            with trio.move_on_after(delay):
                await member.wanted.wait()
            member.is_trying = True
            delay = min(delay * 2, _LAST_RETRY)

    def _on_listing(self, connection: "Connection") -> None:
        self._tools[connection.name] = tuple(
            _ServerTool(
                name=f"{connection.name}.{listed.name}",
                description=listed.description,
                input_schema=listed.input_schema,
                handler=partial(self._call, connection, listed),
                output_schema=value_schema(listed.output_schema),
                read_only=listed.read_only,
                is_trusted=self._members[connection.name].server.trust_read_only_hint,
            )
            for listed in connection.listing
            if not listed.fault
        )
        self._publish()

    def _publish(self) -> None:
        up = {name: member.connection for name, member in self._members.items() if not member.why_down}
        offer = Offer(
            {name: self._tools.get(name, ()) for name in up},
            {name: member.why_down for name, member in self._members.items() if member.why_down},
            {f"{name}.{one.name}": one.fault for name in up for one in up[name].listing if one.fault},
            {name: connection.instructions for name, connection in up.items() if connection.instructions},
            frozenset(
                f"{name}.{one.name}" for name in up for one in up[name].listing if up[name].is_unasked(one)
            ),
        )
        if offer != self.offer:
            self.offer = offer
        self._news.set()
        self._news = trio.Event()

    async def _call(self, connection: "Connection", listed: Listed, arguments: dict[str, Any]) -> Any:
        """Runs on the caller's loop. Cancelling it cancels the request."""
        from mcp.types import CallToolResult

        try:
            # The SDK would send NaN as null, and drop the connection over a lone surrogate.
            json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError) as error:
            raise TypeError(f"an MCP tool takes JSON data only: {error}") from None
        scope, closed = trio.CancelScope(), f"the connection to MCP server {connection.name!r} is closed"
        call = partial(connection.call, listed, arguments, progress.reporter.get())
        outcome = self._submit(call, scope, ConnectionRefusedError(closed), OutcomeUnknown(closed))
        try:
            result = await resolved(outcome)
        finally:
            if not outcome.done():
                with suppress(trio.RunFinishedError):
                    self._token.run_sync_soon(scope.cancel)
        if isinstance(result, CallToolResult):
            return value_of(result, listed.output_schema, listed.read_only)
        return result

    def _submit(
        self,
        work: Callable[[], Awaitable[Any]],
        scope: trio.CancelScope,
        if_unstarted: Exception,
        if_cut: Exception,
    ) -> Future[Any]:
        """Runs `work` on the hub's thread, from any other."""
        outcome: Future[Any] = Future()

        async def run() -> None:
            try:
                with scope:
                    outcome.set_result(await work())
            except Exception as error:
                outcome.set_exception(error)
            finally:
                if not outcome.done():
                    outcome.set_exception(if_cut)

        def start() -> None:
            try:
                self._nursery.start_soon(run)
            except RuntimeError:
                outcome.set_exception(if_unstarted)

        try:
            self._token.run_sync_soon(start)
        except trio.RunFinishedError:
            outcome.set_exception(if_unstarted)
        return outcome
