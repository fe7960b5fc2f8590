import os

import pytest

import sandbox

LINUX_BACKENDS = ("bwrap", "unshare", "landlock")


def require(is_here, what):
    """Skips the test where `what` is missing. CI must have everything, so there it fails."""
    if not is_here:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


@pytest.fixture(params=LINUX_BACKENDS)
def backend(request):
    try:
        sandbox.select(request.param, sandbox.Policy.load("strict"))
    except sandbox.SandboxUnavailable as error:
        require(False, f"the {request.param} backend: {error}")
    return request.param
