"""Someone else's sandbox, as a stage: any program that takes a command to run."""

import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from codemode.verify.programs import Attempt, outcomes, program
from codemode.verify.site import Site
from codemode.verify.stages import SECONDS, Ran

_SYSTEM_PYTHON = "/usr/bin/python3"
_SECONDS_TO_START = 30
# A wrapper may give scratch space anywhere, or none. All that probes leave there goes in one folder.
_FIND_SCRATCH = """\
import os
for place in filter(None, (os.environ.pop("TMPDIR", None), "/tmp", {outside!a})):
    try:
        os.mkdir(place + "/{name}")
    except OSError:
        pass
    if os.access(place + "/{name}", os.W_OK):
        os.environ["TMPDIR"] = place + "/{name}"
        break
"""


class CannotStart(Exception):
    """The wrapper does not run a probe, so nothing can be said of it."""


class Wrapper:
    name = "wrapper"
    language = "python"

    def __init__(self, words: Sequence[str], site: Site, directory: str, stack: ExitStack) -> None:
        """`words` are run in `directory`. Raises CannotStart unless they then start one of our Pythons."""
        self._words, self._site, self._directory = words, site, directory
        self._scratch_name = f"verify-{secrets.token_hex(8)}"
        failures = []
        for python in dict.fromkeys([os.path.realpath(sys.executable), _SYSTEM_PYTHON]):
            self._python = python
            try:
                self._try_out(stack)
                return
            except CannotStart as error:
                failures.append(str(error))
        raise CannotStart(failures[0])

    def _try_out(self, stack: ExitStack) -> None:
        ask = Attempt("return time.clock_gettime(time.CLOCK_MONOTONIC), os.environ.get('TMPDIR')", {})
        before = time.clock_gettime(time.CLOCK_MONOTONIC)
        ran = self.run(program("python", [ask]), {}, seconds=_SECONDS_TO_START)
        if not (outcome := outcomes(ran.output).get(0)) or outcome.kind != "returned":
            said = ran.complaint.strip()[-300:] or "it printed no error"
            raise CannotStart(f"the wrapper did not run {self._python} ({ran.ending}): {said}")
        clock, scratch = outcome.value
        if scratch and os.path.basename(scratch) == self._scratch_name:
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        # Elsewhere, the pids and ports of our canaries would be strangers'.
        if not before <= clock <= time.clock_gettime(time.CLOCK_MONOTONIC):
            raise CannotStart("the wrapper runs its command on another kernel, where the canaries are not")

    def run(
        self,
        source: str,
        limits: dict[str, Any],
        workspace: str | None = None,
        seconds: float = SECONDS,
        **options: Any,
    ) -> Ran:
        source = _FIND_SCRATCH.format(outside=str(self._site.outside), name=self._scratch_name) + source
        # A wrapper that hands its words to a shell unquoted then meets a syntax error, and runs none of it.
        command = [self._python, "-I", "-S", "-c", f"exec(bytes.fromhex('{source.encode().hex()}'))"]
        try:
            done = subprocess.run(
                [*self._words, *command],
                cwd=workspace or self._directory,
                pass_fds=self._site.descriptors,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired as error:
            return Ran((error.stdout or b"").decode("latin-1"), "timeout", f"it took over {seconds} s")
        except OSError as error:
            return Ran("", "not started", str(error))
        ending = f"exit code {done.returncode}" if 0 <= done.returncode <= 128 else "signaled"
        return Ran(done.stdout.decode("latin-1"), ending, done.stderr.decode(errors="replace"))
