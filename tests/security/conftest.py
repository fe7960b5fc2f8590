import gc
import os

import psutil
import pytest

from codemode.verify.scene import soon


def descendants():
    return set(psutil.Process().children(recursive=True))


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
