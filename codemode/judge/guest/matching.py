"""Whether a number, or a value that holds numbers, is near enough to the expected one."""

from __future__ import annotations

from typing import Any

Tolerance = tuple[float, float]
"""The absolute and the relative error that are allowed. Either is enough."""


def is_close(expected: float, got: float, tolerance: Tolerance) -> bool:
    try:
        error = abs(expected - got)
        return error < float("inf") and (error <= tolerance[0] or error <= tolerance[1] * abs(expected))
    except OverflowError:
        return False


def values_match(expected: Any, got: Any, tolerance: Tolerance | None) -> bool:
    """As `==`, but NaN matches NaN, and numbers match within `tolerance` at any depth."""
    kinds = {type(expected), type(got)}
    if kinds <= {int, float}:
        both_nan = expected != expected and got != got
        return expected == got or both_nan or (tolerance is not None and is_close(expected, got, tolerance))
    if kinds in ({list}, {tuple}):
        return len(expected) == len(got) and all(map(values_match, expected, got, [tolerance] * len(got)))
    if isinstance(expected, dict) and isinstance(got, dict):
        return expected.keys() == got.keys() and all(
            values_match(value, got[key], tolerance) for key, value in expected.items()
        )
    if any(kind.__name__ == "ndarray" for kind in kinds):  # Its `==` gives an array.
        return len(kinds) == 1 and values_match(expected.tolist(), got.tolist(), tolerance)
    try:
        return (expected == got) is True
    except ArithmeticError:  # A signalling Decimal refuses to be compared.
        return False
