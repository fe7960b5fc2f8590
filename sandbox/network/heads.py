"""The heads of HTTP/1 messages, as a proxy reads and rewrites them. Bodies pass through untouched."""

import re
from typing import NamedTuple

from sandbox.network.addresses import Address
from sandbox.network.hosts import parse_endpoint

_TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
_FOR_THE_PROXY = ("connection", "keep-alive", "proxy-connection", "proxy-authorization")


class Request(NamedTuple):
    host: str | Address
    port: int
    head: bytes | None
    """What to send to the server first. A tunnel has none."""


def parse_request(head: bytes) -> Request:
    """Raises ValueError, with what to tell the client, unless this is a well-formed request to a proxy."""
    first, *fields = _lines(head)
    if not (line := re.fullmatch(rf"({_TOKEN}) ([!-~\x80-\xff]+) (HTTP/1\.[01])", first)):
        raise ValueError("the request line is malformed")
    if not all(re.fullmatch(rf"{_TOKEN}:[\t -~\x80-\xff]*", field) for field in fields):
        raise ValueError("a header is malformed")
    method, target, version = line.groups()
    if method == "CONNECT":
        host, port = parse_endpoint(target)
        if port is None:
            raise ValueError("CONNECT needs a port")
        return Request(host, port, None)
    if not (url := re.fullmatch(r"(?i)http://([^/?#]*)/?([^#]*)", target)):
        raise ValueError("send a whole http:// URL, or use CONNECT")
    host, port = endpoint = parse_endpoint(url[1])
    # The URL was checked, so it decides which site of a shared server answers, whatever `Host` said.
    fields = [f"Host: {endpoint}", *(field for field in fields if _name(field) != "host")]
    return Request(host, port or 80, _closing(f"{method} /{url[2]} {version}", fields))


def is_interim(head: bytes) -> bool:
    """Whether another response follows this one."""
    return bool(re.match(rb"HTTP/1\.\d 1(?!01)\d\d", head))


def last_response(head: bytes) -> bytes:
    """Tells the client not to use the connection again, since it leads to one server only."""
    first, *fields = _lines(head)
    return _closing(first, fields)


def response(status: str, text: str) -> bytes:
    """The proxy's own answer."""
    body = f"{text}\n".encode()
    return _closing(f"HTTP/1.1 {status}", ["Content-Type: text/plain", f"Content-Length: {len(body)}"]) + body


def _lines(head: bytes) -> list[str]:
    return re.split(r"\r?\n", head.decode("latin-1").rstrip("\r\n"))


def _name(field: str) -> str:
    return field.partition(":")[0].lower()


def _closing(first: str, fields: list[str]) -> bytes:
    kept = [field for field in fields if _name(field) not in _FOR_THE_PROXY]
    connection = "upgrade, close" if "upgrade" in map(_name, kept) else "close"
    return "\r\n".join([first, *kept, f"Connection: {connection}", "", ""]).encode("latin-1")
