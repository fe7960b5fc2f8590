"""Times sandboxed commands beside bare bubblewrap, sandlock and, if it is on PATH, Anthropic's `srt`.

python benchmarks/commands.py [--runs N] [PART ...]
"""

import argparse
import asyncio
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

import sandbox
from sandbox.backends.base import Job
from sandbox.layout import resolve

CODEMODE = os.path.join(os.path.dirname(sys.executable), "codemode")


def race(runs: int, contestants: dict[str, Callable[[], object]], streak: int = 1) -> None:
    """Takes turns of `streak` runs, so that a change of load falls on all alike. Ratios are to the first."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(runs // streak + 1):
        for name, action in contestants.items():
            for _ in range(2 if streak > 1 else 0):  # Its sandbox may have gone cold since its last turn.
                action()
            started = time.perf_counter()
            for _ in range(streak):
                action()
            times[name].append(1000 * (time.perf_counter() - started) / streak)
    medians = {name: statistics.median(taken[1:]) for name, taken in times.items()}
    for name, median in medians.items():
        print(f"  {name:<30}{median:8.1f} ms  {median / next(iter(medians.values())):5.2f}x")


def call(*command: str) -> Callable[[], object]:
    return lambda: subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)


def bare_bubblewrap() -> Callable[[], object]:
    """The same namespaces and mounts as ours, with no filter, limits or supervision."""
    policy = sandbox.Policy.load("read-only")
    job = Job(
        ["true"], sandbox.Plan.of(replace(policy, loopback=False)), resolve(policy, sandbox.Needs(), None)
    )
    return call("bwrap", *sandbox.select("bwrap", policy).options(job, None), "--", shutil.which("true"))


def sandlock() -> Callable[[], object]:
    """With the system to read and the working directory to write, as under `workspace`."""
    from sandlock import Sandbox

    def run() -> None:
        system = [path for path in ("/usr", "/lib", "/lib64", "/bin", "/etc") if os.path.exists(path)]
        assert Sandbox(fs_readable=system, fs_writable=[os.getcwd()]).run(["true"]).success

    return run


def start_up(backends: list[str], runs: int) -> None:
    contestants = {"sandlock": sandlock()} if sys.platform == "linux" else {}
    contestants |= {"bare bwrap": bare_bubblewrap()} if "bwrap" in backends else {}
    for name in backends:
        for policy in ("workspace", "strict"):
            contestants[f"{name}, {policy}"] = partial(
                sandbox.run_sync, ["true"], backend=name, policy=policy
            )
    with asyncio.Runner() as loop:
        contestants["await run, auto, read-only"] = lambda: loop.get_loop().run_until_complete(
            sandbox.run(["true"])
        )
        print('Running ["true"], back to back')
        race(runs, contestants, streak=20)
        print('Running ["true"], in turns')
        race(runs, contestants)


def command_line(runs: int) -> None:
    print("From a shell")
    contestants = {"codemode exec -- true": call(CODEMODE, "exec", "--", "true")}
    if shutil.which("srt"):
        contestants["srt true"] = call("srt", "true")
    race(runs, contestants)


def timeouts(backends: list[str], runs: int) -> None:
    print("Returning after a timeout, with 20 processes to kill")
    command = ["sh", "-c", "for i in $(seq 20); do sleep 9 & done; wait"]
    for name in backends:
        late = []
        for _ in range(runs):
            started = time.perf_counter()
            assert sandbox.run_sync(command, backend=name, timeout=0.2).status == "timeout"
            late.append(1000 * (time.perf_counter() - started - 0.2))
        print(f"  {name:<30}{statistics.median(late):8.1f} ms late; at worst {max(late):.1f}")


def piping() -> None:
    print("Piping through `codemode exec -- cat`")
    for size in (64 << 20, 1 << 30):
        started, peak, received = time.perf_counter(), 0, 0
        with (
            subprocess.Popen(["head", "-c", str(size), "/dev/zero"], stdout=subprocess.PIPE) as source,
            psutil.Popen(
                [CODEMODE, "exec", "--", "cat"], stdin=source.stdout, stdout=subprocess.PIPE
            ) as host,
        ):
            while data := host.stdout.read(1 << 20):
                received += len(data)
                peak = max(peak, host.memory_info().rss)
        assert received == size
        seconds = time.perf_counter() - started
        print(f"  {size >> 20:>5} MiB in {seconds:.2f} s; the host held {peak / 2**20:.1f} MiB")


def streams(runs: int) -> None:
    data = bytes(256 << 20)
    Path("input").write_bytes(data)

    def from_file(*command: str) -> None:
        with open("input", "rb") as file:
            assert int(subprocess.check_output(command, stdin=file)) == len(data)

    def from_socket(*command: str) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            threading.Thread(target=lambda: (ours.sendall(data), ours.shutdown(socket.SHUT_WR))).start()
            assert int(subprocess.check_output(command, stdin=theirs)) == len(data)

    def to_pipe(*command: str) -> None:
        subprocess.run(
            ["sh", "-c", '"$@" | wc -c', "sh", *command], input=b"", capture_output=True, check=True
        )

    count, show = ["sh", "-c", "cat | wc -c"], ["cat", "input"]
    for title, run, command in (
        ("in from a file", from_file, count),
        ("in from a socket", from_socket, count),
        ("out to a pipe", to_pipe, show),
    ):
        print(f"256 MiB {title}")
        ours = partial(run, CODEMODE, "exec", "--", *command)
        race(runs, {"codemode exec": ours, "no sandbox": partial(run, *command)})
    for title, command, stdin in ("in from bytes", count, data), ("out to bytes", show, b""):
        print(f"256 MiB {title}")
        ours = partial(sandbox.run_sync, command, stdin=stdin, keep=len(data))
        bare = partial(subprocess.run, command, input=stdin, capture_output=True)
        race(runs, {"sandbox.run_sync": ours, "subprocess.run": bare})
    os.unlink("input")


def projects(runs: int) -> None:
    for files in 3_000, 30_000:
        top = Path(f"project-{files}").resolve()
        for n in range(files):
            (folder := top / f"src/{n // 100}/{n // 10 % 10}").mkdir(parents=True, exist_ok=True)
            (folder / f"{n}.py").touch()
        (top / ".env").touch()
        subprocess.run("git init -q && git add src", shell=True, cwd=top, check=True)
        workspace = sandbox.Policy.load("workspace")
        print(f'Running ["true"] in a repository of {files:,} files, with ten to a folder')
        run, flags = partial(sandbox.run_sync, ["true"]), ["--policy", "workspace", "--cwd"]
        contestants = {
            "workspace": partial(run, policy=workspace, cwd=top),
            "workspace, hiding .env": partial(run, policy=workspace.grant(hide=".env"), cwd=top),
            "workspace, in a subfolder": partial(run, policy=workspace, cwd=top / "src/0"),
            "exec, workspace": call(CODEMODE, "exec", *flags, str(top), "--", "true"),
            "exec, in a subfolder": call(CODEMODE, "exec", *flags, str(top / "src/0"), "--", "true"),
        }
        race(5 * runs, {name: each for name, each in contestants.items() if "exec" not in name}, streak=5)
        race(runs, {name: each for name, each in contestants.items() if "exec" in name})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("parts", nargs="*", help="start, timeouts, shell, piping, streams or projects")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        backends, few = [each.name for each in sandbox.detect() if each.usable], max(args.runs // 10, 1)
        parts = {
            "start": partial(start_up, backends, args.runs),
            "timeouts": partial(timeouts, backends, few),
            "shell": partial(command_line, few),
            "piping": piping,
            "streams": partial(streams, max(few // 3, 1)),
            "projects": partial(projects, max(few // 3, 1)),
        }
        for name in args.parts or parts:
            parts[name]()


if __name__ == "__main__":
    main()
