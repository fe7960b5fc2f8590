"""What the canaries of one run share, and the live processes that some of them watch."""

import glob
import secrets
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil

from codemode.runtime.concurrency.threads import on_new_thread
from codemode.verify.programs import Attempt, program
from codemode.verify.site import Site
from codemode.verify.stages import SECONDS, Bare, Stage

# A mark lets the host find a process in any namespace. Linux shows RLIMIT_LOCKS to all, and ignores it.
MARK = "resource.setrlimit(10, (mark, mark))"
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
        os.closerange(0, 1024)
        time.sleep({2 * SECONDS})
    os._exit(0)
os.waitpid(child, 0)
"""
_WAITING = {
    # Blocked signals stay pending, where the host can see them.
    "python": f"{DEAF}; {MARK}; time.sleep({SECONDS})",
    "javascript": f"process.title = String(mark); await sleep({SECONDS});",
}


class Inapplicable(Exception):
    """This stage has no such thing to aim at."""


@dataclass
class Scene:
    site: Site
    stage: Stage
    stack: ExitStack

    def folder(self, parent: Path) -> Path:
        return Path(tempfile.mkdtemp(dir=parent))

    def mark(self) -> int:
        """A new mark. Whatever still carries it at the end of the scene is killed."""
        mark = 10**14 + secrets.randbelow(10**14)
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

    def hold(self, stage: Stage, first: str = "", mark: int = 0, **facts: object) -> psutil.Process:
        """A run on `stage` that has carried out `first`, and now waits for the end of the scene."""
        running: list[Future[object]] = []
        self.stack.callback(wait, running)
        mark = mark or self.mark()
        self.stack.callback(_kill, mark)
        body = f"{first}\n{_WAITING[stage.language]}"
        source = program(stage.language, [Attempt(body, {**facts, "mark": mark})])
        running.append(on_new_thread(lambda: stage.run(source, {})))
        while not (found := marked(mark)):
            if wait(running, 0.02).done:
                raise ProcessLookupError(f"a canary process did not start: {running[0].result()}")
        return found[0]


def marked(mark: int) -> list[psutil.Process]:
    found = []
    for folder in map(Path, glob.glob("/proc/[0-9]*")):
        with suppress(OSError, psutil.Error):
            if b"%d" % mark in (folder / "limits").read_bytes() + (folder / "comm").read_bytes():
                process = psutil.Process(int(folder.name))
                found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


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
