"""Binds a call's arguments to a tool's parameters, and checks them before the tool sees them."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

Arguments = dict[str, Any]


def suggestion(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` was most likely meant to be."""
    import difflib  # only a mistake needs it

    by_letters = {choice.lower().replace("_", "").replace("-", ""): choice for choice in choices}
    close = difflib.get_close_matches(word[:100].lower().replace("_", "").replace("-", ""), by_letters, n=1)
    return by_letters[close[0]] if close else None


class Parameters:
    """What a tool takes. Every refusal is a TypeError that names the tool."""

    def __init__(
        self, tool: str, names: Iterable[str], required: Collection[str], takes_others: bool
    ) -> None:
        self.tool = tool
        self.names = dict.fromkeys(names)
        self.required = required
        self.takes_others = takes_others

    def check(self, arguments: Arguments) -> Arguments:
        """What the handler is given, if `arguments` are right."""
        raise NotImplementedError

    def fault(self) -> str | None:
        """Why no call to this tool can be checked, if none can."""
        return None

    def bind(self, positional: list[Any], keywords: Arguments) -> Arguments:
        if len(positional) == 1 and not keywords and isinstance(positional[0], dict):
            return self._bind_lone(positional[0])
        if len(positional) > len(self.names):
            raise self.refusal(f"got {len(positional)} positional arguments. {self._listing()}")
        bound = dict(zip(self.names, positional, strict=False))
        for name in bound.keys() & keywords.keys():
            raise self.refusal(f"got two values for {name!r}")
        return bound | keywords

    def _bind_lone(self, lone: dict[Any, Any]) -> Arguments:
        first = next(iter(self.names), None)
        if first is None:
            return lone
        as_first_is_valid = self._accepts({first: lone})
        if not lone.keys() <= self.names.keys():
            # Where it cannot be the first argument either, the misspelt key is the more useful error.
            return {first: lone} if as_first_is_valid or lone.keys().isdisjoint(self.names) else lone
        if not as_first_is_valid:
            return lone
        if self._accepts(lone):
            raise self.refusal(
                f"cannot tell whether the dict is its arguments or the value of {first!r}. "
                f"Pass it as **{{...}} or as {first}={{...}}"
            )
        return {first: lone}

    def _accepts(self, arguments: Arguments) -> bool:
        try:
            self.check(arguments)
        except TypeError:
            return False
        return True

    def check_names(self, names: Iterable[Any]) -> None:
        for name in names:
            if name not in self.names and not (self.takes_others and isinstance(name, str)):
                close = suggestion(str(name), self.names)
                hint = f"Did you mean {close!r}?" if close else self._listing()
                raise self.refusal(f"has no parameter {name!r:.100}. {hint}")

    def refusal(self, problem: str) -> TypeError:
        return TypeError(f"{self.tool}() {problem}")

    def _listing(self) -> str:
        return f"Its parameters are: {', '.join(self.names)}" if self.names else "It takes no arguments"


class SchemaParameters(Parameters):
    """Parameters that a JSON Schema describes."""

    def __init__(self, tool: str, schema: dict[str, Any]) -> None:
        self._schema = schema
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

    @cached_property
    def _validator(self) -> Any:
        import jsonschema_rs

        try:
            return jsonschema_rs.validator_for(self._schema, retriever=_refuse_reference)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            return str(error).partition("\n")[0]

    def fault(self) -> str | None:
        return self._validator if isinstance(self._validator, str) else None

    def check(self, arguments: Arguments) -> Arguments:
        if fault := self.fault():
            raise self.refusal(f"cannot be called, because its input schema is broken: {fault}")
        self.check_names(arguments)
        if not (errors := self._errors(arguments)):
            return arguments
        left_out = {
            name
            for error in errors
            for name in error.instance_path[:1]
            if arguments[name] is None and name not in self.required
        }
        if left_out:
            return self.check({name: value for name, value in arguments.items() if name not in left_out})
        where = ".".join(map(str, errors[0].instance_path))
        problem = errors[0].message if len(errors[0].message) < 400 else f"...{errors[0].message[-400:]}"
        raise self.refusal(f"got a bad argument{f' {where!r:.200}' if where else ''}: {problem}")

    def _errors(self, arguments: Arguments) -> list[Any]:
        try:
            if self._validator.is_valid(arguments):
                return []
            return list(self._validator.iter_errors(arguments))
        except (ValueError, TypeError) as error:
            raise self.refusal(f"takes JSON data only: {error}") from None


def _refuse_reference(uri: str) -> Any:
    raise ValueError("references outside the schema are never fetched")


def _parts(schema: Any, root: dict[str, Any], seen: set[int]) -> Iterator[dict[str, Any]]:
    """`schema`, and each schema that it applies to the same object."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    if str(schema.get("$ref")).startswith("#/"):
        target: Any = root
        for step in schema["$ref"].split("/")[1:]:
            target = (
                target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            )
        yield from _parts(target, root, seen)
    for keyword in ("allOf", "anyOf", "oneOf", "then", "else"):
        branches = schema.get(keyword)
        for branch in branches if isinstance(branches, list) else [branches]:
            yield from _parts(branch, root, seen)
