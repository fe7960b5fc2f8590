"""Takes pandas's frames and series apart into data, and builds them from data that may be hostile."""

from __future__ import annotations

import re
import sys
from typing import Any

_PLAIN = r"bool|u?int\d+|float(16|32|64)|object|str|(datetime|timedelta)64\[[mun]?s\]"


def is_frame(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and type(value) in (pandas.DataFrame, pandas.Series)


def parts(frame: Any) -> list[Any]:
    """Its index, its labels and its columns, or nothing if a copy would lose something."""
    try:
        if frame.attrs:
            return []
        if frame.ndim == 1:
            return [_index_parts(frame.index), frame.name, _column_parts(frame)]
        columns = [_column_parts(column) for _, column in frame.items()]
        return [_index_parts(frame.index), _index_parts(frame.columns), *columns]
    except TypeError:
        return []


def _column_parts(column: Any) -> tuple[str, tuple[Any, ...]]:
    if not re.fullmatch(_PLAIN, dtype := str(column.dtype)):
        raise TypeError(dtype)
    return dtype, tuple((column.to_numpy().view("int64") if "[" in dtype else column).tolist())


def _index_parts(index: Any) -> tuple[Any, ...]:
    if (kind := type(index).__name__) == "MultiIndex":
        raise TypeError(kind)
    labels = range(index.start, index.stop, index.step) if kind == "RangeIndex" else _column_parts(index)
    return labels, index.name, getattr(index, "freqstr", None)


def fill(frame: Any, items: list[Any]) -> None:
    """Replaces all that `frame` holds with what `parts` gave."""
    if not items:
        raise TypeError("a pandas argument was changed to a kind that needs together=True")
    pandas, (index, labels, *columns) = sys.modules["pandas"], items
    if frame.ndim == 1:
        new = _column(*columns[0]).set_axis(_index(*index))
        new.name = labels
    else:
        rows = _index(*index)
        numbered = {number: _column(*column) for number, column in enumerate(columns)}
        new = pandas.DataFrame(numbered, index=None if columns else rows)
        new.index, new.columns = rows, _index(*labels)
    frame.__init__(new)  # pandas has no other public way to replace everything in place.


def _column(dtype: str, items: tuple[Any, ...]) -> Any:
    if not re.fullmatch(_PLAIN, dtype):
        raise ValueError("a column must have a plain type")
    cells = __import__("numpy").array(items, "int64").view(dtype) if "[" in dtype else list(items)
    return sys.modules["pandas"].Series(cells, dtype=dtype)


def _index(labels: Any, name: Any, frequency: str | None) -> Any:
    pandas = sys.modules["pandas"]
    if type(labels) is range:
        return pandas.RangeIndex.from_range(labels, name=name)
    index = pandas.Index(_column(*labels), dtype=labels[0], name=name)
    return type(index)(index, freq=frequency) if frequency else index
