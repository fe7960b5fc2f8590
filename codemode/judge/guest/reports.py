"""What the host gives a worker, and the one report that a worker gives back."""

from __future__ import annotations

import os
import sys
from typing import Any, NoReturn

from .link import write_all


class Job(dict[str, Any]):
    """The host's instructions."""

    socket: int
    """It leads to the host."""
    attachment: int
    """A descriptor that came with the job: standard input, a call's arguments, or the link."""

    def conclude(self, verdict: str, message: str = "") -> NoReturn:
        report(self.socket, verdict, message.encode("utf-8", "backslashreplace"))


def flush() -> bool:
    """Says whether all that was printed has been written."""
    try:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
    except Exception:
        return False
    return True


def report(socket: int, verdict: str, body: bytes) -> NoReturn:
    """Sends a line with the verdict and the body's length, then the body. The host then measures us."""
    try:
        flush()
        write_all(socket, b"%b %d\n%b" % (verdict.encode(), len(body), body))
        os.read(socket, 1)
    finally:
        os._exit(0)
