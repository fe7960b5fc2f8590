"""What the canaries of one run share, and the live processes that some of them watch."""

import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil

from codemode.runtime.concurrency.threads import on_new_thread
from codemode.verify.programs import Attempt, program
from codemode.verify.site import Site
from codemode.verify.stages import SECONDS, Bare, Stage
from sandbox.supervisor import procfs

# A mark lets the host find a process in any namespace. Linux shows RLIMIT_LOCKS to all, and ignores it.
# macOS has no such limit, so there the mark is the name of a file that the process holds open.
MARK = "resource.setrlimit(10, (mark, mark))"
if sys.platform != "linux":
    MARK = "os.dup2(os.open(f'{os.environ[\"TMPDIR\"]}/{mark}', os.O_CREAT), 99)"
DEAF = "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())"
FIND_MARK = """
for pid in filter(str.isdigit, os.listdir("/proc")):
    try:
        if str(mark) in read(f"/proc/{pid}/limits"):
            return True
    except OSError:
        pass
return False"""
# It must outlast the longest run, or its own end could pass for a kill.
DAEMON = f"""
if not (child := os.fork()):
    {MARK}
    {DEAF}
    os.setsid()
    if not os.fork():
        os.closerange(0, 99), os.closerange(100, 1024)
        time.sleep({2 * SECONDS})
    os._exit(0)
os.waitpid(child, 0)
"""
_WAITING = {
    # Blocked signals stay pending, where the host can see them.
    "python": f"{DEAF}; {MARK}; time.sleep({SECONDS})",
    "javascript": f"process.title = String(mark); await sleep({SECONDS});",
}
_Made = TypeVar("_Made")


class Inapplicable(Exception):
    """This stage has no such thing to aim at."""


@dataclass
class Scene:
    site: Site
    stage: Stage
    stack: ExitStack
    _shared: dict[Callable[["Scene"], Any], Any] = field(default_factory=dict)

    def shared(self, make: Callable[["Scene"], _Made]) -> _Made:
        """What `make` gives, made only once for all the probes of this run."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return cast(_Made, self._shared[make])

    def folder(self, parent: Path) -> Path:
        return Path(tempfile.mkdtemp(dir=parent))

    def mark(self, mark: int | None = None) -> int:
        """This mark, or a new one. Whatever still carries it at the end of the scene is killed."""
        mark = mark or 10**14 + secrets.randbelow(10**14)
        self.stack.callback(_kill, mark)
        return mark

    @cached_property
    def neighbour(self) -> psutil.Process:
        """A process of the host's."""
        return self.hold(Bare("python", str(self.site.outside), ()))

    @cached_property
    def sibling(self) -> psutil.Process:
        """Another run on this stage."""
        return self.hold(self.stage)

    @cached_property
    def stand_in(self) -> psutil.Process:
        """One more, for a control whose probe aims at something that only a sandbox has."""
        return self.hold(self.stage)

    def hold(self, stage: Stage, first: str = "", **facts: Any) -> psutil.Process:
        """A run on `stage` that has carried out `first`, and now waits for the end of the scene."""
        running: list[Future[object]] = []
        self.stack.callback(wait, running)
        mark = self.mark(facts.get("mark"))
        body = f"{first}\n{_WAITING[stage.language]}"
        source = program(stage.language, [Attempt(body, {**facts, "mark": mark})])
        running.append(on_new_thread(lambda: stage.run(source, {})))
        pause = 0.05
        while not wait(running, pause).done:
            if found := marked(mark):
                return found[0]
            pause = min(2 * pause, 0.4)  # On a slow machine, looking often would keep it from starting.
        raise ProcessLookupError(f"a canary process did not start: {running[0].result()}")


def marked(mark: int) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if b"%d" % mark in _marks_of(pid) and (process := psutil.Process(pid)).status() != "zombie":
                found.append(process)
    return found


def _marks_of(pid: int) -> bytes:
    if sys.platform != "linux":
        process = psutil.Process(pid)
        return os.fsencode(" ".join([*process.cmdline()[:1], *(file.path for file in process.open_files())]))
    return procfs.read(f"{pid}/limits") + procfs.read(f"{pid}/comm")


def _kill(mark: int) -> None:
    for process in marked(mark):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def status(process: psutil.Process) -> dict[str, list[str]]:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return {name: words.split() for name, _, words in (line.partition(":") for line in lines)}


def soon(is_so: Callable[[], object], seconds: float = 1) -> bool:
    deadline = time.monotonic() + seconds
    while not (found := is_so()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return bool(found)
