"""Joins the caller's terminal to a command's own. Only bytes and the size pass between the two."""

import os
import select
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from sandbox.feed import Feed


class Keyboard(Feed):
    """Passes on what is typed, and each change of size. A signal handler would need the main thread."""

    patience = 100

    def __init__(self, callers: int, commands: IO[bytes]) -> None:
        super().__init__(callers, commands)
        self._callers, self._commands = callers, commands.fileno()
        self._size = termios.tcgetwinsize(callers)

    def awaited(self) -> tuple[int, int] | None:
        with suppress(termios.error):  # The caller's has been hung up.
            if (size := termios.tcgetwinsize(self._callers)) != self._size:
                termios.tcsetwinsize(self._commands, size)
                self._size = size
        if self._pending:
            return self._commands, select.POLLOUT
        return None if self._source is None else (self._source, select.POLLIN)

    def advance(self) -> None:
        try:
            super().advance()
        except OSError:  # One of the two has been hung up.
            self._source, self._pending = None, memoryview(b"")


def is_in_foreground(fd: int) -> bool:
    """A job in the background would be stopped for changing its terminal's mode."""
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:  # It is not our controlling terminal, so no job control applies.
        return True


@contextmanager
def joined(callers: int, commands: IO[bytes]) -> Iterator[Keyboard]:
    """The caller's is raw meanwhile, so that the command's own acts on Ctrl-C and edits its lines."""
    mode = termios.tcgetattr(callers)
    tty.setraw(callers, termios.TCSANOW)
    try:
        yield Keyboard(callers, commands)
    finally:
        with suppress(termios.error):
            termios.tcsetattr(callers, termios.TCSADRAIN, mode)
