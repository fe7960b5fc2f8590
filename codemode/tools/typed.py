"""Checks one value against one Python type. It may be of that type or in its JSON form, but "5" is not 5."""

import json
from typing import Annotated, Any, get_origin

from pydantic import FailFast, TypeAdapter, ValidationError

from codemode.tools import encoding

_FROM_USERS_VALIDATORS = ("value_error", "assertion_error")


def validator_for(annotation: Any, constraints: list[Any]) -> Any:
    """None, if anything will do."""
    if get_origin(annotation) in (list, tuple, set, frozenset):
        constraints = [FailFast(), *constraints]  # or a long list costs an error for each item
    if constraints:
        annotation = Annotated[annotation, *constraints]
    return None if annotation in (Any, object) else TypeAdapter(annotation).validator


def validate(validator: Any, value: Any) -> Any:
    """`value` as its type. Raises a ValidationError if it is in neither form."""
    try:
        return validator.validate_python(value, strict=True)
    except ValidationError as error:
        encoded = encoding.encode(value)
        is_json = not encoding.is_tagged(encoded)
        if not is_json and isinstance(error.errors()[0]["input"], bytes):
            raise
    if is_json:
        try:
            return validator.validate_json(encoded, strict=True)
        except ValidationError:
            if b".0" not in encoded:
                raise
    return _validate_mixed(validator, value)


def _validate_mixed(validator: Any, value: Any) -> Any:
    """For a JSON form that holds 5.0 for 5, or what JSON lacks, such as bytes.

    Only pydantic's lax mode builds that, and it would also take "5". So the nearest JSON must pass first.
    """
    try:
        validator.validate_json(json.dumps(_nearest_json(value), skipkeys=True), strict=True)
    except ValidationError as error:
        if any(one["type"] not in _FROM_USERS_VALIDATORS for one in error.errors()):
            raise
    return validator.validate_python(value)


def _nearest_json(value: Any) -> Any:
    match value:
        case float() if value.is_integer() and abs(value) < 2**53:
            return int(value)
        case bytes():  # of the same length, which the type may bound
            return value.decode("ascii", "replace").replace("\ufffd", "?")
        case str():  # it may hold a lone surrogate
            return encoding.plain(value)
        case list():
            return [_nearest_json(item) for item in value]
        case dict():
            return {key: _nearest_json(item) for key, item in value.items()}
    return value
