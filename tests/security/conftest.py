import gc
from contextlib import suppress

import psutil
import pytest

from codemode.verify.scene import soon


def descendants():
    return set(psutil.Process().children(recursive=True))


def guests(before):
    """The fork servers and workers that have started since `before`."""
    found = []
    for process in descendants() - before:
        with suppress(psutil.Error, IndexError):
            if process.cmdline()[1] == "-I" and process.cmdline()[-2].endswith("boot.py"):
                found.append(process)
    return sorted(found, key=lambda process: process.pid)


def descriptors():
    return psutil.Process().num_fds()


@pytest.fixture
def leaves_nothing():
    """Fails a test that leaves a process or a descriptor behind."""
    gc.collect()
    processes, count = descendants(), descriptors()
    yield
    gc.collect()

    def left():  # an earlier test's shared pool may still be replacing a spare
        found = descendants() - processes
        for process in processes:
            with suppress(psutil.Error):
                found -= set(process.children())
        return found

    assert soon(lambda: not left(), 10), [process.cmdline() for process in left()]
    assert soon(lambda: descriptors() <= count, 10), f"{descriptors() - count} descriptors are left"
