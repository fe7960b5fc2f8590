import os
import sys
import time
import uuid

import psutil
import pytest

import sandbox
from sandbox.backends.landlock import Landlock

# Landlock ABI 1 is Linux 5.13, and ABI 4 is Ubuntu 24.04.
BACKENDS = ["bwrap", "unshare", "landlock", "landlock-1", "landlock-4"]
if sys.platform == "darwin":
    BACKENDS = ["sandbox-exec"]


def usable(name):
    kind, _, abi = name.partition("-") if name.startswith("landlock") else (name, "", "")
    try:
        found = sandbox.select(kind, "read-only")
    except sandbox.SandboxUnavailable as error:
        required = os.environ.get("CI") == "true" and name in BACKENDS
        (pytest.fail if required else pytest.skip)(str(error))
    return Landlock(abi=min(int(abi), found.abi)) if abi else found


@pytest.fixture(params=BACKENDS)
def variant(request):
    """Every backend, with older Landlock ABIs too."""
    return usable(request.param)


@pytest.fixture(params=BACKENDS[:3])
def backend(request):
    return usable(request.param)


@pytest.fixture(params=["bwrap", "unshare"])
def namespaced(request):
    return usable(request.param)


@pytest.fixture
def landlock():
    return usable("landlock")


@pytest.fixture
def has_unix_sockets():
    """Whether the kernel can tell a sandbox's sockets from the host's, as Landlock does from ABI 9."""
    try:
        return Landlock().abi >= 9
    except sandbox.SandboxUnavailable:
        return False


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret").write_text("hunter2")
    return tmp_path / "secret"


@pytest.fixture
def sh(project):
    def run(backend, script, *arguments, **options):
        options = {"cwd": project, "timeout": 30, **options}
        return sandbox.run_sync(["sh", "-c", script, "sh", *arguments], backend=backend, **options)

    return run


@pytest.fixture
def py(project):
    def run(backend, script, *arguments, **options):
        options = {"cwd": project, "timeout": 30, **options}
        return sandbox.run_sync([sys.executable, "-IS", "-c", script, *arguments], backend=backend, **options)

    return run


class Sleepers:
    """A `sleep` argument that no other process has, and the live processes that carry it."""

    def __init__(self):
        self.seconds = f"20.{uuid.uuid4().int % 10**9}"

    def alive(self):
        lines = ((each, each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"]))
        return [each for each, line in lines if line[1:] == [self.seconds]]

    def wait_for(self, count):
        deadline = time.monotonic() + 15
        while len(self.alive()) != count:
            assert time.monotonic() < deadline, f"expected {count}, found {self.alive()}"
            time.sleep(0.01)


@pytest.fixture
def sleepers():
    return Sleepers()
