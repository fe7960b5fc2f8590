"""The host's side of `sandbox.init`: starts it with a plan, and hears how the command ended."""

import marshal
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from sandbox.backends.base import HOME, Job, Scratch, Tree, rlimits
from sandbox.init import linux

_BOOT = "import sys; sys.path.append(sys.argv[2]); from init.main import main; main()"
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class PlannedTree(Tree):
    def __init__(
        self,
        job: Job,
        plan: dict[str, Any],
        scratch: Scratch,
        cleanup: ExitStack,
        wrapper: Sequence[str] = (),
    ) -> None:
        self.launchers = 2 if wrapper else 1
        self._reports = b""
        self.scratch = scratch
        self._channel, theirs = socket.socketpair()
        cleanup.enter_context(self._channel)
        self._channel.setblocking(True)  # whatever the program's default timeout is
        theirs.setblocking(True)
        with theirs, ExitStack() as passed:
            # A fork of the host keeps the channel open, so where it can the init watches the host itself.
            host = [linux.pidfd_open(os.getpid())] if sys.platform == "linux" else []
            for fd in host:
                passed.callback(os.close, fd)
            common = {
                "command": list(job.command),
                "env": job.environment(scratch.path),
                "cwd": job.directory(scratch.path),
                "pass_fds": job.pass_fds,
                "rlimits": rlimits(),
                "scratch": scratch.path,
                "home": HOME,
                "host": host,
            }
            message = marshal.dumps(common | plan)
            init = [sys.executable, "-I", "-S", "-c", _BOOT, str(theirs.fileno()), _PACKAGE]
            self.top = job.start([*wrapper, *init], theirs.fileno(), *host)
        try:
            if sys.platform == "linux":
                self.exit_fd = linux.pidfd_open(self.top.pid)
                cleanup.callback(os.close, self.exit_fd)
            else:
                self.exit_fd = self._channel.fileno()
        except BaseException:
            self.kill()
            self.top.wait()
            raise
        self._send(linux.pack(len(message)) + message)

    def _send(self, data: bytes) -> None:
        with suppress(ConnectionError):
            self._channel.sendall(data)

    def kill(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def send_signal(self, signal: int) -> None:
        self._send(bytes([signal]))

    def scratch_is_full(self) -> bool:
        return self._reports.startswith(b"full") or super().scratch_is_full()

    def finish(self) -> int | str:
        code = self.top.wait()
        with suppress(BlockingIOError, ConnectionError):
            self._reports = self._channel.recv(8192, socket.MSG_DONTWAIT)
        kind, _, detail = os.fsdecode(self._reports.removeprefix(b"full\n")).strip().partition(" ")
        if kind == "exit":
            return int(detail)
        return detail or (code if code < 0 else "the sandbox's first process ended early")
