"""Accepts connections and hands each to hypercorn's trio worker, until a signal says to drain.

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
from hypercorn.events import Event, Updated
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext

from codemode.service.http.app import Service
from codemode.service.http.bounds import Bounds

_log = logging.getLogger("codemode")


def listen(host: str, port: int, bounds: Bounds) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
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
            tasks.start_soon(_accept, service, listener, bounds)
            on_ready()
            await anext(signals)
            tasks.start_soon(_cancel_on_signal, signals, tasks.cancel_scope)
            with trio.move_on_after(bounds.drain_timeout):
                await service.admission.drain()
            tasks.cancel_scope.cancel()


async def _cancel_on_signal(signals: AsyncIterator[int], scope: trio.CancelScope) -> None:
    await anext(signals)
    scope.cancel()


async def _accept(service: Service, listener: socket.socket, bounds: Bounds) -> None:
    config = Config()
    config.errorlog = _log
    config.include_server_header = False
    config.keep_alive_timeout = bounds.read_timeout
    config.keep_alive_max_requests = 2**62
    # When this queue is full, hypercorn cannot finish a request that was refused before its body was read.
    # The guard reads a body as fast as it comes, so none builds up.
    config.max_app_queue_size = inf  # type: ignore[assignment]
    app, context = ASGIWrapper(service.app), WorkerContext(None)  # type: ignore[arg-type]
    places = trio.CapacityLimiter(bounds.max_connections)

    async def attend(stream: trio.SocketStream) -> None:
        if places.available_tokens:
            async with places:
                try:
                    await _Connection(app, config, context, {}, stream)  # type: ignore[arg-type]
                except Exception:
                    _log.debug("a connection failed", exc_info=True)

    await trio.serve_listeners(attend, [trio.SocketListener(trio.socket.from_stdlib_socket(listener))])


class _Connection(TCPServer):
    """Times idleness by a deadline. hypercorn's own timer is a task that keeps a closed socket open."""

    async def _read_data(self) -> None:
        await self.idle_task.stop()
        with trio.move_on_after(self.config.keep_alive_timeout) as self._reading:
            await super()._read_data()

    async def protocol_send(self, event: Event) -> None:
        if isinstance(event, Updated):
            self._reading.relative_deadline = self.config.keep_alive_timeout if event.idle else inf
        else:
            await super().protocol_send(event)
