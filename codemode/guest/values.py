"""The tagged encoding that carries, on both sides of the bridge, what plain JSON cannot."""

from __future__ import annotations

from _json import scanstring
from binascii import a2b_base64, b2a_base64
from gc import get_referents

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
_PLAIN_KINDS = frozenset((dict, list, tuple, str, int, float, bool, type(None)))
_MANY_ITEMS = 32  # Fewer are packed sooner one by one.
_MOST_CHECKED = 2**21  # A cycle has no last level, and each can be larger than the one before.


def pack(
    value: Any, describe: Convert | None = None, convert: Convert = usual_form, parents: tuple[int, ...] = ()
) -> Any:
    """`value` as plain JSON data. What has no such form raises, or else becomes what `describe` gives for it.

    The result may share parts with `value`, so write it out at once.
    """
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
        if describe:
            return pack(describe(value))
        raise ValueError(f"a {kind.__name__} that holds itself cannot be sent; break the cycle")
    if len(parents) >= MAX_DEPTH:
        raise ValueError(f"data nested more than {MAX_DEPTH} deep cannot be sent; flatten it")
    if kind is not dict and kind is not list:
        try:
            value = convert(value)
        except TypeError:
            if not describe:
                raise
            value = describe(value)
        if type(value) is not dict and type(value) is not list:
            return pack(value, describe, convert, (*parents, identity))

    if len(value) >= _MANY_ITEMS and _is_plain(value, MAX_DEPTH - len(parents)):
        return value
    parents += (identity,)
    if type(value) is list:
        return [pack(item, describe, convert, parents) for item in value]
    packed = {}
    for key, item in value.items():
        if type(key) is not str or key == TAG or not (key.isascii() or _pack_text(key) is key):
            return _pack_map(value, describe, convert, (*parents, identity))
        packed[key] = pack(item, describe, convert, parents)
    return packed


def _is_plain(container: Any, most_depth: int) -> bool:
    """Whether it needs no packing. It is checked a level at a time, with no call for each value."""
    level, room = [container], _MOST_CHECKED
    for _ in range(most_depth // 2):  # A tuple counts twice in `pack`.
        kinds = set(map(type, level))
        if not kinds <= _PLAIN_KINDS:
            return False
        dicts, lists, tuples, texts, integers, floats = (
            _of_kind(kind, level, kinds) for kind in (dict, list, tuple, str, int, float)
        )
        keys = set().union(*dicts)
        if TAG in keys or not set(map(type, keys)) <= {str}:
            return False
        if type(pack("".join(texts) + "".join(keys))) is not str:
            return False
        if integers and max(max(integers), -min(integers)) > MAX_EXACT_INTEGER:
            return False
        if (total := sum(floats)) - total != 0:
            return False
        if not (containers := dicts + lists + tuples):
            return True
        if (room := room - sum(map(len, containers))) < 0:
            return False
        level = get_referents(*containers)  # This leaves out the keys of a dict that has only strings.
    return False


def _of_kind(kind: type, items: list[Any], kinds: set[type]) -> list[Any]:
    if kind not in kinds:
        return []
    return items if len(kinds) == 1 else [item for item in items if type(item) is kind]


def _pack_text(text: str) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError:  # a lone surrogate
        return {
            TAG: "str",
            "v": b2a_base64(text.encode("utf-16-le", "surrogatepass"), newline=False).decode(),
        }
    return text


def _pack_map(
    mapping: dict[Any, Any], describe: Convert | None, convert: Convert, parents: tuple[int, ...]
) -> Any:
    flat: list[Any] = []
    for key, item in mapping.items():
        packed = pack(key, describe, convert, parents)
        if _holds_mapping(packed):
            if not describe:
                raise TypeError(f"a {type(key).__name__} cannot be sent as a key; use a string or a number")
            packed = pack(describe(key))
        flat += packed, pack(item, describe, convert, parents)
    were_converted = not set(map(type, mapping)) <= {str, int, float, bytes}
    if were_converted and len(set(map(repr, flat[::2]))) < len(mapping):
        raise ValueError(SAME_KEYS)
    return {TAG: "map", "v": flat}


def _holds_mapping(packed: Any) -> bool:
    if type(packed) is list:
        return any(map(_holds_mapping, packed))
    return type(packed) is dict and packed.get(TAG, "map") == "map"


def safe_repr(value: object) -> str:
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
