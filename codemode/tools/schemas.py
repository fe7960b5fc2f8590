"""Reads a JSON Schema as a tool's parameters, with jsonschema-rs."""

from collections.abc import Iterator
from typing import Any

import jsonschema_rs

from codemode.tools.arguments import Arguments, Parameters
from codemode.tools.references import target_of


class SchemaParameters(Parameters):
    def __init__(self, tool: str, schema: dict[str, Any]) -> None:
        parts = list(_parts(schema, schema, set()))
        listed = [part["properties"] for part in parts if isinstance(part.get("properties"), dict)]
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        # A schema that lists its keys and is silent on others would let a misspelt one be ignored.
        takes_others = not listed or any(
            part.get(keyword, False) is not False
            for part in parts
            for keyword in ("additionalProperties", "unevaluatedProperties", "patternProperties")
        )
        names = [name for group in (*listed, required) for name in group if isinstance(name, str)]
        super().__init__(tool, names, required, takes_others)

        self._fault: str | None = None
        try:
            self._validator = jsonschema_rs.validator_for(schema, retriever=_refuse_reference)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            self._fault = str(error).partition("\n")[0]

    def fault(self) -> str | None:
        return self._fault

    def check(self, arguments: Arguments) -> Arguments:
        if self._fault is not None:
            raise self.refusal(f"cannot be called, because its input schema is broken: {self._fault}")
        self.check_names(arguments)
        try:
            if not self._validator.is_valid(arguments):
                arguments = self._without_refused_nones(arguments)
                self._validator.validate(arguments)
        except jsonschema_rs.ValidationError as error:
            where = ".".join(map(str, error.instance_path))
            problem = error.message if len(error.message) < 400 else f"...{error.message[-400:]}"
            raise self.refusal(
                f"got a bad argument{f' {where!r:.200}' if where else ''}: {problem}"
            ) from None
        except (ValueError, TypeError) as error:
            raise self.refusal(f"takes JSON data only: {error}") from None
        return arguments

    def _without_refused_nones(self, arguments: Arguments) -> Arguments:
        nones = {name for name, value in arguments.items() if value is None and name not in self.required}
        if not nones:  # listing every error is slow where a long list has one for each item
            return arguments
        errors = self._validator.iter_errors(arguments)
        refused = nones.intersection(name for error in errors for name in error.instance_path[:1])
        if not refused:
            return arguments
        return self._without_refused_nones({n: value for n, value in arguments.items() if n not in refused})


def _refuse_reference(uri: str) -> Any:
    raise ValueError("references outside the schema are never fetched")


def _parts(schema: Any, root: dict[str, Any], seen: set[int]) -> Iterator[dict[str, Any]]:
    """`schema`, and each schema that it applies to the same object."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    yield from _parts(target_of(schema.get("$ref"), root), root, seen)
    for keyword in ("allOf", "anyOf", "oneOf", "then", "else"):
        branches = schema.get(keyword)
        for branch in branches if isinstance(branches, list) else [branches]:
            yield from _parts(branch, root, seen)
