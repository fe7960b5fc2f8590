"""Accepts connections until a signal has said to drain and the runs are done, since runs may need answers."""

import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable

import trio
from starlette.types import ASGIApp

from codemode.service.http.app import Service
from codemode.service.http.bounds import Bounds
from codemode.service.http.connection import Connection
from codemode.service.http.exchange import converse

_PAUSE_SECONDS = 0.1
_log = logging.getLogger("codemode")


def listen(host: str, port: int, bounds: Bounds) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    listener.setblocking(False)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # connections inherit it: a client that stops reading is dropped
        milliseconds = min(int(bounds.read_timeout * 1000), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


async def serve(
    service: Service, listener: socket.socket, bounds: Bounds, on_ready: Callable[[], None]
) -> None:
    """Returns after SIGTERM or SIGINT, once the runs are done or their time is up, or on a second signal."""
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with service.running(), trio.open_nursery() as tasks:
            tasks.start_soon(accept, service, listener, bounds)
            on_ready()
            await anext(signals)
            tasks.start_soon(_cancel_on_signal, signals, tasks.cancel_scope)
            with trio.move_on_after(bounds.drain_timeout):
                await service.admission.drain()
            tasks.cancel_scope.cancel()


async def _cancel_on_signal(signals: AsyncIterator[int], scope: trio.CancelScope) -> None:
    await anext(signals)
    scope.cancel()


async def accept(service: Service, listener: socket.socket, bounds: Bounds) -> None:
    async with trio.open_nursery() as connections:
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                while True:  # all that wait: under load, a turn of the event loop can be long
                    sock, _ = listener.accept()
                    if len(connections.child_tasks) < bounds.max_connections:
                        connections.start_soon(_attend, sock, service.app, bounds)
                    else:
                        sock.close()
                        break
            except (BlockingIOError, ConnectionError):
                pass
            except OSError as error:  # out of descriptors, most likely
                _log.error("cannot accept a connection: %s", error)
                await trio.sleep(_PAUSE_SECONDS)


async def _attend(sock: socket.socket, app: ASGIApp, bounds: Bounds) -> None:
    with sock:
        try:
            async with Connection(sock).open() as connection:
                await converse(connection, app, bounds.read_timeout)
        except Exception:  # it must not end the other connections
            _log.debug("a connection failed", exc_info=True)
