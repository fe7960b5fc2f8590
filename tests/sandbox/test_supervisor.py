"""Limits count what the kernel holds, and last whatever becomes of the host or the supervisor."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from sandbox import Limits, Policy

MIB = 2**20
SOCKETS = """
import os, socket, time
os.fork(); os.fork()
ends = [end for _ in range(%d) for end in socket.socketpair()]
for end in ends:
    try:
        while True: end.send(bytes(1 << 16), socket.MSG_DONTWAIT)
    except BlockingIOError: pass
time.sleep(%f)
"""
UNWAITED = """
import os, signal, time
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for _ in range(%d):
    if not os.fork():
        while time.process_time() < 0.004: pass
        os._exit(0)
    try: os.wait()
    except ChildProcessError: pass
"""
MAPPED = """
import ctypes, os, time
for _ in range(%d):
    fd = os.open(path := os.environ["TMPDIR"] + "/file", os.O_RDWR | os.O_CREAT)
    try:
        os.write(fd, bytes(1 << 20))
    except OSError:  # The kernel caps a tmpfs.
        break
    assert ctypes.CDLL(None).mmap(None, 4096, 1, 1, fd, 0) != -1  # Python's own would keep a descriptor.
    os.close(fd)
    os.unlink(path)
time.sleep(%f)
"""
HOST = """
import sandbox, sys
with sandbox.spawn(["sleep", sys.argv[2]], policy="data", backend=sys.argv[1], limits=%s) as process:
    print(flush=True)
    print(process.wait().status, sandbox.run_sync(["true"], policy="data", backend=sys.argv[1]).status)
"""


def test_a_program_that_ends_at_its_peak_never_passes(backend, py):
    script = "import os; held = b'x' * (40 << 20); os._exit(0)"
    assert py(backend, script, limits=Limits(memory=64 * MIB)).status == "exited"
    assert [py(backend, script, limits=Limits(memory=42 * MIB)).limit for _ in range(5)] == ["memory"] * 5


def test_the_buffers_of_socket_pairs_are_counted(backend, py):
    assert py(backend, SOCKETS % (2, 0.1), limits=Limits(memory=80 * MIB)).status == "exited"
    assert py(backend, SOCKETS % (70, 20), limits=Limits(memory=80 * MIB)).limit == "memory"


def test_children_that_nobody_waits_for_are_counted(backend, py):
    assert py(backend, UNWAITED % 3, limits=Limits(cpu_time=0.3)).status == "exited"
    assert py(backend, UNWAITED % 300, limits=Limits(cpu_time=0.3)).limit == "cpu_time"


def test_files_that_are_only_mapped_fill_scratch_space(backend, py):
    policy = replace(Policy.load("data"), scratch=4 * MIB)
    assert py(backend, MAPPED % (2, 0.1), policy=policy).status == "exited"
    assert py(backend, MAPPED % (12, 20), policy=policy).limit == "scratch"


def start_host(backend, sleepers, limits):
    command = [sys.executable, "-c", HOST % limits, backend.name, sleepers.seconds]
    host = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    host.stdout.readline()
    return host


def test_a_timeout_holds_while_the_host_is_stopped(backend, sleepers):
    with start_host(backend, sleepers, "sandbox.Limits(timeout=1)") as host:
        try:
            host.send_signal(signal.SIGSTOP)
            time.sleep(0.5)
            sleepers.wait_for(0)
        finally:
            host.send_signal(signal.SIGCONT)
        assert host.stdout.read() == "timeout exited\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_command_dies_with_the_supervisor_and_the_next_gets_a_new_one(backend, sleepers, number):
    with start_host(backend, sleepers, "None") as host:
        sleepers.wait_for(1)
        [supervisor] = psutil.Process(host.pid).children()
        os.kill(supervisor.pid, number)
        sleepers.wait_for(0)
        assert host.stdout.read() == "signaled exited\n"
