"""An HTTP proxy that lets through only what an allow list names. It runs outside the sandbox that it serves.

It is handed its listening sockets, since those are made in the sandbox's own network namespace. The
sockets that it dials with are the host's.
"""

import re
import select
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Self

from sandbox.network import heads
from sandbox.network.addresses import Address, parse_address
from sandbox.network.hosts import AllowList, Endpoint, Refused, Resolver

# These bound what a sandbox can cost the host: two threads, descriptors and buffers for each connection.
_MAX_CONNECTIONS = 128
_CHUNK = 1 << 17
_MAX_HEAD = 1 << 16
_MAX_REFUSED = 100
_HEAD_SECONDS, _DIAL_SECONDS = 30, 10


def system_resolver(name: str) -> list[Address]:
    found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return [parse_address(str(info[4][0]).partition("%")[0]) for info in found]


def own_addresses() -> set[Address]:
    import psutil

    found = [each for interface in psutil.net_if_addrs().values() for each in interface]
    families = (socket.AF_INET, socket.AF_INET6)
    return {parse_address(each.address.partition("%")[0]) for each in found if each.family in families}


class Proxy:
    """Serves one sandbox, on threads of its own, until it is closed.

    `resolve` looks up a listed name, and `own` gives the host's own addresses, to which no name may lead.
    """

    def __init__(
        self,
        allowed: AllowList,
        resolve: Resolver = system_resolver,
        own: Callable[[], Collection[Address]] = own_addresses,
    ) -> None:
        self._allowed, self._resolve, self._own = allowed, resolve, own
        self._changed = threading.Condition()
        self._refused: dict[str, None] = {}
        self._sockets: set[socket.socket] = set()
        self._connections = 0
        self._is_closed = False
        self._acceptors: list[threading.Thread] = []
        self._closing, self._close = socket.socketpair()

    def serve(self, listener: socket.socket) -> None:
        """Answers CONNECT and plain HTTP requests on `listener`, which it now owns."""
        self._listen(listener, self._answer)

    def relay(self, listener: socket.socket, address: Address, port: int) -> None:
        """Joins each connection to `listener`, which it now owns, to one of `AllowList.loopback`."""
        if (address, port) not in self._allowed.loopback:
            raise ValueError(f"{Endpoint(address, port)} is not a listed port of the host's loopback")
        self._listen(listener, partial(self._forward, address, port))

    def take_refused(self) -> list[str]:
        """Each `host:port` that was refused since the last call, once, and at most 100 of them."""
        with self._changed:
            refused, self._refused = self._refused, {}
        return list(refused)

    def close(self) -> None:
        """Closes its listeners and ends every connection."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            _end(*self._sockets)
        _end(self._close)
        for thread in self._acceptors:
            thread.join()
        self._close.close()
        self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _listen(self, listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
        listener.setblocking(False)
        self._acceptors.append(_start(self._accept, listener, handle))

    def _accept(self, listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
        with listener:
            poll = select.poll()
            poll.register(listener, select.POLLIN)
            poll.register(self._closing, select.POLLIN)
            while poll.poll():
                with self._changed:  # Connections past the cap wait in the listener's queue.
                    self._changed.wait_for(lambda: self._is_closed or self._connections < _MAX_CONNECTIONS)
                    if self._is_closed:
                        return
                    try:
                        _start(self._handle, listener.accept()[0], handle)
                        self._connections += 1
                    except (OSError, RuntimeError):  # The client left, or we lack a descriptor or thread.
                        self._changed.wait(0.05)

    def _handle(self, client: socket.socket, handle: Callable[[socket.socket], None]) -> None:
        try:
            with suppress(OSError), self._held(client):
                handle(client)
        finally:
            with self._changed:
                self._connections -= 1
                self._changed.notify_all()

    @contextmanager
    def _held(self, connection: socket.socket) -> Iterator[socket.socket]:
        """Closes `connection` after the block, and lets `close` interrupt it until then."""
        with connection:
            with self._changed:
                if self._is_closed:
                    raise ConnectionAbortedError("the proxy is closed")
                self._sockets.add(connection)
            try:
                if connection.family != socket.AF_UNIX:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.settimeout(None)
                yield connection
            finally:
                with self._changed:
                    self._sockets.discard(connection)

    def _dial(self, addresses: list[Address], port: int, stack: ExitStack) -> socket.socket:
        """Connects to the first address that answers. No name is looked up again."""
        failure = OSError("it has no address")
        for address in addresses:
            family = socket.AF_INET if address.version == 4 else socket.AF_INET6
            try:
                with ExitStack() as attempt:
                    server = attempt.enter_context(self._held(socket.socket(family)))
                    server.settimeout(_DIAL_SECONDS)
                    server.connect((str(address), port))
                    server.settimeout(None)
                    stack.push(attempt.pop_all())
                    return server
            except OSError as error:
                failure = error
        raise failure

    def _forward(self, address: Address, port: int, client: socket.socket) -> None:
        with ExitStack() as stack:
            _join(client, self._dial([address], port, stack))

    def _answer(self, client: socket.socket) -> None:
        with ExitStack() as stack:
            try:
                head, early = _read_head(client, b"", time.monotonic() + _HEAD_SECONDS)
                host, port, head_for_server = heads.parse_request(head)
            except ValueError as error:
                return _turn_away(client, "400 Bad Request", str(error))
            try:
                server = self._dial(self._allowed.route(host, port, self._resolve, self._own()), port, stack)
            except Refused as refusal:
                with self._changed:
                    if len(self._refused) < _MAX_REFUSED:
                        self._refused[str(Endpoint(host, port))] = None
                return _turn_away(client, "403 Forbidden", str(refusal))
            except OSError as error:
                return _turn_away(client, "502 Bad Gateway", f"cannot reach {Endpoint(host, port)}: {error}")
            if head_for_server is None:
                client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            server.sendall((head_for_server or b"") + early)
            return _join(client, server, is_http=head_for_server is not None)


def _start(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="sandbox-proxy", daemon=True)
    thread.start()
    return thread


def _end(*connections: socket.socket) -> None:
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _read_head(source: socket.socket, start: bytes, deadline: float | None = None) -> tuple[bytes, bytes]:
    """A message's head, and what was read past it."""
    data, searched = bytearray(start), 0
    while not (end := re.compile(rb"\n\r?\n").search(data, searched, _MAX_HEAD)):
        if len(data) >= _MAX_HEAD:
            raise ValueError(f"the head is over {_MAX_HEAD} bytes")
        searched = max(0, len(data) - 2)
        if deadline:
            source.settimeout(max(deadline - time.monotonic(), 0.001))
        if not (more := source.recv(_MAX_HEAD)):
            raise ValueError("the head is cut short")
        data += more
    if deadline:
        source.settimeout(None)
    return bytes(data[: end.end()]), bytes(data[end.end() :])


