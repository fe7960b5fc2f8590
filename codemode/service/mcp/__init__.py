"""A `CodeMode` as an MCP server, on the official SDK."""

import re
import secrets
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, redirect_stdout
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

from codemode import BadLedger, CodeMode, ModelTool, Result, Session, Tool
from codemode.service.mcp import resources
from codemode.service.mcp.definition import definition, instructions, with_handles
from codemode.service.mcp.reports import Context, streams_at
from codemode.service.mcp.runs import Outcome, Progress, Runs, Start
from codemode.service.mcp.sessions import NEW, CannotRun, Conversation, Handles
from codemode.service.pausing import Key
from codemode.tools.catalogue import Catalogue
from codemode.tools.description import Mode

_DIRECT_CALL = {
    "python": "return await call_tool(name, args)",
    "javascript": "return await tools[name](args)",
}
_ABANDONED = "A paused script got no answer, so the session was reset: its variables and files are gone."
_MAX_NAME = 64  # in the models' APIs
_LOOK_AGAIN = 0.5  # seconds


@dataclass
class _Client:
    tool: ModelTool
    conversation: Conversation | None
    listed: Catalogue | None = None
    announce: Callable[[], Awaitable[None]] | None = None
    """Tells it that the list has changed."""
    log_level: str | None = None

    @property
    def session(self) -> Session | None:
        return self.conversation.session if self.conversation else None


@dataclass
class _Serving:
    """Lasts for one connection on stdio, and for the server's life on HTTP."""

    handles: Handles
    sole_client: _Client


def build_server(
    cm: CodeMode,
    *,
    mode: Mode = "only",
    budget: int | None = None,
    ledger_key: Key | None = None,
    max_sessions: int = 100,
    session_timeout: float = 3600,
) -> Server[Any]:
    """A server for `run()` on a stream or for `streamable_http_app()`. The caller opens and closes `cm`.

    `mode` and `budget` are as for `CodeMode.tool`. A server with the same `ledger_key` can finish a script
    that this one paused; without one, none can. At most `max_sessions` are open by handle, each until it has
    been idle for `session_timeout` seconds.
    """
    runs = Runs(cm.gate, ledger_key or secrets.token_hex(32))
    handlers = _Handlers(
        cm, mode, budget, runs, partial(Handles, most=max_sessions, idle_timeout=session_timeout)
    )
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


async def serve_stdio(
    cm: CodeMode, *, mode: Mode = "only", budget: int | None = None, ledger_key: Key | None = None
) -> None:
    """Serves `cm` to one client, until that closes standard input. The rest are as for `build_server`."""
    server = build_server(cm, mode=mode, budget=budget, ledger_key=ledger_key)
    options = server.create_initialization_options(NotificationOptions(tools_changed=True))
    async with stdio_server() as (incoming, outgoing):
        with redirect_stdout(sys.stderr):  # or what a tool prints would be flushed onto the wire at exit
            await server.run(incoming, outgoing, options)


