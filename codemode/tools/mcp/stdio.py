"""Starts an MCP server's program, in a sandbox if it has a policy, and carries its messages.

The SDK's own transport takes no process of ours, hides how one ended, and reads lines of any size.
"""

import json
import logging
import os
import re
import shutil
import signal
import subprocess
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import anyio
import psutil
import trio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

import sandbox
from codemode.tools.mcp.config import Server
from sandbox.installs import python_packages
from sandbox.paths import within

logger = logging.getLogger(__name__)

_PATIENCE = 2.0  # seconds to exit after its input ends, and again after SIGTERM
_LAST_WORDS = 0.2  # seconds more to read its pipes, which a child that it left may hold open
_READ_BYTES = 2**20


class Program:
    """One life of a server's process."""

    def __init__(self, server: Server, max_message: int) -> None:
        self.ending = ""
        """How it ended, if it did so by itself."""
        self._server, self._max_message = server, max_message
        self._process: subprocess.Popen[bytes] | sandbox.Process | None = None
        self._has_answered = False

    def cpu_time(self) -> float:
        """Of its whole tree. This tells a server that is slow to start from one that hangs."""
        try:
            root = psutil.Process(self._process.pid) if self._process else None
            tree = [root, *root.children(recursive=True)] if root else []
            return sum(sum(process.cpu_times()[:4]) for process in tree)
        except psutil.Error:
            return 0

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        """Runs the program for as long as the block lasts. Gives the messages from it, and those to it."""
        received, incoming = anyio.create_memory_object_stream[SessionMessage]()
        outgoing, to_send = anyio.create_memory_object_stream[SessionMessage]()
        process = self._process = await trio.to_thread.run_sync(self._start)
        with ExitStack() as stack:
            for end in received, incoming, outgoing, to_send:
                stack.callback(end.close)
            stdin, stdout = _stream_of(process.stdin, stack), _stream_of(process.stdout, stack)
            stderr = _stream_of(process.stderr, stack) if process.stderr else None

            async def read(scope: trio.CancelScope) -> None:
                with scope:
                    async with trio.open_nursery() as readers:
                        if stderr:
                            readers.start_soon(_relay, stderr)
                        await self._read(stdout, received)

            async with trio.open_nursery() as pipes:
                # It is read until it has gone, even after a cancellation: a full pipe would keep it alive.
                reading = trio.CancelScope(shield=True)
                pipes.start_soon(read, reading)
                pipes.start_soon(_write, to_send, stdin, received)
                try:
                    yield incoming, outgoing
                finally:
                    incoming.close()
                    stdin.close()
                    with trio.CancelScope(shield=True):
                        await self._stop(process)
                    reading.deadline = trio.current_time() + _LAST_WORDS
                    pipes.cancel_scope.cancel()

    def _start(self) -> "subprocess.Popen[bytes] | sandbox.Process":
        server = self._server
        command = [server.command, *map(str, server.args)]
        env = {name: str(value) for name, value in server.env.items()}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": server.cwd}
        if server.policy:
            cwd = pipes["cwd"] = os.path.abspath(server.cwd or ".")
            policy = _with_installation(server.policy, command, cwd, env)
            return sandbox.spawn(command, policy=policy, env=env, **pipes)
        return subprocess.Popen(command, env=get_default_environment() | env, start_new_session=True, **pipes)

    async def _read(self, stdout: trio.lowlevel.FdStream, received: MemoryObjectSendStream[Any]) -> None:
        line = bytearray()
        with received, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            while len(line) <= self._max_message and (data := await stdout.receive_some(_READ_BYTES)):
                *ends, start = data.split(b"\n")
                for end in ends:
                    line += end
                    message, line = _parse(line.decode(errors="replace")), bytearray()
                    if message:
                        self._has_answered = True
                        await received.send(SessionMessage(message))
                line += start
            self._has_answered = True  # It has closed its output, so it is about to exit.
        del line
        async for _ in stdout:
            pass

    async def _stop(self, process: "subprocess.Popen[bytes] | sandbox.Process") -> None:
        """One that never answered is not waited for, since it is unlikely to be reading its input."""
        self.ending = await _ending_of(process, _PATIENCE if self._has_answered else 0)
        if isinstance(process, sandbox.Process):
            process.kill()
            await _ending_of(process, _PATIENCE)
            process.abandon()
            return
        for number in signal.SIGTERM, signal.SIGKILL:
            if process.poll() is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, number)
                await _ending_of(process, _PATIENCE)


