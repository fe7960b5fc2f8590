import json
from pathlib import Path

import pytest

from codemode import CodeMode, Result
from tests.corpus import shop_tools

CORPUS = Path(shop_tools.__file__).parent


@pytest.fixture(scope="package")
def mode():
    with CodeMode() as cm:
        yield cm


@pytest.fixture(scope="package")
def data_mode():
    with CodeMode(packages=["numpy", "pandas"]) as cm:
        yield cm


@pytest.fixture(scope="package")
def file_mode():
    with CodeMode(policy="data") as cm:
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
            text, _, calls = run(script).partition("\n\nTool calls:\n")
            assert text == Result("ok", None, value, stdout).text
            # A call that lost its connection may have acted, so it is named even though the script went on.
            assert ("may or may not have taken effect" in calls) == ("flaky_lookup" in script)
            # So is a failure that the script may not have seen, but never a call that completed.
            assert all(") failed" in line for line in calls.splitlines())

    return check
