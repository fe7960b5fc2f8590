"""MCP servers as tools. The connections live on a private trio thread, so any event loop can call them."""

import json
import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import trio

from codemode.tools.extras import require
from codemode.tools.mcp_config import Server, check_disabled_tools, parse_servers
from codemode.tools.mcp_results import value_of, value_schema
from codemode.tools.tool import OutcomeUnknown, Tool
from sandbox.futures import resolved

if TYPE_CHECKING:
    from mcp import types

    from codemode.tools.mcp_connection import Connection


class McpServers:
    def __init__(self, mapping: Mapping[str, Any]) -> None:
        self._servers = parse_servers(mapping)
        # By pid: a fork copies neither the thread nor a lock's holder, so it connects for itself.
        self._locks: dict[int, threading.Lock] = {}
        self._hubs: dict[int, _Hub] = {}
        if self._servers:
            require("mcp", extra="mcp")

    @property
    def tools(self) -> tuple[Tool, ...]:
        """Every server's tools, named `server.tool`. The same object until a list changes."""
        hub = self._hubs.get(os.getpid())
        return hub.tools if hub else ()

    def open(self) -> None:
        """Connects to all the servers, or to none: a ConnectionError names each that failed."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._servers and os.getpid() not in self._hubs:
                hub = _Hub(self._servers)
                try:
                    hub.ready.result()
                except BaseException:
                    hub.close()
                    raise
                self._hubs[os.getpid()] = hub

    def close(self) -> None:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if hub := self._hubs.pop(os.getpid(), None):
                hub.close()


class _Hub:
    def __init__(self, servers: dict[str, Server]) -> None:
        self.tools: tuple[Tool, ...] = ()
        self.ready: Future[None] = Future()
        self._tools_by_server: dict[str, list[Tool]] = {name: [] for name in servers}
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

    async def _main(self, servers: dict[str, Server]) -> None:
        self._token = trio.lowlevel.current_trio_token()
        async with trio.open_nursery() as self._nursery:
            self._running.set()
            try:
                await self._connect_all(servers)
            except Exception as error:
                self.ready.set_exception(error)
            else:
                self.ready.set_result(None)
                await trio.sleep_forever()

    async def _connect_all(self, servers: dict[str, Server]) -> None:
        from codemode.tools.mcp_connection import Connection

        failures = []

        async def connect(connection: Connection) -> None:
            try:
                await connection.connected()
            except ConnectionError as error:
                failures.append(str(error))

        connections = [
            Connection(name, server, self._nursery, self._publish) for name, server in servers.items()
        ]
        async with trio.open_nursery() as connecting:
            for connection in connections:
                connecting.start_soon(connect, connection)
        if failures:
            raise ConnectionError("\n".join(sorted(failures)))
        for connection in connections:
            check_disabled_tools(connection.name, servers[connection.name], connection.offered)

    def _publish(self, connection: "Connection") -> None:
        self._tools_by_server[connection.name] = [
            Tool(
                name=f"{connection.name}.{listed.name}",
                description=listed.description or listed.title or "",
                input_schema=listed.input_schema,
                handler=partial(self._call, connection, listed),
                output_schema=value_schema(listed.output_schema),
                read_only=_is_read_only(listed),
            )
            for listed in connection.listing
        ]
        self.tools = tuple(tool for tools in self._tools_by_server.values() for tool in tools)

    async def _call(self, connection: "Connection", listed: "types.Tool", arguments: dict[str, Any]) -> Any:
        """Runs on the caller's loop. Cancelling it cancels the request."""
        try:
            # The SDK would send NaN as null, and drop the connection over a lone surrogate.
            json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError) as error:
            raise TypeError(f"an MCP tool takes JSON data only: {error}") from None
        outcome: Future[types.CallToolResult] = Future()
        scope = trio.CancelScope()
        closed = ConnectionRefusedError(f"the connection to MCP server {connection.name!r} is closed")

        async def request() -> None:
            try:
                with scope:
                    outcome.set_result(await connection.call(listed.name, arguments))
            except Exception as error:
                outcome.set_exception(error)
            finally:
                if not outcome.done():
                    outcome.set_exception(OutcomeUnknown(*closed.args))

        def start() -> None:
            try:
                self._nursery.start_soon(request)
            except RuntimeError:
                outcome.set_exception(closed)

        try:
            self._token.run_sync_soon(start)
        except trio.RunFinishedError:
            raise closed from None
        try:
            result = await resolved(outcome)
        finally:
            if not outcome.done():
                with suppress(trio.RunFinishedError):
                    self._token.run_sync_soon(scope.cancel)
        return value_of(result, listed.output_schema, _is_read_only(listed))


def _is_read_only(listed: "types.Tool") -> bool:
    return bool(listed.annotations and listed.annotations.read_only_hint)
