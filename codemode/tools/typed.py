"""Checks one value against one Python type. It may be of that type or in its JSON form, but "5" is not 5.

Neither of pydantic's modes does that. The strict one takes no dict for a dataclass, the lax one guesses, and
both pass over unknown keys and list an error for every item of a long list. So the type's core schema is
copied, made lax, and given guards that let through only what converts exactly.
"""

import datetime
import enum
import inspect
import json
import re
from collections.abc import Callable, Collection
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Annotated, Any
from uuid import UUID

from pydantic import TypeAdapter
from pydantic_core import (
    PydanticCustomError,
    PydanticKnownError,
    SchemaValidator,
    ValidationError,
    core_schema,
)

from codemode.tools.arguments import suggestion, unknown_key

Schema = Any
"""One of pydantic's core schemas: a dict, whose other keys depend on its "type"."""
Handler = Callable[[Any], Any]

_REFUSED, _UNKNOWN_KEY = "inexact", "unknown_key"
_DATA = (type(None), bool, int, float, str, bytes, list, dict)
# The keys under which a schema holds one other, and those under which it holds a list or a dict of them.
_CHILD = (
    *("schema", "keys_schema", "values_schema", "extras_schema", "extras_keys_schema", "items_schema"),
    *("json_schema", "python_schema", "arguments_schema", "var_args_schema", "var_kwargs_schema"),
)
_CHILDREN = ("choices", "steps", "fields", "definitions")
_KEYS_AS_GIVEN = (None, {"type": "any"}, {"type": "str", "strict": True})

_DAY, _CLOCK = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d"
_FINER_THAN_MICROSECONDS = re.compile(r"[.,]\d{6}0*[1-9]")
# Each has its class, how its text begins, and an example. A month or a year is of no fixed length.
_TIMES = {
    "date": (datetime.date, rf"{_DAY}\Z", "2024-01-31"),
    "time": (datetime.time, _CLOCK, "09:30:00"),
    "datetime": (datetime.datetime, rf"{_DAY}.{_CLOCK}", "2024-01-31T09:30:00Z"),
    "timedelta": (datetime.timedelta, r"(?!.?P[^T]*[YM])", "P1DT2H30M"),
}
_SOURCES: dict[str, tuple[type, ...]] = {
    "decimal": (str, int, Decimal),
    "fraction": (str, int, Fraction),
    "complex": (str, int, float, complex),
    "uuid": (str, UUID),
}


def validator_for(annotation: Any, constraints: list[Any]) -> Handler | None:
    """A function that gives a value as its type or raises a ValidationError. None, if anything will do."""
    if constraints:
        annotation = Annotated[annotation, *constraints]
    if annotation in (Any, object):
        return None
    adapter = TypeAdapter(annotation)
    adapter.rebuild()  # a model may have put off building its schema
    # Unless told not to, pydantic would use each model's own validator in place of our copy.
    return SchemaValidator(_exact(adapter.core_schema, {}), _use_prebuilt=False).validate_python


def explain(error: ValidationError, value: Any) -> tuple[list[Any], str]:
    """The path to the part of `value` that is wrong, and what is wrong with it.

    A union has an error for each of its members. The one that came furthest was most likely meant.
    """
    errors = error.errors(include_url=False)
    chosen = max(errors, key=lambda one: (len(_path(one, value)), _helpfulness(one)))
    path, message = _path(chosen, value), f"{chosen['msg']:.400}"
    if chosen["type"] == _UNKNOWN_KEY:
        return path, unknown_key(chosen["ctx"]["key"], chosen["ctx"]["known"])
    if chosen["type"] == "missing":
        return [*path, chosen["loc"][-1]], message
    return path, message if chosen[
        "type"
    ] == _REFUSED else f"{message} (got {type(chosen['input']).__name__})"


def _helpfulness(error: Any) -> int:
    if error["type"] == _UNKNOWN_KEY:
        return 3 if suggestion(str(error["ctx"]["key"]), error["ctx"]["known"]) else 2
    return {_REFUSED: 1, "is_instance_of": -1}.get(error["type"], 0)


def _path(error: Any, value: Any) -> list[Any]:
    """An error's location, without the names that pydantic gives to a union's members."""
    path = []
    for step in error["loc"]:
        if isinstance(value, dict | list) and step in (
            value if isinstance(value, dict) else range(len(value))
        ):
            path.append(step)
            value = value[step]
    return path


