"""The list, dict or scalar that each familiar type stands as on the bridge.

No library is imported here: one that nobody has imported has no instances.
"""

from __future__ import annotations

import sys
from _collections_abc import Mapping, MappingView, Set

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ATTOSECONDS = {"as": 1, "fs": 10**3, "ps": 10**6, "ns": 10**9, "us": 10**12, "ms": 10**15, "s": 10**18}
_SECONDS = {"m": 60, "h": 3600, "D": 86400, "W": 604800}
_UNKNOWN_TO_PYDANTIC = "\0a type that pydantic does not know"


def usual_form(value: Any) -> Any:
    """One step toward JSON. Raises TypeError if the type has no such form, and ValueError if it has one
    that would lose some of this value."""
    kind = type(value)
    if kind is tuple:
        return list(value)
    if hasattr(kind, "__pydantic_fields_set__"):
        return _pydantic_form(value)
    if _is_a(value, "enum", "Enum"):
        return value.value
    if _is_a(value, "numpy", "generic", "ndarray"):
        return _numpy_form(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, Mapping):
        return _whole(dict(value), len(value), f"a {kind.__name__} repeats a key; send its items as a list")
    if isinstance(value, (list, tuple, MappingView)) or _is_a(value, "collections", "deque"):
        return list(value)
    if isinstance(value, Set):
        try:
            return sorted(value)
        except TypeError:
            return list(value)
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NaT or value is pandas.NA):
        return None
    if _is_a(value, "datetime", "date", "time"):
        return value.isoformat()
    if _is_a(value, "datetime", "timedelta"):
        microseconds = (value.days * 86400 + value.seconds) * 10**6 + value.microseconds
        return _duration(microseconds * 1000 + getattr(value, "nanoseconds", 0), "ns")
    if (
        _is_a(value, "decimal", "Decimal")
        or _is_a(value, "uuid", "UUID")
        or _is_a(value, "pathlib", "PurePath")
    ):
        return str(value)
    if hasattr(kind, "__dataclass_fields__"):
        return {field.name: getattr(value, field.name) for field in sys.modules["dataclasses"].fields(value)}
    if hasattr(kind, "__struct_fields__"):
        return {name: getattr(value, name) for name in value.__struct_fields__}
    if hasattr(kind, "model_dump"):
        return value.model_dump(mode="json")
    return _table_form(value)


def _is_a(value: object, module: str, *classes: str) -> bool:
    if loaded := sys.modules.get(module):
        for name in classes:
            if isinstance(value, getattr(loaded, name, ())):  # A script's own module may have the name.
                return True
    return False


def _whole(mapping: dict[Any, Any], count: int, problem: str) -> dict[Any, Any]:
    if len(mapping) < count:
        raise ValueError(problem)
    return mapping


def _duration(count: int, unit: str) -> str:
    """In ISO 8601. The units are numpy's."""
    sign, count = "-" * (count < 0), abs(count)
    if unit in ("Y", "M"):
        return f"{sign}P{count}{unit}"
    seconds, fraction = divmod(count * _SECONDS.get(unit, 1) * _ATTOSECONDS.get(unit, 10**18), 10**18)
    days, seconds = divmod(seconds, 86400)
    return f"{sign}P{f'{days}D' if days else ''}T{f'{seconds}.{fraction:018}'.rstrip('0').rstrip('.')}S"


def _numpy_form(value: Any) -> Any:
    numpy, dtype = sys.modules["numpy"], value.dtype
    if dtype.kind not in "mM" and not dtype.names:
        form = value.tolist()
        if type(form) is type(value):  # A long double stays as it is.
            if dtype.kind != "f" or (value == value and float(value) != value):
                raise TypeError(f"a {dtype} has more digits than a float; convert it to a float or to text")
            return float(value)
        return form
    # Here `tolist` would turn times into bare integers.
    if value.ndim:
        return list(value)
    if dtype.names:
        return [value[name] for name in dtype.names]
    if isinstance(value, numpy.ndarray):
        return value[()]
    if numpy.isnat(value):
        return None
    if dtype.kind == "M":
        return str(value)
    unit, step = numpy.datetime_data(dtype)
    if unit == "generic":
        raise TypeError("a timedelta64 with no unit cannot be sent; give it one")
    return _duration(int(value.astype("int64")) * step, unit)


def _table_form(value: Any) -> Any:
    if _is_a(value, "pandas", "DataFrame"):
        return _rows(_pandas_columns(value), len(value))
    if _is_a(value, "pandas", "Series") and _has_labels(value):
        labelled = dict(zip(_pandas_items(value.index), _pandas_items(value), strict=True))
        return _whole(labelled, len(value), "a Series repeats a label of its index; send its reset_index()")
    if _is_a(value, "pandas", "Series", "Index") or _is_a(value, "pandas.api.extensions", "ExtensionArray"):
        return _pandas_items(value)
    if _is_a(value, "pandas", "Period", "Interval"):
        return str(value)
    if _is_a(value, "polars", "DataFrame"):
        return _rows([(column.name, _polars_items(column)) for column in value.get_columns()], len(value))
    if _is_a(value, "polars", "Series"):
        return _polars_items(value)
    raise TypeError(
        f"a value of type {type(value).__name__} cannot be sent; convert it to JSON data or bytes"
    )


def _rows(columns: list[tuple[Any, list[Any]]], count: int) -> list[dict[Any, Any]]:
    by_name: dict[Any, list[Any]] = {}
    for name, items in columns:
        if by_name.setdefault(name, items) is not items:
            raise ValueError(f"a DataFrame has two columns or index levels named {name!r}; rename one")
    if not by_name:
        return [{} for _ in range(count)]
    return [dict(zip(by_name, row, strict=True)) for row in zip(*by_name.values(), strict=True)]


