"""Forks share their fork server's memory, but must not share its random numbers."""

import json
import subprocess
import sys
from contextlib import closing

import pytest

from codemode import CodeMode

FORK_TWICE = """
import json, os, sys
sys.path.append(sys.argv[1])
from codemode.guest.seeds import import_and_find_generators
steps = import_and_find_generators(["package"])
for _ in range(2):
    if not os.fork():
        for step in steps:
            step()
        print(json.dumps(sys.modules["package"].draw()), flush=True)
        os._exit(0)
    os.wait()
"""
PACKAGE = """
import random, numpy.random as np
random.seed({seed}); np.seed({seed})
reseeded = random.Random(1); reseeded.seed({seed})
generators = [
    random, np, reseeded, random.Random({seed}), np.RandomState({seed}), np.default_rng({seed}),
    np.Generator(np.Philox({seed})), np.default_rng(np.SeedSequence({seed}).spawn(1)[0]),
]
parent = np.default_rng({seed})
for generator in generators:
    generator.random()
np.normal()
def draw():
    return [np.normal(), parent.spawn(1)[0].random(), *(generator.random() for generator in generators)]
"""


@pytest.mark.parametrize("seed", [None, 42])
def test_only_generators_that_were_left_unseeded_differ_between_forks(tmp_path, seed):
    (tmp_path / "package.py").write_text(PACKAGE.format(seed=seed))
    output = subprocess.check_output([sys.executable, "-c", FORK_TWICE, tmp_path], timeout=100)
    first, second = map(json.loads, output.splitlines())
    assert [a == b for a, b in zip(first, second, strict=True)] == [seed is not None] * 10


def test_each_run_draws_its_own_prime_from_sympy(backend):
    with closing(CodeMode(packages=["sympy"], backend=backend)) as cm:
        results = [cm.run_sync("import sympy\nsympy.randprime(10**11, 10**12)") for _ in range(3)]
    assert len({result.value for result in results}) == 3, results[0].text
