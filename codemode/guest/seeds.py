"""Gives each fork its own random numbers, from the generators that preloaded packages made.

A generator does not say whether it was seeded on purpose, so the server watches as they are imported.
"""

from __future__ import annotations

import gc
from sys import modules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MT_WORDS = 624
_MT_REFILLS = 100  # how far a Mersenne Twister is followed from its seed


def import_and_find_generators(
    names: list[str], load: Callable[[str], object] = __import__
) -> list[Callable[[], object]]:
    """Has `load` import each. Gives what a fork must call for its generators to be as after that."""
    if not names:
        return []
    random: Any = __import__("random")
    base = __import__("_random").Random
    seed, setstate, urandom = base.seed, base.setstate, random._urandom
    entropy: set[int] = set()  # all that `secrets`, and through it numpy, drew from the system
    is_unseeded: dict[int, tuple[Any, bool]] = {}

    def watch_seed(generator: Any, value: Any = None) -> None:
        is_unseeded[id(generator)] = generator, value is None or value in entropy
        seed(generator, value)

    def watch_setstate(generator: Any, state: Any) -> None:
        is_unseeded[id(generator)] = generator, False
        setstate(generator, state)

    def watch_urandom(size: int) -> bytes:
        data: bytes = urandom(size)
        if size >= 8:  # a shorter number could equal a chosen seed by chance
            entropy.add(int.from_bytes(data))
        return data

    base.seed, base.setstate, random._urandom = watch_seed, watch_setstate, watch_urandom
    try:
        for name in names:
            load(name)
    finally:
        base.seed, base.setstate, random._urandom = seed, setstate, urandom

    steps: list[Callable[[], object]] = []
    if not is_unseeded.pop(id(random.seed.__self__), (None, True))[1]:
        state = random.getstate()  # `random` seeds its own generator anew at every fork, so undo that
        steps.append(lambda: random.setstate(state))
    steps += [_python_step(random, generator) for generator, unseeded in is_unseeded.values() if unseeded]
    if "numpy.random" in modules:
        steps += _numpy_steps(modules["numpy.random"], entropy)
    return steps


def _python_step(random: Any, generator: Any) -> Callable[[], object]:
    kind = random.Random if isinstance(generator, random.Random) else type(generator)
    return lambda: kind.seed(generator)


def _numpy_steps(numpy: Any, entropy: set[int]) -> list[Callable[[], object]]:
    kinds = numpy.SeedSequence, numpy.BitGenerator, numpy.RandomState
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    sequences = [
        each
        for each in found
        if isinstance(each, numpy.SeedSequence) and type(each.entropy) is int and each.entropy in entropy
    ]
    generators = [
        each
        for each in found
        if isinstance(each, numpy.BitGenerator)
        and (each._seed_seq in sequences or (each._seed_seq is None and _came_from(entropy, each, numpy)))
    ]
    for each in found:
        if isinstance(each, numpy.RandomState) and each._bit_generator in generators:
            each.set_state(each.get_state(legacy=False) | {"has_gauss": 0})  # a number that it drew ahead

    def reseed() -> None:
        for sequence in sequences:  # from which `spawn` makes further generators
            sequence.__init__(pool_size=sequence.pool_size)
        for generator in generators:
            generator.state = type(generator)().state

    return [reseed]


def _came_from(entropy: set[int], generator: Any, numpy: Any) -> bool:
    """`RandomState.seed` keeps no record of its argument, so try whether the system's entropy leads here."""
    if not isinstance(generator, numpy.MT19937):
        return False
    key = generator.state["state"]["key"]
    for candidate in map(numpy.MT19937, entropy):
        for _ in range(_MT_REFILLS):
            if (candidate.state["state"]["key"] == key).all():
                return True
            candidate.random_raw(_MT_WORDS)
    return False
