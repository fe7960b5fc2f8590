"""Reads a JSON Schema, or a value, into the few shapes that a declaration can show.

Schemas come from other people's servers, so nothing here raises: what cannot be read becomes `ANY`.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeAlias

from codemode.tools.references import target_of

MAX_DEPTH = 16
SCALARS = ("string", "integer", "number", "boolean", "null")
CONSTRAINTS = (
    *("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "minItems", "maxItems", "uniqueItems", "deprecated"),
)
NO_DEFAULT: Any = object()
_KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null", bytes: "bytes"}
_MOST_VALUES, _MOST_KEYS, _MOST_LEVELS = 200, 30, 6


@dataclass(frozen=True)
class Scalar:
    kind: str  # one of SCALARS, "bytes" or "any"


@dataclass(frozen=True)
class Alias:
    """A type that is declared once, under `name`."""

    name: str


@dataclass(frozen=True)
class Constants:
    """One of these `values`, as in an `enum`."""

    values: tuple[Any, ...]


@dataclass(frozen=True)
class Union:
    options: tuple["Shape", ...]


@dataclass(frozen=True)
class Array:
    item: "Shape"


@dataclass(frozen=True)
class Row:
    """An array with a type for each position."""

    items: tuple["Shape", ...]


@dataclass(frozen=True)
class Field:
    """A key of an object, or a parameter. `note` is what its schema says of it."""

    name: str
    shape: "Shape"
    required: bool
    default: Any
    note: str


@dataclass(frozen=True)
class Record:
    """An object with known `fields`."""

    fields: tuple[Field, ...]
    others: "Shape | None"
    """The type of keys that are not listed, where the schema invites them."""


Shape: TypeAlias = Scalar | Alias | Constants | Union | Array | Row | Record
ANY = Scalar("any")


@dataclass(frozen=True)
class Signature:
    """What a tool takes and returns, with the `aliases` that those refer to."""

    parameters: Record
    returns: Shape
    aliases: dict[str, Shape]


def signature(input_schema: object, output_schema: object) -> Signature:
    """Reads the JSON Schemas of a tool's arguments and of its result."""
    aliases = _Aliases()
    parameters = _Reader(input_schema, aliases).parameters()
    returns = _Reader(output_schema, aliases).shape(output_schema, 0)
    return Signature(parameters, returns, aliases.define_all())


def of_values(values: list[Any], depth: int = 0) -> Shape:
    """The shape that these values share. Only the first of many are looked at."""
    values = values[:_MOST_VALUES]
    if not values or depth > _MOST_LEVELS:
        return ANY
    options: list[Shape] = []
    for kind in dict.fromkeys(map(type, values)):
        alike: list[Any] = [value for value in values if type(value) is kind]
        if kind is dict:
            options.append(_of_dicts(alike, depth + 1))
        elif kind is list:
            options.append(
                Array(of_values([item for one in alike for item in one[:_MOST_VALUES]], depth + 1))
            )
        else:
            options.append(Scalar(_KINDS[kind]) if kind in _KINDS else Alias(kind.__name__))
    return options[0] if len(options) == 1 else Union(tuple(options))


def _of_dicts(dicts: list[dict[Any, Any]], depth: int) -> Record:
    members: dict[Any, list[Any]] = {}
    for key, value in (item for one in dicts for item in islice(one.items(), _MOST_VALUES)):
        members.setdefault(key, []).append(value)
    fields = [
        Field(str(key), of_values(held, depth), len(held) == len(dicts), NO_DEFAULT, "")
        for key, held in islice(members.items(), _MOST_KEYS)
    ]
    others = [held[0] for held in islice(members.values(), _MOST_KEYS, None)]
    return Record(tuple(fields), of_values(others, depth) if others else None)


class _Aliases:
    """Each `$ref` target is spelled out once, so recursion ends and size stays linear in the schema."""

    def __init__(self) -> None:
        self._targets: dict[str, object] = {}
        self._texts: dict[int, tuple[object, str]] = {}  # by id, which the object held here keeps in use
        self._names: dict[tuple[str, str], str] = {}
        self._copies: Counter[str] = Counter()
        self._pending: list[tuple[str, _Reader]] = []

    def name(self, reference: str, target: object, reader: "_Reader") -> str:
        words = re.findall("[A-Za-z0-9]+", reference.rpartition("/")[2])
        name = "".join(word[0].upper() + word[1:] for word in words)
        if not name[:1].isalpha() or name in ("None", "True", "False", "Any", "Literal", "Record", "Promise"):
            name = f"Type{name}"
        if id(target) not in self._texts:
            self._texts[id(target)] = target, repr(target)
        stem, text = name, self._texts[id(target)][1]
        if (stem, text) not in self._names:
            while name in self._targets:
                self._copies[stem] += 1
                name = f"{stem}{self._copies[stem] + 1}"
            self._names[stem, text], self._targets[name] = name, target
            self._pending.append((name, reader))
        return self._names[stem, text]

    def define_all(self) -> dict[str, Shape]:
        # Reading one target may append others to the list being walked.
        return {name: reader.shape(self._targets[name], 0) for name, reader in self._pending}


