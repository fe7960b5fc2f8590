"""What an init does while its command runs: it reaps orphans, and answers for the broker."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import enum
import os
import select

from . import cleanup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .broker import Broker


def attend(command: int, broker: Broker | None, channel: int | None = None) -> int:
    """The exit code of `command`, negative for a signal. It is killed if `channel` ends."""
    if not broker and channel is None:
        while (child := os.wait())[0] != command:
            pass
        return os.waitstatus_to_exitcode(child[1])
    wakeups, wake = os.pipe()
    os.set_blocking(wake, False)
    _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    os.write(wake, b"\0")  # It may have ended already.
    poll = select.poll()
    for fd in (wakeups, channel, broker.listen() if broker else None):
        if fd is not None:
            poll.register(fd, select.POLLIN)
    while True:
        for fd, events in poll.poll():
            if fd == wakeups:
                os.read(wakeups, 4096)
                while (child := os.waitpid(-1, os.WNOHANG))[0]:
                    if child[0] == command:
                        return os.waitstatus_to_exitcode(child[1])
            elif fd == channel:
                cleanup.kill(command)  # It is reaped as usual, so that its usage counts.
                poll.unregister(fd)
            elif broker and events & select.POLLIN:
                broker.answer()
            else:
                poll.unregister(fd)
