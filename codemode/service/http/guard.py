"""What every request passes first: the token, and the bounds on its body."""

import binascii
import hmac
import logging
import re
from base64 import b64decode
from contextlib import nullcontext, suppress
from functools import partial

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from codemode.runtime.files.content import BadInput, NoRoom
from codemode.runtime.observers import tracing
from codemode.service.http.bounds import Bounds
from codemode.service.http.messages import overloaded, refusal_reply
from codemode.service.http.metrics import Metrics
from sandbox import PolicyError, SandboxUnavailable

OPEN_PATHS = ("/healthz", "/openapi.json")
LINGER_SECONDS = 2
_FULL_BODIES_AT_ONCE = 16
_FILE_PATH = re.compile("/v1/sessions/[^/]+/files/")
_log = logging.getLogger("codemode")


class Guard:
    """Calls `app` with the whole body in `scope["body"]`, and turns what it raises into a reply.

    The body of an upload is left for `app` to receive, and only the wait for each part of it is bounded.
    """

    def __init__(self, app: ASGIApp, token: str, bounds: Bounds, metrics: Metrics) -> None:
        self._app, self._token, self._bounds, self._metrics = app, token.encode(), bounds, metrics
        self._room = _FULL_BODIES_AT_ONCE * bounds.max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, exchange = bytearray(), Exchange(scope, receive, send)
        scope = {**scope, "app": self, "body": body}  # With an "app", starlette's router raises its refusals.
        try:
            path, receive = scope["path"].removeprefix(scope.get("root_path", "")), exchange.receive
            if path not in OPEN_PATHS:
                self._check_token(exchange.headers.get(b"authorization", b""))
                if scope["method"] == "PUT" and _FILE_PATH.match(path):
                    receive = partial(self._receive_in_time, exchange)
                else:
                    await self._read(exchange, body)
            elif exchange.has_unread_body:
                raise _too_large(0)
            with tracing.joining(scope["headers"]) if tracing.is_on() else nullcontext():
                await self._app(scope, receive, exchange.send)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = as_refusal(error)
            if exchange.has_begun:
                raise  # The server breaks the connection, so that half a reply cannot pass for a whole one.
            self._metrics.refusals.labels(refusal.status_code).inc()
            await exchange.refuse(refusal)
        finally:
            self._room += len(body)

    def _check_token(self, authorization: bytes) -> None:
        if not hmac.compare_digest(_token_in(authorization), self._token):
            problem = "send the server's token, as the header 'Authorization: Bearer TOKEN'"
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})

    async def _receive_in_time(self, exchange: "Exchange") -> Message:
        with anyio.move_on_after(self._bounds.read_timeout):
            return await exchange.receive()
        raise HTTPException(408, f"no more of the file arrived within {self._bounds.read_timeout:g} s")

    async def _read(self, exchange: "Exchange", body: bytearray) -> None:
        most, seconds = self._bounds.max_body, self._bounds.read_timeout
        if exchange.length > most:
            raise _too_large(most)
        with anyio.move_on_after(seconds):
            while True:
                part = await exchange.read()
                if len(body) + len(part) > most:
                    raise _too_large(most)
                if len(part) > self._room:
                    refusal = overloaded("the server holds too many large requests")
                    if exchange.path.endswith("/run_code"):  # Its clients try again only after this status.
                        refusal.status_code = 504
                    raise refusal
                self._room -= len(part)
                body += part
                if not exchange.has_unread_body:
                    return
        raise HTTPException(408, f"the body did not arrive within {seconds:g} s")


class Exchange:
    """A request and its reply, and how far each has got."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self.path: str = scope["path"]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        length = self.headers.get(b"content-length", b"")
        self.length = float(length) if length.isdigit() else 0
        self.has_unread_body = self.length > 0 or b"transfer-encoding" in self.headers
        self.has_begun = False

    async def receive(self) -> Message:
        message = await self._receive()
        self.has_unread_body = message.get("more_body", False)
        return message

    async def read(self) -> bytes:
        """The next part of the body."""
        message = await self.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        return bytes(message.get("body", b""))

    async def send(self, message: Message) -> None:
        self.has_begun = True
        try:
            await self._send(message)
        except OSError:  # This is how some servers say that the client has gone.
            raise ClientDisconnect from None

    async def refuse(self, refusal: HTTPException) -> None:
        """Sends the refusal. If the body is unread, this ends the connection too."""
        reply = refusal_reply(refusal)
        if self.has_unread_body and self._scope.get("http_version", "1.1").startswith("1"):
            reply.headers["connection"] = "close"
        lingers = self.has_unread_body and refusal.status_code != 408
        with suppress(ClientDisconnect):
            await self.send(
                {"type": "http.response.start", "status": reply.status_code, "headers": reply.raw_headers}
            )
            await self.send({"type": "http.response.body", "body": reply.body, "more_body": lingers})
            if lingers:
                # Closing on a client that is still sending would reset the connection, and lose it the reply.
                with anyio.move_on_after(LINGER_SECONDS):
                    while self.has_unread_body:
                        await self.read()
                await self.send({"type": "http.response.body"})


def _token_in(authorization: bytes) -> bytes:
    """A client that takes only a URL can give the token as its password, which comes as Basic."""
    scheme, _, credentials = authorization.partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(binascii.Error):
            return b64decode(credentials.strip(), validate=True).partition(b":")[2]
    return credentials.strip() if scheme.lower() == b"bearer" else b""


def as_refusal(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, BadInput):
        return HTTPException(413 if isinstance(error, NoRoom) else 400, f"{error!s:.1000}")
    # The cause may name the host's paths, so it goes to the operator and not to the client.
    is_the_machine = isinstance(error, OSError | PolicyError | SandboxUnavailable)
    _log.error("a request failed: %s", error, exc_info=None if is_the_machine else error)
    if is_the_machine:
        return HTTPException(503, "the server cannot run scripts now; its log says why")
    return HTTPException(500, "the server failed; its log says why")


def _too_large(most: int) -> HTTPException:
    return HTTPException(413, f"a body here is at most {most:,} bytes")
