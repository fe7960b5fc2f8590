"""HTTP/1.1 on one connection: each request in turn goes to an ASGI application, and its reply comes back."""

import time
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from urllib.parse import unquote

import trio
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Scope

from codemode.service.http.connection import Connection
from codemode.service.http.messages import refusal_reply
from codemode.service.http.parser import Parser, Request


def cancel_on_hang_up(scope: Scope) -> None:
    """Has this request's handler cancelled if its client goes away. Otherwise, only `receive` tells."""
    scope[__name__].cancel_on_hang_up(True)


async def converse(connection: Connection, app: ASGIApp, read_timeout: float) -> None:
    """Returns when the connection can carry no more requests."""
    parser = Parser(connection.take)
    try:
        while request := await _next_request(connection, parser, trio.current_time() + read_timeout):
            exchange = _Exchange(connection, parser, request, read_timeout)
            await app(exchange.scope(), exchange.receive, exchange.send)
            connection.cancel_on_hang_up(False)
            if not exchange.has_ended or not request.keeps_alive:
                break
    except HTTPException as refusal:
        exchange = _Exchange(connection, parser, Request(), read_timeout)
        await refusal_reply(refusal)({"type": "http"}, exchange.receive, exchange.send)


async def _next_request(connection: Connection, parser: Parser, deadline: float) -> Request | None:
    if request := parser.next_request():
        await trio.lowlevel.checkpoint()  # or a long pipeline would hold up other connections
    while not request and await connection.await_more(deadline):
        request = parser.next_request()
    return request


class _Exchange:
    def __init__(self, connection: Connection, parser: Parser, request: Request, read_timeout: float) -> None:
        self.has_ended = False
        self._connection, self._parser, self._request = connection, parser, request
        self._read_timeout, self._deadline = read_timeout, 0.0
        self._is_read = self._has_begun = self._is_chunked = False
        self._head = b""

    def scope(self) -> Scope:
        request = self._request
        return {
            "type": "http",
            "http_version": request.version,
            "method": request.method,
            "path": unquote(request.path.decode("latin-1")),
            "query_string": request.query,
            "headers": request.headers,
            __name__: self._connection,
        }

    async def receive(self) -> Message:
        """Raises HTTPException if the body is malformed, cut short or late."""
        request = self._request
        if self._is_read:
            await self._connection.await_hang_up()
            return {"type": "http.disconnect"}
        while not (body := self._parser.take_body(request)) and not request.is_whole:
            await self._await_body()
        self._is_read = request.is_whole
        return {"type": "http.request", "body": body, "more_body": not request.is_whole}

    async def _await_body(self) -> None:
        if not self._deadline:
            self._deadline = trio.current_time() + self._read_timeout
            if self._request.expects_continue:
                await self._connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if not await self._connection.await_more(self._deadline):
            if trio.current_time() < self._deadline:
                raise HTTPException(400, "the connection was closed before the end of the body")
            raise HTTPException(408, f"the body did not arrive within {self._read_timeout:g} s")

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            await self._begin(message["status"], message.get("headers", []))
        else:
            await self._continue(message.get("body", b""), not message.get("more_body"))

    async def _continue(self, body: bytes, is_last: bool) -> None:
        if self._request.method == "HEAD":
            body = b""
        elif self._is_chunked:
            body = (body and b"%x\r\n%b\r\n" % (len(body), body)) + (b"0\r\n\r\n" if is_last else b"")
        head, self._head = self._head, b""
        await self._connection.write(head + body)
        self.has_ended = is_last

    async def _begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        if self._has_begun:
            raise RuntimeError("a reply failed after it had begun")
        self._has_begun, request = True, self._request
        lines = [_opening(status, int(time.time())), *map(b": ".join, headers)]
        has_length = status == 204 or b"content-length" in dict(headers)
        if not has_length and request.version == "1.1":  # for HTTP/1.0, the close marks the end
            self._is_chunked = True
            lines.append(b"transfer-encoding: chunked")
        if not (request.keeps_alive and request.is_whole):
            request.keeps_alive = False
            lines.append(b"connection: close")
        head = b"\r\n".join(lines) + b"\r\n\r\n"
        if has_length:
            self._head = head  # its body comes next, and they go out in one write
        else:
            await self._connection.write(head)


@lru_cache(maxsize=8)
def _opening(status: int, second: int) -> bytes:
    date = formatdate(second, usegmt=True)
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ndate: {date}".encode()
