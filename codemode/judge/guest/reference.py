"""Holds a solution against a reference on many inputs, as EvalPlus's problems ask. It runs with the tests."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any

from . import errors
from .matching import values_match

_FLOAT_ERROR, _RELATIVE_ERROR = 1e-6, 1e-7
Shapes = dict[tuple[int, int], type]
"""The type that an argument has, by its position and by depth within it."""


def first_difference(
    candidate: Callable[..., Any],
    *,
    reference: str,
    entry_point: str,
    inputs: str,
    examples: str,
    atol: float,
    compares: str,
) -> str | None:
    """`inputs` is a JSON list of argument lists. The calls in `examples` show what types JSON has lost.

    `compares` is "values", "sets" or "presence".
    """
    names: dict[str, Any] = {"__name__": "reference"}  # Its own, or recursion would reach the solution.
    _of_reference(exec, reference, names)
    shapes = _shapes(examples, entry_point) if examples else {}
    # Each side has its own copy, so that the solution cannot change what the reference is asked.
    for number, copies in enumerate(zip(json.loads(inputs), json.loads(inputs), strict=True), 1):
        ours, theirs = (
            [_restored(value, shapes, place, 0) for place, value in enumerate(copy)] if shapes else copy
            for copy in copies
        )
        got = candidate(*theirs)
        if entry_point == "find_zero" and "poly" in names:  # Any root will do.
            expected, is_right = (
                "a root",
                type(got) in (int, float) and abs(names["poly"](*ours, got)) <= atol,
            )
        else:
            expected = _of_reference(lambda given: names[entry_point](*given), ours)
            is_right = _agrees(expected, got, atol, compares)
        if not is_right:
            given = json.loads(inputs)[number - 1]
            return f"for input {number}, {given!r:.200}, expected {_shown(expected)} but got {_shown(got)}"
    return None


def _of_reference(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except MemoryError:
        raise
    except Exception as error:
        raise errors.TaskFault(f"the reference solution raised {errors.describe(error)}") from None


def _shown(value: object) -> str:
    try:
        return f"{value!r:.200}"
    except ValueError:  # Python will not write a very long integer.
        return f"a huge {type(value).__name__}"


def _agrees(expected: Any, got: Any, atol: float, compares: str) -> bool:
    if compares == "sets":
        return set(got) == set(expected)
    if compares == "presence":  # The reference gives a match or None.
        return (got is not None and got is not False) == (expected is not None and expected is not False)
    if expected == got:
        return True
    items = expected if isinstance(expected, list | tuple) else [expected]
    atol = atol or (_FLOAT_ERROR if items and all(isinstance(item, float) for item in items) else 0)
    return bool(atol) and type(got) is type(expected) and values_match(expected, got, (atol, _RELATIVE_ERROR))


def _shapes(examples: str, entry_point: str) -> Shapes:
    import ast

    shapes: Shapes = {}
    for node in ast.walk(ast.parse(examples)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == entry_point:
            for place, argument in enumerate(node.args):
                try:
                    value = ast.literal_eval(argument)
                except ValueError:
                    continue
                for depth, kind in _kinds(value, 0):
                    shapes.setdefault((place, depth), kind)
    return shapes


def _kinds(value: Any, depth: int) -> Iterator[tuple[int, type]]:
    if isinstance(value, list | tuple | set):
        yield depth, type(value)
    elif isinstance(value, int | float | complex) and not depth:
        yield depth, complex
    if isinstance(value, list | tuple | set | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _kinds(item, depth + 1)


def _restored(value: Any, shapes: Shapes, place: int, depth: int) -> Any:
    kind = next((shapes[place, at] for at in range(depth, -1, -1) if (place, at) in shapes), None)
    if isinstance(value, dict):
        return {key: _restored(item, shapes, place, depth + 1) for key, item in value.items()}
    try:
        if isinstance(value, list):
            value = [_restored(item, shapes, place, depth + 1) for item in value]
            return kind(value) if kind in (tuple, set) else value
        if isinstance(value, str) and kind is complex and not depth:  # JSON has no such number.
            return complex(value) if "j" in value else float(value)
    except (TypeError, ValueError):
        pass
    return value
