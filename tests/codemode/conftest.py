import shutil
import time

import anyio
import pytest

from codemode import CodeMode
from tests.conftest import require


class Desk:
    """Tools that do what their names say, and a record of what was sent."""

    def __init__(self):
        self.sent = []

    async def get(self):
        return {"a": 1}

    async def echo(self, v):
        return v

    def send(self, to: str, body: str = ""):
        self.sent.append(to)
        return f"sent to {to}"

    def slow(self, seconds: float = 5):
        time.sleep(seconds)

    async def nap(self, seconds: float):
        await anyio.sleep(seconds)
        return seconds

    async def boom(self):
        raise ValueError("it broke")

    @property
    def tools(self):
        return [self.get, self.echo, self.send, self.slow, self.nap, self.boom]


@pytest.fixture(scope="session")
def _shared_desk():
    return Desk()


@pytest.fixture
def desk(_shared_desk):
    _shared_desk.sent.clear()
    return _shared_desk


@pytest.fixture(scope="session")
def _shared_mode(_shared_desk):
    with CodeMode(_shared_desk.tools) as mode:
        yield mode


@pytest.fixture
def cm(_shared_mode, desk):
    return _shared_mode


@pytest.fixture(params=["blocking", "trio", "asyncio", "uvloop"])
def drive(request):
    """Runs a script on a CodeMode or a session, through each interface in turn."""

    def run(runner, script, **options):
        if request.param == "blocking":
            return runner.run_sync(script, **options)
        backend = "trio" if request.param == "trio" else "asyncio"
        extra = {"use_uvloop": True} if request.param == "uvloop" else {}
        return anyio.run(lambda: runner.run(script, **options), backend=backend, backend_options=extra)

    return run


@pytest.fixture(scope="session", params=["python", "javascript"])
def _mode_of_each_language(request, _shared_desk):
    require(request.param == "python" or shutil.which("node"), "Node")
    with CodeMode(_shared_desk.tools, language=request.param) as mode:
        yield mode


@pytest.fixture
def bilingual(_mode_of_each_language, desk):
    """A CodeMode of each language, for scripts that are valid in both."""
    return _mode_of_each_language