def _exact(original: Schema, config: dict[str, Any]) -> Schema:
    """A guarded copy of a schema. `config` is that of the nearest class around it."""
    schema = dict(original)
    config = schema.get("config", config)
    match schema.get("type"):
        case "lax-or-strict":
            schema = {"type": "chain", "steps": [schema["strict_schema"]]}
        # pydantic lends these the config of the model that holds them, but only a type itself may drop keys.
        case "dataclass" | "typed-dict" if "cls" in schema and schema.get("extra_behavior") != "allow":
            own = getattr(schema["cls"], "__pydantic_config__", {})
            config = {**config, "extra_fields_behavior": own.get("extra")}
        case "model" if schema.get("custom_init") and not schema.get("root_model"):
            schema = _with_own_init(schema)
    for key in schema.keys() & {*_CHILD, *_CHILDREN}:
        child = schema[key]
        if (schema.get("type"), key) == ("dataclass", "fields"):  # only their names
            continue
        if isinstance(child, list):  # a union's member may come with a label
            schema[key] = [_exact(one[0] if isinstance(one, tuple) else one, config) for one in child]
        elif key in _CHILDREN:
            schema[key] = {name: _exact(one, config) for name, one in child.items()}
        else:
            schema[key] = _exact(child, config)
    schema.pop("ref", None)  # it must name the guard, or a recursive type would pass that by
    schema = _guarded(schema, config)
    return {**schema, "ref": original["ref"]} if "ref" in original else schema


def _guarded(schema: Schema, config: dict[str, Any]) -> Schema:
    before, around = (
        core_schema.no_info_before_validator_function,
        core_schema.no_info_wrap_validator_function,
    )
    lax: Schema = {**schema, "strict": False}
    match kind := schema.get("type"):
        case "str" | "bool" | "url" | "multi-host-url":
            return {**schema, "strict": True}
        case "int" if not schema.get("strict"):
            return _number(core_schema.int_schema(strict=True), _whole, lax)
        case "float":
            return _number(core_schema.is_instance_schema(float), _unrounded, lax)
        case "date" | "time" | "datetime" | "timedelta":
            return before(partial(_iso_8601, *_TIMES[kind]), lax)
        case "decimal" | "fraction" | "complex" | "uuid":
            return before(partial(_one_of, _SOURCES[kind]), lax)
        case "literal" if not all(type(one) is str for one in schema["expected"]):
            return around(_same_kind, schema)
        case "enum":
            return around(_same_kind, lax)
        case "list" | "tuple" | "deque":
            return {**lax, "fail_fast": True}
        case "generator":  # which pydantic would check only as the tool reads it
            return core_schema.no_info_after_validator_function(
                iter, {**lax, "type": "list", "fail_fast": True}
            )
        case "set" | "frozenset":
            return around(partial(_nothing_merged, "items"), {**lax, "fail_fast": True})
        case "dict" | "frozendict" | "ordered-dict" | "counter":
            lax["fail_fast"] = True
            if schema.get("keys_schema") in _KEYS_AS_GIVEN:
                return lax
            lax["keys_schema"] = around(_key, schema["keys_schema"])
            return around(partial(_nothing_merged, "keys"), lax)
        case "json-or-python":
            forms = {True: schema["json_schema"], False: schema["python_schema"]}
            return core_schema.tagged_union_schema(forms, lambda value: type(value) in _DATA)
        case "named-tuple":
            return before(partial(_known_fields, _keys(schema, config), len(schema["fields"])), schema)
        case "typed-dict" | "model-fields" | "dataclass-args":
            return _record(lax, config)
        case "model" | "dataclass" | "bytes":
            return lax
    return schema


def _number(usual: Schema, guard: Handler, schema: Schema) -> Schema:
    """The `usual` form passes without a call into Python, which a long list would feel."""
    forms: list[Schema] = [usual, core_schema.no_info_plain_validator_function(guard)]
    return core_schema.chain_schema([core_schema.union_schema(forms, mode="left_to_right"), schema])


def _record(schema: Schema, config: dict[str, Any]) -> Schema:
    keys = _keys(schema, config)
    if "extras_schema" in schema or "extras_keys_schema" in schema:
        # Checked as a dict first, since only that stops at the first wrong one.
        others = core_schema.dict_schema(
            schema.get("extras_keys_schema"), schema.get("extras_schema"), fail_fast=True
        )
        guard = core_schema.no_info_wrap_validator_function(partial(_other_fields, keys), others)
        return core_schema.chain_schema([guard, schema])
    if config.get("extra_fields_behavior") in ("allow", "ignore"):
        return core_schema.no_info_before_validator_function(_text_keys, schema)
    # pydantic's own refusal is for a field that is given under two of its names.
    return core_schema.no_info_before_validator_function(
        partial(_known_fields, keys, None), {**schema, "extra_behavior": "forbid"}
    )


