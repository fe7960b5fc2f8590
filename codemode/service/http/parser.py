"""Bytes in, HTTP/1.1 requests out, with no I/O. llhttp does the parsing, with none of its leniencies."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import httptools
from starlette.exceptions import HTTPException

MAX_HEAD = 2**16
MAX_HEADERS = 100
_PIECE = 2**12  # llhttp cannot pause, so this bounds how far it gets ahead of the replies


@dataclass(slots=True)
class Request:
    method: str = ""
    target: bytes = b""
    path: bytes = b""
    query: bytes = b""
    version: str = ""
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    keeps_alive: bool = False
    expects_continue: bool = False
    parts: list[bytes] = field(default_factory=list)
    """Of the body, parsed and not yet taken."""
    is_whole: bool = False


class Parser:
    """Takes bytes as it needs them. A fault is an HTTPException, raised after all that came before it."""

    def __init__(self, take: Callable[[int], bytearray]) -> None:
        self._take = take
        self._llhttp = httptools.HttpRequestParser(self)
        self._incoming = Request()
        self._ready: deque[Request] = deque()
        self._overhead = 0  # bytes since the last that ended a head or a request, or belonged to a body
        self._fault: HTTPException | None = None

    def next_request(self) -> Request | None:
        """As soon as its head is here."""
        while not self._ready:
            if not self._advance():
                return None
        return self._ready.popleft()

    def take_body(self, request: Request) -> bytes:
        """As much more of it as is here."""
        while not request.is_whole and self._advance():
            pass
        parts, request.parts = request.parts, []
        return b"".join(parts)

    def _advance(self) -> bool:
        if self._fault:
            raise self._fault
        if piece := self._take(_PIECE):
            self._feed(piece)
        return bool(piece)

    def _feed(self, piece: bytes | bytearray) -> None:
        self._overhead += len(piece)
        try:
            self._llhttp.feed_data(piece)
        except httptools.HttpParserUpgrade as upgrade:
            # llhttp skips the body of a request that offers HTTP/2, as Java's do. So parse it again without.
            self._llhttp = httptools.HttpRequestParser(self)
            self._feed(_head_without_upgrade(self._incoming) + piece[upgrade.args[0] :])
        except httptools.HttpParserCallbackError as error:
            ours = error.__context__
            self._fault = ours if isinstance(ours, HTTPException) else _malformed(f"{ours!s:.200}")
        except httptools.HttpParserError as error:
            self._fault = _malformed(str(error))
        if self._overhead > MAX_HEAD:
            self._fault = _head_too_large()

    # llhttp calls the rest.

    def on_message_begin(self) -> None:
        self._incoming = Request()

    def on_url(self, part: bytes) -> None:
        self._incoming.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        request = self._incoming
        if request.method:  # a trailer, which must not pass for a header
            return
        if len(request.headers) == MAX_HEADERS:
            raise _head_too_large()
        request.headers.append((name.lower(), value.strip()))

    def on_headers_complete(self) -> None:
        request, llhttp = self._incoming, self._llhttp
        request.method, request.version = llhttp.get_method().decode(), llhttp.get_http_version()
        url = httptools.parse_url(request.target)
        request.path, request.query = url.path or b"/", url.query or b""
        _examine(request)
        request.keeps_alive = request.version == "1.1" and llhttp.should_keep_alive()
        self._overhead = 0
        if not llhttp.should_upgrade():
            self._ready.append(request)

    def on_body(self, part: bytes) -> None:
        self._incoming.parts.append(part)
        self._overhead = 0

    def on_message_complete(self) -> None:
        self._incoming.is_whole, self._overhead = True, 0


def _examine(request: Request) -> None:
    """Refuses what llhttp allows but a proxy in front might read another way."""
    if request.version not in ("1.1", "1.0") or request.method == "CONNECT":
        raise _malformed(f"{request.method} on HTTP/{request.version} is not served")
    hosts = 0
    for name, value in request.headers:
        if name == b"host":
            hosts += 1
        elif name == b"expect":
            request.expects_continue = (value.lower(), request.version) == (b"100-continue", "1.1")
        elif name == b"transfer-encoding" and (value.lower(), request.version) != (b"chunked", "1.1"):
            raise _malformed("the only Transfer-Encoding is chunked, on HTTP/1.1")
    if hosts != 1 and (hosts or request.version == "1.1"):
        raise _malformed("it needs one Host header")


def _head_without_upgrade(request: Request) -> bytes:
    lines = [b"%b %b HTTP/%b" % (request.method.encode(), request.target, request.version.encode())]
    lines += [b"%b:%b" % header for header in request.headers if header[0] != b"upgrade"]
    return b"\r\n".join([*lines, b"", b""])


def _malformed(cause: str) -> HTTPException:
    return HTTPException(400, f"the request is not valid HTTP: {cause}")


def _head_too_large() -> HTTPException:
    return HTTPException(431, f"a request's head is at most {MAX_HEAD:,} bytes and {MAX_HEADERS} headers")
