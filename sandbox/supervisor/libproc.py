"""Reads what macOS says of a process. Each question is one call, where psutil would list every process."""

import ctypes
import struct
from functools import cache

_RUSAGE_INFO_V1, _PROC_PIDTASKINFO = 1, 4
# Of `struct rusage_info_v1`: the user and system time, the footprint, and the times of its reaped children.
_USAGE = struct.Struct("16x 2Q 40x Q 16x 2Q 32x")
_TASK = struct.Struct("84x i 8x")  # Of `struct proc_taskinfo`: the number of threads.
_MOST_CHILDREN = 4096


@cache
def _system() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@cache
def _seconds_a_tick() -> float:
    """A tick is a nanosecond on Intel, and 125/3 of one on Apple's own processors."""
    _system().mach_timebase_info(ratio := (ctypes.c_uint32 * 2)())
    return float(ratio[0] / ratio[1] / 1e9)


def usage(pid: int) -> tuple[float, float, int, int] | None:
    """Its CPU time, that of its reaped children, its memory and its threads. None once it has ended.

    Memory is the footprint, which unlike the resident size counts compressed pages.
    """
    used, task = ctypes.create_string_buffer(_USAGE.size), ctypes.create_string_buffer(_TASK.size)
    if _system().proc_pid_rusage(pid, _RUSAGE_INFO_V1, used):
        return None
    if _system().proc_pidinfo(pid, _PROC_PIDTASKINFO, ctypes.c_uint64(0), task, _TASK.size) != _TASK.size:
        return None
    user, system, footprint, childrens_user, childrens_system = _USAGE.unpack(used)
    tick = _seconds_a_tick()
    return (
        (user + system) * tick,
        (childrens_user + childrens_system) * tick,
        footprint,
        _TASK.unpack(task)[0],
    )


def children(pid: int) -> list[int]:
    """The children of `pid`, oldest first."""
    pids = (ctypes.c_int * _MOST_CHILDREN)()
    count = _system().proc_listchildpids(pid, pids, ctypes.sizeof(pids))
    return pids[: max(count, 0)][::-1]  # The kernel keeps its list of processes newest first.
