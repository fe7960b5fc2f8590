"""The host's side of the tagged encoding, and the plain JSON that users are shown."""

import base64
import json
import keyword
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import orjson

from codemode.guest.values import TAG, pack, untag, usual_form

_TAG_KEY = f'"{TAG}"'.encode()
_DOLLAR = ord("$")
_ONLY_EXACT_TYPES = (
    orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_SUBCLASS
)
# In MessagePack, a double whose exponent bits are all set.
_NON_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")
_MAX_INPUT_BYTES = 256 * 2**20
_MAX_DECIMAL_BITS = 14_000  # Python refuses to write or read more than 4,300 digits


def encode(value: Any, *, doubles_only: bool = False, convert: Callable[[Any], Any] = usual_form) -> bytes:
    """`value` for the bridge. With `doubles_only`, the reader would round integers past 2**53.

    Plain data goes through in C. orjson refuses all else that needs a tag, except that it writes
    non-finite floats as null and knows nothing of keys that look like a tag.
    """
    option = _ONLY_EXACT_TYPES | orjson.OPT_STRICT_INTEGER if doubles_only else _ONLY_EXACT_TYPES
    try:
        encoded = orjson.dumps(value, None, option)
    except TypeError:
        return _convert_and_encode(value, option, convert)
    return encoded if _is_exact(encoded, value) else orjson.dumps(pack(value))


def _convert_and_encode(value: Any, option: int, convert: Callable[[Any], Any]) -> bytes:
    forms: dict[int, tuple[object, Any]] = {}

    def convert_once(item: object) -> Any:
        if id(item) not in forms:
            forms[id(item)] = item, convert(item)  # Keeping the item keeps its id from being used again.
        return forms[id(item)][1]

    try:
        encoded = orjson.dumps(value, convert_once, option)
        if _is_exact(encoded, [value, *(form for _, form in forms.values())]):
            return encoded
    except TypeError:
        pass
    return orjson.dumps(pack(value, None, convert_once))


def _is_exact(encoded: bytes, value: Any) -> bool:
    """Whether what orjson wrote for `value` would be read back as that."""
    return not (is_tagged(encoded) or (encoded.find(b"null") >= 0 and _may_hold_non_finite(value)))


def encode_inputs(inputs: Mapping[str, Any], doubles_only: bool = False) -> bytes:
    """Raises TypeError or ValueError for inputs that cannot become a script's variables."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must map variable names to values, not be a {type(inputs).__name__}")
    for name in inputs:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name) or name[:2] == "__":
            raise ValueError(f"each input becomes a variable, so it cannot be named {name!r}")
    try:
        encoded = encode(dict(inputs), doubles_only=doubles_only)
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"inputs: {error}") from None
    if len(encoded) > _MAX_INPUT_BYTES:
        raise ValueError("inputs are at most 256 MiB; let a tool hand the data over in parts")
    return encoded


def _may_hold_non_finite(value: Any) -> bool:
    try:
        return bool(_NON_FINITE.search(msgspec.msgpack.encode(value, enc_hook=lambda _: None)))
    except (TypeError, ValueError, OverflowError):
        return True


def is_tagged(encoded: bytes) -> bool:
    return _DOLLAR in encoded and _TAG_KEY in encoded  # one byte is found many times sooner


def decode(encoded: bytes) -> Any:
    """Raises ValueError unless `encoded` is well formed. Its size and depth are already checked."""
    return decode_tagged(encoded) if is_tagged(encoded) else msgspec.json.decode(encoded)


def decode_tagged(encoded: bytes) -> Any:
    try:
        return json.loads(encoded, object_hook=untag)
    except (TypeError, LookupError, OverflowError) as error:
        raise ValueError(f"malformed tag: {error}") from None


def decode_members(encoded: bytes) -> dict[str, msgspec.Raw]:
    """The members of a JSON object, each still encoded."""
    return msgspec.json.decode(encoded, type=dict[str, msgspec.Raw])


def canonical(encoded: bytes) -> str:
    """The same text for the same data, whatever the order of its keys."""
    return json.dumps(json.loads(encoded), sort_keys=True)


def plain(value: Any) -> Any:
    """Decoded data as standard JSON data, by the rule in docs/scripts.md."""
    if value is None or (type(value) is int and value.bit_length() < 64):
        return value
    match value:
        case str():
            return value if value.isascii() else value.encode(errors="backslashreplace").decode()
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case int() if value.bit_length() > _MAX_DECIMAL_BITS:
            return hex(value)
        case bytes():
            return base64.b64encode(value).decode()
        case list() | tuple():
            return [plain(item) for item in value]
        case dict():
            pairs = [[plain(key), plain(item)] for key, item in value.items()]
            mapping = {name_of(key): item for key, item in pairs}
            return mapping if len(mapping) == len(pairs) else pairs
    return value


def name_of(key: Any) -> str:
    """What a plain key is called in a JSON object."""
    return str(key) if type(key) in (str, int) else json.dumps(key)


def show(encoded: bytes) -> str:
    """Bridge data as plain JSON text."""
    if is_tagged(encoded):
        encoded = msgspec.json.encode(plain(decode(encoded)))
    return msgspec.json.format(encoded, indent=0).decode()
