"""Copies data between processes as trees of JSON, with exact types and without running the sender's code.

None, booleans, floats, strings and small integers stand for themselves. Anything else is a list that begins
with a tag. Containers that can change are numbered in the order met, which keeps sharing and cycles, and
lets a reply say what a call did to its arguments.
"""

from __future__ import annotations

import json
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from . import frames

_SCALARS = frozenset({type(None), bool, int, float, str})
_HUGE = 1 << 2000  # Decimal digits take quadratic time, and Python refuses more than a few thousand.
_DEEPEST = 10_000  # The JSON parser recurses in C, and has stack enough for this.
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo")

# For each type whose instances do not change: its module, and the arguments that make an equal one.
_MADE_FROM: dict[str, tuple[str, Callable[[Any], Iterable[Any]]]] = {
    "complex": ("builtins", attrgetter("real", "imag")),
    "range": ("builtins", attrgetter("start", "stop", "step")),
    "slice": ("builtins", attrgetter("start", "stop", "step")),
    "Decimal": ("decimal", lambda number: [str(number)]),
    "Fraction": ("fractions", attrgetter("numerator", "denominator")),
    "date": ("datetime", attrgetter("year", "month", "day")),
    "time": ("datetime", attrgetter(*_CLOCK)),
    "datetime": ("datetime", attrgetter("year", "month", "day", *_CLOCK)),
    "timedelta": ("datetime", attrgetter("days", "seconds", "microseconds")),
    "timezone": ("datetime", lambda zone: zone.__getinitargs__()),
    "ZoneInfo": ("zoneinfo", lambda zone: [zone.key]),
    "PosixPath": ("pathlib", lambda path: [str(path)]),
    "UUID": ("uuid", lambda uuid: [uuid.hex]),
    "array": ("array", lambda array: [array.typecode, array.tolist()]),
}
_FROZEN: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "frozenset": frozenset,
    "dict_keys": lambda keys: dict.fromkeys(keys).keys(),
    "dict_values": lambda values: dict(enumerate(values)).values(),
    "dict_items": lambda pairs: dict(pairs).items(),
}
_MUTABLE = {
    kind.__name__: kind for kind in (list, dict, set, bytearray, deque, OrderedDict, Counter, defaultdict)
}
_CLASSES: dict[str, type] = {
    **_MUTABLE,
    **{kind.__name__: kind for kind in (*_SCALARS, bytes, complex, tuple, frozenset, range, slice, object)},
}
_TAGS = {kind: name for name, kind in _CLASSES.items() if kind is not object} | {
    type(view): type(view).__name__ for view in (_CLASSES.keys(), _CLASSES.values(), _CLASSES.items())
}

_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
_from_json = json.JSONDecoder().raw_decode


class Headroom:
    """Raises the recursion limit for a while, since each level of a value takes several frames here."""

    def __enter__(self) -> None:
        self._limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(self._limit, _DEEPEST))

    def __exit__(self, *_: object) -> None:
        sys.setrecursionlimit(self._limit)


def pack(tree: Any) -> bytes:
    return _to_json(tree).encode("utf-8", "surrogatepass")


def unpack(data: bytes | bytearray) -> Any:
    return _from_json(data.decode("utf-8", "surrogatepass"))[0]


