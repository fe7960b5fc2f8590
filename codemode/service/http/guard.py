"""What every request passes first: the token, and the bounds on its body."""

import hmac
import logging
from contextlib import nullcontext

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from codemode.runtime.observers import tracing
from codemode.service.http.bounds import Bounds
from codemode.service.http.messages import overloaded, refusal_reply
from codemode.service.http.metrics import Metrics
from sandbox import PolicyError, SandboxUnavailable

OPEN_PATHS = ("/healthz", "/openapi.json")
_FULL_BODIES_AT_ONCE = 16
_log = logging.getLogger("codemode")


class Guard:
    """Calls `app` with the whole body in `scope["body"]`, and turns what it raises into a reply."""

    def __init__(self, app: ASGIApp, token: str, bounds: Bounds, metrics: Metrics) -> None:
        self._app, self._token, self._bounds, self._metrics = app, token.encode(), bounds, metrics
        self._room = _FULL_BODIES_AT_ONCE * bounds.max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # tells starlette's router to raise its refusals
        body = scope["body"] = bytearray()
        try:
            await self._read(receive, body, self._admit(scope))
            with tracing.joining(scope["headers"]) if tracing.is_on() else nullcontext():
                await self._app(scope, receive, send)
        except Exception as error:
            refusal = as_refusal(error)
            self._metrics.refusals.labels(refusal.status_code).inc()
            await refusal_reply(refusal)(scope, receive, send)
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
        if float(headers.get(b"content-length", 0)) > self._bounds.max_body:
            raise _too_large(self._bounds.max_body)
        return self._bounds.max_body

    async def _read(self, receive: Receive, body: bytearray, most: int) -> None:
        while True:
            message = await receive()
            part = message["body"]
            if len(body) + len(part) > most:
                raise _too_large(most)
            if len(part) > self._room:
                raise overloaded("the server holds too many large requests")
            self._room -= len(part)
            body += part
            if not message["more_body"]:
                return


def as_refusal(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    # The cause may name the host's paths, so it goes to the operator and not to the client.
    is_the_machine = isinstance(error, OSError | PolicyError | SandboxUnavailable)
    _log.error("a request failed: %s", error, exc_info=None if is_the_machine else error)
    if is_the_machine:
        return HTTPException(503, "the server cannot run scripts now; its log says why")
    return HTTPException(500, "the server failed; its log says why")


def _too_large(most: int) -> HTTPException:
    return HTTPException(413, f"a body here is at most {most:,} bytes")
