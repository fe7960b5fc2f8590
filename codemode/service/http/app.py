"""The routes, as an ASGI application."""

import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any

import anyio.lowlevel
import anyio.to_thread
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from codemode import CodeMode, Result, Session
from codemode.judge import Judge
from codemode.service.http import openapi
from codemode.service.http.admission import Admission
from codemode.service.http.bounds import Bounds, checked_token
from codemode.service.http.client_tools import ClientTools
from codemode.service.http.files import Files
from codemode.service.http.guard import Guard
from codemode.service.http.judging import Judging, judge_like
from codemode.service.http.lifetimes import cancelled_on_departure
from codemode.service.http.mcp_endpoint import McpEndpoint
from codemode.service.http.messages import (
    JSON_LINES,
    Answer,
    Order,
    RunRequest,
    Strict,
    ToolCallRequest,
    ToolRequest,
    blaming_the_client,
    read,
    reply,
)
from codemode.service.http.metrics import Metrics
from codemode.service.http.resuming import Outcome, Resuming
from codemode.service.http.sessions import Sessions
from codemode.service.http.stream import Stream
from codemode.service.pausing import checked_key
from codemode.tools import encoding
from codemode.tools.description import Mode

Perform = Callable[..., Awaitable[Result]]
"""Takes the CodeMode or a session, and perhaps `tools`, `on_event`, `resume` and `approve`."""


