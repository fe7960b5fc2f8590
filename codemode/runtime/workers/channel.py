"""The host's ends of a worker's socket and output pipes. Nothing here blocks unless asked to."""

import os
import select
import selectors
import socket
import threading
from collections import deque
from itertools import islice

from codemode.runtime.files.stdin import StdinPipe

READ_BYTES = 2**16
_LARGE_BUFFER = 2**21  # once the usual one has filled: each refill costs the worker a wake-up call
_PARTS_PER_WRITE = 512


class Channel:
    stdin: StdinPipe | None = None

    def __init__(self, has_stdin: bool = False) -> None:
        """`has_stdin` is for a worker that cannot be handed its standard input once it has started."""
        # One object owns the socket throughout: Ctrl-C could drop a temporary one, which would close it.
        self.socket, far_socket = socket.socketpair()
        self._fds: list[int] = []
        self.far_ends = [far_socket.detach()]
        """The worker's socket, stdout, stderr and perhaps stdin, until they are handed over."""
        try:
            for _ in range(2):
                near, far = os.pipe()
                self._fds.append(near)
                self.far_ends.append(far)
            if has_stdin:
                self.stdin = StdinPipe()
                self.far_ends.append(os.dup(self.stdin.reader))
        except OSError:
            if self.stdin:
                self.stdin.close()
            self.socket.close()
            for fd in (*self._fds, *self.far_ends):
                os.close(fd)
            raise
        self.fd, (self.stdout, self.stderr) = self.socket.fileno(), self._fds
        self.socket.setblocking(False)
        self.doorbell = -1
        self.backlog = 0
        self.is_closed = False
        self.is_broken = False
        """Whether the worker went without reading all that was sent."""
        self._is_ringing = False
        self._outbox: deque[bytes | memoryview] = deque()
        self._lock = threading.Lock()  # other threads ring and hang up, and must never hit a reused number
        self._selector: selectors.BaseSelector | None = None
        self._interest = dict.fromkeys((self.fd, *self._fds), select.POLLIN)
        self._poll = select.poll()
        for fd in self._interest:
            self._poll.register(fd, select.POLLIN)
        self.poll = self._poll.poll

    def close_far_ends(self) -> None:
        while self.far_ends:
            os.close(self.far_ends.pop())

    def send(self, head: bytes, body: bytes, tail: bytes) -> None:
        if len(body) < READ_BYTES:
            self._outbox.append(line := head + body + tail)
            self.backlog += len(line)
        else:
            self._outbox += head, body, tail
            self.backlog += len(head) + len(body) + len(tail)

    def flush(self) -> None:
        outbox = self._outbox
        while outbox:
            try:
                if len(outbox) == 1:
                    sent = os.write(self.fd, outbox[0])
                else:
                    sent = os.writev(self.fd, list(islice(outbox, _PARTS_PER_WRITE)))
            except BlockingIOError:
                if self._interest.get(self.fd) == select.POLLIN:
                    self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LARGE_BUFFER)
                    self._watch(self.fd, select.POLLIN | select.POLLOUT)
                return
            except ConnectionError:  # reading will find the worker gone
                sent, self.is_broken = self.backlog, True
            self.backlog -= sent
            if not self.backlog:
                outbox.clear()
                break
            while sent >= len(outbox[0]):
                sent -= len(outbox.popleft())
            outbox[0] = memoryview(outbox[0])[sent:]
        if self._interest.get(self.fd, select.POLLIN) != select.POLLIN:
            self._watch(self.fd, select.POLLIN)

    def waitable(self) -> int:
        """One descriptor for an event loop to wait on, readable when `poll` has something."""
        if not self._selector:
            self._selector = selectors.DefaultSelector()
            for fd, events in self._interest.items():
                self._selector.register(fd, _as_selector_events(events))
        return self._selector.fileno()  # type: ignore[attr-defined, no-any-return]

    def _watch(self, fd: int, events: int) -> None:
        if self._selector:
            change = self._selector.modify if fd in self._interest else self._selector.register
            change(fd, _as_selector_events(events))
        self._interest[fd] = events
        self._poll.register(fd, events)

    def ignore(self, fd: int) -> None:
        """Stops watching a pipe or socket that has reached its end."""
        del self._interest[fd]
        self._poll.unregister(fd)
        if self._selector:
            self._selector.unregister(fd)

    def open_doorbell(self) -> None:
        if self.doorbell < 0:
            doorbell, self._button = os.pipe()
            self._fds += doorbell, self._button
            self.doorbell = doorbell
            self._watch(self.doorbell, select.POLLIN)

    def ring(self) -> None:
        """Wakes whoever waits on this channel. Any thread may."""
        with self._lock:
            if self.doorbell >= 0 and not (self._is_ringing or self.is_closed):
                self._is_ringing = True
                os.write(self._button, b"\0")

    def answer_doorbell(self) -> None:
        """Call it before looking for what the ring was about."""
        os.read(self.doorbell, 1)
        self._is_ringing = False

    def hang_up(self, _: object = None) -> None:
        """Makes the socket read as ended, and wakes whoever has seen that already. Any thread may."""
        with self._lock:
            if not self.is_closed:
                try:
                    self.socket.shutdown(socket.SHUT_RDWR)
                except OSError:  # macOS refuses where the other end has gone.
                    pass
        self.ring()

    def wait_for_hang_up(self, seconds: float) -> bool:
        hang_ups = select.poll()
        hang_ups.register(self.fd, select.POLLHUP)
        return bool(hang_ups.poll(seconds * 1000))

    def close(self) -> None:
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
        if self._selector:
            self._selector.close()
        if self.stdin:
            self.stdin.close()
        self.socket.close()
        for fd in self._fds:
            os.close(fd)
        self._outbox.clear()


def _as_selector_events(events: int) -> int:
    return selectors.EVENT_READ | (selectors.EVENT_WRITE if events & select.POLLOUT else 0)
