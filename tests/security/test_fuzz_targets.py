"""The fuzz targets are run by hand, so their seeds are run here, to keep them working."""

from importlib import import_module

import pytest


@pytest.mark.parametrize("name", ["worker", "judge", "proxy", "ledger"])
def test_a_targets_seeds_pass_its_checks(name):
    module = import_module(f"tests.security.fuzz.{name}")
    with module.target() as check:
        for seed in module.seeds():
            check(seed)
