"""Reads a Python function's signature as a tool's parameters, with pydantic."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import pydantic
from pydantic.fields import FieldInfo

from codemode.tools import typed
from codemode.tools.arguments import Arguments, Parameters
from codemode.tools.tool import underlying

_Parameter = inspect.Parameter
_REMEDY = "Give it a JSON type, a dataclass or a model, or fix it with functools.partial"


class FunctionParameters(Parameters):
    """The parameters of `function`. `tool` is the name that refusals give it."""

    def __init__(self, tool: str, function: Callable[..., Any]) -> None:
        self._function = function
        signature = inspect.signature(function)
        self._fixed = _fixed_keywords(function)
        every = [p for p in signature.parameters.values() if p.name not in self._fixed]
        named = [p for p in every if p.kind not in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)]
        others = next((p for p in every if p.kind is _Parameter.VAR_KEYWORD), None)

        self.tool = tool
        self._positional_only = [p for p in named if p.kind is _Parameter.POSITIONAL_ONLY]
        self._fields = {p.name: self._field(p) for p in named}
        self._validators = {name: self._validator(name, field) for name, field in self._fields.items()}
        # A value of exactly such a type is right as it stands.
        self._plain_types = {
            name: field.annotation
            for name, field in self._fields.items()
            if field.annotation in (int, float, str, bool) and not field.metadata
        }
        self._other_validator = others and self._validator(others.name, self._field(others))
        required = [name for name, field in self._fields.items() if field.is_required()]
        # Python would pass the Field itself as the default, so these are filled in here.
        self._field_defaults = [
            p.name
            for p in named
            if p.name not in required and (p.default is p.empty or isinstance(p.default, FieldInfo))
        ]
        super().__init__(tool, self._fields, required, others is not None)

    def _field(self, parameter: inspect.Parameter) -> FieldInfo:
        try:
            annotation = _resolve(parameter.annotation, self._function)
        except NameError as error:
            raise self.refusal(
                f"cannot be a tool: the type of {parameter.name!r} is unknown ({error}). "
                "Define or import it at the top of the function's module"
            ) from None
        if parameter.default is parameter.empty:
            return FieldInfo.from_annotation(annotation)
        return FieldInfo.from_annotated_attribute(annotation, parameter.default)

    def _validator(self, name: str, field: FieldInfo) -> Any:
        try:
            return typed.validator_for(field.annotation, field.metadata)
        except pydantic.PydanticUserError as error:
            raise self.refusal(
                f"cannot be a tool: no script could supply {name!r}, of type {field.annotation}. {_REMEDY}"
            ) from error

    def check(self, arguments: Arguments) -> Arguments:
        checked = {}
        for name, value in arguments.items():
            if type(value) is self._plain_types.get(name):
                checked[name] = value
                continue
            validator = self._validators[name] if name in self._validators else self._for_other(name)
            try:
                checked[name] = value if validator is None else validator(value)
            except pydantic.ValidationError as error:
                if value is not None or name in self.required:
                    path, problem = typed.explain(error, value)
                    raise self.bad_argument([name, *path], problem) from None
        if self.takes_others or len(checked) < len(self.names):
            self._complete(checked)
        return checked

    def _for_other(self, name: str) -> Any:
        if name in self._fixed:
            raise self.refusal(f"has no parameter {name!r}")
        self.check_names([name])
        return self._other_validator

    def _complete(self, checked: Arguments) -> None:
        for name in self.required:
            if name not in checked:
                raise self.refusal(f"is missing its required argument {name!r}")
        for name in self._field_defaults:
            if name not in checked:
                checked[name] = self._fields[name].get_default(call_default_factory=True)

    def call(self, arguments: Arguments) -> Any:
        if not self._positional_only:
            return self._function(**arguments)
        keywords = dict(arguments)
        return self._function(*[keywords.pop(p.name, p.default) for p in self._positional_only], **keywords)

    def input_schema(self) -> dict[str, Any]:
        # Numbered stand-ins, because a model's fields may not have every name that a parameter may.
        fields: dict[str, Any] = {
            f"p{number}": (Annotated[field.annotation, field], pydantic.Field(alias=name))
            for number, (name, field) in enumerate(self._fields.items())
        }
        config = pydantic.ConfigDict(extra="allow" if self.takes_others else "forbid")
        try:
            model = pydantic.create_model(self.tool, __config__=config, **fields)
            schema: dict[str, Any] = model.model_json_schema()
        except pydantic.PydanticUserError as error:
            raise self.refusal(
                f"cannot be a tool: no script could supply one of its parameters ({error.message}). {_REMEDY}"
            ) from error
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        return schema


def return_schema(function: Callable[..., Any]) -> dict[str, Any] | None:
    """The JSON Schema of what `function` is annotated to return, or None if that says nothing."""
    try:
        adapter = pydantic.TypeAdapter(_resolve(inspect.signature(function).return_annotation, function))
        return adapter.json_schema(mode="serialization", by_alias=False) or None
    except (NameError, pydantic.PydanticUserError):  # only a hint for the model, so go without
        return None


def _resolve(annotation: Any, function: Callable[..., Any]) -> Any:
    if annotation is _Parameter.empty:
        return Any
    source = underlying(function)
    names = getattr(source, "__globals__", None) or getattr(inspect.getmodule(source), "__dict__", {})
    # One at a time, so that a type which is unknown spoils no other.
    holder = SimpleNamespace(__annotations__={"type": annotation})
    return get_type_hints(holder, names, {}, include_extras=True)["type"]


def _fixed_keywords(function: Any) -> set[str]:
    """What partials have fixed, at any depth, is the host's and not the script's to override."""
    function = inspect.unwrap(function, stop=lambda one: isinstance(one, functools.partial))
    if not isinstance(function, functools.partial):
        return set()
    return function.keywords.keys() | _fixed_keywords(function.func)