class Encoder:
    """Makes the trees of one message.

    `refer` gives the tree for an object that is not data. `known` are containers that the receiver has
    numbered already.
    """

    def __init__(self, refer: Callable[[Any, Encoder], Any], known: Iterable[Any] = ()) -> None:
        self.containers = list(known)
        self._numbers = {id(container): number for number, container in enumerate(self.containers)}
        self._refer = refer
        self.flattened = ""
        """The name of a class whose instance was copied as a plainer type, if there was one."""

    def tree(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value if kind is not int or -_HUGE < value < _HUGE else ["int", hex(value)]
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        # A subclass crosses as the nearest built-in type that it derives from.
        tag = _TAGS.get(kind) or next((_TAGS[base] for base in kind.__mro__ if base in _TAGS), None)
        if tag and kind not in _TAGS:
            self.flattened = kind.__name__
        if tag in _MUTABLE:
            self.number(value)
            option = value.maxlen if tag == "deque" else getattr(value, "default_factory", None)
            option = self.tree(option) if tag in ("deque", "defaultdict") else None
            return [tag, option, self.trees(contents(value))]
        if tag in _FROZEN:
            return [tag, self.trees(list(value))]
        if tag == "bytes":
            return [tag, str(value, "latin-1")]
        if tag in ("int", "float", "str"):
            return self.tree(getattr(_CLASSES[tag], f"__{tag}__")(value))
        return self._rarer_tree(value, kind)

    def trees(self, values: list[Any]) -> list[Any]:
        kinds = set(map(type, values))
        if kinds <= _SCALARS and (
            int not in kinds or (len(kinds) == 1 and min(values) > -_HUGE and max(values) < _HUGE)
        ):
            return values
        return [self.tree(value) for value in values]

    def _rarer_tree(self, value: Any, kind: type) -> Any:
        for base in kind.__mro__:
            module, arguments = _MADE_FROM.get(base.__name__, ("", None))
            if arguments and base.__module__.partition(".")[0] == module:
                if base is not kind:
                    self.flattened = kind.__name__
                return ["made", base.__name__, self.trees(list(arguments(value)))]
        if kind is type and _CLASSES.get(name := value.__name__) is value:
            return ["class", name]
        if value is ...:
            return ["..."]
        if numpy := sys.modules.get("numpy"):
            if isinstance(value, numpy.number | numpy.bool_) and type(item := value.item()) is not kind:
                self.flattened = kind.__name__
                return self.tree(item)
            if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufcSUO":
                self.number(value)
                return ["ndarray", [value.dtype.str, *value.shape], self.trees(contents(value))]
        return self._refer(value, self)

    def number(self, container: Any) -> None:
        self._numbers[id(container)] = len(self.containers)
        self.containers.append(container)


class Decoder:
    """Makes the values of one message, whose sender may be hostile. A malformed tree raises some Exception.

    `resolve` gives the object for a tree with a tag that is not one of data. `known` are containers that
    the sender has numbered already.
    """

    def __init__(self, resolve: Callable[[list[Any], Decoder], Any], known: Iterable[Any] = ()) -> None:
        self.containers = list(known)
        self._resolve = resolve

    def value(self, tree: Any) -> Any:
        if type(tree) in _SCALARS:
            return tree
        tag = tree[0]
        if tag in _MUTABLE or tag == "ndarray":
            number = len(self.containers)
            self.containers.append(None)
            container = self.containers[number] = self._empty(tag, tree[1])
            fill(container, self.values(tree[2]))
            return container
        if tag in _FROZEN:
            return _FROZEN[tag](self.values(tree[1]))
        match tree:
            case ["again", int(number)]:
                return self.containers[number]
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["bytes", str(text)]:
                return text.encode("latin-1")
            case ["class", str(name)]:
                return _CLASSES[name]
            case ["..."]:
                return ...
            case ["made", str(name), arguments]:
                return getattr(__import__(_MADE_FROM[name][0]), name)(*self.values(arguments))
        return self._resolve(tree, self)

    def values(self, trees: list[Any]) -> list[Any]:
        if type(trees) is not list:
            raise TypeError("the items of a container must be a list")
        return trees if _SCALARS.issuperset(map(type, trees)) else [self.value(tree) for tree in trees]

    def _empty(self, tag: str, option: Any) -> Any:
        if tag == "deque":
            return deque(maxlen=self.value(option))
        if tag == "defaultdict":
            return defaultdict(self.value(option))
        if tag != "ndarray":
            return _MUTABLE[tag]()
        dtype, *shape = option
        if not (type(dtype) is str and dtype[1] in "biufcSUO" and f"{dtype[2:]}0".isdecimal()):
            raise ValueError("an array must have a plain type")
        return __import__("numpy").zeros(shape, dtype)


def contents(container: Any) -> list[Any]:
    """What a container holds now, with a mapping's keys and values in turn."""
    if isinstance(container, dict):
        return list(chain.from_iterable(container.items()))
    if isinstance(container, list | set | bytearray | deque):
        return list(container)
    if frames.is_frame(container):
        return frames.parts(container)
    items: list[Any] = container.ravel().tolist()
    return items


def has_changed(before: list[Any], after: list[Any]) -> bool:
    """Identity decides, since 1 equals True. An array's items are made anew, so it counts as changed."""
    return len(before) != len(after) or not all(map(is_, before, after))


def fill(container: Any, items: list[Any]) -> None:
    """Replaces the contents of `container`."""
    if isinstance(container, list | bytearray):
        container[:] = items
    elif isinstance(container, dict):
        container.clear()
        update = OrderedDict.update if isinstance(container, OrderedDict) else dict.update
        update(container, zip(items[::2], items[1::2], strict=True))
    elif isinstance(container, set | deque):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
    elif frames.is_frame(container):
        frames.fill(container, items)
    elif container.flags.writeable:
        for index, item in enumerate(items) if container.dtype.hasobject else [(slice(None), items)]:
            container.flat[index] = item


class Opaque:
    """Stands for an object that is not data, where no process holds it any more. It equals only itself."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __repr__(self) -> str:
        return f"<{self._kind} object>"


def dumps(value: Any, refer: Callable[[Any, Encoder], Any] | None = None) -> bytes:
    """One value by itself. What is not data in it goes to `refer`, or else arrives as an `Opaque`."""
    return pack(Encoder(refer or (lambda other, _: ["opaque", type(other).__name__])).tree(value))


def loads(data: bytes) -> Any:
    return Decoder(lambda tree, _: Opaque(str(tree[1]))).value(unpack(data))
