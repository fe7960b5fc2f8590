import gc
import os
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


def pytest_collection_finish():
    gc.freeze()  # with every framework imported, each full collection would take seconds


def require(is_here, what):
    """Skips the test where `what` is missing. CI must have everything, so there it fails."""
    if not is_here:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


@pytest.fixture(params=("sandbox-exec",) if sys.platform == "darwin" else LINUX_BACKENDS)
def backend(request):
    try:
        sandbox.select(request.param, sandbox.Policy.load("strict"))
    except sandbox.SandboxUnavailable as error:
        require(False, f"the {request.param} backend: {error}")
    return request.param
