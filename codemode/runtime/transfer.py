"""Moves one run's files and standard input in, and its files out."""

import os
import socket
from collections.abc import Iterator

import sandbox
from codemode.runtime.endings import leftovers
from codemode.runtime.files.folder import Written
from codemode.runtime.files.stdin import Feed, is_stream, sealed_copy
from codemode.runtime.request import Request
from codemode.runtime.result import Result
from codemode.runtime.workers.protocol import ProtocolError
from codemode.runtime.workers.worker import Worker


class Transfer:
    """A run with no files, no scratch space and no standard input does without one."""

    _written: Written | None = None
    _stdin = -1
    """What a Python worker is to ask for."""
    _feed: Feed | None = None

    def __init__(self, request: Request) -> None:
        self._request = request

    def move_in(self, worker: Worker) -> Iterator[None]:
        """Does, in short steps, all that comes before the script is sent."""
        request, pipe = self._request, worker.channel.stdin
        if request.files and worker.folder:
            yield from worker.folder.put_all(request.files, is_fresh=not worker.runs)
        source = request.stdin
        if pipe:
            if worker.runs or source is None:
                pipe.empty()
            if source is not None:
                self.close()
                self._feed = Feed(source, pipe.open_writer())
        elif source is not None and self._stdin < 0:
            if is_stream(source):
                self._stdin, writer = os.pipe()
                self._feed = Feed(source, writer)
            else:
                self._stdin = yield from sealed_copy(source)

    def header(self, worker: Worker, policy: sandbox.Policy) -> dict[str, bool]:
        """What the worker is told with the script. Files outrank a policy's own working directory."""
        request, folder = self._request, worker.folder
        # A plain program is itself among the files.
        has_files = len(request.files or ()) > 1 if request.plain else bool(folder and folder.has_given_files)
        return {
            "folder": bool(folder) and (policy.working_directory == "none" or has_files),
            "stdin": request.stdin is not None,
            "plain": request.plain,
            "modules": bool(folder) or request.stdin is not None,
        }

    def hand_over_stdin(self, worker: Worker) -> None:
        """The worker asks first, since a descriptor that came with the script would be lost to `read`."""
        if self._stdin < 0:
            raise ProtocolError("a message out of turn")
        try:
            socket.send_fds(worker.channel.socket, [b"\n"], [self._stdin])
        except ConnectionError:  # Reading will find the worker gone.
            return
        except BlockingIOError:
            raise ProtocolError("a message out of turn") from None
        fd, self._stdin = self._stdin, -1
        os.close(fd)

    def move_out(self, worker: Worker) -> Iterator[None]:
        if self._feed and self._feed.failure:
            raise self._feed.failure
        if worker.folder:
            self._written = yield from worker.folder.collect(self._request.limits)

    def report(self, result: Result) -> None:
        if written := self._written:
            result.files, result.files_left_out = written.files, written.left_out
            if written.strays and result.ok:
                result.notes.append(leftovers.on_files(written.strays))

    def close(self) -> None:
        if self._feed:
            self._feed.close()
        fd, self._stdin = self._stdin, -1
        if fd >= 0:
            os.close(fd)
