"""What every request passes first: the token, and the bounds on its body."""

import hmac
import logging
from contextlib import nullcontext

import trio
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from codemode.runtime import tracing
from codemode.service.http.bounds import Bounds
from codemode.service.http.messages import describe, overloaded, reply
from codemode.service.http.metrics import Metrics
from sandbox import SandboxUnavailable

OPEN_PATHS = ("/healthz", "/openapi.json")
_FULL_BODIES_AT_ONCE = 16
_LINGER_SECONDS = 2
_log = logging.getLogger("codemode")


class _ClientGone(Exception):
    """There is nobody left to reply to."""


class Guard:
    """Calls `app` with the whole body in `scope["body"]`, and turns what it raises into a reply."""

    def __init__(self, app: ASGIApp, token: str, bounds: Bounds, metrics: Metrics) -> None:
        self._app, self._token, self._bounds, self._metrics = app, token.encode(), bounds, metrics
        self._room = _FULL_BODIES_AT_ONCE * bounds.max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        scope["app"] = self  # tells starlette's router to raise its refusals
        body, has_ended = bytearray(), False
        try:
            most = self._admit(scope)
            with trio.move_on_after(self._bounds.read_timeout):
                while not has_ended:
                    has_ended = await self._read_more(receive, body, most)
            if not has_ended:
                raise HTTPException(408, f"the body did not arrive within {self._bounds.read_timeout:g} s")
            scope["body"] = body
            with tracing.joining(scope["headers"]) if tracing.is_on() else nullcontext():
                await self._app(scope, receive, send)
        except _ClientGone:
            pass
        except Exception as error:
            refusal = as_refusal(error)
            self._metrics.refusals.labels(refusal.status_code).inc()
            await _refuse(refusal, receive, send, has_ended)
        finally:
            self._room += len(body)

    def _admit(self, scope: Scope) -> int:
        """The most that this request's body may hold."""
        headers = dict(scope["headers"])
        if scope["path"] in OPEN_PATHS:
            return 0
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if not (hmac.compare_digest(token.strip(), self._token) and scheme.lower() == b"bearer"):
            problem = "send the server's token, as the header 'Authorization: Bearer TOKEN'"
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
        length = headers.get(b"content-length", b"")
        if length.isdigit() and float(length) > self._bounds.max_body:
            raise _too_large(self._bounds.max_body)
        return self._bounds.max_body

    async def _read_more(self, receive: Receive, body: bytearray, most: int) -> bool:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise _ClientGone
        part = message["body"]
        if len(body) + len(part) > most:
            raise _too_large(most)
        if len(part) > self._room:
            raise overloaded("the server holds too many large requests")
        self._room -= len(part)
        body += part
        return not message["more_body"]


def as_refusal(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    # The cause may name the host's paths, so it goes to the operator and not to the client.
    is_the_machine = isinstance(error, OSError | SandboxUnavailable)
    _log.error("a request failed: %s", error, exc_info=None if is_the_machine else error)
    if is_the_machine:
        return HTTPException(503, "the server cannot run scripts now; its log says why")
    return HTTPException(500, "the server failed; its log says why")


def _too_large(most: int) -> HTTPException:
    return HTTPException(413, f"a body here is at most {most:,} bytes")


async def _refuse(refusal: HTTPException, receive: Receive, send: Send, has_ended: bool) -> None:
    headers = {**(refusal.headers or {}), **({} if has_ended else {"Connection": "close"})}
    response = reply(describe(refusal), refusal.status_code, headers)
    await send(
        {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
    )
    await send({"type": "http.response.body", "body": response.body, "more_body": not has_ended})
    if not has_ended:
        # Closing on a client that is still sending would reset the connection, and lose it the reply.
        with trio.move_on_after(_LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
        await send({"type": "http.response.body"})
