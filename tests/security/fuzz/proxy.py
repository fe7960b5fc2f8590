"""The proxy's reading of a request, held against h11 and urllib. Nothing is looked up or dialled."""

from contextlib import nullcontext, suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

import h11

from sandbox.network import heads
from sandbox.network.hosts import AllowList, Refused
from sandbox.network.proxy import _read_head

ALLOWED = AllowList.parse(["a.test", "*.b.test:443", "127.0.0.1:5432"])
PUBLIC, LISTED = ip_address("8.0.0.1"), (ip_address("127.0.0.1"), 5432)


def seeds():
    for host in (
        "a.test",
        "A.test.",
        "x.b.test",
        "b.test",
        "127.0.0.1",
        "[::ffff:7f00:1]",
        "0x7f.1",
        "localhost",
    ):
        for port in (443, 5432):
            yield f"CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()
        yield f"POST http://{host}/a?b=@c HTTP/1.0\nhost: c.test\nUpgrade: x\nContent-Length: 1\n\n!".encode()
    yield b"GET http://a.test:80@c.test/ HTTP/1.1\r\nConnection: keep-alive\r\nProxy-Authorization: a\r\n\r\n"
    yield b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nConnection: keep-alive\r\n\r\n"


class Client:
    def __init__(self, data, size):
        self._pieces = (data[start : start + size] for start in range(0, len(data), size))

    def recv(self, _):
        return next(self._pieces, b"")


def is_listed(name, port):
    return name == "a.test" or (name.endswith(".b.test") and port == 443)


def check(data):
    try:
        head, rest = _read_head(Client(data, 1 << 16), b"")
    except ValueError:
        return None
    assert (head + rest, _read_head(Client(data, 3), b"")[0]) == (data, head)
    heads.is_interim(head)
    assert heads.last_response(head).endswith(b"close\r\n\r\n")  # The same bytes could come from a server.
    try:
        host, port, forwarded = heads.parse_request(head)
    except ValueError as error:
        return heads.response("400 Bad Request", str(error))
    method, written, _ = head.decode("latin-1").split(" ", 2)
    url = urlsplit(f"//{written}" if method == "CONNECT" else written)
    name = url.hostname.removesuffix(".")
    assert (url.port or 80) == port
    if forwarded:
        check_forwarded(forwarded, host)

    def resolve(asked):
        assert asked == name and is_listed(name, port), "a name that is not listed was looked up"
        return [PUBLIC, LISTED[0], ip_address("10.0.0.1")]

    with suppress(Refused):
        for address in ALLOWED.route(host, port, resolve, ()):
            assert (address, port) == LISTED or (address == PUBLIC and is_listed(name, port))
    return None


def check_forwarded(head, host):
    """The server must see one request, and that for the host that was checked."""
    assert head.index(b"\r\n\r\n") == len(head) - 4
    assert head.count(b"\r") == head.count(b"\n") == head.count(b"\r\n")
    assert b"\nproxy-authorization:" not in head.lower()
    server = h11.Connection(h11.SERVER)
    server.receive_data(head)
    with suppress(h11.RemoteProtocolError):
        [site] = [value for name, value in server.next_event().headers if name == b"host"]
        assert urlsplit(f"//{site.decode()}").hostname == str(host)


def target():
    return nullcontext(check)