class _Handlers:
    def __init__(
        self, cm: CodeMode, mode: Mode, budget: int | None, runs: Runs, handles: Callable[..., Handles]
    ) -> None:
        self.changes = InMemorySubscriptionBus()
        self._runs, self._new_handles = runs, handles
        self._cm, self._mode, self._budget = cm, mode, budget
        self._anonymous = _Client(cm.tool(mode=mode, budget=budget), None)
        self._direct: tuple[Catalogue | None, dict[str, Tool]] = None, {}

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[_Serving]:
        handles = self._new_handles(lambda: self._conversation_in(self._cm.session()))
        with self._cm.session() as session:
            async with anyio.create_task_group() as tasks:
                sole_client = self._client_of(session)
                if self._cm.catalogue.absent:
                    tasks.start_soon(self._announce_late_servers, sole_client, self._cm.catalogue)
                tasks.start_soon(handles.expire)
                yield _Serving(handles, sole_client)
                tasks.cancel_scope.cancel()

    def _client_of(self, session: Session) -> _Client:
        conversation = self._conversation_in(session)
        return _Client(conversation.tool, conversation)

    def _conversation_in(self, session: Session) -> Conversation:
        return Conversation(session, session.tool(mode=self._mode, budget=self._budget))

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
        if context.protocol_version in MODERN_PROTOCOL_VERSIONS:  # Conversations may share a connection.
            return self._anonymous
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
        description, schema = definition(client.tool, context)
        schema = schema if client.conversation else with_handles(schema)
        listed = [_listing(client.tool.name, description, schema, client.tool.read_only)]
        for name, tool in self._direct_tools().items():
            listed.append(_listing(name, tool.description, tool.input_schema, tool.is_known_harmless))
        return types.ListToolsResult(tools=listed)

    async def list_resources(self, context: Context, _: object) -> types.ListResourcesResult:
        return await resources.list_files(self._client(context).session if self._cm.policy.scratch else None)

    async def read_resource(
        self, context: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        uri, conversation = str(params.uri), self._client(context).conversation
        if handle := resources.handle_in(uri):
            conversation = context.lifespan_context.handles.get(handle)
        return await resources.read_file(conversation.session if conversation else None, uri)

    async def set_log_level(self, context: Context, params: types.SetLevelRequestParams) -> types.EmptyResult:
        if (client := self._client(context)) is not self._anonymous:
            client.log_level = params.level
        return types.EmptyResult()

    async def call_tool(
        self, context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        client = self._client(context)
        try:
            progress = await self._runs.progress_of(params)
            state = params.request_state
            with nullcontext() if state is None else self._runs.seal.spending(state):
                outcome = await self._run(context, params, client, progress)
        except BadLedger as error:
            problem = f"This script is no longer waiting, or never was: {error}."
            raise MCPError(types.INVALID_PARAMS, problem) from None
        except CannotRun as error:
            return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)
        if client.listed not in (None, self._cm.catalogue):
            client.listed = None
            await context.session.send_tool_list_changed()
            await self.changes.publish(ToolsListChanged())
        return _reply(outcome, progress.session) if isinstance(outcome, Result) else outcome

    async def _run(
        self, context: Context, params: types.CallToolRequestParams, client: _Client, progress: Progress
    ) -> Outcome:
        is_modern = context.protocol_version in MODERN_PROTOCOL_VERSIONS
        logged = streams_at(
            (context.meta or {}).get(types.LOG_LEVEL_META_KEY) if is_modern else client.log_level
        )
        attend = partial(self._runs.attend, context, params, progress=progress, logged=logged)
        arguments = dict(params.arguments or {})
        if params.name != ModelTool.name:
            return await attend(self._direct_call(params.name, arguments))
        conversation = client.conversation or _named(context, arguments.pop("session", None), progress)
        if not conversation:
            return await attend(partial(client.tool.call, arguments))
        async with conversation.turn(is_resuming=progress.ledger is not None):
            if progress.ledger and not conversation.session.paused:
                raise BadLedger("its session was reset, so the reply had no effect. Its earlier calls stand")
            try:
                outcome = await attend(partial(conversation.tool.call, arguments))
            except anyio.get_cancelled_exc_class():
                conversation.abandon_paused()
                raise
            if isinstance(outcome, Result):
                if outcome.pending and not self._runs.is_put_off(progress):
                    conversation.abandon_paused()
                if conversation.was_abandoned:
                    conversation.was_abandoned = False
                    outcome.notes.append(_ABANDONED)
                if progress.session and (params.arguments or {}).get("session") != progress.session:
                    outcome.notes.append(f'To go on in this session, give "session": "{progress.session}".')
            return outcome

    def _direct_call(self, name: str, arguments: dict[str, Any]) -> Start:
        if tool := self._direct_tools().get(name):
            # As a script, so that it passes the same checks and gate as any other call.
            inputs = {"name": tool.name, "args": arguments}
            return partial(self._cm.run, _DIRECT_CALL[self._cm.language], inputs=inputs)
        raise MCPError(types.INVALID_PARAMS, f"There is no tool {name!r:.100}; call {ModelTool.name!r}")

    def _direct_tools(self) -> dict[str, Tool]:
        if self._mode == "on" and self._direct[0] is not (catalogue := self._cm.catalogue):
            self._direct = catalogue, _by_direct_name(catalogue)
        return self._direct[1]


def _by_direct_name(catalogue: Catalogue) -> dict[str, Tool]:
    """The tools, under names that the models' APIs accept."""
    tools: dict[str, Tool] = {}
    real_names = {tool.name for tool in catalogue.everything}
    for tool in catalogue:
        name = stem = re.sub(r"[^A-Za-z0-9_-]", "_", tool.name)[:_MAX_NAME]
        copies = 1
        # A name that had to change gives way to the tool that really has it.
        while name in tools or name == ModelTool.name or (name != tool.name and name in real_names):
            copies += 1
            name = f"{stem[: _MAX_NAME - 5]}_{copies}"
        tools[name] = tool
    return tools


def _named(context: Context, handle: object, progress: Progress) -> Conversation | None:
    """The session that a request names, or that its paused script is in."""
    handles: Handles = context.lifespan_context.handles
    if progress.ledger is None and handle not in (None, ""):
        progress.session = handles.open() if handle == NEW else str(handle)
    if progress.session is None:
        return None
    if conversation := handles.get(progress.session):
        return conversation
    fate = "The script's earlier calls stand, and no more were made" if progress.ledger else "Nothing was run"
    raise CannotRun(
        f"There is no session {progress.session!r:.50}: it has expired, or the server was restarted. {fate}. "
        f'Give "session": "{NEW}" to open another.'
    )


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


def _reply(result: Result, handle: str | None) -> types.CallToolResult:
    text, shown = ModelTool.content(result)
    images = [types.ImageContent(data=image.base64, mime_type=image.mime_type) for image in shown]
    return types.CallToolResult(
        content=[types.TextContent(text=text), *images, *resources.contents_of(result, handle)],
        is_error=not result.ok,
    )
