"""One sandbox that lasts for a sample, so that its /tmp and its background processes outlive each command."""

import json
import os
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import anyio
import anyio.to_thread

import sandbox
from sandbox.init.cleanup import remove_tree

_CHUNK = 1 << 20


class Stopped(Exception):
    """A request got no reply. The message says why."""


class Tail:
    """The last `size` bytes of a stream."""

    def __init__(self, size: int) -> None:
        self.data, self._size = bytearray(), size

    def add(self, data: bytes) -> None:
        self.data += data
        del self.data[: max(0, len(self.data) - self._size)]

    def text(self) -> str:
        return self.data.decode(errors="replace")


class Client:
    """Starts `server.py` under `policy` on first use, in a new folder, and again if a limit has ended it."""

    def __init__(self, policy: sandbox.Policy, limits: sandbox.Limits, backend: str) -> None:
        if not policy.processes:
            raise sandbox.PolicyError(f"policy {policy.name!r} allows no commands; extend `workspace`")
        self._policy = replace(policy, working_directory="write")
        self._limits, self._backend = limits, backend
        self._folder = tempfile.mkdtemp(prefix="codemode-sample-")
        self._lock = anyio.Lock()
        self._running: tuple[sandbox.Process, socket.socket] | None = None
        self._is_closed = False

    async def start(self) -> tuple[sandbox.Process, socket.socket]:
        async with self._lock:
            if self._is_closed:
                raise sandbox.SandboxUnavailable("this sample's sandbox has been cleaned up")
            if self._running is None or self._running[0].exited.done():
                await anyio.to_thread.run_sync(self._restart)
            assert self._running
            return self._running

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if not self._is_closed:
                    self._is_closed = True
                    await anyio.to_thread.run_sync(self._stop)
                    await anyio.to_thread.run_sync(remove_tree, self._folder)

    def _stop(self) -> None:
        running, self._running = self._running, None
        if running:
            with running[0], running[1]:
                pass

    def _restart(self) -> None:
        self._stop()
        source = Path(__file__).with_name("server.py").read_text()
        with ExitStack() as undo:
            ours, theirs = socket.socketpair()
            undo.enter_context(ours).setblocking(False)
            with theirs:
                theirs.setblocking(True)  # whatever the program's default timeout is
                # The base interpreter brings none of the evaluation's own packages, which may hold answers.
                python = getattr(sys, "_base_executable", sys.executable)
                process = sandbox.spawn(
                    [python, "-I", "-S", "-c", source, str(theirs.fileno())],
                    policy=self._policy,
                    backend=self._backend,
                    cwd=self._folder,
                    limits=self._limits,
                    stdout=sandbox.DEVNULL,
                    stderr=sandbox.DEVNULL,
                    pass_fds=[theirs.fileno()],
                )
            undo.pop_all()
        self._running = process, ours

    async def request(self, request: list[object], stdin: bytes, stdout: Tail, stderr: Tail) -> int:
        """An exit status, or a negative error number. Cancelling it kills the command's process group."""
        process, requests = await self.start()
        with ExitStack() as stack:
            with ExitStack() as sent:
                # These are sockets and pipes, never files, and the sandbox gets only its own ends.
                channel, theirs = socket.socketpair()
                stack.enter_context(channel).setblocking(False)
                sent.enter_context(theirs).setblocking(True)
                ends, passed = [], [theirs.fileno()]
                for is_input in (True, False, False):
                    far, near = os.pipe() if is_input else os.pipe()[::-1]
                    sent.callback(os.close, far)
                    ends.append(stack.enter_context(open(near, "wb" if is_input else "rb", buffering=0)))
                    os.set_blocking(near, False)
                    passed.append(far)
                async with self._lock:
                    with suppress(ConnectionError):  # It has died, which the missing reply will show.
                        await anyio.wait_writable(requests)
                        socket.send_fds(requests, [b"!"], passed)

            async def feed() -> None:
                await _write(channel.fileno(), json.dumps(request).encode() + b"\n")
                await _write(ends[0].fileno(), stdin)
                ends[0].close()

            async with anyio.create_task_group() as tasks:
                tasks.start_soon(feed)
                tasks.start_soon(_collect, ends[1].fileno(), stdout)
                tasks.start_soon(_collect, ends[2].fileno(), stderr)
                await _collect(channel.fileno(), reply := Tail(8))
                tasks.cancel_scope.cancel()  # A process in the background may hold the pipes open.
            stdout.add(ends[1].read(_CHUNK) or b"")
            stderr.add(ends[2].read(_CHUNK) or b"")
        with suppress(ValueError):
            return int(reply.data)
        with anyio.move_on_after(1):
            limit = (await sandbox.resolved(process.exited)).limit
            cause = f"at its {limit} limit" if limit else "by one of its own commands"
            raise Stopped(f"the sandbox was stopped {cause}; only the working directory's files are left")
        raise Stopped("the process that waited for the command was killed")


async def _write(fd: int, data: bytes) -> None:
    pending = memoryview(data)
    with suppress(ConnectionError):  # The reader wants no more.
        while pending:
            await anyio.wait_writable(fd)
            with suppress(BlockingIOError):
                pending = pending[os.write(fd, pending[:_CHUNK]) :]


async def _collect(fd: int, tail: Tail) -> None:
    with suppress(ConnectionError):
        while True:
            await anyio.wait_readable(fd)
            with suppress(BlockingIOError):
                if not (data := os.read(fd, 1 << 16)):
                    return
                tail.add(data)
