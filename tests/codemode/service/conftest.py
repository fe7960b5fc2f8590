import pytest

from tests.codemode.service.serving import serving

TOOLS = """
from codemode import Tool

TOOLS = [
    Tool("double", "Doubles n", handler=lambda arguments: arguments["n"] * 2),
    Tool("read-file", handler=lambda _: "the server's"),
    Tool("admin.wipe", handler=lambda _: "wiped"),
]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "tools.py").write_text(TOOLS)
    (folder / "config.toml").write_text('deny = ["admin.*"]\n[limits]\ntool_calls = 5')
    with serving("--tools", folder / "tools.py", "--config", folder / "config.toml") as server:
        yield server


@pytest.fixture(scope="module")
def small():
    flags = "--workers 1 --max-queue 0 --max-sessions 1 --max-body 2000 --read-timeout 1 --session-timeout 1"
    with serving(*flags.split()) as server:
        server.headers["Connection"] = "close"  # it would drop an idle connection just as we reused it
        yield server


@pytest.fixture(autouse=True)
def state_folder(tmp_path, monkeypatch):
    """A server records there the ledgers that it resumes."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
