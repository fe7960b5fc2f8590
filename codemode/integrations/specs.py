"""A framework's tools, as a script and a model see them. The framework itself makes the calls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from codemode.tools import encoding
from codemode.tools.arguments import Arguments, Parameters
from codemode.tools.images import Image
from codemode.tools.schemas import SchemaParameters
from codemode.tools.tool import Tool


@dataclass(eq=False)
class Spec:
    """Keep one for as long as its tool stays the same, since it holds the compiled schema."""

    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None
    takes_json_only: bool = False
    image_form: Callable[[Image], Any] | None = None
    """Gives the framework's own form of an image that a script passes on."""

    def tool(self, call: Callable[[str, Arguments], Any]) -> Tool:
        """A tool for one script. `call` is given its name and the checked arguments."""
        tool = Tool(
            self.name, self.description, self.input_schema, partial(call, self.name), self.output_schema
        )
        tool.parameters = self._parameters
        return tool

    @cached_property
    def _parameters(self) -> Parameters:
        return (
            SchemaParameters(self.name, self.input_schema)
            if self.takes_json_only
            else _PythonParameters(self)
        )


class _PythonParameters(SchemaParameters):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec.name, spec.input_schema)
        self._image_form = spec.image_form

    def check(self, arguments: Arguments) -> Arguments:
        try:
            return super().check(arguments)
        except TypeError:
            if self._image_form:
                arguments = with_images(arguments, self._image_form)
            if self.fault() or not encoding.is_tagged(encoding.encode(arguments)):
                raise
        # A schema cannot judge what JSON cannot hold, such as bytes. The framework's own validation can.
        self.check_names(arguments)
        return arguments


def with_images(value: Any, form: Callable[[Image], Any]) -> Any:
    """A script's data, with each image in it given `form`."""
    if not isinstance(value, dict):
        return [with_images(item, form) for item in value] if isinstance(value, list) else value
    if value.keys() == {"type", "mimeType", "data"} and value["type"] == "image":
        return form(Image.parse(value))
    return {key: with_images(item, form) for key, item in value.items()}
