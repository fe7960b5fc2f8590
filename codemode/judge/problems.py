"""Turns the problems and samples of human-eval, EvalPlus and MBPP into tasks."""

import json
import re
from collections.abc import Mapping
from typing import Any

from codemode.judge.task import TaskOptions

# EvalPlus compares the results of these problems as sets, and of those only by whether there is one.
_COMPARISONS = {
    **{f"Mbpp/{number}": "sets" for number in (2, 7, 111, 140, 232, 249, 579, 769)},
    **{f"Mbpp/{number}": "presence" for number in (737, 787, 794)},
}
_SHAPE = (
    'a problem has "task_id" and then "prompt", "entry_point" and "test", as in human-eval; '
    'or "base_input" and "canonical_solution" in place of "test", as in EvalPlus; or "test_list", as in MBPP'
)


class Problem:
    """One line of a problems file. Raises ValueError if it is in none of the known formats."""

    def __init__(self, record: Any) -> None:
        if not isinstance(record, dict) or not isinstance(record.get("task_id"), str | int):
            raise ValueError(_SHAPE)
        self.id = str(record["task_id"])
        try:
            self._prompt = "" if "test_list" in record else _text(record, "prompt")  # MBPP's is prose.
            self._task = _with_list(record) if "test_list" in record else _with_entry_point(record)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{error.args[0]!s:.80} is missing or of the wrong type; {_SHAPE}") from None

    def task(self, sample: Mapping[str, Any]) -> TaskOptions:
        """A sample has a whole `solution`, or a `completion` that follows the problem's prompt."""
        key = "solution" if "solution" in sample else "completion"
        if not isinstance(source := sample.get(key), str):
            raise ValueError('a sample needs "completion" or "solution", as a string')
        return {**self._task, "solution": self._prompt + source if key == "completion" else source}  # type: ignore[typeddict-item]


def _text(record: dict[str, Any], key: str, default: str | None = None) -> str:
    if not isinstance(value := record.get(key, default), str):
        raise TypeError(repr(key))
    return value


def _with_entry_point(record: dict[str, Any]) -> dict[str, Any]:
    prompt, entry_point = _text(record, "prompt"), _text(record, "entry_point")
    if "base_input" not in record:
        # The tests may use the prompt's helpers. A prompt that ends at a `def` needs a body to compile.
        ends_open = prompt.rstrip().endswith(":") and not prompt.rstrip().rpartition("\n")[2].startswith("#")
        setup = f"{prompt.rstrip()} ..." if ends_open else prompt
        return {"setup": setup, "tests": _text(record, "test"), "entry_point": entry_point}
    arguments = {
        "reference": prompt + _text(record, "canonical_solution"),
        "entry_point": entry_point,
        "inputs": json.dumps([*record["base_input"], *record.get("plus_input", ())]),
        "examples": _text(record, "assertion", ""),
        "atol": float(record.get("atol") or 0),
        "compares": _COMPARISONS.get(record["task_id"], "values"),
    }
    tests = (
        "from _judge.reference import first_difference\n"
        f"_difference = first_difference({entry_point}, **{arguments!r})\n"
        "assert not _difference, _difference\n"
    )
    return {"tests": tests, "entry_point": entry_point}


def _with_list(record: dict[str, Any]) -> dict[str, Any]:
    setup = "\n".join([*record.get("test_imports", ()), _text(record, "test_setup_code", "")])
    tests = "\n".join(record["test_list"])
    defined = re.findall(r"^def\s+(\w+)", _text(record, "code", ""), re.MULTILINE)
    entry_point = next((name for name in re.findall(r"(\w+)\s*\(", tests) if name in defined), None)
    return {"setup": setup, "tests": tests, "entry_point": entry_point}
