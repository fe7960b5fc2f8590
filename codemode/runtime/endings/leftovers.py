"""Notes on what a script left behind, and the user will not get: processes, and files outside its folder."""

import signal
import sys
from collections.abc import Sequence

from codemode.runtime.endings.advice import list_names
from sandbox.supervisor import procfs

# multiprocessing and joblib start these for their own use, and they last until their parent has gone.
_HOUSEKEEPERS = (b".resource_tracker import main", b"multiprocessing.forkserver import main")
_ENDING_SIGNALS = 1 << (signal.SIGKILL - 1) | 1 << (signal.SIGTERM - 1)


def on_processes(pids: Sequence[int]) -> list[str]:
    names = [
        procfs.read(f"{pid}/comm").decode(errors="replace").strip() or "?"
        for pid in pids
        if not _is_dying(pid) and not any(map(procfs.read(f"{pid}/cmdline").__contains__, _HOUSEKEEPERS))
    ]
    if not names:
        return []
    return [
        "The script ended while processes that it had started were still running, so they were killed: "
        f"{list_names(sorted(set(names)))}. Wait for them to let them finish."
    ]


def _is_dying(pid: int) -> bool:
    """Whether the script has told it to end, and did not wait to see that."""
    if not (status := procfs.read(f"{pid}/status")):
        return sys.platform == "linux"  # It has gone since, unless there is no /proc to ask.
    pending = status.partition(b"\nShdPnd:")[2].split()[:1]
    return any(int(mask, 16) & _ENDING_SIGNALS for mask in pending)


def on_files(paths: Sequence[str]) -> str:
    return (
        f"The user does not get files outside the working folder: {list_names(paths)}. "
        "To hand one over, write it under a plain name, such as 'out.csv'."
    )
