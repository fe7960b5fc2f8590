import pytest

from codemode.judge import Judge


@pytest.fixture(scope="package")
def judge():
    with Judge() as judge:
        yield judge
