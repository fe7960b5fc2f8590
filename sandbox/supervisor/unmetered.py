"""Counts the memory that a sandbox holds and none of its processes shows: shared pages, and socket queues."""

from __future__ import annotations

import heapq
import os

from sandbox.supervisor import buffers, procfs

_MOST_SIZES = 4096
_SOCKET_COUNT_SECONDS = 0.1  # The kernel walks the whole machine's connections to list a namespace's.
_SOCKET_OVERHEAD = 4096


class SharedMemory:
    """Anonymous shared memory keeps all its pages while any one is mapped, and only root can ask its size.

    So the supervisor hears the size of each mapping as it is made. Those that are alive can hold no more than
    as many of the largest.
    """

    def __init__(self, segments: int) -> None:
        """`segments` is the sandbox's own /proc/sysvipc/shm."""
        self._segments = segments
        self._largest: list[int] = []

    def note(self, size: int) -> None:
        (heapq.heappush if len(self._largest) < _MOST_SIZES else heapq.heappushpop)(self._largest, size)

    def held(self, pids: list[int], room: float) -> int:
        """Beyond what is resident in a process. It may give less, if the whole fits in `room`."""
        if not self._largest:
            return 0
        os.lseek(self._segments, 0, os.SEEK_SET)
        with open(self._segments, "rb", closefd=False) as table:
            held = sum(int(word) for row in table.readlines()[1:] for word in row.split()[-2:])  # rss, swap
        if held + sum(self._largest) > room or len(self._largest) == _MOST_SIZES:
            alive = len({inode for pid in pids for inode in _anonymous_mappings(pid)})
            most = sum(heapq.nlargest(alive, self._largest)) + max(0, alive - _MOST_SIZES) * self._largest[0]
            facts = procfs.read("meminfo")
            whole_machine = sum(procfs.field(facts, name) for name in (b"\nShmem:", b"\nSwapTotal:"))
            held += min(most, whole_machine - procfs.field(facts, b"\nSwapFree:") << 10)
        resident = (procfs.field(procfs.read(f"{pid}/status"), b"\nRssShmem:") << 10 for pid in pids)
        return max(0, held - max(resident, default=0))


def _anonymous_mappings(pid: int) -> set[bytes]:
    for task in procfs.threads(pid):  # The main thread may have exited.
        if maps := procfs.read(f"{pid}/task/{task}/maps"):
            return {line.split()[4] for line in maps.splitlines() if line.endswith(b"/dev/zero (deleted)")}
    return set()


class Loopback:
    """A network namespace also holds connections that nobody has accepted, and the data of closed ones."""

    _held = 0
    _counted_at = 0.0

    def held(self, pids: list[int], room: float, now: float) -> int:
        if not pids or now < self._counted_at + _SOCKET_COUNT_SECONDS:
            return self._held
        self._held, folder = 0, f"{pids[0]}/net"
        sockets = procfs.field(procfs.read(f"{folder}/sockstat"), b"sockets: used")
        if sockets * buffers.NETWORK_SOCKET_BYTES > room:
            self._counted_at = now
            tables = (procfs.read(f"{folder}/{name}") for name in ("tcp", "tcp6", "udp", "udp6"))
            queues = [row.split()[4].split(b":") for table in tables for row in table.splitlines()[1:]]
            self._held = sum(
                int(sent, 16) + int(received, 16) + _SOCKET_OVERHEAD for sent, received in queues
            )
            if (sockets - len(queues)) * buffers.SOCKET_BYTES > room:  # The rest are Unix sockets.
                unseen = sockets - len(queues) - len(buffers.sockets_of(pids))
                self._held += max(0, unseen) * buffers.SOCKET_BYTES
        return self._held
