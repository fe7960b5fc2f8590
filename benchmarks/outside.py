"""Runs programs as `python main.py`, each in a new folder, to compare with runs in the sandbox.

Other people's tests write to paths such as /mnt/data. So one bubblewrap holds all the runs, with the machine
read-only and no network. Its start is not timed, and no program pays for it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

TIMEOUT = 200


class Ran(NamedTuple):
    exit_code: int | None
    stdout: str
    seconds: float


def run_outside(programs: list[str], at_once: int) -> tuple[float, list[Ran]]:
    """The seconds that all took, and what each did."""
    here = os.path.abspath(__file__)
    kept = [word for path in (sys.prefix, sys.base_prefix, here) for word in ("--ro-bind", path, path)]
    box = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp", *kept]
    box += ["--tmpfs", "/run", "--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
    command = [*box, "--chdir", "/", "--", sys.executable, here, str(at_once)]
    done = subprocess.run(command, input=json.dumps(programs).encode(), stdout=subprocess.PIPE, check=True)
    seconds, ran = json.loads(done.stdout)
    return seconds, [Ran(*each) for each in ran]


def _run(folder: str) -> Ran:
    env = {"PATH": f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
    env |= {"HOME": folder, "OPENBLAS_NUM_THREADS": "1"}
    began = time.perf_counter()
    try:
        done = subprocess.run(
            [sys.executable, "main.py"], cwd=folder, env=env, input=b"", capture_output=True, timeout=TIMEOUT
        )
    except subprocess.TimeoutExpired:
        return Ran(None, "", TIMEOUT)
    return Ran(done.returncode, done.stdout.decode(errors="replace"), time.perf_counter() - began)


def main(at_once: int) -> None:
    folders = []
    for program in json.load(sys.stdin):
        folders.append(tempfile.mkdtemp())
        with open(f"{folders[-1]}/main.py", "w", encoding="utf-8") as file:
            file.write(program)
    began = time.perf_counter()
    with ThreadPoolExecutor(at_once) as threads:
        ran = list(threads.map(_run, folders))
    json.dump([time.perf_counter() - began, ran], sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))
