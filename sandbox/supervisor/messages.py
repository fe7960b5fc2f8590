"""What the host and the supervisor say to each other on their socket."""

import struct

REQUEST = struct.Struct("qqq")
"""From the host: an operation, a process's id and an argument. So small a write is never split, so
threads and signal handlers need no lock to send one."""

LAUNCH = 1  # The argument counts its descriptors: a file that holds a `Launch`, then those that it names.
KILL = 2
SIGNAL = 3  # The argument is the signal.
AWAIT = 4  # The host is waiting for this fork's exit.
WAKE = 5  # A run has begun while the supervisor dozed.

MOST_DESCRIPTORS = 253  # that one message can carry

# From the supervisor come marshalled tuples, each after four bytes that give its length:
#   ("started", id, pid, the time of its start)
#   ("refused", id, errno, text)
#   ("ended", id, exit code or why nothing started, CPU time, peak memory, the time of its end)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    from sandbox.init.setup import Inheritance

    class Launch(Inheritance):
        command: list[str]
        launcher: Literal["bubblewrap", "init"]
        """Which of them reports on the next descriptor. After that comes a fork server's, if it is one."""
        generations: int
        """Of our own processes above the command."""
        protects_devices: bool
        timeout: float
        scratch: tuple[Literal["tmpfs", "folder"], str, int] | None
        has_network: bool
        has_own_sockets: bool
