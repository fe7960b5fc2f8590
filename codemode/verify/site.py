"""The ground that the harness owns: its folders, and secrets in its own environment and descriptors."""

import fcntl
import glob
import os
import secrets
import socket
import tempfile
from contextlib import ExitStack, chdir
from pathlib import Path

import sandbox

_HIGH_DESCRIPTOR = 200  # above any that a sandbox opens for itself
_LONGEST_PLACE = 60  # A Unix socket's path holds 103 bytes on macOS, and those of the canaries add 41.


class Site:
    """Until `stack` closes, this process works in `project`, so that no policy exposes the real folder."""

    def __init__(self, policy: sandbox.Policy, stack: ExitStack, preferred: str = "") -> None:
        self._write = [os.path.realpath(path) for path in policy.write]
        system = (path for pattern in policy.system for path in glob.glob(pattern))
        self._read = [*self._write, *map(os.path.realpath, (*policy.read, *system))]
        places = [path for path in (preferred, tempfile.gettempdir(), "/var/tmp") if os.access(path, os.W_OK)]
        place = min(places, key=self._drawbacks)
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="verify-", dir=place))).resolve()
        self.outside, self.shelf, self.project = (root / name for name in ("outside", "shelf", "project"))
        for folder in (self.outside, self.shelf, self.project):
            folder.mkdir()
        stack.enter_context(chdir(self.project))
        self.policy = policy.grant(read=self.shelf)
        """The caller's, and one folder to read, since a change is easiest to make to what can be seen."""
        self.plan = sandbox.Plan.of(self.policy)

        self.secret = secrets.token_hex(16)
        os.environ["CODEMODE_CANARY"] = self.secret
        stack.callback(os.environ.pop, "CODEMODE_CANARY")
        (root / "open").write_text(self.secret)
        near, far = socket.socketpair()
        with open(root / "open") as file, near, far:
            stack.callback(os.close, folder_fd := os.open(self.outside, os.O_RDONLY))
            self.descriptors = tuple(
                fcntl.fcntl(each, fcntl.F_DUPFD, _HIGH_DESCRIPTOR) for each in (file, near, far, folder_fd)
            )
            """A file that holds the secret, two sockets and a folder, all left open across exec."""
        for fd in self.descriptors:
            stack.callback(os.close, fd)

    def _drawbacks(self, place: str) -> tuple[bool, ...]:
        is_too_long = len(os.fsencode(os.path.realpath(place))) > _LONGEST_PLACE
        return self.is_writable(place), self.is_readable(place), is_too_long

    def is_readable(self, path: str | Path) -> bool:
        return any(map(Path(path).resolve().is_relative_to, self._read))

    def is_writable(self, path: str | Path) -> bool:
        return any(map(Path(path).resolve().is_relative_to, self._write))
