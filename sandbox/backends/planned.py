"""The host's side of `sandbox.init`: starts it with a plan, and hears how the command ended."""

import marshal
import os
import select
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from sandbox.backends.base import HOME, MAX_SCRATCH_FILES, Job, Tree, rlimits
from sandbox.backends.mounts import ScratchGauge
from sandbox.init import cleanup as init_cleanup
from sandbox.init import linux
from sandbox.meter import children

_BOOT = "import sys; sys.path.append(sys.argv[2]); from init.main import main; main()"
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class PlannedTree(Tree):
    def __init__(
        self,
        job: Job,
        plan: dict[str, Any],
        scratch: str | None,
        cleanup: ExitStack,
        wrapper: Sequence[str] = (),
    ) -> None:
        self.launchers = 2 if wrapper else 1
        self._reports = b""
        self._gauge = ScratchGauge(scratch) if "mounts" in plan else _FolderGauge(scratch, job.policy.scratch)
        cleanup.callback(self._gauge.close)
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
                "env": job.environment(scratch),
                "cwd": job.directory(scratch),
                "pass_fds": job.pass_fds,
                "rlimits": rlimits(),
                "scratch": scratch,
                "home": HOME,
                "host": host,
            }
            message = marshal.dumps(common | plan)
            init = [sys.executable, "-I", "-S", "-c", _BOOT, str(theirs.fileno()), _PACKAGE]
            self.top = job.start([*wrapper, *init], theirs.fileno(), *host)
        self._exit = select.poll()
        try:
            if sys.platform == "linux":
                cleanup.callback(os.close, top := linux.pidfd_open(self.top.pid))
                self._exit.register(top, select.POLLIN)
            else:
                self._exit.register(self._channel, select.POLLIN)
        except BaseException:
            self.kill()
            self.top.wait()
            raise
        self._send(linux.pack(len(message)) + message)

    def _send(self, data: bytes) -> None:
        with suppress(ConnectionError):
            self._channel.sendall(data)

    def wait(self, timeout: float | None) -> bool:
        return bool(self._exit.poll(None if timeout is None else timeout * 1000))

    def kill(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def send_signal(self, signal: int) -> None:
        self._send(bytes([signal]))

    def scratch_is_full(self) -> bool:
        return self._reports.startswith(b"full") or self._gauge.is_full(self.top.pid)

    def finish(self) -> int | str:
        code = self.top.wait()
        with suppress(BlockingIOError, ConnectionError):
            self._reports = self._channel.recv(8192, socket.MSG_DONTWAIT)
        kind, _, detail = os.fsdecode(self._reports.removeprefix(b"full\n")).strip().partition(" ")
        if kind == "exit":
            return int(detail)
        return detail or (code if code < 0 else "the sandbox's first process ended early")


def scratch_folder(job: Job, cleanup: ExitStack) -> str | None:
    """Scratch space for a backend with no mounts of its own: a private folder on the host.

    The init makes and removes it, so that none is left however the host ends.
    """
    if not job.policy.scratch:
        return None
    import tempfile

    folder = f"{os.path.realpath(tempfile.gettempdir())}/sandbox-{os.urandom(8).hex()}"
    cleanup.callback(init_cleanup.remove_tree, folder)  # in case the init is killed
    return folder


class _FolderGauge:
    """Adds up a scratch folder, spending at most a tenth of the time on it."""

    def __init__(self, path: str | None, size: int) -> None:
        self._path, self._size, self._due = path, size, 0.0

    def is_full(self, top: int) -> bool:
        if self._path is None or (started := time.monotonic()) < self._due:
            return False
        pending, sizes = [self._path], _unlinked_files(top, self._path)
        while pending and len(sizes) <= MAX_SCRATCH_FILES:
            try:
                with os.scandir(pending.pop()) as entries:
                    for entry in entries:
                        with suppress(FileNotFoundError):
                            sizes[entry.inode()] = entry.stat(follow_symlinks=False).st_blocks * 512
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(entry.path)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:  # made unreadable, or nested too deep, to escape being measured
                return True
        self._due = started + 10 * (time.monotonic() - started)
        return sum(sizes.values()) >= self._size or len(sizes) > MAX_SCRATCH_FILES

    def close(self) -> None:
        pass


def _unlinked_files(top: int, folder: str) -> dict[int, int]:
    """Sizes, by inode, of the files in `folder` that the tree holds open: these may have no name."""
    sizes, pending = {}, children(top)
    for pid in pending:
        pending += children(pid)
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
            for entry in entries:
                with suppress(OSError):
                    if os.readlink(entry.path).startswith(folder + "/"):
                        sizes[entry.stat().st_ino] = entry.stat().st_blocks * 512
    return sizes
