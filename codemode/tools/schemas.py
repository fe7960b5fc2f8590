"""Reads a JSON Schema as a tool's parameters, with jsonschema-rs."""

import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

import jsonschema_rs

from codemode.tools.arguments import Arguments, Parameters, unknown_key
from codemode.tools.references import target_of

Schema = dict[str, Any]
Mistake = tuple[list[Any], str]
"""The path to a value, and what is wrong with it."""

_SCHEMAS_BY_NAME = (
    "properties",
    "patternProperties",
    "dependentSchemas",
    "dependencies",
    "$defs",
    "definitions",
)
_DATA = ("const", "enum", "default", "examples")
_MAY_REFUSE_NULL = ("const", "$ref", "allOf", "anyOf", "oneOf", "not")
_FOR_OTHER_KEYS = ("additionalProperties", "unevaluatedProperties")
# To explain a refusal, jsonschema-rs copies the value, and within `anyOf` makes an error for every item.
_MOST_VALUES_EXPLAINED = 1000
_OLDER_DRAFTS = ("https://json-schema.org/draft/2019-09/schema", "http://json-schema.org/draft-07/schema#")
_ROOT = "urn:codemode:input-schema"


class SchemaParameters(Parameters):
    """The parameters that `schema` describes. `tool` is the name that refusals give their tool."""

    def __init__(self, tool: str, schema: Schema) -> None:
        self._fault: str | None = None
        self._root: Schema = {}
        try:
            self._root = _normalised(schema)
            self._is_nested = any(_mentions_keys(inner) for _, inner in _members(self._root))
            self._root, self._validator = _compiled(self._root)
        except (ValueError, RecursionError, jsonschema_rs.ReferencingError) as error:
            self._fault = str(error).partition("\n")[0]
        self._outline = outline = _Outline([self._root], self._root, {})
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        super().__init__(tool, outline.names, required, outline.takes_others)

    def fault(self) -> str | None:
        return self._fault

    def check(self, arguments: Arguments) -> Arguments:
        if self._fault is not None:
            raise self.refusal(f"cannot be called, because its input schema is broken: {self._fault}")
        self.check_names(arguments)
        mistake = self._outline.stray_key_below(arguments) if self._is_nested else None
        try:
            if not mistake and not self._validator.is_valid(arguments):
                arguments = self._without_refused_nones(arguments)
                if not self._validator.is_valid(arguments):
                    mistake = self._explain(self._validator, self._root, arguments)
        except (ValueError, TypeError) as error:
            raise self.refusal(f"takes JSON data only: {error}") from None
        if mistake:
            raise self.bad_argument(*mistake)
        return arguments

    def _without_refused_nones(self, arguments: Arguments) -> Arguments:
        nones = {name for name, value in arguments.items() if value is None and name not in self.required}
        if not nones:
            return arguments
        small = {name: value for name, value in arguments.items() if name in self.names and _is_small(value)}
        errors = self._validator.iter_errors(arguments if _is_small(arguments) else small)
        refused = nones.intersection(name for error in errors for name in error.instance_path[:1])
        if not refused:
            return arguments
        return self._without_refused_nones({n: value for n, value in arguments.items() if n not in refused})

    def _explain(self, validator: Any, schema: Any, value: Any) -> Mistake:
        """Why `validator` refuses `value`. A large value is first narrowed down to a part that is wrong."""
        if _is_small(value):
            error = next(iter(validator.iter_errors(value)))
            return error.instance_path, error.message if len(
                error.message
            ) < 400 else f"...{error.message[-400:]}"
        validators: dict[int, Any] = {}
        for part in _parts(schema, self._root, set()):
            for step, item in _members(value):
                for inner in _schemas_at(part, step):
                    if id(inner) not in validators:
                        validators[id(inner)] = self._validator_of(inner)
                    if not validators[id(inner)].is_valid(item):
                        path, problem = self._explain(validators[id(inner)], inner, item)
                        return [step, *path], problem
        for name in schema.get("required", ()) if isinstance(value, dict) else ():
            if name not in value:
                return [], f"{json.dumps(name)} is a required property"
        return [], f"it does not match its schema, {json.dumps(schema):.400}"

    def _validator_of(self, part: Schema) -> Any:
        """For a part of the schema, whose references still lead into the whole."""
        reference = {"$ref": f"{_ROOT}#{quote(next(_pointers(part, self._root)))}"}
        draft = {key: value for key, value in self._root.items() if key == "$schema"}
        return jsonschema_rs.validator_for(draft | reference, retriever=lambda _: self._root)


