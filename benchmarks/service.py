"""Runs a second through `codemode serve` under wrk, beside the library with as many callers.

    python benchmarks/service.py [--connections 64] [--seconds 5] [--rounds 3] [--script '1 + 1']

The two take turns, and each keeps its best round. CPU time is that of the host process alone, in which
all that HTTP adds is spent. It says more than the rate does on a busy machine.
"""

import argparse
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import trio

from codemode import CodeMode


async def through_library(args: argparse.Namespace) -> tuple[float, float]:
    runs = 0

    async def call_again_and_again() -> None:
        nonlocal runs
        while True:
            assert (await cm.run(args.script)).ok
            runs += 1

    async with CodeMode() as cm:
        before = time.process_time()
        with trio.move_on_after(args.seconds):
            async with trio.open_nursery() as callers:
                for _ in range(args.connections):
                    callers.start_soon(call_again_and_again)
        return runs / args.seconds, (time.process_time() - before) / runs


@contextmanager
def serving(*flags: str) -> Iterator[tuple[psutil.Process, str, str]]:
    """The server's process, its URL, and the header with its token."""
    token = secrets.token_hex()
    command = [sys.executable, "-m", "codemode", "serve", "--port", "0", *flags]
    env = {**os.environ, "CODEMODE_TOKEN": token}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stderr.readline())[0]
            threading.Thread(target=sys.stderr.writelines, args=(server.stderr,), daemon=True).start()
            yield psutil.Process(server.pid), url, f"Authorization: Bearer {token}"
        finally:
            server.terminate()
            server.wait()


def through_server(args: argparse.Namespace, lua: Path) -> tuple[float, float]:
    load = ["wrk", "-t1", f"-c{args.connections}", f"-d{args.seconds}s", "--timeout", "30s", "-s", lua]
    with serving() as (process, url, header):
        before = sum(process.cpu_times()[:2])
        report = subprocess.check_output([*load, "-H", header, f"{url}/v1/run"], text=True)
        cpu_time = sum(process.cpu_times()[:2]) - before
    if re.search("Non-2xx|Socket errors|Failed run", report):
        sys.exit(f"Some requests failed:\n{report}")
    requests = int(re.search(r"(\d+) requests in", report)[1])
    return float(re.search(r"Requests/sec:\s*(\S+)", report)[1]), cpu_time / requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--connections", type=int, default=64)
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--script", default="1 + 1")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        lua = Path(folder, "run.lua")
        body = "".join(f"\\{byte:03}" for byte in json.dumps({"script": args.script}).encode())
        lua.write_text(
            f'wrk.method, wrk.body = "POST", "{body}"\n'
            "function response(_, _, body)\n"
            """  if not body:find('"ok":true', 1, true) then print("Failed run") end\n"""
            "end\n"
        )
        rounds = [(trio.run(through_library, args), through_server(args, lua)) for _ in range(args.rounds)]
    rates = []
    for name, figures in zip(("library", "server"), zip(*rounds, strict=True), strict=True):
        rates.append(max(rate for rate, _ in figures))
        cpu_time = min(cpu_time for _, cpu_time in figures)
        print(f"{name:8} {rates[-1]:7,.0f} runs/s  {cpu_time * 1e6:6,.0f} µs of host CPU a run")
    print(f"The server keeps {rates[1] / rates[0]:.0%} of the library's rate, with no failed request.")


if __name__ == "__main__":
    main()
