"""Serves the application on uvicorn, and adds the bounds on connections and heads that uvicorn lacks."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import anyio
import uvicorn
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from codemode.service.http.admission import POLL_SECONDS
from codemode.service.http.app import App
from codemode.service.http.bounds import Bounds
from codemode.service.http.guard import LINGER_SECONDS, Exchange
from codemode.service.http.messages import refusal_reply

_MAX_HEAD = 2**16
_MAX_HEADERS = 100


def listen(host: str, port: int, bounds: Bounds) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Connections inherit it: a client that stops reading is dropped.
        milliseconds = min(int(bounds.read_timeout * 1000), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


def serve(app: App, listener: socket.socket, bounds: Bounds, on_ready: Callable[[], None]) -> None:
    """Returns after SIGTERM or SIGINT, once the runs are done or their time is up, or on a second signal."""
    anyio.run(_serve, app, listener, bounds, on_ready, backend_options={"use_uvloop": True})


async def _serve(app: App, listener: socket.socket, bounds: Bounds, on_ready: Callable[[], None]) -> None:
    transports: set[asyncio.Transport] = set()
    config = uvicorn.Config(
        partial(_attend, app),
        interface="asgi3",
        http=cast(type[asyncio.Protocol], partial(_Connection, bounds, transports)),
        ws="none",
        lifespan="off",
        backlog=socket.SOMAXCONN,
        h11_max_incomplete_event_size=_MAX_HEAD,
        timeout_keep_alive=cast(int, bounds.read_timeout),
        timeout_graceful_shutdown=LINGER_SECONDS,
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
        log_level="critical",  # It would report each client that leaves or errs. The guard logs our failures.
    )
    server = _Server(config)
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, [listener])
            on_ready()
            await anext(signals)
            await _drain(app, transports, signals, bounds.drain_timeout)
            server.should_exit = True
            for transport in list(transports):
                transport.abort()  # This cancels its run, as when a client leaves.
        await app.aclose()


async def _drain(
    app: App, transports: set[asyncio.Transport], signals: AsyncIterator[int], seconds: float
) -> None:
    """uvicorn would stop listening at once, but the runs that are under way may need answers."""

    async def stop_on_signal() -> None:
        await anext(signals)
        tasks.cancel_scope.cancel()

    with anyio.move_on_after(seconds):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stop_on_signal)
            await app.admission.drain()
            while any(transport.get_write_buffer_size() for transport in transports):
                await anyio.sleep(POLL_SECONDS)
            tasks.cancel_scope.cancel()


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


class _Connection(H11Protocol):
    """Bounds the time and size of each head. It overrides only the methods of `asyncio.Protocol`.

    uvicorn's protocol on httptools is faster, but it drops the body of a request that offers HTTP/2, as
    Java's do, takes trailers for headers, and bounds neither.
    """

    def __init__(
        self, bounds: Bounds, transports: set[asyncio.Transport], *, app_state: dict[str, Any], **others: Any
    ) -> None:
        super().__init__(app_state={**app_state, __name__: self}, **others)
        self._bounds, self._transports = bounds, transports
        self._requests = self._head_bytes = 0
        self._held: bytearray | None = None
        self._is_refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._transport = transport
        self._close_in(self._bounds.read_timeout)
        if len(self._transports) < self._bounds.max_connections:
            self._transports.add(transport)
        else:
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transports.discard(self._transport)
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        if self._held is not None:
            self._held += data
        elif self._requests:
            super().data_received(data)
        else:
            room = _MAX_HEAD - self._head_bytes
            self._head_bytes += len(data)
            if room:
                super().data_received(data[:room])
            if len(data) > room:
                # If the head has ended, its request begins before this callback, and the rest is its body.
                self._held = bytearray(data[room:])
                asyncio.get_running_loop().call_soon(self._release, self._held)

    def _release(self, held: bytearray) -> None:
        self._held = None
        if self._transport.is_closing():
            return
        if self._head_bytes <= _MAX_HEAD:
            self.data_received(bytes(held))
        else:
            self._refuse_head()

    def _refuse_head(self) -> None:
        reply = refusal_reply(_head_too_large())
        head = [b"HTTP/1.1 431 Request Header Fields Too Large", *map(b": ".join, reply.raw_headers)]
        self._transport.writelines([b"\r\n".join([*head, b"connection: close", b"", b""]), reply.body])
        self._is_refused = True
        self._timer.cancel()
        self._close_in(LINGER_SECONDS)

    def __enter__(self) -> None:
        """The block answers a request, so no head is awaited."""
        self._requests, self._head_bytes = self._requests + 1, 0
        self._timer.cancel()

    def __exit__(self, *_: object) -> None:
        self._requests -= 1
        if not (self._requests or self._transport.is_closing()):
            self._close_in(self._bounds.read_timeout)

    def _close_in(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._transport.close)


async def _attend(app: App, scope: Scope, receive: Receive, send: Send) -> None:
    with scope["state"][__name__]:
        if refusal := _fault_in_head(scope):
            await Exchange(scope, receive, send).refuse(refusal)
        else:
            await app(scope, receive, send)


def _fault_in_head(scope: Scope) -> HTTPException | None:
    """Finds what h11 allows but a proxy in front might read another way."""
    headers, version = dict(scope["headers"]), scope["http_version"]
    if len(scope["headers"]) > _MAX_HEADERS:
        return _head_too_large()
    if version not in ("1.1", "1.0") or scope["method"] == "CONNECT":
        cause = f"{scope['method']:.20} on HTTP/{version} is not served"
    elif b"transfer-encoding" in headers and (version == "1.0" or b"content-length" in headers):
        cause = "Transfer-Encoding needs HTTP/1.1, and no Content-Length"
    else:
        return None
    return HTTPException(400, f"the request is not valid HTTP: {cause}", {"Connection": "close"})


def _head_too_large() -> HTTPException:
    return HTTPException(431, f"a request's head is at most {_MAX_HEAD:,} bytes and {_MAX_HEADERS} headers")