def _has_labels(table: Any) -> bool:
    """Whether its index says more than where each row is."""
    index = table.index
    if list(index.names) != [None]:
        return True
    return len(index) > 0 and (index.dtype.kind not in "iu" or index.tolist() != list(range(len(index))))


def _pandas_columns(frame: Any) -> list[tuple[Any, list[Any]]]:
    """The levels of the index come first, under the names that `reset_index` gives them."""
    index, levels = frame.index.set_names(range(frame.index.nlevels)), []
    for number, name in enumerate(frame.index.names if _has_labels(frame) else ()):
        if name is None:
            name = "index" if index.nlevels == 1 and "index" not in frame else f"level_{number}"
        level = index.get_level_values(number)
        is_a_column_too = name in frame and level.to_series(frame.index).equals(frame[name])
        if not is_a_column_too:
            levels.append((name, _pandas_items(level)))
    return levels + [(name, _pandas_items(column)) for name, column in frame.items()]


def _pandas_items(column: Any) -> list[Any]:
    items: list[Any] = column.tolist()
    if _is_a(column.dtype, "numpy", "dtype"):
        return items
    # Text and categories mark what is missing with a NaN, which is not one of their values.
    return [None if is_missing else item for item, is_missing in zip(items, column.isna(), strict=True)]


def _polars_items(column: Any) -> list[Any]:
    """`to_list` alone would drop nanoseconds, which Python's own types cannot hold."""
    polars, dtype = sys.modules["polars"], column.dtype
    items: list[Any] = column.to_list()
    if not _has_nanoseconds(dtype):
        return items
    if dtype == polars.Struct:
        exact = _table_form(column.struct.unnest())
    elif dtype.is_nested():
        exact = list(column)
    else:
        counts = column.to_physical().to_list()
        exact = [_with_nanoseconds(item, count) for item, count in zip(items, counts, strict=True)]
    return [None if item is None else one for item, one in zip(items, exact, strict=True)]


def _has_nanoseconds(dtype: Any) -> bool:
    if hasattr(dtype, "fields"):
        return any(_has_nanoseconds(field.dtype) for field in dtype.fields)
    if hasattr(dtype, "inner"):
        return _has_nanoseconds(dtype.inner)
    return getattr(dtype, "time_unit", None) == "ns" or bool(dtype == sys.modules["polars"].Time)


def _with_nanoseconds(item: Any, count: int | None) -> Any:
    if not count or not count % 1000:
        return item
    if _is_a(item, "datetime", "timedelta"):
        return _duration(count, "ns")
    seconds, _, rest = item.isoformat(timespec="microseconds").partition(".")
    return f"{seconds}.{count % 10**9:09}{rest[6:]}"


def _pydantic_form(model: Any) -> Any:
    """Its JSON form, which follows its own serializers, with all that JSON would change put back."""
    try:
        exact = model.model_dump()
    except TypeError:  # A set of models would have to be a set of dicts.
        return model.model_dump(mode="json")
    try:
        shown = model.model_dump(mode="json")
        return shown if shown == exact else _restore(exact, shown, {})
    except (TypeError, ValueError):  # It holds bytes that are not text, or a type that pydantic lacks.
        if (left_out := _places_beyond_json(exact)) is True:
            return exact
    shown = model.model_dump(mode="json", exclude=left_out, fallback=lambda _: _UNKNOWN_TO_PYDANTIC)
    return _restore(exact, shown, left_out)


def _is_beyond_json(value: Any) -> bool:
    if isinstance(value, float):
        return value - value != 0
    if isinstance(value, (set, frozenset)):
        return any(map(_places_beyond_json, value))
    library = type(value).__module__.partition(".")[0]
    return isinstance(value, (bytes, bytearray)) or library in ("numpy", "pandas", "polars")


def _places_beyond_json(data: Any) -> Any:
    """In the form of pydantic's `exclude`: True for all of `data`, or else a dict of its parts."""
    if type(data) is dict:
        if any(map(_places_beyond_json, data)):
            return True
        return {key: places for key, item in data.items() if (places := _places_beyond_json(item))}
    if isinstance(data, (list, tuple)):
        found = _places_beyond_json(dict(enumerate(data)))
        return True in found.values() or found
    return _is_beyond_json(data)


def _restore(exact: Any, shown: Any, left_out: Any) -> Any:
    if type(exact) is dict and type(shown) is dict:
        kept = [key for key in exact if left_out.get(key) is not True]
        if all(type(key) is str for key in kept):
            restored = {
                key: _restore(exact[key], item, left_out.get(key, {})) if key in exact else item
                for key, item in shown.items()
            }
            if len(kept) == len(exact):
                return restored
            return {key: exact[key] for key in exact if key in shown or left_out.get(key) is True} | restored
        if len(kept) > len(shown):  # Two keys have one JSON form.
            return exact
        pairs = zip(kept, shown.values(), strict=False)
        return exact | {key: _restore(exact[key], item, left_out.get(key, {})) for key, item in pairs}
    if isinstance(exact, (list, tuple)) and type(shown) is list and len(exact) == len(shown):
        return [_restore(one, shown[place], left_out.get(place, {})) for place, one in enumerate(exact)]
    if type(exact) in (str, int, bool):
        return shown
    return exact if _is_beyond_json(exact) or shown == _UNKNOWN_TO_PYDANTIC else shown
