"""The host's line to its supervisor, which starts with the first sandbox and ends soon after the last."""

import errno
import itertools
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any, Protocol

from sandbox.errors import SandboxUnavailable
from sandbox.init import linux
from sandbox.supervisor import messages, table

# This leaves out the package's own `__init__`, which imports far more than the supervisor needs.
_BOOT = (
    "import sys; sys.modules['sandbox'] = package = type(sys)('sandbox'); package.__path__ = [sys.argv[1]]; "
    "sys.path += sys.argv[3:]; from sandbox.supervisor.main import main; main()"
)
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_LINGER_SECONDS = 0.5  # A program that runs one command after another then pays for one start.


class Listener(Protocol):
    def place(self, client: "Client", id: int, row: "table.Row") -> None:
        """Takes its supervisor, and its id and row there."""

    def hear(self, kind: str, *details: Any) -> None:
        """Takes one of the supervisor's messages, or ("lost",) if the supervisor has died."""


class Client:
    """Its thread hands each of the supervisor's messages to the process that it concerns."""

    def __init__(self) -> None:
        self._listeners: dict[int, Listener] = {}
        self._ids = itertools.count(1)
        self._lock = threading.RLock()  # It keeps the supervisor from being ended under a new listener.
        self._last_used = time.monotonic()
        self.is_open = True
        with ExitStack() as passed, ExitStack() as undo:
            self._socket, theirs = socket.socketpair()
            undo.enter_context(self._socket)
            passed.enter_context(theirs)
            self._socket.setblocking(True)  # whatever the program's default timeout is
            passed.callback(os.close, shared := anonymous_file(b""))
            os.ftruncate(shared, table.size())
            self._table = table.Table(shared)
            self.header = self._table.header
            fds, folders = [theirs.fileno(), shared], []
            if sys.platform == "linux":
                fds.append(_own_pidfd())
                passed.callback(os.close, fds[-1])
            if sys.platform == "linux" and not os.path.exists("/proc/thread-self/children"):
                folders.append(os.path.dirname(os.path.dirname(str(__import__("psutil").__file__))))
            command = [sys.executable, "-I", "-S", "-c", _BOOT, _PACKAGE, " ".join(map(str, fds)), *folders]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, pass_fds=fds, env={}, cwd="/",
                start_new_session=True,
            )  # fmt: skip
            self._thread = threading.Thread(target=self._listen, name="sandbox-supervisor", daemon=True)
            self._thread.start()
            undo.pop_all()

    def register(self, listener: Listener) -> bool:
        """Gives a new process an id and a row of the table. False if this supervisor has ended."""
        with self._lock:
            if not self.is_open:
                return False
            if len(self._listeners) >= (most := self._table.rows):
                raise SandboxUnavailable(f"this program can hold at most {most:,} sandboxed processes")
            while (row := self._table.row(id := next(self._ids)))[table.ID]:
                pass
            row[:] = table.BLANK_ROW
            row[table.ID] = id
            listener.place(self, id, row)  # This comes first, since Ctrl-C may come between the two.
            self._listeners[id] = listener
        return True

    def listeners(self) -> list[Listener]:
        return list(self._listeners.values())

    def forget(self, id: int) -> None:
        self._last_used = time.monotonic()
        self._listeners.pop(id, None)

    def send(self, operation: int, id: int = 0, argument: int = 0, fds: list[int] | None = None) -> None:
        request = messages.REQUEST.pack(operation, id, argument)
        try:
            socket.send_fds(self._socket, [request], fds) if fds else self._socket.send(request)
        except OSError as error:
            if self.is_open and not isinstance(error, ConnectionError):  # Otherwise "lost" is on its way.
                raise

    def close_if_idle(self, seconds: float = 0) -> None:
        with self._lock:
            if self._listeners or not self.is_open or time.monotonic() < self._last_used + seconds:
                return
            self.is_open = False
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _listen(self) -> None:
        inbox, poll = bytearray(), select.poll()
        poll.register(self._socket, select.POLLIN)
        with suppress(ConnectionError):
            while True:
                if not poll.poll(_LINGER_SECONDS * 1000):
                    self._process.send_signal(signal.SIGCONT)  # Nothing else would undo a stray SIGSTOP.
                    self.close_if_idle(_LINGER_SECONDS)
                elif data := self._socket.recv(1 << 16):
                    inbox += data
                    self._deliver(inbox)
                else:
                    break
        with self._lock:
            self.is_open = False
        self._process.send_signal(signal.SIGCONT)
        self._process.wait()
        self._socket.close()
        del self._table  # Its descriptor closes with the last view of it.
        self.header = [0.0, 0.0]
        for listener in self.listeners():
            listener.hear("lost")

    def _deliver(self, inbox: bytearray) -> None:
        while len(inbox) >= (end := 4 + int.from_bytes(inbox[:4], "little")):
            kind, id, *details = marshal.loads(inbox[4:end])
            del inbox[:end]
            if listener := self._listeners.get(id):
                listener.hear(kind, *details)


# By process and user, since a fork must not speak for its parent, nor a user for the one that it was.
_clients: dict[tuple[int, int], Client] = {}
_locks: dict[int, threading.RLock] = {}


def current() -> Client:
    """This program's supervisor. It is started if need be, and not waited for."""
    key = os.getpid(), os.geteuid()
    with _locks.setdefault(key[0], threading.RLock()):
        if key not in _clients or not _clients[key].is_open:
            _clients[key] = Client()
        return _clients[key]


def stop_idle_supervisor() -> None:
    """Ends the supervisor now if it has no sandbox left, which it would otherwise do within a second."""
    if client := _clients.get((os.getpid(), os.geteuid())):
        client.close_if_idle()


def anonymous_file(data: bytes) -> int:
    """A descriptor of a file with no name that holds `data`."""
    if sys.platform == "linux":
        fd = linux.call("memfd_create", b"sandbox", 1)
    else:
        import tempfile

        fd, path = tempfile.mkstemp()
        os.unlink(path)
    with open(fd, "wb", closefd=False) as file:
        file.write(data)
        file.seek(0)
    return fd


def _own_pidfd() -> int:
    try:
        return linux.pidfd_open(os.getpid())
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOSYS):
            raise
        raise SandboxUnavailable(
            "the kernel refuses pidfd_open, as gVisor does: use Linux 5.3 or later, and a container runtime "
            "that passes calls on to it, such as runc, or one that boots it, such as Kata"
        ) from None
