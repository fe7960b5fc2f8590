"""The tagged encoding that carries, on both sides of the bridge, what plain JSON cannot."""

from __future__ import annotations

from _json import scanstring
from binascii import a2b_base64, b2a_base64

from .forms import usual_form as usual_form

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    Convert = Callable[[Any], Any]

TAG = "$tag"
MAX_DEPTH = 200
MAX_EXACT_INTEGER = 2**53 - 1  # the largest that every JSON reader keeps whole
MAX_COLLIDING_KEYS = 1000
SAME_KEYS = "two keys of one dict have the same JSON form; give them distinct string keys"
COLLIDING_KEYS = "too many keys of one dict share a hash; use string keys"


def pack(
    value: Any, lenient: bool = False, convert: Convert = usual_form, parents: tuple[int, ...] = ()
) -> Any:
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
            value = convert(value)
        except TypeError:
            if not lenient:
                raise
            value = _safe_repr(value)
        if type(value) is not dict and type(value) is not list:
            return pack(value, lenient, convert, (*parents, identity))

    parents += (identity,)
    if type(value) is list:
        return [pack(item, lenient, convert, parents) for item in value]
    packed = {}
    for key, item in value.items():
        if type(key) is not str or key == TAG or not (key.isascii() or _pack_text(key) is key):
            return _pack_map(value, lenient, convert, (*parents, identity))
        packed[key] = pack(item, lenient, convert, parents)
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


def _pack_map(mapping: dict[Any, Any], lenient: bool, convert: Convert, parents: tuple[int, ...]) -> Any:
    flat: list[Any] = []
    for key, item in mapping.items():
        packed = pack(key, lenient, convert, parents)
        if _holds_mapping(packed):
            if not lenient:
                raise TypeError(f"a {type(key).__name__} cannot be sent as a key; use a string or a number")
            packed = pack(_safe_repr(key))
        flat += packed, pack(item, lenient, convert, parents)
    were_converted = not set(map(type, mapping)) <= {str, int, float, bytes}
    if were_converted and len(set(map(repr, flat[::2]))) < len(mapping):
        raise ValueError(SAME_KEYS)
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


def untag(data: dict[str, Any]) -> Any:
    """The JSON object hook that undoes `pack`."""
    if TAG not in data:
        return data
    if (tag := data[TAG]) == "str":  # The base64 is freed first, since the text may take more room than it.
        return "".join(_decode_utf16(a2b_base64(data.pop("v"))))
    content = data["v"]
    if tag == "bytes":
        return a2b_base64(content)
    if tag == "int":
        return int(content, 16)
    if tag == "float":
        return float(content)
    if tag != "map":
        raise ValueError("unknown tag")
    keys = content[::2]
    if list in map(type, keys):
        keys = list(map(as_key, keys))
    if len(keys) > MAX_COLLIDING_KEYS and len(keys) - len(set(map(hash, keys))) > MAX_COLLIDING_KEYS:
        raise ValueError(COLLIDING_KEYS)  # The dict would take quadratic time to build.
    mapping = dict(zip(keys, content[1::2], strict=True))
    if len(mapping) < len(keys):
        raise ValueError(SAME_KEYS)
    return mapping


def _decode_utf16(data: bytes) -> Iterator[str]:
    """By way of JSON's escapes, since the codec's error handler takes seconds over millions of surrogates."""
    if len(data) % 2:
        raise ValueError("half a unit of text")
    start = 0
    while start < len(data):
        stop = start + 2**16
        if stop < len(data) and data[stop - 1] & 0xFC == 0xD8:  # It may be the first of a pair.
            stop -= 2
        units = bytearray(data[start:stop])
        units[::2], units[1::2] = units[1::2], units[::2]
        yield scanstring("\\u" + units.hex(" ", 2).replace(" ", "\\u") + '"', 0)[0]
        start = stop


def as_key(key: Any) -> Any:
    return tuple(map(as_key, key)) if type(key) is list else key