class App:
    """What `create_app` returns. It needs no lifespan events, so it can be mounted in another application."""

    def __init__(
        self,
        cm: CodeMode,
        token: str,
        bounds: Bounds,
        mode: Mode,
        judge: Judge | None,
        ledger_key: str | None,
    ) -> None:
        token = checked_token(token, "token")
        key = token if ledger_key is None else checked_key(ledger_key, "ledger_key")
        self._resuming = Resuming(cm.gate, key)
        self._cm, self._bounds, self._mode = cm, bounds, mode
        self._metrics = Metrics()
        self._sessions, self._client_tools = Sessions(cm, bounds), ClientTools(cm)
        self._metrics.sessions.set_function(self._sessions.__len__)
        self.admission = Admission(cm.workers + bounds.max_queue, self._metrics)
        self._mcp = McpEndpoint(cm, mode, bounds, self.admission, key)
        self._judge, self._owns_judge = judge or judge_like(cm), judge is None
        routes = [
            Route("/v1/run", self._run, methods=["POST"]),
            Route("/v1/calls/{id}", self._answer, methods=["POST"]),
            Route("/v1/tool", self._describe_tool, methods=["GET", "POST"]),
            Route("/v1/tool/call", self._call_tool, methods=["POST"]),
            Route("/v1/sessions", self._open_session, methods=["POST"]),
            Route("/v1/sessions/{id}", self._close_session, methods=["DELETE"]),
            Route("/v1/sessions/{id}/reset", self._reset_session, methods=["POST"]),
            *Files(self._sessions, self.admission, cm.policy).routes(),
            *Judging(self._judge, cm, self.admission).routes(),
            Route("/mcp", self._mcp),
            Route("/healthz", self._health),
            Route("/metrics", self._report_metrics),
            Route("/openapi.json", self._describe_api),
        ]
        self._guard = Guard(Router(routes, redirect_slashes=False), token, bounds, self._metrics)
        cm.observers.append(self._metrics)
        weakref.finalize(self, cm.observers.remove, self._metrics)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._guard(scope, receive, send)
        elif scope["type"] == "lifespan":
            await Router(lifespan=self._lifespan)(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    async def aclose(self) -> None:
        """Closes the sessions, and ends the background tasks. The end of a lifespan does this too."""
        await self._mcp.aclose()
        await self._sessions.aclose()
        self._client_tools.close()
        if self._owns_judge:
            await anyio.to_thread.run_sync(self._judge.close)

    @asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        yield
        await self.aclose()

    async def _run(self, request: Request) -> ASGIApp:
        order = read(request, RunRequest)
        with blaming_the_client():
            given = order.run_options(self._cm.limits)
            if order.inputs:
                encoding.encode_inputs(order.inputs)
        given["inputs"], given["plain"] = order.inputs, order.plain

        def perform(runner: CodeMode | Session, **options: Any) -> Awaitable[Result]:
            return runner.run(order.script, **given, **options)

        return cancelled_on_departure(partial(self._fulfil, order, perform))

    async def _call_tool(self, request: Request) -> ASGIApp:
        order = read(request, ToolCallRequest)
        with blaming_the_client():
            given = order.run_options(self._cm.limits)

        def perform(runner: CodeMode | Session, **options: Any) -> Awaitable[Result]:
            return runner.tool(mode=self._mode).call(order.arguments, **given, **options)

        return cancelled_on_departure(partial(self._fulfil, order, perform))

    async def _fulfil(
        self, order: Order, perform: Perform, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if order.stream or JSON_LINES.encode() in dict(scope["headers"]).get(b"accept", b""):
            stream = Stream()
            with self.admission:
                await stream.send(partial(self._perform_streaming, order, perform, stream), send)
        elif order.tools:
            raise HTTPException(400, 'calls to your tools come in the stream, so add "stream": true')
        else:
            with self.admission:
                with self._runner(order) as runner:
                    outcome = await self._resuming.perform(order, partial(perform, runner))
                await _send_result(outcome, scope, receive, send)

    async def _perform_streaming(self, order: Order, perform: Perform, stream: Stream) -> Outcome:
        with self._runner(order) as runner:
            async with self._client_tools.adopt(order.tools, stream.emit) as tools:
                run = partial(perform, runner, tools=tools, on_event=stream.on_event)
                return await self._resuming.perform(order, run)

    def _runner(self, order: Order) -> AbstractContextManager[CodeMode | Session]:
        return nullcontext(self._cm) if order.session is None else self._sessions.using(order.session)

    async def _answer(self, request: Request) -> Response:
        self._client_tools.answer(request.path_params["id"], read(request, Answer))
        return Response(status_code=204)

    async def _describe_tool(self, request: Request) -> Response:
        wanted = read(request, ToolRequest)
        tool = (self._cm.session() if wanted.for_session else self._cm).tool(mode=self._mode)
        definition = getattr(tool, wanted.format)()
        if wanted.tools:
            with self.admission:
                async with self._client_tools.adopt(wanted.tools, lambda _: None) as tools:
                    definition.get("function", definition)["description"] = tool.description_with(tools)
        return reply(definition)

    async def _open_session(self, request: Request) -> Response:
        read(request, Strict)
        self.admission.check_open()
        return reply({"id": await self._sessions.open(), "idle_timeout": self._bounds.session_timeout}, 201)

    async def _close_session(self, request: Request) -> Response:
        self._sessions.close(request.path_params["id"])
        return Response(status_code=204)

    async def _reset_session(self, request: Request) -> Response:
        read(request, Strict)
        with self._sessions.using(request.path_params["id"]) as session:
            session.reset()
        return Response(status_code=204)

    async def _health(self, request: Request) -> Response:
        self.admission.check_open()
        return reply({"status": "ok"})

    async def _report_metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _describe_api(self, request: Request) -> Response:
        return reply({**openapi.document(), "servers": [{"url": request.scope.get("root_path") or "/"}]})


async def _send_result(outcome: Outcome, scope: Scope, receive: Receive, send: Send) -> None:
    result, extra = outcome
    if not result.is_large:
        return await reply(result.to_dict() | extra)(scope, receive, send)
    pieces = result.to_json(**extra)
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]}
    )
    for piece in pieces:
        await send({"type": "http.response.body", "body": bytes(piece), "more_body": True})
        await anyio.lowlevel.checkpoint()  # A write that does not block would give nobody else a turn.
    return await send({"type": "http.response.body"})
