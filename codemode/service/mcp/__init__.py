"""A `CodeMode` as an MCP server, on the official SDK."""

import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from codemode import CodeMode, ModelTool, Result, Session, Tool
from codemode.service.mcp import resources
from codemode.service.mcp.definition import definition, instructions
from codemode.service.mcp.reports import Context, streams_at
from codemode.service.mcp.runs import Runs, Start
from codemode.tools.catalogue import Catalogue
from codemode.tools.description import Mode

_DIRECT_CALL = {
    "python": "return await call_tool(name, args)",
    "javascript": "return await tools[name](args)",
}
_MAX_NAME = 64  # in the models' APIs
_LOOK_AGAIN = 0.5  # seconds


@dataclass
class _Client:
    tool: ModelTool
    session: Session | None
    listed: Catalogue | None = None
    announce: Callable[[], Awaitable[None]] | None = None
    """Tells it that the list has changed."""
    log_level: str | None = None


@dataclass
class _Serving:
    """Lasts for one connection on stdio, and for the server's life on HTTP."""

    runs: Runs
    sole_client: _Client


def build_server(cm: CodeMode, *, mode: Mode = "only", budget: int | None = None) -> Server[Any]:
    """A server for `run()` on a stream or for `streamable_http_app()`. The caller opens and closes `cm`.

    `mode` and `budget` are as for `CodeMode.tool`.
    """
    handlers = _Handlers(cm, mode, budget)
    server = Server(
        "codemode",
        version=version("codemode-sandbox"),
        instructions=instructions(cm.catalogue),
        lifespan=handlers.lifespan,
        on_list_tools=handlers.list_tools,
        on_call_tool=handlers.call_tool,
        on_list_prompts=_always(types.ListPromptsResult(prompts=[])),
        on_list_resources=handlers.list_resources,
        on_read_resource=handlers.read_resource,
        on_list_resource_templates=_always(types.ListResourceTemplatesResult(resource_templates=[])),
        on_completion=_always(
            types.CompleteResult(completion=types.Completion(values=[], total=0, has_more=False))
        ),
        on_subscriptions_listen=ListenHandler(handlers.changes),
    )
    # The constructor's argument for this warns, since 2026-07-28 has no such request. Earlier revisions do.
    server.add_request_handler("logging/setLevel", types.SetLevelRequestParams, handlers.set_log_level)
    return server


async def serve_stdio(cm: CodeMode, *, mode: Mode = "only", budget: int | None = None) -> None:
    """Serves one client until it closes standard input."""
    server = build_server(cm, mode=mode, budget=budget)
    options = server.create_initialization_options(NotificationOptions(tools_changed=True))
    async with stdio_server() as (incoming, outgoing):
        with redirect_stdout(sys.stderr):  # or what a tool prints would be flushed onto the wire at exit
            await server.run(incoming, outgoing, options)


