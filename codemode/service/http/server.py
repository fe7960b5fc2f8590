"""Accepts connections until a signal says to drain, and the runs are done.

The accept loop is ours because hypercorn's has no bound on connections, lets one connection's exception
end all the others, and stops listening when it drains, while runs still need their clients' answers.
"""

import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable
from math import inf

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.worker_context import WorkerContext

from codemode.service.http.app import Service
from codemode.service.http.bounds import Bounds
from codemode.service.http.connection import Connection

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
    app, config, context = ASGIWrapper(service.app), _config(bounds), WorkerContext(None)  # type: ignore[arg-type]

    async def attend(sock: socket.socket) -> None:
        with sock:
            try:
                sock.setblocking(False)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await Connection(sock, config).serve(app, context)
            except Exception:
                _log.debug("a connection failed", exc_info=True)

    async with trio.open_nursery() as connections:
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                while True:  # all that wait: under load, a turn of the event loop can be long
                    sock, _ = listener.accept()
                    if len(connections.child_tasks) < bounds.max_connections:
                        connections.start_soon(attend, sock)
                    else:
                        sock.close()
                        break
            except (BlockingIOError, ConnectionError):
                pass
            except OSError as error:  # out of descriptors, most likely
                _log.error("cannot accept a connection: %s", error)
                await trio.sleep(_PAUSE_SECONDS)


def _config(bounds: Bounds) -> Config:
    config = Config()
    config.errorlog = _log
    config.include_server_header = False
    config.keep_alive_timeout = bounds.read_timeout
    config.keep_alive_max_requests = 2**62
    # When this queue is full, hypercorn cannot finish a request that was refused before its body was read.
    # The guard reads a body as fast as it comes, so none builds up.
    config.max_app_queue_size = inf  # type: ignore[assignment]
    return config
