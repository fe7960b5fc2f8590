"""One client's socket. A task of its own reads it, so that a hang-up is heard while a request is answered.

Its cancel scopes last from one request to the next, since making them is among the dearest parts of a reply.
"""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Self

import trio

_READ_BYTES = 2**16
_LINGER_SECONDS = 2


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._unread = sock, bytearray()
        self._has_hung_up = self._cancels = False
        self._lifetime, self._alarm = trio.CancelScope(), trio.CancelScope()
        self._news, self._room = trio.lowlevel.ParkingLot(), trio.lowlevel.ParkingLot()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Self]:
        with self._lifetime:
            async with trio.open_nursery() as reader:
                reader.start_soon(self._read)
                yield self
                await self._linger()
                reader.cancel_scope.cancel()

    def cancel_on_hang_up(self, cancels: bool) -> None:
        """Sets whether a hang-up cancels the block of `open`."""
        self._cancels = cancels
        if cancels and self._has_hung_up:
            self._lifetime.cancel()

    def take(self, most: int) -> bytearray:
        data = self._unread[:most]
        del self._unread[:most]
        if self._room:
            self._room.unpark()
        return data

    async def await_more(self, deadline: float) -> bool:
        """Whether there is something to take by `deadline`. Other connections get a turn even if there is."""
        if self._unread:
            await trio.lowlevel.checkpoint()
        while not (self._unread or self._has_hung_up) and trio.current_time() < deadline:
            if deadline < self._alarm.deadline:  # an alarm that goes off early is just set again
                self._alarm.deadline = deadline
            await self._news.park()
        return bool(self._unread)

    async def await_hang_up(self) -> None:
        while not self._has_hung_up:
            await self._news.park()

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._socket)
            except OSError:
                self._hang_up()
                return

    async def _read(self) -> None:
        while not self._has_hung_up:
            with self._alarm:
                while await self._read_some():
                    self._news.unpark_all()
                self._hang_up()
            self._alarm = trio.CancelScope()
            self._news.unpark_all()

    async def _read_some(self) -> bool:
        """False at the end. It keeps only a little ahead of `take`."""
        while len(self._unread) >= _READ_BYTES:
            await self._room.park()
        await trio.lowlevel.wait_readable(self._socket)
        try:
            data = self._socket.recv(_READ_BYTES)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        self._unread += data
        return bool(data)

    async def _linger(self) -> None:
        """Closing on a client that is still sending would reset the connection, and lose it the reply."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        deadline = trio.current_time() + _LINGER_SECONDS
        while await self.await_more(deadline):
            self.take(len(self._unread))

    def _hang_up(self) -> None:
        self._has_hung_up = True
        self._news.unpark_all()
        if self._cancels:
            self._lifetime.cancel()
