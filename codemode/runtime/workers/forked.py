"""Workers that a zygote forks. They share its namespaces, so the policy must allow no writes or processes."""

import errno
import os
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from mmap import PAGESIZE
from typing import IO

import sandbox
from codemode.runtime.workers.channel import Channel
from codemode.runtime.workers.worker import Worker

Launch = Callable[[int, int], sandbox.Process]
"""Starts a zygote, given its control socket and its stderr."""


class Zygote:
    def __init__(self, launch: Launch) -> None:
        self.sizes: tuple[int, int] | None = None
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            try:
                self.process = launch(theirs.fileno(), subprocess.PIPE)
            except BaseException:
                self.control.close()
                raise
        self._last_words = b""

    def last_words(self) -> str:
        stderr: IO[bytes] = self.process.stderr  # type: ignore[assignment]
        with suppress(TimeoutError, ValueError):
            self.process.exited.exception(1)
            self._last_words += stderr.read()
        return self._last_words.decode(errors="replace")

    def close(self) -> None:
        with self.control, self.process:
            pass


class Forker:
    """Orders workers from a zygote, and replaces the zygote when it has died. The pool's lock guards it."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._zygote: Zygote | None = None

    def order(self, count: int, in_a_hurry: bool) -> list[Worker]:
        # Rehearsing makes a run quicker, but costs more than it saves, so a busy pool's spares do without.
        patience = bytes([50 if in_a_hurry else 1])
        channels: list[Channel] = []
        far_ends: list[int] = []
        try:
            for _ in range(count):
                channels.append(Channel())
                far_ends += channels[-1].far_ends
            zygote = self._send(patience, far_ends)
        except BaseException:
            for channel in channels:
                channel.close()
            raise
        finally:
            for fd in far_ends:
                os.close(fd)
        return [ForkedWorker(channel, zygote) for channel in channels]

    def _send(self, order: bytes, fds: list[int]) -> Zygote:
        zygote = self._zygote = self._zygote or Zygote(self._launch)
        try:
            socket.send_fds(zygote.control, [order], fds)
        except ConnectionError:
            self._zygote = Zygote(self._launch)
            zygote.process.kill()
            zygote.last_words()
            zygote.close()
            socket.send_fds(self._zygote.control, [order], fds)
        return self._zygote

    def close(self) -> None:
        if self._zygote:
            self._zygote.close()


class ForkedWorker(Worker):
    def __init__(self, channel: Channel, zygote: Zygote) -> None:
        super().__init__(channel)
        self._zygote = zygote
        self._pidfd: int | None = None

    def _greet(self) -> bytes:
        with self._lock:
            data, self._pidfd = self.channel.receive_descriptor()
        if not data:
            return data
        if self._pidfd is None:  # a worker that we cannot kill must get no script
            raise OSError(
                errno.EMFILE, "no descriptor is left for a worker; raise `ulimit -n`, or lower workers="
            )
        if not self._zygote.sizes:
            try:
                with open(f"/proc/{self._pid()}/statm", "rb") as statm:
                    mapped, resident = (int(pages) * PAGESIZE for pages in statm.read().split()[:2])
            except (FileNotFoundError, ProcessLookupError):
                return b""
            if not mapped:  # a zombie
                return b""
            self._zygote.sizes = mapped, resident
        self.address_space, self.resident = self._zygote.sizes
        return data

    def finish(self) -> None:
        """It exits by itself. If it only pretends to, it can change nothing before the watchdog comes."""

    def why_unstarted(self) -> str:
        return (
            self._zygote.last_words()
            or "the zygote could not fork; check `ulimit -n`, `ulimit -u` and memory"
        )

    def _pid(self) -> int | None:
        """In our own namespace, or None once it has been reaped."""
        with open(f"/proc/self/fdinfo/{self._pidfd}", "rb", buffering=0) as info:
            pid = int(info.read().partition(b"\nPid:")[2].split()[0])
        return pid if pid > 0 else None

    def _new_meter(self) -> sandbox.Meter | None:
        return sandbox.Meter(pid) if (pid := self._pid()) else None

    def _signal(self, number: int) -> None:
        if self._pidfd is not None:
            try:
                sandbox.pidfd_send_signal(self._pidfd, number)
            except ProcessLookupError:
                pass

    def _let_go(self) -> None:
        pidfd, self._pidfd = self._pidfd, None
        if pidfd is not None:
            os.close(pidfd)
