"""One client's socket, beneath hypercorn's HTTP/1.1 protocol.

This takes the place of hypercorn's own `TCPServer`, which spends a task on each idle spell and three
locked writes on each reply, keeps closed sockets open, and gives a handler no cheap way to hear of a hang-up.
"""

import socket
from math import inf

import h11
import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.trio.task_group import TaskGroup
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import AppWrapper, ConnectionState
from starlette.types import Scope

_READ_BYTES = 2**16


def while_connected(scope: Scope) -> trio.CancelScope:
    """A scope that is cancelled when the request's client goes away."""
    connection: Connection = scope["state"][__name__]
    connection.dependent = trio.CancelScope()
    if connection.is_closed:
        connection.dependent.cancel()
    return connection.dependent


class _Protocol(H11Protocol):
    async def _check_protocol(self, event: h11.Request) -> None:
        """Ignores an offer of HTTP/2, where one connection could hold a hundred requests."""


class Connection:
    def __init__(self, sock: socket.socket, config: Config) -> None:
        self.is_closed = False
        self.dependent = trio.CancelScope()
        self._socket, self._config = sock, config
        self._reading = trio.move_on_after(config.keep_alive_timeout)
        self._head = b""

    async def serve(self, app: AppWrapper, context: WorkerContext) -> None:
        async with TaskGroup() as tasks:
            state = ConnectionState({__name__: self})
            protocol = _Protocol(app, self._config, context, tasks, state, False, None, None, self._handle)
            try:
                with self._reading:
                    while data := await self._read():
                        await protocol.handle(RawData(data))
            finally:
                self._close()
            await protocol.handle(Closed())

    async def _read(self) -> bytes:
        await trio.lowlevel.wait_readable(self._socket)
        try:
            return self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return await self._read()
        except OSError:
            return b""

    async def _handle(self, event: Event) -> None:
        if isinstance(event, Updated):
            self._reading.deadline = (
                trio.current_time() + self._config.keep_alive_timeout if event.idle else inf
            )
        elif not isinstance(event, RawData):
            self._close()
        elif event.data.startswith(b"HTTP/1.1 200") and b"\r\ncontent-length:" in event.data:
            self._head += event.data  # its body comes next, and they go out together
        else:
            data, self._head = self._head + event.data, b""
            await self._write(memoryview(data))

    async def _write(self, data: memoryview) -> None:
        while data and not self.is_closed:
            try:
                data = data[self._socket.send(data) :]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._socket)
            except OSError:
                self._close()

    def _close(self) -> None:
        self.is_closed = True
        self.dependent.cancel()
        self._reading.cancel()
        try:
            self._socket.shutdown(socket.SHUT_RDWR)  # this also wakes a write that waits
        except OSError:
            pass
