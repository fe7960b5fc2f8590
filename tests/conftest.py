import gc
import os
import shutil
import sys

import pytest

import sandbox

# No framework may reach out, for telemetry or a version check.
os.environ.update(
    DO_NOT_TRACK="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    FASTMCP_CHECK_FOR_UPDATES="off",
)
LINUX_BACKENDS = ("bwrap", "unshare", "landlock")
BACKENDS = ("sandbox-exec",) if sys.platform == "darwin" else LINUX_BACKENDS
LONGEST = ("test_docs", "test_host_faults", "test_verify", "test_forks", "test_run_faults", "test_machines")
"""These files go first, so that no worker is left alone with one of them at the end."""
on_each_backend = pytest.mark.usefixtures("backend")
"""Runs a test once for each backend. The shared CodeModes that it asks for are on that backend."""
on_each_kind_of_worker = pytest.mark.parametrize(
    ("policy", "language"),
    [("strict", "python"), ("data", "python"), ("strict", "javascript")],
    indirect=["language"],
)
"""A fork that shares its server's sandbox, an isolated fork, and a whole sandbox."""


def pytest_collection():
    gc.disable()  # Importing the frameworks makes no garbage, and looking for it takes seconds.


def pytest_collection_finish():
    gc.freeze()  # with every framework imported, each full collection would take seconds
    gc.enable()


def pytest_xdist_auto_num_workers():
    return min(os.cpu_count() + 1, 8)  # Tests often wait, for a limit to pass or a process to end.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in LONGEST)


def examples(usual):
    """How many cases a generated test tries."""
    return int(os.environ.get("CODEMODE_EXAMPLES", usual))


def require(is_here, what):
    """Skips the test where `what` is missing. CI must have everything, so there it fails."""
    if not is_here:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def require_backend(name):
    try:
        sandbox.select(name, "strict")
    except sandbox.SandboxUnavailable as error:
        require(False, f"the {name} backend: {error}")
    return name


@pytest.fixture(params=BACKENDS)
def backend(request):
    return require_backend(request.param)


@pytest.fixture(params=["python", "javascript"])
def language(request):
    require(request.param == "python" or shutil.which("node"), "Node")
    return request.param
