"""`/mcp`: the MCP server on streamable HTTP, within the same bounds as other runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

import msgspec
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from starlette.types import Message, Receive, Scope, Send

from codemode import CodeMode
from codemode.service.http.admission import Admission
from codemode.service.http.bounds import Bounds
from codemode.service.http.lifetimes import Background
from codemode.service.mcp import build_server
from codemode.tools.description import Mode

_LOOPBACK = [f"http://{host}{port}" for host in ("localhost", "127.0.0.1", "[::1]") for port in ("", ":*")]


class _Envelope(msgspec.Struct, rename="camel"):
    class Params(msgspec.Struct, rename="camel"):
        request_state: object = None

    method: object = None
    params: Params | None = None


class McpEndpoint:
    def __init__(self, cm: CodeMode, mode: Mode, bounds: Bounds, admission: Admission, key: str) -> None:
        self._key = key
        self._cm, self._mode, self._bounds, self._admission = cm, mode, bounds, admission
        self._manager = Background(self._managing)

    @asynccontextmanager
    async def _managing(self) -> AsyncIterator[StreamableHTTPSessionManager]:
        manager = StreamableHTTPSessionManager(
            build_server(
                self._cm,
                mode=self._mode,
                ledger_key=self._key,
                max_sessions=self._bounds.max_sessions,
                session_timeout=self._bounds.session_timeout,
            ),
            # A proxy may pass on any Host, and a page that rebinds its name has no token.
            security_settings=TransportSecuritySettings(validate_host=False, allowed_origins=_LOOPBACK),
            session_idle_timeout=self._bounds.session_timeout,
            max_request_body_size=self._bounds.max_body,
            max_sessions=self._bounds.max_sessions,
        )
        async with manager.run():
            yield manager

    async def aclose(self) -> None:
        await self._manager.stop()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": bytes(scope["body"]), "more_body": False}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def send_as_ours(message: Message) -> None:
            if message.get("status") == 503:  # how the SDK says that its sessions are all in use
                message = {**message, "status": 429, "headers": [*message["headers"], (b"retry-after", b"1")]}
            await send(message)

        with self._admission if _may_start_a_run(scope["body"]) else nullcontext():
            manager = await self._manager.get()
            await manager.handle_request(scope, receive_again, send_as_ours)


def _may_start_a_run(body: bytes) -> bool:
    """Approvals and cancellations must get through even when the queue is full."""
    try:
        envelope = msgspec.json.decode(body or b"{}", type=_Envelope)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return True  # the SDK's parser may be more lenient than ours
    return envelope.method == "tools/call" and not (envelope.params and envelope.params.request_state)