async def _ending_of(process: "subprocess.Popen[bytes] | sandbox.Process", patience: float) -> str:
    """Empty if it still runs after `patience` seconds."""
    deadline = trio.current_time() + patience
    while True:
        if isinstance(process, subprocess.Popen):
            if (code := process.poll()) is not None:
                return f"with status {code}" if code >= 0 else f"on signal {-code}"
        elif process.exited.done():
            exit = process.exited.result()
            return f"at its {exit.limit} limit" if exit.limit else f"with status {exit.exit_code}"
        if trio.current_time() >= deadline:
            return ""
        await trio.sleep(0.005)


def _stream_of(pipe: IO[bytes] | None, stack: ExitStack) -> trio.lowlevel.FdStream:
    assert pipe
    with pipe:
        stream = trio.lowlevel.FdStream(os.dup(pipe.fileno()))
    stack.callback(stream.close)
    return stream


async def _write(
    to_send: MemoryObjectReceiveStream[SessionMessage],
    stdin: trio.lowlevel.FdStream,
    received: MemoryObjectSendStream[Any],
) -> None:
    try:
        with to_send:
            async for one in to_send:
                await stdin.send_all(
                    f"{one.message.model_dump_json(by_alias=True, exclude_unset=True)}\n".encode()
                )
    except (trio.BrokenResourceError, trio.ClosedResourceError):
        received.close()  # Otherwise its requests would wait for ever.


async def _relay(stderr: trio.lowlevel.FdStream) -> None:
    """A sandbox is given a pipe, since it could reopen a file or type into a terminal."""
    async for data in stderr:
        with suppress(OSError):
            await trio.to_thread.run_sync(partial(os.write, 2, data), abandon_on_cancel=True)


def _parse(line: str) -> types.JSONRPCMessage | None:
    """Servers print banners among their messages. A reply that cannot be read fails its own request."""
    try:
        return types.jsonrpc_message_adapter.validate_json(line, by_name=False)
    except ValueError:
        logger.debug("an MCP server wrote a line that is no message: %.200r", line)
    with suppress(ValueError, RecursionError):
        match json.loads(line):
            case {"id": int() | str() as number} as reply if "method" not in reply:
                error = types.ErrorData(code=types.PARSE_ERROR, message="the server's reply cannot be read")
                return types.JSONRPCError(jsonrpc="2.0", id=number, error=error)
    return None


def _with_installation(
    policy: sandbox.Policy, command: list[str], cwd: str, env: dict[str, str]
) -> sandbox.Policy:
    own = _script(command, cwd)
    if not policy.system:  # With system folders, every command gets its installation.
        own += python_packages(command[0], env.get("PATH") or os.environ.get("PATH", os.defpath), cwd)
    # A second grant would make what is writable read-only, or open what is hidden.
    granted = [*policy.read, *policy.write, *([] if policy.working_directory == "none" else [cwd])]
    own = [path for path in own if not within(os.path.abspath(path), granted)]
    return policy.grant(read=[*own, *_node_modules(command, cwd, env)])


def _script(command: list[str], cwd: str) -> list[str]:
    """The file that an interpreter is told to run, since that is the server's program."""
    if not re.fullmatch(r"(python|pypy|node|ruby|perl|php|bash|sh)[\d.]*", os.path.basename(command[0])):
        return []
    for index, argument in enumerate(command[1:]):
        if argument in ("-c", "-m", "-e", "--eval"):
            break
        # After an option, a file may be that option's value, as in `--env-file .env`.
        if not argument.startswith("-") and (
            index == 0 or re.search(r"\.(py|[cm]?[jt]s|rb|pl|php|sh)$", argument)
        ):
            return [path] if os.path.isfile(path := os.path.join(cwd, argument)) else []
    return []


def _node_modules(command: list[str], cwd: str | None, env: dict[str, str]) -> list[Path]:
    """A Node program that npm installed in a folder cannot start without the packages beside it."""
    program = command[0] if "/" in command[0] else shutil.which(command[0], path=env.get("PATH")) or ""
    files = [os.path.join(cwd or "", name) for name in (program, *command[1:2])]
    paths = [Path(file).resolve() for file in files if os.path.isfile(file)]
    found = ([folder for folder in path.parents if folder.name == "node_modules"] for path in paths)
    return [folders[-1] for folders in found if folders]
