"""Tells, from the kernel's own report, when a script has done all that it can without a reply."""

import sys

import sandbox
from sandbox.supervisor import procfs

# Only Linux tells a thread that is asleep from one that waits for a core.
IDLE_SECONDS = 0.001 if sys.platform == "linux" else 0.025


def cpu_time_if_asleep(process: sandbox.Process) -> float | None:
    """None if any thread is at work, or waits for a core or a disk.

    The same figure twice, `IDLE_SECONDS` apart, means that the process is idle.
    """
    meter = process.meter()
    try:
        cpu_time, pids = meter.sample().cpu_time, meter.pids
    finally:
        meter.close()
    stats = (procfs.read(f"{pid}/task/{task}/stat") for pid in pids for task in procfs.threads(pid))
    return None if any(stat.rpartition(b") ")[2][:1] in (b"R", b"D") for stat in stats) else cpu_time
