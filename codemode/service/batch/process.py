"""A host in a process of its own, and so with a GIL of its own. Both ends are the caller's code."""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection, Pipe
from typing import Any

from codemode.service.batch.host import PATIENCE_SECONDS, HostLost, RemoteHost, Work
from codemode.service.batch.lines import Line, Report

_CLOSING_SECONDS = 5
_REMEDY = "With more than one process, tools must be functions of a module that can be imported"


class ProcessHost:
    def __init__(self, work: Work, workers: int) -> None:
        self.workers = workers
        try:
            settings = pickle.dumps((work, workers))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ValueError(f"{_REMEDY}: {error}") from None
        self._pipe, theirs = Pipe()
        with theirs:
            # Not `multiprocessing`, which would run the caller's main module again.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                start_new_session=True,  # it ends when its pipe does, not by a terminal's signal
            )
        self._unsent: bytes | None = settings

    def is_ready(self) -> bool:
        with self._watching():
            if self._unsent:
                self._pipe.send_bytes(self._unsent)
                self._unsent = None
            if not self._pipe.poll(PATIENCE_SECONDS):
                return False
            reply = self._pipe.recv()
        return _unwrap(reply) is True

    def exchange(self, lines: list[Line]) -> list[Report]:
        with self._watching():
            self._pipe.send(lines)
            reply = self._pipe.recv()
        return _unwrap(reply)  # type: ignore[no-any-return]

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            self.close()
            raise HostLost(f"its process ended with status {self._process.returncode}") from None

    def close(self) -> None:
        self._pipe.close()
        try:
            self._process.wait(_CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _unwrap(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise reply
    return reply


def _serve(pipe: Connection) -> None:
    try:
        work, workers = pipe.recv()
    except (AttributeError, ImportError) as error:
        raise ValueError(f"{_REMEDY}: {error}") from None
    with closing(RemoteHost(work, workers)) as host:
        pipe.send(host.is_ready())
        while True:
            pipe.send(host.exchange(pipe.recv()))


if __name__ == "__main__":
    parent = Connection(int(sys.argv[1]))
    os.set_inheritable(parent.fileno(), False)
    try:
        _serve(parent)
    except Exception as failure:
        try:
            parent.send(failure)
        except ConnectionError:  # the usual end: the parent has hung up
            pass
