"""Reads a Python function's signature as a tool's parameters, with pydantic."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any

import pydantic
from pydantic.fields import FieldInfo

from codemode.tools import encoding
from codemode.tools.arguments import Arguments, Parameters
from codemode.tools.tool import underlying

_Parameter = inspect.Parameter


class FunctionParameters(Parameters):
    def __init__(self, tool: str, function: Callable[..., Any]) -> None:
        self._function = function
        signature = inspect.signature(function)
        # Keywords that a partial has fixed are the host's, not the script's to override.
        fixed = function.keywords if isinstance(function, functools.partial) else {}
        every = [p for p in signature.parameters.values() if p.name not in fixed]
        named = [p for p in every if p.kind not in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)]
        others = next((p for p in every if p.kind is _Parameter.VAR_KEYWORD), None)

        self.tool = tool
        self._fixed = fixed.keys()
        self._returns = signature.return_annotation
        self._positional_only = [p for p in named if p.kind is _Parameter.POSITIONAL_ONLY]
        self._fields = {p.name: self._field(p) for p in named}
        self._validators = {name: self._validator(name, field) for name, field in self._fields.items()}
        self._other_validator = others and self._validator(others.name, self._field(others))
        required = {name for name, field in self._fields.items() if field.is_required()}
        # Python would pass the Field itself as the default, so these are filled in here.
        self._field_defaults = [
            p.name
            for p in named
            if p.name not in required and (p.default is p.empty or isinstance(p.default, FieldInfo))
        ]
        super().__init__(tool, self._fields, required, others is not None)

    def _resolve(self, annotation: Any) -> Any:
        if annotation is _Parameter.empty:
            return Any
        if not isinstance(annotation, str):
            return annotation
        source = underlying(self._function)
        return eval(annotation, getattr(source, "__globals__", None) or vars(sys.modules[source.__module__]))

    def _field(self, parameter: inspect.Parameter) -> FieldInfo:
        try:
            annotation = self._resolve(parameter.annotation)
        except NameError as error:
            raise self.refusal(
                f"cannot be a tool: the type of {parameter.name!r} is unknown ({error}). "
                "Define or import it at the top of the function's module"
            ) from None
        if parameter.default is parameter.empty:
            return FieldInfo.from_annotation(annotation)
        return FieldInfo.from_annotated_attribute(annotation, parameter.default)

    def _validator(self, name: str, field: FieldInfo) -> Any:
        annotation: Any = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
        if annotation is Any or annotation is object:
            return None
        try:
            return pydantic.TypeAdapter(annotation).validator
        except pydantic.PydanticUserError as error:
            raise self.refusal(
                f"cannot be a tool: no script could supply {name!r}, of type {field.annotation}. "
                "Give it a JSON type, a dataclass or a model, or fix it with functools.partial"
            ) from error

    def check(self, arguments: Arguments) -> Arguments:
        checked = {}
        for name, value in arguments.items():
            if name in self._validators:
                validator = self._validators[name]
            elif name in self._fixed:
                raise self.refusal(f"has no parameter {name!r}")
            else:
                self.check_names([name])
                validator = self._other_validator
            try:
                checked[name] = value if validator is None else _validate(validator, value)
            except pydantic.ValidationError as error:
                if value is None and name not in self.required:
                    continue
                first = error.errors()[0]
                where = ".".join(map(str, (name, *first["loc"])))
                got = type(first["input"]).__name__
                raise self.refusal(f"got a bad argument {where!r:.200}: {first['msg']} (got {got})") from None
        for name in self.required:
            if name not in checked:
                raise self.refusal(f"is missing its required argument {name!r}")
        for name in self._field_defaults:
            if name not in checked:
                checked[name] = self._fields[name].get_default(call_default_factory=True)
        return checked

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
        schema: dict[str, Any] = pydantic.create_model(
            self.tool, __config__=config, **fields
        ).model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        return schema

    def output_schema(self) -> dict[str, Any] | None:
        try:
            adapter = pydantic.TypeAdapter(self._resolve(self._returns))
            return adapter.json_schema(mode="serialization", by_alias=False) or None
        except (NameError, pydantic.PydanticUserError):  # only a hint for the model, so go without
            return None


def _validate(validator: Any, value: Any) -> Any:
    """Accepts the type itself or its JSON form (a date as text, a model as a dict), but not "5" for 5."""
    try:
        return validator.validate_python(value, strict=True)
    except pydantic.ValidationError:
        if isinstance(value, bytes):
            raise
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            value = int(value)  # as in JSON Schema, 5.0 is an integer
        encoded = encoding.encode(value)
        if encoding.is_tagged(encoded):  # it has no JSON form
            return validator.validate_python(value)
        return validator.validate_json(encoded, strict=True)