def _turn_away(client: socket.socket, status: str, reason: str) -> None:
    client.sendall(heads.response(status, reason))
    client.shutdown(socket.SHUT_WR)
    # Closing with a body unread would reset the connection, and the client would miss the reason.
    client.settimeout(1)
    deadline = time.monotonic() + 5
    while client.recv(_CHUNK) and time.monotonic() < deadline:
        pass


def _join(client: socket.socket, server: socket.socket, is_http: bool = False) -> None:
    """Copies both ways until both have ended."""
    sending = _start(_copy, client, server)
    try:
        if is_http:
            head, rest = _read_head(server, b"")
            while heads.is_interim(head):
                client.sendall(head)
                head, rest = _read_head(server, rest)
            client.sendall(heads.last_response(head) + rest)
        _copy(server, client)
    except ValueError as error:
        with suppress(OSError):
            client.sendall(heads.response("502 Bad Gateway", f"in the server's answer, {error}"))
        _end(client, server)
    except OSError:
        _end(client, server)
    finally:
        sending.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    buffer = memoryview(bytearray(_CHUNK))
    try:
        while size := source.recv_into(buffer):
            try:
                sink.sendall(buffer[:size])
            except OSError:  # It wants no more, but what it has already answered is still to be passed on.
                return _end(sink)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        _end(source, sink)
    return None
