import functools
import time
from contextlib import ExitStack, closing

import anyio
import pytest

import sandbox
from codemode import CodeMode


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
def _modes(_shared_desk):
    with ExitStack() as stack:

        @functools.cache
        def mode(backend, language, policy):
            made = CodeMode(_shared_desk.tools, backend=backend, language=language, policy=policy)
            return stack.enter_context(closing(made))

        yield mode


@pytest.fixture
def shared(request, _modes, desk):
    """Gives a CodeMode with the desk's tools, on the test's backend if it has one, that many tests share.

    Opening one costs as much as a hundred runs. So a test passes its own tools, limits and approver to the
    run where it can.
    """
    name = request.getfixturevalue("backend") if "backend" in request.fixturenames else "auto"
    return lambda language="python", policy="strict": _modes(
        sandbox.select(name, policy).name, language, policy
    )


@pytest.fixture
def cm(shared):
    return shared()


@pytest.fixture
def data_cm(shared):
    return shared(policy="data")


@pytest.fixture
def bilingual(shared, language):
    """A CodeMode of each language, for scripts that are valid in both."""
    return shared(language)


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