class _Outline:
    """The keys that the schemas for one place in the arguments list, and the outlines of the places below.

    A schema that lists its keys and is silent on others would let a misspelt one be ignored.
    """

    def __init__(self, schemas: list[Any], root: Schema, known: dict[frozenset[int], "_Outline"]) -> None:
        seen: set[int] = set()
        self._parts = parts = [part for schema in schemas for part in _parts(schema, root, seen)]
        self._root, self._known = root, known
        self._below: dict[str | int | None, _Outline | None] = {}
        listed = [part["properties"] for part in parts if isinstance(part.get("properties"), dict)]
        required = [part["required"] for part in parts if isinstance(part.get("required"), list)]
        self.names = dict.fromkeys(
            name for group in (*listed, *required) for name in group if isinstance(name, str)
        )
        self.takes_others = not listed or any(
            part.get(keyword, False) is not False
            for part in parts
            for keyword in (*_FOR_OTHER_KEYS, "patternProperties")
        )
        # Within an argument, these are how servers write "any object".
        self._is_closed = (
            not self.takes_others and any(listed) and not any(map(self._offers_any_object, parts))
        )
        self._row_length = max((len(_row(part)) for part in parts), default=0)

    def _offers_any_object(self, part: Schema) -> bool:
        return "properties" not in part and any(
            not any("properties" in one for one in _parts(option, self._root, set()))
            and (option in (True, {}) or (isinstance(option, dict) and option.get("type") == "object"))
            for option in _listed(part, "anyOf", "oneOf")
        )

    def stray_key_below(self, value: dict[Any, Any] | list[Any]) -> Mistake | None:
        for step, item in _members(value):
            if isinstance(item, (dict, list)) and (outline := self._at(step)):
                if outline._is_closed and isinstance(item, dict) and not item.keys() <= outline.names.keys():
                    stray = next(key for key in item if key not in outline.names)
                    return [step], unknown_key(stray, outline.names)
                if mistake := outline.stray_key_below(item):
                    return [step, *mistake[0]], mistake[1]
        return None

    def _at(self, step: Any) -> "_Outline | None":
        """Made when first needed, since a schema may be recursive. None where nothing is said."""
        # Steps that are alike share an entry, so that no call can make the table grow.
        entry = min(step, self._row_length) if type(step) is int else step if step in self.names else None
        if entry in self._below:
            return self._below[entry]
        schemas = [inner for part in self._parts for inner in _schemas_at(part, step)]
        key = frozenset(map(id, schemas))
        if schemas and key not in self._known:
            self._known[key] = _Outline(schemas, self._root, self._known)
        if entry is not None or not any("patternProperties" in part for part in self._parts):
            self._below[entry] = self._known.get(key)
        return self._known.get(key)


def _refuse_reference(uri: str) -> Any:
    raise ValueError("references outside the schema are never fetched")


def _compiled(schema: Schema) -> tuple[Schema, Any]:
    """By the draft that it names, or else by the newest in which it is valid. Gives it with that draft."""
    errors = []
    for candidate in schema, *({**schema, "$schema": draft} for draft in _OLDER_DRAFTS):
        try:
            return candidate, jsonschema_rs.validator_for(candidate, retriever=_refuse_reference)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            errors.append(error)
    raise errors[0]


def _normalised(schema: Any) -> Any:
    """A copy in which OpenAPI's `nullable` and its flags for exclusive bounds are spelt out."""
    if isinstance(schema, list):
        return [_normalised(one) for one in schema]
    if not isinstance(schema, dict):
        return schema
    copy: Schema = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            copy[keyword] = {name: _normalised(one) for name, one in value.items()}
        else:
            copy[keyword] = value if keyword in _DATA else _normalised(value)
    for flag, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(copy.get(flag), bool) and copy.pop(flag) and bound in copy:
            copy[flag] = copy.pop(bound)
    if schema.get("nullable") is True:
        for keyword, null in ("type", "null"), ("enum", None):
            if keyword in copy and null not in (allowed := _listed(copy, keyword)):
                copy[keyword] = [*allowed, null]
        if rest := {keyword: copy.pop(keyword) for keyword in _MAY_REFUSE_NULL if keyword in copy}:
            copy["anyOf"] = [{"type": "null"}, rest]
    return copy


def _listed(schema: Schema, *keywords: str) -> list[Any]:
    """The values of keywords that each hold one thing or a list."""
    values = [schema[keyword] for keyword in keywords if keyword in schema]
    return [one for value in values for one in (value if isinstance(value, list) else [value])]


def _parts(schema: Any, root: Schema, seen: set[int]) -> Iterator[Schema]:
    """`schema`, and each schema that it applies to the same value."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    yield from _parts(target_of(schema.get("$ref"), root), root, seen)
    branches = _listed(schema, "allOf", "anyOf", "oneOf", "then", "else")
    for dependents in _listed(schema, "dependentSchemas", "dependencies"):
        branches += dependents.values() if isinstance(dependents, dict) else ()
    for branch in branches:
        yield from _parts(branch, root, seen)


def _mentions_keys(schema: Any) -> bool:
    """False only if nothing within `schema` can list an object's keys."""
    return any(step in ("properties", "$ref") or _mentions_keys(inner) for step, inner in _members(schema))


def _row(part: Schema) -> list[Any]:
    """The schemas of an array's first items, in any draft."""
    row = part.get("prefixItems", part.get("items"))
    return row if isinstance(row, list) else []


def _schemas_at(part: Schema, step: Any) -> list[Schema]:
    """Those that `part` applies to the member at a key or an index."""
    if type(step) is int:
        row = _row(part)
        found = [row[step]] if 0 <= step < len(row) else [part.get("items"), part.get("additionalItems")]
    else:
        found = [part["properties"][step]] if step in part.get("properties", ()) else []
        patterns = part.get("patternProperties", {}).items()
        found += [inner for pattern, inner in patterns if _pattern(pattern).is_valid(step)]
        found = found or _listed(part, *_FOR_OTHER_KEYS)
    return [inner for inner in found if isinstance(inner, dict)]


@functools.lru_cache(maxsize=256)
def _pattern(pattern: str) -> Any:
    """JSON Schema's regular expressions are not Python's."""
    return jsonschema_rs.validator_for({"type": "string", "pattern": pattern})


def _pointers(part: Schema, within: Any) -> Iterator[str]:
    """The JSON Pointers at which `part` stands."""
    if within is part:
        yield ""
    for step, inner in _members(within):
        for rest in _pointers(part, inner):
            yield f"/{str(step).replace('~', '~0').replace('/', '~1')}{rest}"


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()


def _is_small(value: Any) -> bool:
    pending, room = [value], _MOST_VALUES_EXPLAINED
    for one in pending:
        if isinstance(one, dict | list | str):
            room -= len(one) // 1000 if isinstance(one, str) else len(one)
            if room < 0:
                return False
            pending += (item for _, item in _members(one))
    return True
