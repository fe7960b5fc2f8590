"""Ray looks for outside addresses, so it runs only in namespaces made here, as this file's main program."""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
TOOLS = """
import os, pathlib
from codemode import Tool

def host_pid() -> int:
    return os.getpid()

def is_open() -> bool:
    return pathlib.Path(__file__).with_name("open").exists()

def pay(n: int) -> None:
    with pathlib.Path(__file__).with_name("paid").open("a") as file:
        print(n, file=file)

TOOLS = [pay, *(Tool.from_function(each, read_only=True) for each in (host_pid, is_open))]
"""
SCRIPT = """
import os, time
tools.pay(n)
while n >= 20 and not tools.is_open():
    time.sleep(0.05)
n * 2, tools.host_pid(), os.path.exists("/etc/passwd")
"""
LINES = 80


def test_a_batch_on_ray_is_confined_and_survives_losing_an_actor(tmp_path):
    from tests.conftest import require

    require(sys.platform == "linux" and not subprocess.run([*NAMESPACES, "true"]).returncode, "namespaces")
    (tmp_path / "tools.py").write_text(TOOLS)
    tasks = ({"id": n, "script": SCRIPT, "inputs": {"n": n}} for n in range(LINES))
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path
        done = subprocess.run(
            [*NAMESPACES, sys.executable, "-P", __file__],
            cwd=tmp_path,
            env={**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short},
            capture_output=True,
            text=True,
            timeout=110,
        )
    assert done.returncode == 0, done.stderr
    assert f"{LINES} ok" in done.stderr and "Lost 1 host" in done.stderr
    assert "codemode: the deny pattern 'nothing' matches no tool" in done.stderr
    assert "pass@1 0.5000, over 2 problems" in done.stderr
    results = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert sorted((r["id"], r["value"][0]) for r in results) == [(n, 2 * n) for n in range(LINES)]
    assert sorted(map(int, (tmp_path / "paid").read_text().split())) == list(range(LINES))
    assert len({result["value"][1] for result in results}) >= 2
    assert not any(result["value"][2] for result in results) and os.path.exists("/etc/passwd")


def bring_loopback_up():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    set_flags, up = 0x8914, 1
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))


def is_held_up(output):
    """Whether the first scripts have ended, and each of the four workers has one that has paid and waits."""
    try:
        ledgers = [path.read_text() for path in Path(f"{output}.ledgers").iterdir()]
    except FileNotFoundError:
        return False
    waiting = sum(ledger.count("\n") == 3 for ledger in ledgers)
    return output.read_text().count("\n") == 20 and waiting == 4


def run_a_cluster_and_kill_an_actor():
    import ray

    cluster = ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=80 * 2**20)
    command = [sys.executable, "-m", "codemode", "batch", "in.jsonl", "--tools", "tools.py"]
    command += ["--ray", cluster["gcs_address"]]
    output = Path("out.jsonl")
    output.touch()
    with subprocess.Popen([*command, "-o", output, "--processes", "2"]) as batch:
        while not is_held_up(output):
            assert batch.poll() is None
            time.sleep(0.05)
        os.kill(json.loads(output.read_text().splitlines()[0])["value"][1], signal.SIGKILL)
        Path("open").touch()
    assert batch.returncode == 0
    Path("bad.toml").write_text('deny = ["nothing"]')
    assert subprocess.run([*command, "-o", "-", "--config", "bad.toml"]).returncode == 2
    tasks = ({"solution": f"n = {n}", "tests": "assert n == 1"} for n in (1, 2))
    Path("tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    subprocess.run([*command[:3], "judge", "tasks.jsonl", "-o", "-", *command[-2:]], check=True)


if __name__ == "__main__":
    bring_loopback_up()
    run_a_cluster_and_kill_an_actor()
    os._exit(0)  # the end of the namespace's first process is the end of the cluster
