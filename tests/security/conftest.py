import gc
import os
from contextlib import suppress

import psutil
import pytest

from codemode.verify.scene import soon


def descendants():
    return set(psutil.Process().children(recursive=True))


def guests(before):
    """The zygotes and workers that have started since `before`."""
    found = []
    for process in descendants() - before:
        with suppress(psutil.Error, IndexError):
            if process.cmdline()[1] == "-I" and process.cmdline()[-2].endswith("boot.py"):
                found.append(process)
    return sorted(found, key=lambda process: process.pid)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture
def leaves_nothing():
    """Fails a test that leaves a process or a descriptor behind."""
    gc.collect()
    processes, count = descendants(), descriptors()
    yield
    gc.collect()
    assert soon(lambda: descendants() <= processes, 10), [p.cmdline() for p in descendants() - processes]
    assert soon(lambda: descriptors() <= count, 10), f"{descriptors() - count} descriptors are left"
