"""One lasting connection to one MCP server. Everything here runs on a single trio thread."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import httpx2
import trio
from mcp import Client, MCPError, types
from mcp.client.oauth import AuthorizationRequiredError, Challenge, OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

import sandbox
from codemode.tools.declarations import one_line
from codemode.tools.mcp import resources
from codemode.tools.mcp.config import Server
from codemode.tools.mcp.listing import Listed, for_the_sdk, read_tool
from codemode.tools.mcp.oauth import how_to_log_in, stored_login
from codemode.tools.mcp.outcomes import failure, status_line
from codemode.tools.mcp.stdio import Program
from codemode.tools.mcp.tasks import call_as_task
from codemode.tools.progress import Reporter

logger = logging.getLogger(__name__)

_RELISTEN_DELAY = 2.0
_MAX_MESSAGE = 256 * 2**20  # as much as a script may be sent; the SDK would stop events at 1 MiB
_OLDER_TRANSPORT_STATUSES = (400, 404, 405)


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
    """To `server`, which is called `name`. It runs in `nursery`, and tells `on_change` of new tools."""

    def __init__(
        self, name: str, server: Server, nursery: trio.Nursery, on_change: Callable[["Connection"], None]
    ) -> None:
        self.name = name
        self.listing: list[Listed] = []
        self.offered: list[str] = []  # the names of all its tools, the disabled among them
        self.instructions = ""
        self._server = server
        self._nursery = nursery
        self._on_change = on_change
        self._link = _Link()
        self._connecting = trio.Lock()
        self._listing = trio.Lock()
        self._mode, self._is_sse = "auto", server.type == "sse"
        self._tasks: set[str] = set()  # the tools that run only as tasks
        # These are of the latest attempt to connect.
        self._opening = trio.CancelScope()
        self._program: Program | None = None
        self._auth: httpx2.Auth | None = None
        self._last_status = self._responses = 0

    def work_done(self) -> float:
        """A figure that changes for as long as the server is at work on starting."""
        return self._program.cpu_time() if self._program else self._responses

    async def connected(self) -> _Link:
        """The live link, made now if there is none. Raises a ConnectionError that names the server."""
        if self._link.client is None or self._link.ended.is_set():
            async with self._connecting:
                if self._link.client is None or self._link.ended.is_set():
                    self._link = await self._connect()
        return self._link

    def is_unasked(self, tool: Listed) -> bool:
        """Whether we add it for resources, and the server's entry does not say if they are wanted."""
        return self._server.resources is None and (tool is resources.LIST or tool is resources.READ)

    async def call(self, tool: Listed, arguments: dict[str, Any], report: Reporter | None) -> Any:
        """A CallToolResult, or for resources the value. Raises OutcomeUnknown but for a definite refusal."""

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            assert report
            report(progress, total, message)

        def request(client: Client) -> Awaitable[Any]:
            if tool is resources.LIST:
                return resources.list_all(client)
            if tool is resources.READ:
                return resources.read(client, arguments["uri"])
            return client.call_tool(tool.name, arguments, progress_callback=on_progress if report else None)

        result = await self._send(request, may_resend=True)
        if self._listing.locked():  # the call changed the list, and the next script should see that
            async with self._listing:
                pass
        return result

    async def _send(self, ask: Callable[[Client], Awaitable[Any]], may_resend: bool) -> Any:
        link = await self.connected()
        assert link.client is not None
        token = _request.set(request := _Request())
        try:
            with request.scope:
                return await ask(link.client)
            link.ended.set()
            raise RuntimeError("the server did not take the request")
        except Exception as error:
            if is_lost := isinstance(error, SessionNotFoundError):
                link.ended.set()
            if not (is_lost and may_resend):
                needs_login = request.statuses[-1:] == [401] or isinstance(error, AuthorizationRequiredError)
                if needs_login and not self._auth:
                    link.ended.set()  # The next link will have the login, if there is one by then.
                remedy = how_to_log_in(self.name, self._server) if needs_login else ""
                raise failure(self.name, error, request.statuses, remedy) from None
        finally:
            _request.reset(token)
        # The server was restarted and turned the request away unread, so it is safe to send again.
        return await self._send(ask, may_resend=False)

    async def _on_response(self, response: httpx2.Response) -> None:
        self._last_status, self._responses = response.status_code, self._responses + 1
        if response.request.method != "POST" or response.has_redirect_location:
            return
        if request := _request.get():
            request.statuses.append(response.status_code)
        # On the older transport the SDK now stops sending, and would leave the request waiting for ever.
        if response.is_error and self._is_sse:
            is_retried = self._auth and Challenge.from_response(response, self._server.url)
            if not is_retried:
                (request.scope if request else self._opening).cancel()

    async def _connect(self) -> _Link:
        try:
            with trio.fail_after(self._server.startup_timeout):
                return await self._negotiate()
        except Exception as error:
            why = one_line(self._explain(_cause(error)))  # It may quote the server, and it goes to a log.
            raise ConnectionRefusedError(f"MCP server {self.name!r} {why}") from None

    async def _negotiate(self) -> _Link:
        """Tries the newest way to speak to it, and then an older one if its failure calls for that."""
        try:
            return await self._open_link()
        except Exception as error:
            before, status = (self._mode, self._is_sse), self._last_status
            if self._server.url and not self._server.type and status in _OLDER_TRANSPORT_STATUSES:
                self._is_sse = True
            elif isinstance(_cause(error), ConnectionClosedError):
                self._mode = (
                    "legacy"  # Some older servers exit when asked for a method that they do not know.
                )
            if (self._mode, self._is_sse) == before:
                raise
        try:
            return await self._open_link()
        except BaseException:
            self._mode, self._is_sse = before
            self._last_status = self._last_status if self._last_status >= 400 else status
            raise

    async def _open_link(self) -> _Link:
        link, self._last_status = _Link(), 0
        with trio.CancelScope() as self._opening:
            await self._nursery.start(self._hold, link, self._mode)
            return link
        raise RuntimeError("the server did not take the request")

    def _explain(self, error: BaseException) -> str:
        server, status = self._server, self._last_status
        if isinstance(error, trio.TooSlowError):
            return f"did not answer within {server.startup_timeout:g} s; raise its `startupTimeout`"
        if isinstance(error, sandbox.PolicyError | sandbox.SandboxUnavailable):
            return f"could not be confined, so it was not started: {error}"
        if server.command and isinstance(error, OSError):
            return f"could not be started: {error}. Check its `command` and `cwd`"
        if self._program and isinstance(error, ConnectionClosedError):
            ending = f", {self._program.ending}" if self._program.ending else ""
            confined = ", and whether its `policy` grants all that it needs" if server.policy else ""
            return f"exited as it started{ending}. See what it wrote to standard error{confined}"
        if isinstance(error, OAuthError) and not isinstance(error, AuthorizationRequiredError):
            return f"could not be authorised: {error}"
        if status == 401 or isinstance(error, AuthorizationRequiredError):
            said = f"answered {status_line(status)}" if status >= 400 else "has a login that has expired"
            return f"{said}. {how_to_log_in(self.name, server)}"
        if status >= 300:
            return f"answered {status_line(status)}. Check its `url` and `headers`"
        if isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError):
            return f"answered with an error: {error.message:.500}"
        reason = error.__cause__ or error
        return f"could not be reached: {str(reason) or type(reason).__name__:.500}"

    async def _hold(self, link: _Link, mode: str, task_status: trio.TaskStatus[None]) -> None:
        client: Client = Client(
            self._transport(link.ended),
            mode=mode,
            cache=None,
            # A result that strays from its schema is of more use than an error after the tool has acted.
            validate_tool_results=False,
            middleware=[self._intercept],
            message_handler=lambda message: self._on_message(client, message),
        )
        try:
            async with client, trio.open_nursery() as nursery:
                offered = client.server_capabilities.tools
                if offered and offered.list_changed and client.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    await nursery.start(self._listen, client)
                self.instructions = client.instructions or ""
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

    async def _intercept(self, message: Any, call_next: Any) -> dict[str, Any]:
        if message.method == "tools/call" and message.params.get("name") in self._tasks:
            return await call_as_task(message, call_next)
        reply: dict[str, Any] = await call_next(message)
        return for_the_sdk(reply) if message.method == "tools/list" else reply

    @asynccontextmanager
    async def _transport(self, ended: trio.Event) -> AsyncIterator[Any]:
        server = self._server
        http_client = partial(httpx2.AsyncClient, event_hooks={"response": [self._on_response]})
        self._auth = await stored_login(server) if server.url else None
        async with AsyncExitStack() as stack:
            if server.command:
                self._program = Program(server, _MAX_MESSAGE)
                transport = self._program.streams()
            elif self._is_sse:
                transport = sse_client(
                    server.url,
                    server.headers,
                    timeout=30,
                    httpx_client_factory=http_client,
                    auth=self._auth,
                    max_sse_event_size=_MAX_MESSAGE,
                )
            else:
                # A run's own timeout bounds its calls.
                http = http_client(
                    headers=server.headers, auth=self._auth, timeout=httpx2.Timeout(30, read=None)
                )
                await stack.enter_async_context(http)
                transport = streamable_http_client(
                    server.url,
                    http_client=http,
                    keep_open_on_network_error=True,
                    max_sse_event_size=_MAX_MESSAGE,
                )
            incoming, outgoing = await stack.enter_async_context(transport)
            yield _Watched(incoming, ended), outgoing

    async def _list(self, client: Client) -> None:
        async with self._listing:
            tools: dict[str, Listed] = {}
            try:
                async for page in resources.pages(client.list_tools):
                    tools.update((one.name, one) for one in (read_tool(tool.meta) for tool in page.tools))
            except MCPError as error:
                # It may have only prompts or resources.
                if error.code != types.METHOD_NOT_FOUND or client.server_capabilities.tools is not None:
                    raise
            if client.server_capabilities.resources is not None and self._wants_resources():
                for ours in resources.LIST, resources.READ:
                    tools.setdefault(ours.name, ours)
            self._tasks = {name for name, tool in tools.items() if tool.needs_task}
            if client.protocol_version in MODERN_PROTOCOL_VERSIONS:
                fault = "it runs only as a task, which codemode supports only on revision 2025-11-25"
                tools |= {name: replace(tools[name], fault=fault) for name in self._tasks}
            self.offered = list(tools)
            listing = [tool for tool in tools.values() if tool.name not in self._server.disabled_tools]
            if listing != self.listing:
                self.listing = listing
                self._on_change(self)

    def _wants_resources(self) -> bool:
        """A resource may hold the very data that a tool was disabled to keep from scripts."""
        if self._server.resources is not None:
            return self._server.resources
        return set(self._server.disabled_tools) <= {resources.LIST.name, resources.READ.name}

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
