"""One client's socket. A task of its own reads it, so that a hang-up is heard while a request is answered."""

import socket
from contextlib import suppress

import trio

_READ_BYTES = 2**16
_LINGER_SECONDS = 2


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._unread = sock, bytearray()
        self._has_hung_up = False
        self._dependent = trio.CancelScope()
        self._news, self._room = trio.lowlevel.ParkingLot(), trio.lowlevel.ParkingLot()

    async def read(self) -> None:
        """Reads a little ahead of `take`, until the client hangs up."""
        while True:
            while len(self._unread) >= _READ_BYTES:
                await self._room.park()
            await trio.lowlevel.wait_readable(self._socket)
            try:
                data = self._socket.recv(_READ_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                data = b""
            if not data:
                return self._hang_up()
            self._unread += data
            self._news.unpark_all()

    def take(self, most: int) -> bytearray:
        data = self._unread[:most]
        del self._unread[:most]
        if self._room:
            self._room.unpark()
        return data

    async def await_more(self, deadline: float) -> bool:
        """Whether there is something to take by `deadline`. Other connections get a turn even if there is."""
        if self._unread or self._has_hung_up:
            await trio.lowlevel.checkpoint()
        else:
            with trio.move_on_at(deadline):
                await self._news.park()
        return bool(self._unread)

    async def await_hang_up(self) -> None:
        while not self._has_hung_up:
            await self._news.park()

    def while_open(self) -> trio.CancelScope:
        """A scope that is cancelled when the client hangs up."""
        self._dependent = trio.CancelScope()
        if self._has_hung_up:
            self._dependent.cancel()
        return self._dependent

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

    async def finish(self) -> None:
        """Closing on a client that is still sending would reset the connection, and lose it the reply."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        with trio.move_on_after(_LINGER_SECONDS) as lingering:
            while await self.await_more(lingering.deadline):
                self.take(_READ_BYTES)

    def _hang_up(self) -> None:
        self._has_hung_up = True
        self._news.unpark_all()
        self._dependent.cancel()
