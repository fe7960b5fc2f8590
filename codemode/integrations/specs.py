"""A framework's tools, as a script and a model see them. The framework itself makes the calls."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

from codemode.tools import encoding
from codemode.tools.arguments import Arguments, Parameters
from codemode.tools.images import Image
from codemode.tools.schemas import SchemaParameters
from codemode.tools.tool import Tool


class Spec(NamedTuple):
    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None
    takes_json_only: bool = False
    image_form: Callable[[Image], Any] | None = None
    """Gives the framework's own form of an image that a script passes on."""

    def tool(self, call: Callable[[str, Arguments], Any]) -> Tool:
        return (Tool if self.takes_json_only else partial(_PythonTool, self.image_form))(
            self.name, self.description, self.input_schema, partial(call, self.name), self.output_schema
        )


class _PythonTool(Tool):
    def __init__(self, image_form: Callable[[Image], Any] | None, *args: Any) -> None:
        super().__init__(*args)
        self.image_form = image_form

    @cached_property
    def parameters(self) -> Parameters:
        return _PythonParameters(self)


class _PythonParameters(SchemaParameters):
    def __init__(self, tool: _PythonTool) -> None:
        super().__init__(tool.name, tool.input_schema)
        self._image_form = tool.image_form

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
