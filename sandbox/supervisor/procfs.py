"""Reads what the kernel says of a process. One that has gone reads as empty."""

import os
import sys
import time

_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


def read(name: str) -> bytes:
    try:
        with open(f"/proc/{name}", "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def field(text: bytes, name: bytes) -> int:
    """The number on the line that starts with `name`, which must include the newline before it."""
    start = text.find(name)
    return int(text[start + len(name) : start + len(name) + 24].split(None, 1)[0]) if start >= 0 else 0


def cpu_clock(pid: int) -> float | None:
    try:
        return time.clock_gettime((~pid << 3) | 2)  # This is what clock_getcpuclockid(3) computes on Linux.
    except OSError:
        return None


def threads(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")
    except (FileNotFoundError, ProcessLookupError):
        return []


def waits(pids: list[int]) -> dict[str, float]:
    """The seconds that each thread has spent waiting for a core, by its id."""
    stats = {task: read(f"{pid}/task/{task}/schedstat").split() for pid in pids for task in threads(pid)}
    return {task: int(stat[1]) / 1e9 for task, stat in stats.items() if stat}


def children(pid: int) -> list[int]:
    """The children of `pid`, oldest first."""
    if sys.platform == "darwin":
        from sandbox.supervisor import libproc

        return libproc.children(pid)
    if _LISTS_CHILDREN:
        return [int(child) for task in threads(pid) for child in read(f"{pid}/task/{task}/children").split()]
    import psutil

    try:
        return [child.pid for child in psutil.Process(pid).children()]
    except psutil.Error:
        return []


def descend(pid: int, generations: int) -> list[int]:
    """`pid`, its oldest child, that one's oldest child and so on, as far as they exist."""
    line = [pid]
    while len(line) <= generations and (below := children(line[-1])):
        line.append(below[0])
    return line


def is_crowded() -> bool:
    """Whether more threads want a core right now than there are cores."""
    load = read("loadavg").split() if sys.platform == "linux" else []
    return bool(load) and int(load[3].partition(b"/")[0]) > (os.cpu_count() or 1)
