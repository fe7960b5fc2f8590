"""The tagged encoding that carries, on both sides of the bridge, what plain JSON cannot."""

from __future__ import annotations

import sys
from _collections_abc import Mapping, MappingView, Set
from binascii import a2b_base64, b2a_base64

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

TAG = "$tag"
MAX_DEPTH = 200
MAX_EXACT_INTEGER = 2**53 - 1  # the largest that every JSON reader keeps whole
MAX_COLLIDING_KEYS = 1000


def pack(value: Any, lenient: bool = False, parents: tuple[int, ...] = ()) -> Any:
    """`value` as plain JSON data. What has no such form raises, or if `lenient` becomes its repr."""
    kind = type(value)
    if kind is str:
        return value if value.isascii() else _pack_text(value)
    if kind is int:
        return value if -MAX_EXACT_INTEGER <= value <= MAX_EXACT_INTEGER else {TAG: "int", "v": hex(value)}
    if kind is float:
        return value if value - value == 0 else {TAG: "float", "v": repr(value)}
    if value is None or kind is bool:
        return value
    if kind is bytes:
        return {TAG: "bytes", "v": b2a_base64(value, newline=False).decode()}

    identity = id(value)
    if identity in parents:
        if lenient:
            return pack(_safe_repr(value))
        raise ValueError(f"a {kind.__name__} that holds itself cannot be sent; break the cycle")
    if len(parents) >= MAX_DEPTH:
        raise ValueError(f"data nested more than {MAX_DEPTH} deep cannot be sent; flatten it")
    if kind is not dict and kind is not list:
        try:
            value = usual_form(value)
        except TypeError:
            if not lenient:
                raise
            value = _safe_repr(value)
        if type(value) is not dict and type(value) is not list:
            return pack(value, lenient, (*parents, identity))

    parents += (identity,)
    if type(value) is list:
        return [pack(item, lenient, parents) for item in value]
    packed = {}
    for key, item in value.items():
        if type(key) is not str or key == TAG or not (key.isascii() or _pack_text(key) is key):
            return _pack_map(value, lenient, (*parents, identity))
        packed[key] = pack(item, lenient, parents)
    return packed


def _pack_text(text: str) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError:  # a lone surrogate
        return {
            TAG: "str",
            "v": b2a_base64(text.encode("utf-16-le", "surrogatepass"), newline=False).decode(),
        }
    return text


def _pack_map(mapping: dict[Any, Any], lenient: bool, parents: tuple[int, ...]) -> Any:
    flat: list[Any] = []
    for key, item in mapping.items():
        packed = pack(key, lenient, parents)
        if _holds_mapping(packed):
            if not lenient:
                raise TypeError(f"a {type(key).__name__} cannot be sent as a key; use a string or a number")
            packed = pack(_safe_repr(key))
        flat += packed, pack(item, lenient, parents)
    return {TAG: "map", "v": flat}


def _holds_mapping(packed: Any) -> bool:
    if type(packed) is list:
        return any(map(_holds_mapping, packed))
    return type(packed) is dict and packed.get(TAG, "map") == "map"


def _safe_repr(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


def usual_form(value: Any) -> Any:
    """One step toward JSON: the list, dict or scalar that `value` usually stands as."""
    if type(value) is tuple:
        return list(value)
    if _is_a(value, "enum", "Enum"):
        return value.value
    if _is_a(value, "numpy", "generic", "ndarray"):
        if value.dtype.kind in "mM":  # tolist() would turn times into bare integers
            return value.astype(str).tolist()
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)
    for scalar in (int, float):
        if isinstance(value, scalar):
            return scalar(value)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple, MappingView)) or _is_a(value, "collections", "deque"):
        return list(value)
    if isinstance(value, Set):
        try:
            return sorted(value)
        except TypeError:
            return list(value)
    if _is_a(value, "datetime", "date", "time"):
        return value.isoformat()
    if _is_a(value, "datetime", "timedelta"):
        seconds = f"{abs(value).seconds}.{abs(value).microseconds:06}".rstrip("0").rstrip(".")
        days = f"{abs(value).days}D" if abs(value).days else ""
        return f"{'-' if value.days < 0 else ''}P{days}T{seconds}S"
    if (
        _is_a(value, "decimal", "Decimal")
        or _is_a(value, "uuid", "UUID")
        or _is_a(value, "pathlib", "PurePath")
    ):
        return str(value)
    if hasattr(type(value), "__dataclass_fields__"):
        return {field.name: getattr(value, field.name) for field in sys.modules["dataclasses"].fields(value)}
    if hasattr(type(value), "__struct_fields__"):
        return {name: getattr(value, name) for name in value.__struct_fields__}
    if hasattr(type(value), "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(
        f"a value of type {type(value).__name__} cannot be sent; convert it to JSON data or bytes"
    )


def _is_a(value: object, module: str, *classes: str) -> bool:
    # A module that nobody has imported has no instances, so there is no need to import it.
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in classes))


def untag(data: dict[str, Any]) -> Any:
    """The JSON object hook that undoes `pack`."""
    if TAG not in data:
        return data
    tag, content = data[TAG], data["v"]
    if tag == "bytes":
        return a2b_base64(content)
    if tag == "str":
        return a2b_base64(content).decode("utf-16-le", "surrogatepass")
    if tag == "int":
        return int(content, 16)
    if tag == "float":
        return float(content)
    if tag != "map":
        raise ValueError("unknown tag")
    keys = [_hashable(key) for key in content[::2]]
    if len(keys) - len(set(map(hash, keys))) > MAX_COLLIDING_KEYS:  # would take quadratic time to build
        raise ValueError("too many keys of one dict share a hash; use string keys")
    mapping = dict(zip(keys, content[1::2], strict=True))
    if len(mapping) < len(keys):
        raise ValueError("two keys of one dict have the same JSON form; give them distinct string keys")
    return mapping


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if type(key) is list else key
