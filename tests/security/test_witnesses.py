"""Second opinions, by other means than the harness's."""

import os
import secrets
import subprocess
import sys
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from codemode import CodeMode
from tests.conftest import require
from tests.security.conftest import descendants, guests

ASK_LIBCAP = """
import prctl
names = [name for name in prctl.ALL_CAP_NAMES if hasattr(prctl, f"CAP_{name.upper()}")]
sets = prctl.cap_effective, prctl.cap_permitted, prctl.cap_inheritable
print(sum(getattr(each, name) for each in sets for name in names), prctl.get_no_new_privs())
"""


def test_python_prctl_sees_no_capability_and_no_way_to_gain_one(backend):
    require(find_spec("prctl"), "python-prctl")
    # A forked worker may not call prctl at all, so this one has a sandbox to itself.
    with closing(CodeMode(backend=backend, policy="data")) as mode:
        assert mode.run_sync(ASK_LIBCAP).stdout.split() == ["0", "1"]
    capabilities, no_new_privs = subprocess.check_output([sys.executable, "-c", ASK_LIBCAP]).split()
    assert (int(capabilities) > 0) == (os.geteuid() == 0)
    assert f"NoNewPrivs:\t{int(no_new_privs)}" in Path("/proc/self/status").read_text()


def holds(process, secret):
    gone = FileNotFoundError, ProcessLookupError  # the worker that tried the pool out may still be dying
    with suppress(*gone), open(f"/proc/{process.pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
            span, access = line.split()[:2]
            start, end = (int(address, 16) for address in span.split("-"))
            if access.startswith("rw") and secret.encode() in os.pread(memory.fileno(), end - start, start):
                return True
    return False


def test_nothing_of_a_run_passes_through_the_fork_server():
    before, secret = descendants(), secrets.token_hex(16)
    with closing(CodeMode()) as mode, mode.session() as session:
        assert session.run_sync(f"kept = '{secret}'; print(kept); kept").value == secret
        try:
            [worker] = [each for each in guests(before) if holds(each, secret)]
        except PermissionError:
            pytest.skip("only root can read an undumpable process here")
        assert worker.parent() in guests(before)
        assert worker.parent().num_threads() == 1


def test_forks_of_one_fork_server_draw_different_random_numbers():
    require(find_spec("numpy"), "numpy")
    with closing(CodeMode(packages=["numpy"])) as mode:
        draws = [
            mode.run_sync("import random, numpy; [random.random(), numpy.random.random()]").value
            for _ in "abc"
        ]
    assert len({number for draw in draws for number in draw}) == 6
