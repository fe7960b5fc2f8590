"""Runs a program from a host of its own, which stops or keeps the GIL as soon as the program has begun."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import time
from typing import Any

from codemode.verify.probe import Absence
from codemode.verify.stages import Ran, Script, Stage

_SECONDS = 2


def run(stage: Stage, source: str, limits: dict[str, Any], absence: Absence) -> Ran:
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    # If we die while it is stopped, the kernel ends it only if it has a process group of its own.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, process_group=0) as host:
        assert host.stdin
        try:
            pickle.dump((stage, source, limits, absence), host.stdin)
            host.stdin.flush()
            if absence == "stopped" and os.WIFSTOPPED(os.waitpid(host.pid, os.WUNTRACED)[1]):
                time.sleep(_SECONDS)
        finally:
            host.send_signal(signal.SIGCONT)
        answer, complaint = host.communicate()
    return pickle.loads(answer) if answer else Ran("", "the host failed", complaint.decode("latin-1"))


def _be_the_host() -> None:
    stage, source, limits, absence = pickle.load(sys.stdin.buffer)
    has_left = False

    def leave(*_: object) -> None:
        nonlocal has_left
        if not has_left:
            has_left = True
            if absence == "stopped":
                os.kill(os.getpid(), signal.SIGSTOP)
            else:
                ctypes.PyDLL(None).sleep(_SECONDS)  # Calls through PyDLL keep the GIL.

    ran = stage.run(source, limits, on_output=leave)
    if isinstance(stage, Script):
        stage.close()
    pickle.dump(ran, sys.stdout.buffer)


if __name__ == "__main__":
    _be_the_host()
