"""Model-written scripts over a mock shop give what they give on plain CPython."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from codemode import CodeMode
from tests.corpus import shop_tools

CORPUS = Path(shop_tools.__file__).parent
EXPECTED = json.loads((CORPUS / "expected.json").read_text())


def check_all(run):
    for name, expected in EXPECTED.items():
        shop_tools.reset()
        result = run((CORPUS / "scripts" / f"{name}.py").read_text())
        assert {"value": result.value, "stdout": result.stdout} == expected, f"{name}: {result.text}"
    assert len(EXPECTED) == 20


@pytest.fixture(scope="module")
def shop():
    with CodeMode(shop_tools.TOOLS, packages=["numpy", "pandas"]) as cm:
        yield cm


def test_on_each_backend(backend):
    with closing(CodeMode(shop_tools.TOOLS, packages=["numpy", "pandas"], backend=backend)) as cm:
        check_all(cm.run_sync)
        assert cm.isolation.backend == backend


def test_through_each_interface(shop, drive):
    check_all(lambda script: drive(shop, script))


def test_in_one_session(shop):
    with shop.session() as session:
        check_all(session.run_sync)