class _Handlers:
    def __init__(self, cm: CodeMode, mode: Mode, budget: int | None) -> None:
        self.changes = InMemorySubscriptionBus()
        self._cm, self._mode, self._budget = cm, mode, budget
        self._anonymous = _Client(cm.tool(mode=mode, budget=budget), None)

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[_Serving]:
        # The client's user decides on the `ask` patterns, unless the host has an approver of its own.
        asks_client = bool(self._cm.gate.ask) and not self._cm.gate.approvers
        with self._cm.session() as session:
            async with anyio.create_task_group() as tasks:
                sole_client = self._client_of(session)
                if self._cm.catalogue.absent:
                    tasks.start_soon(self._announce_late_servers, sole_client, self._cm.catalogue)
                yield _Serving(Runs(tasks, asks_client), sole_client)
                tasks.cancel_scope.cancel()

    def _client_of(self, session: Session) -> _Client:
        return _Client(session.tool(mode=self._mode, budget=self._budget), session)

    async def _announce_late_servers(self, client: _Client, known: Catalogue) -> None:
        """Other changes are announced after a call, but nobody calls a server that is said to be down."""
        while known.absent:
            await anyio.sleep(_LOOK_AGAIN)
            if known is not (known := self._cm.catalogue):
                await self.changes.publish(ToolsListChanged())
                if client.announce and client.listed not in (None, known):
                    client.listed = None
                    await client.announce()

    def _client(self, context: Context) -> _Client:
        if context.request is None:  # not HTTP
            return context.lifespan_context.sole_client  # type: ignore[no-any-return]
        # Only the connection tells when an HTTP session ends, and the SDK has no public way to it yet.
        connection = context.session._connection
        if connection.session_id is None:
            return self._anonymous
        if __name__ not in connection.state:
            session = connection.exit_stack.enter_context(self._cm.session())
            connection.state[__name__] = self._client_of(session)
        return connection.state[__name__]  # type: ignore[no-any-return]

    async def list_tools(self, context: Context, _: object) -> types.ListToolsResult:
        client = self._client(context)
        client.listed, client.announce = self._cm.catalogue, context.session.send_tool_list_changed
        listed = [_listing(client.tool.name, *definition(client.tool, context), client.tool.read_only)]
        for name, tool in self._direct_tools().items():
            listed.append(_listing(name, tool.description, tool.input_schema, tool.read_only))
        return types.ListToolsResult(tools=listed)

    async def list_resources(self, context: Context, _: object) -> types.ListResourcesResult:
        return await resources.list_files(self._client(context).session if self._cm.policy.scratch else None)

    async def read_resource(
        self, context: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        return await resources.read_file(self._client(context).session, str(params.uri))

    async def set_log_level(self, context: Context, params: types.SetLevelRequestParams) -> types.EmptyResult:
        if (client := self._client(context)) is not self._anonymous:
            client.log_level = params.level
        return types.EmptyResult()

    async def call_tool(
        self, context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        client = self._client(context)
        runs: Runs = context.lifespan_context.runs
        # Only scripts wait their turn in the session.
        session = client.session if params.name == client.tool.name else None
        is_modern = context.protocol_version in MODERN_PROTOCOL_VERSIONS
        logged = streams_at(
            (context.meta or {}).get(types.LOG_LEVEL_META_KEY) if is_modern else client.log_level
        )
        if params.request_state is None:
            outcome = await runs.start(context, self._start(client, params), session, logged)
        else:
            outcome = await runs.resume(context, params, session, logged)
        if client.listed not in (None, self._cm.catalogue):
            client.listed = None
            await context.session.send_tool_list_changed()
            await self.changes.publish(ToolsListChanged())
        return _reply(outcome) if isinstance(outcome, Result) else outcome

    def _start(self, client: _Client, params: types.CallToolRequestParams) -> Start:
        arguments = params.arguments or {}
        if params.name == client.tool.name:
            return partial(client.tool.call, arguments)
        if tool := self._direct_tools().get(params.name):
            # As a script, so that it passes the same checks and gate as any other call.
            inputs = {"name": tool.name, "args": arguments}
            return partial(self._cm.run, _DIRECT_CALL[self._cm.language], inputs=inputs)
        raise MCPError(
            types.INVALID_PARAMS, f"There is no tool {params.name!r:.100}; call {client.tool.name!r}"
        )

    def _direct_tools(self) -> dict[str, Tool]:
        tools: dict[str, Tool] = {}
        for tool in self._cm.catalogue if self._mode == "on" else ():
            name = stem = re.sub(r"[^A-Za-z0-9_-]", "_", tool.name)[:_MAX_NAME]
            copies = 1
            # A name that had to change gives way to the tool that really has it.
            while name in tools or name == ModelTool.name or self._is_anothers(name, tool):
                copies += 1
                name = f"{stem[: _MAX_NAME - 5]}_{copies}"
            tools[name] = tool
        return tools

    def _is_anothers(self, name: str, tool: Tool) -> bool:
        other = self._cm.catalogue.get(name)
        return other is not None and other is not tool and other.name == name


def _always(empty: types.Result) -> Callable[..., Awaitable[Any]]:
    """There are no prompts or resource templates here, nor their arguments to complete, but clients ask."""

    async def answer(*_: object) -> types.Result:
        return empty.model_copy(deep=True)

    return answer


def _listing(name: str, description: str, schema: dict[str, Any], read_only: bool) -> types.Tool:
    return types.Tool(
        name=name,
        description=description,
        input_schema={**schema, "type": "object"},
        annotations=types.ToolAnnotations(read_only_hint=read_only),
    )


def _reply(result: Result) -> types.CallToolResult:
    text, shown = ModelTool.content(result)
    images = [types.ImageContent(data=image.base64, mime_type=image.mime_type) for image in shown]
    return types.CallToolResult(
        content=[types.TextContent(text=text), *images, *resources.contents_of(result)],
        is_error=not result.ok,
    )