class _Reader:
    def __init__(self, root: object, aliases: _Aliases) -> None:
        self._root = root
        self._aliases = aliases

    def parameters(self) -> Record:
        schema = self._merged(self._root)
        fields = {field.name: field for field in self._record(schema, 0).fields}
        for option in _options(schema):
            for field in self._record(self._merged(option), 0).fields:
                fields.setdefault(field.name, replace(field, required=False))
        return Record(tuple(fields.values()), self._record({**schema, "properties": {}}, 0).others)

    def shape(self, schema: object, depth: int) -> Shape:
        if not isinstance(schema, Mapping) or depth > MAX_DEPTH:
            return ANY
        if "$ref" in schema and "properties" not in schema:
            target = target_of(schema["$ref"], self._root)
            return ANY if target is None else Alias(self._aliases.name(schema["$ref"], target, self))
        if parts := _list(schema, "allOf"):
            if len(parts) == 1 and "properties" not in schema:
                return self.shape(parts[0], depth + 1)
            # Named like a reference, since the parts that are merged in may lead back here.
            if depth:
                return Alias(self._aliases.name(str(schema.get("title", "Combined")), schema, self))
            schema = self._merged(schema)
        if "const" in schema:
            return Constants((schema["const"],))
        if values := _list(schema, "enum"):
            return Constants(tuple(values))
        if _options(schema) and "properties" not in schema:
            union = _union([self.shape(option, depth + 1) for option in _options(schema)])
            if union != ANY:
                return union
        implied = "object" if "properties" in schema else "array" if "items" in schema else None
        kinds = _list(schema, "type") or [schema.get("type", implied)]
        nullable = ["null"] if schema.get("nullable") is True else []
        distinct = dict.fromkeys(map(str, kinds + nullable))
        return _union([self._of_kind(kind, schema, depth + 1) for kind in distinct])

    def _of_kind(self, kind: str, schema: Mapping[str, Any], depth: int) -> Shape:
        if kind == "object":
            return self._record(schema, depth)
        if kind == "array":
            if items := _list(schema, "prefixItems") or _list(schema, "items"):
                return Row(tuple(self.shape(item, depth) for item in items))
            return Array(self.shape(schema.get("items"), depth))
        if kind == "string" and schema.get("format") == "binary":
            return Scalar("bytes")
        return Scalar(kind) if kind in SCALARS else ANY

    def _record(self, schema: Mapping[str, Any], depth: int) -> Record:
        required = set(map(str, _list(schema, "required")))
        fields = []
        for name, member in _mapping(schema.get("properties")).items():
            default = _mapping(member).get("default", NO_DEFAULT)
            fields.append(
                Field(str(name), self.shape(member, depth), name in required, default, _note(member))
            )
        others = schema.get("additionalProperties", False)
        return Record(tuple(fields), None if others is False else self.shape(others, depth))

    def _merged(self, schema: object) -> dict[str, Any]:
        """`schema` with its `$ref` and `allOf` parts folded in."""
        merged: dict[str, Any] = {}
        properties: dict[str, Any] = {}
        required: list[Any] = []
        parts, seen = [schema], set()
        for part in parts:
            if isinstance(part, Mapping) and id(part) not in seen:
                seen.add(id(part))
                parts += [target_of(part.get("$ref"), self._root), *_list(part, "allOf")]
                merged = {**part, **merged}
                required += _list(part, "required")
                for name, member in _mapping(part.get("properties")).items():
                    properties.setdefault(name, member)
        return {**merged, "properties": properties, "required": required} if properties else merged


def _union(shapes: list[Shape]) -> Shape:
    options = [one for shape in shapes for one in (shape.options if isinstance(shape, Union) else [shape])]
    if ANY in options:
        return ANY
    constants = tuple(value for one in options if isinstance(one, Constants) for value in one.values)
    rest: list[Shape] = [one for one in options if not isinstance(one, Constants)]
    options = [Constants(constants), *rest] if constants else rest
    return options[0] if len(options) == 1 else Union(tuple(options))


def _note(schema: object) -> str:
    """A field's description, and the constraints that its type does not show."""
    own = _mapping(schema)
    # An optional value is a union with null, and its constraints sit on the other branch.
    parts = [own, *map(_mapping, _options(own))]
    bounds = [
        *_constraints(parts),
        *(f"each {bound}" for bound in _constraints([_mapping(own.get("items"))])),
    ]
    text = next((part["description"] for part in parts if isinstance(part.get("description"), str)), "")
    return f"{text} ({', '.join(bounds)})" if bounds else text


def _constraints(parts: list[Mapping[str, Any]]) -> list[str]:
    return [
        key
        if value is True
        else f"{key} {value if isinstance(value, str) else json.dumps(value, default=str)}"
        for part in parts
        for key in CONSTRAINTS
        if (value := part.get(key, False)) is not False and value != "binary"
    ]


def _options(schema: Mapping[str, Any]) -> list[Any]:
    return _list(schema, "anyOf") or _list(schema, "oneOf")


def _list(schema: Mapping[str, Any], key: str) -> list[Any]:
    value = schema.get(key)
    return list(value) if isinstance(value, list | tuple) else []


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
