"""Starts a sandbox's launcher as the supervisor's child."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import enum
import os
import sys

from sandbox.init import commands, linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.supervisor.messages import Launch

_CLONE_NEWNS = 0x20000


def start(launch: Launch, descriptors: list[int]) -> int:
    """The launcher's pid. Raises OSError if it could not be executed."""
    failures, failure = os.pipe()  # A successful exec closes it.
    with open(failures, "rb", buffering=0) as answer:
        try:
            supervisor, pid = os.getpid(), os.fork()
            if pid == 0:
                try:
                    failure = commands.moved_aside(launch, failure)
                    commands.inherit(launch, descriptors)
                    _become_launcher(launch, supervisor)
                except OSError as error:
                    os.write(failure, os.fsencode(f"{error.errno or 0} {error.strerror or error}"))
                finally:
                    os._exit(127)
        finally:
            os.close(failure)
        number, _, text = os.fsdecode(answer.read(4096)).partition(" ")
    if number:
        os.waitpid(pid, 0)
        raise OSError(int(number), text)
    return pid


def _become_launcher(launch: Launch, supervisor: int) -> None:
    """Runs in the forked child, with the host's own rights."""
    os.setsid()
    if launch["launcher"] == "bubblewrap":
        # Our own init must outlive us to end its tree, and does so when its socket ends.
        linux.prctl(linux.PR_SET_PDEATHSIG, _signal.SIGKILL)
        if os.getppid() != supervisor:
            return
    if launch["protects_devices"]:
        _protect_devices()
    if sys.platform == "linux":
        try:  # If the machine runs out of memory between two samples, the kernel kills a sandbox first.
            with open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
                file.write(b"1000")
        except OSError:
            pass
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these, and exec would pass that on.
        _signal.signal(number, _signal.SIG_DFL)
    os.execve(launch["command"][0], launch["command"], {})  # /proc would show an environment to the command.


def _protect_devices() -> None:
    """Bubblewrap cannot bind a device read-only, and root needs no capability to chmod /dev/null."""
    try:
        linux.call("unshare", _CLONE_NEWNS)
        flags = linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY | linux.MS_NOSUID
        linux.call("mount", None, "/dev", None, flags, None)
    except OSError as error:
        raise OSError(
            f"as root, bubblewrap would leave the host's device files open to chmod ({error}): "
            "run as an ordinary user, or use the unshare backend"
        ) from None