def _keys(schema: Schema, config: dict[str, Any]) -> dict[str, None]:
    """Those under which a record's fields are read, in order."""
    fields = schema["fields"]
    keys = []
    for name, field in fields.items() if isinstance(fields, dict) else ((one["name"], one) for one in fields):
        alias = field.get("validation_alias", []) if config.get("validate_by_alias", True) else []
        # An alias is a key, a path that starts with a key, or a list of such paths.
        paths = (
            [[alias]] if isinstance(alias, str) else [alias] if alias and isinstance(alias[0], str) else alias
        )
        if field.get("init", True):
            keys += [path[0] for path in paths]
            keys += [name] if not paths or config.get("validate_by_name") else []
    return dict.fromkeys(keys)


def _with_own_init(model: Schema) -> Schema:
    """A model's own `__init__` calls the model's own validator, so the data is checked before it does."""
    cls, fields = model["cls"], model["schema"]
    if fields["type"] != "model-fields":  # its validators reshape the data, so the fields say nothing of it
        return model
    # `__init__` may fill in any field, and may have parameters of its own.
    _, *parameters = inspect.signature(cls.__init__).parameters.values()
    anything = core_schema.typed_dict_field(core_schema.any_schema(), required=False)
    optional: Schema = {one.name: anything for one in parameters if one.kind is not one.VAR_KEYWORD}
    for name, field in fields["fields"].items():
        optional[name] = {**field, "type": "typed-dict-field", "required": False}

    def construct(value: Any, check: Handler) -> Any:
        if not isinstance(value, cls):
            check(value)
        return cls.model_validate(value)

    data = core_schema.typed_dict_schema(optional, config=model.get("config"))
    return core_schema.no_info_wrap_validator_function(construct, data)


def _refusal(problem: str) -> PydanticCustomError:
    return PydanticCustomError(_REFUSED, "{problem}", {"problem": problem})


def _whole(value: Any) -> Any:
    if not (isinstance(value, float) and value.is_integer()):
        raise PydanticKnownError("int_type")
    if abs(value) >= 2**53:
        raise _refusal("Input should be an integer, since a float this large may have been rounded")
    return value


def _unrounded(value: Any) -> Any:
    if type(value) is not int:
        raise PydanticKnownError("float_type")
    if value.bit_length() > 1023 or float(value) != value:
        raise _refusal("A float cannot hold this integer exactly")
    return value


def _iso_8601(cls: type, start: str, example: str, value: Any) -> Any:
    """pydantic would also read a number, or text that is all digits, as seconds since 1970."""
    if isinstance(value, cls):
        return value
    if not (isinstance(value, str) and re.match(start, value)):
        raise _refusal(f"Input should be a {cls.__name__} in ISO 8601, such as {example!r}")
    if _FINER_THAN_MICROSECONDS.search(value):
        raise _refusal(f"A {cls.__name__} holds nothing finer than microseconds")
    return value


def _one_of(sources: tuple[type, ...], value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, sources):
        raise _refusal(f"Input should be a {sources[-1].__name__}, written as a string")
    return value


def _same_kind(value: Any, convert: Handler) -> Any:
    """Neither True nor "1" may stand for a choice whose value is 1."""
    chosen = convert(value)
    given, meant = (one.value if isinstance(one, enum.Enum) else one for one in (value, chosen))
    if type(given) is not type(meant) and {type(given), type(meant)} != {int, float}:
        raise _refusal(f"Input should be written as {meant!r}")
    return chosen


def _key(key: Any, convert: Handler) -> Any:
    """In JSON every key is text, so there "1" does stand for 1."""
    try:
        return convert(key)
    except ValidationError as error:
        try:
            return convert(json.loads(key))
        except (TypeError, ValueError, RecursionError):
            raise error from None


def _nothing_merged(members: str, value: Any, convert: Handler) -> Any:
    converted = convert(value)
    if len(converted) < len(value):
        raise _refusal(f"Two of its {members} are the same, so one would be lost")
    return converted


def _known_fields(keys: Collection[str], most_items: int | None, value: Any) -> Any:
    if isinstance(value, dict):
        for key in value:
            if key not in keys:
                # The right spelling is looked for later, since another member of a union may take the value.
                raise PydanticCustomError(_UNKNOWN_KEY, "Unknown key", {"key": key, "known": keys})
    elif isinstance(value, list) and most_items is not None and len(value) > most_items:
        raise _refusal(f"Input should have at most {most_items} items")
    return value


def _other_fields(keys: Collection[str], value: Any, check: Handler) -> Any:
    if isinstance(value, dict):
        check({key: item for key, item in value.items() if key not in keys})
    return value


def _text_keys(value: Any) -> Any:
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        raise _refusal("Keys should be strings")
    return value
