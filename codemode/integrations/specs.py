"""A framework's tools, as a script and a model see them. The framework itself makes the calls."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

from codemode.tools import encoding
from codemode.tools.arguments import Arguments, Parameters
from codemode.tools.schemas import SchemaParameters
from codemode.tools.tool import Tool


class Spec(NamedTuple):
    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None
    takes_json_only: bool = False

    def tool(self, call: Callable[[str, Arguments], Any]) -> Tool:
        kind = Tool if self.takes_json_only else _PythonTool
        return kind(
            self.name, self.description, self.input_schema, partial(call, self.name), self.output_schema
        )


class _PythonParameters(SchemaParameters):
    def check(self, arguments: Arguments) -> Arguments:
        try:
            return super().check(arguments)
        except TypeError:
            if self.fault() or not encoding.is_tagged(encoding.encode(arguments)):
                raise
        # A schema cannot judge what JSON cannot hold, such as bytes. The framework's own validation can.
        self.check_names(arguments)
        return arguments


class _PythonTool(Tool):
    @cached_property
    def parameters(self) -> Parameters:
        return _PythonParameters(self.name, self.input_schema)
