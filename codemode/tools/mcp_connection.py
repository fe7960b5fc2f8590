"""One lasting connection to one MCP server. Everything here runs on a single trio thread."""

import logging
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import httpx2
import trio
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from codemode.tools.mcp_config import Server
from codemode.tools.mcp_outcomes import failure, status_line

logger = logging.getLogger(__name__)

_RELISTEN_DELAY = 2.0
_MAX_PAGES = 10_000
_MAX_EVENT = 256 * 2**20  # as much as a script may be sent; the SDK would stop at 1 MiB


@dataclass
class _Link:
    """One life of the connection: a server that dies gets a new one."""

    client: Client | None = None
    ended: trio.Event = field(default_factory=trio.Event)


@dataclass
class _Request:
    """One attempt at a call."""

    statuses: list[int] = field(default_factory=list)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


# The SDK hides HTTP statuses, but it sends each request in its caller's context, where our hook finds this.
_request: ContextVar[_Request | None] = ContextVar("request", default=None)


class Connection:
    def __init__(
        self, name: str, server: Server, nursery: trio.Nursery, on_change: Callable[["Connection"], None]
    ) -> None:
        self.name = name
        self.listing: list[types.Tool] = []
        self.offered: list[str] = []  # the names of all its tools, the disabled among them
        self._server = server
        self._last_status = 0
        self._nursery = nursery
        self._on_change = on_change
        self._link = _Link()
        self._connecting = trio.Lock()
        self._listing = trio.Lock()
        self._mode = "auto"

    async def connected(self) -> _Link:
        """The live link, made now if there is none. Raises a ConnectionError that names the server."""
        if self._link.client is None or self._link.ended.is_set():
            async with self._connecting:
                if self._link.client is None or self._link.ended.is_set():
                    self._link = await self._connect()
        return self._link

    async def call(self, tool: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Raises OutcomeUnknown for any failure but a definite refusal."""
        result = await self._send(tool, arguments, may_resend=True)
        if self._listing.locked():  # the call changed the list, and the next script should see that
            async with self._listing:
                pass
        return result

    async def _send(self, tool: str, arguments: dict[str, Any], may_resend: bool) -> types.CallToolResult:
        link = await self.connected()
        assert link.client is not None
        token = _request.set(request := _Request())
        try:
            with request.scope:
                return await link.client.call_tool(tool, arguments)
            link.ended.set()
            raise RuntimeError("the server did not take the request")
        except Exception as error:
            if is_lost := isinstance(error, SessionNotFoundError):
                link.ended.set()
            if not (is_lost and may_resend):
                raise failure(self.name, error, request.statuses) from None
        finally:
            _request.reset(token)
        # The server was restarted and turned the request away unread, so it is safe to send again.
        return await self._send(tool, arguments, may_resend=False)

    async def _on_response(self, response: httpx2.Response) -> None:
        self._last_status = response.status_code
        request = _request.get()
        if request and response.request.method == "POST" and not response.has_redirect_location:
            request.statuses.append(response.status_code)
            # On the older transport the SDK now stops sending, and would leave the call waiting for ever.
            if response.is_error and self._server.type == "sse":
                request.scope.cancel()

    async def _connect(self) -> _Link:
        link, self._last_status = _Link(), 0
        try:
            with trio.fail_after(self._server.startup_timeout):
                try:
                    await self._nursery.start(self._hold, link, self._mode)
                except Exception as error:
                    # Some older servers exit when asked for a method that they do not know.
                    if self._mode == "legacy" or not isinstance(_cause(error), ConnectionClosedError):
                        raise
                    link = _Link()
                    await self._nursery.start(self._hold, link, "legacy")
                    self._mode = "legacy"
        except Exception as error:
            raise ConnectionRefusedError(f"MCP server {self.name!r} {self._explain(_cause(error))}") from None
        return link

    def _explain(self, error: BaseException) -> str:
        command = self._server.command
        if isinstance(error, trio.TooSlowError):
            return f"did not answer within {self._server.startup_timeout:g} s; raise its `startupTimeout`"
        if command and isinstance(error, OSError):
            return f"could not be started: {error}. Check its `command` and `cwd`"
        if command and isinstance(error, ConnectionClosedError):
            return f"exited as it started. See what {command!r} wrote to standard error"
        if self._last_status >= 400:
            return f"answered {status_line(self._last_status)}. Check its `url` and `headers`"
        reason = error.__cause__ or error
        return f"could not be reached: {reason or type(reason).__name__}"

    async def _hold(self, link: _Link, mode: str, task_status: trio.TaskStatus[None]) -> None:
        client: Client = Client(
            self._transport(link.ended),
            mode=mode,
            cache=None,
            # A result that strays from its schema is of more use than an error after the tool has acted.
            validate_tool_results=False,
            message_handler=lambda message: self._on_message(client, message),
        )
        try:
            async with client, trio.open_nursery() as nursery:
                offered = client.server_capabilities.tools
                if offered and offered.list_changed and client.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    await nursery.start(self._listen, client)
                await self._list(client)
                link.client = client
                task_status.started()
                await link.ended.wait()
                nursery.cancel_scope.cancel()
        except Exception as error:
            if link.client is None:
                raise
            logger.warning("lost the connection to MCP server %r: %s", self.name, _cause(error))
        finally:
            link.ended.set()

    @asynccontextmanager
    async def _transport(self, ended: trio.Event) -> AsyncIterator[Any]:
        server = self._server
        http_client = partial(httpx2.AsyncClient, event_hooks={"response": [self._on_response]})
        async with AsyncExitStack() as stack:
            if server.command:
                fields = {key: getattr(server, key) for key in ("command", "args", "env", "cwd")}
                # Not `sys.stderr`, which in a notebook is no file.
                transport = stdio_client(StdioServerParameters(**fields), sys.__stderr__ or sys.stderr)
            elif server.type == "sse":
                transport = sse_client(
                    server.url,
                    server.headers,
                    httpx_client_factory=http_client,
                    max_sse_event_size=_MAX_EVENT,
                )
            else:
                # A run's own timeout bounds its calls.
                http = http_client(headers=server.headers, timeout=httpx2.Timeout(30, read=None))
                await stack.enter_async_context(http)
                transport = streamable_http_client(
                    server.url,
                    http_client=http,
                    keep_open_on_network_error=True,
                    max_sse_event_size=_MAX_EVENT,
                )
            incoming, outgoing = await stack.enter_async_context(transport)
            yield _Watched(incoming, ended), outgoing

    async def _list(self, client: Client) -> None:
        async with self._listing:
            tools: dict[str, types.Tool] = {}
            cursor = None
            for _ in range(_MAX_PAGES):
                try:
                    page = await client.list_tools(cursor=cursor)
                except MCPError as error:
                    if error.code == types.METHOD_NOT_FOUND and client.server_capabilities.tools is None:
                        break  # it has only prompts or resources
                    raise
                tools.update((tool.name, tool) for tool in page.tools)
                if not (cursor := page.next_cursor):
                    break
            else:
                raise RuntimeError(f"its list of tools has more than {_MAX_PAGES:,} pages")
            self.offered = list(tools)
            listing = [tool for tool in tools.values() if tool.name not in self._server.disabled_tools]
            if listing != self.listing:
                self.listing = listing
                self._on_change(self)

    async def _on_message(self, client: Client, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            try:
                await self._list(client)
            except Exception as error:
                logger.warning("could not list the tools of MCP server %r again: %s", self.name, error)

    async def _listen(self, client: Client, task_status: trio.TaskStatus[None]) -> None:
        """From 2026-07-28 on, changes reach `_on_message` only while a subscription is open."""
        first = True
        while True:
            try:
                async with client.listen(tools_list_changed=True) as changes:
                    if first:
                        first = False
                        task_status.started()
                    else:
                        await self._list(client)
                    async for _ in changes:
                        pass
            except Exception as error:
                logger.debug("MCP server %r ended its subscription: %s", self.name, error)
            if first:
                task_status.started()
                return
            await trio.sleep(_RELISTEN_DELAY)


class _Watched:
    """A transport's incoming stream, which tells when it ends. The SDK only says so to the next call."""

    def __init__(self, stream: Any, ended: trio.Event) -> None:
        self._stream = stream
        self._ended = ended

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await anext(self._stream)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._ended.set()
        await self._stream.aclose()


def _cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
