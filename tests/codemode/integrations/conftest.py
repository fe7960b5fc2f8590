import json
import os
from pathlib import Path

import pytest

from codemode import CodeMode, Result
from tests.corpus import shop_tools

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
CORPUS = Path(shop_tools.__file__).parent


@pytest.fixture(scope="package")
def mode():
    with CodeMode() as cm:
        yield cm


@pytest.fixture(scope="package")
def data_mode():
    with CodeMode(packages=["numpy", "pandas"]) as cm:
        yield cm


@pytest.fixture
def corpus():
    """Each script, with its expected output and value, after a reset of the shop."""

    def cases():
        for name, expected in json.loads((CORPUS / "expected.json").read_text()).items():
            shop_tools.reset()
            yield (CORPUS / "scripts" / f"{name}.py").read_text(), expected["stdout"], expected["value"]

    return cases()


@pytest.fixture
def check_corpus_text(corpus):
    """Checks a function from a script to what the model reads."""

    def check(run):
        for script, stdout, value in corpus:
            assert run(script) == Result("ok", None, value, stdout).text

    return check
