"""A tool: a name, what it takes, and where its handler runs."""

import copy
import enum
import functools
import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

from codemode.tools.arguments import Arguments, Parameters


class Place(enum.Enum):
    """Where a handler runs."""

    INLINE = "on the caller's own thread"
    THREAD = "on a thread"
    SERIAL = "on a thread, one at a time within a run"
    LOOP = "on the caller's event loop, if it has one"
    BACKGROUND = "on an event loop of our own"


class OutcomeUnknown(ConnectionError):
    """Raised by a tool that cannot tell whether its call took effect, so that resuming does not repeat it."""

    allows_correction = False
    """Whether a resumed script may call the tool with other arguments, as after a plain refusal."""


def underlying(function: Any) -> Any:
    """The plain function beneath partials, decorators and callable objects."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function if inspect.isroutine(function) or inspect.isclass(function) else type(function).__call__


def is_async(function: Callable[..., Any]) -> bool:
    """Whether `function`, which may be a callable object, is declared `async`."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Tool:
    """Something that a script may call, as `tools.NAME`. A dot in `name` makes a group.

    `description` tells the model what it does. `handler` takes one dict of arguments, which have been checked
    against the JSON Schema `input_schema`, and may be async. `output_schema` describes its result to the
    model.

    `read_only` promises that it changes nothing, so its calls may overlap or be repeated, and by default need
    no approval. With `inline`, a sync handler runs on the caller's own thread, which is quickest, but no
    timeout can interrupt it.
    """

    reports_progress = False
    """Whether its handler, which is then async, looks for a `progress.reporter`."""

    def __init__(
        self,
        name: str,
        description: str = "",
        input_schema: dict[str, Any] | None = None,
        handler: Callable[[Arguments], Any] | None = None,
        output_schema: dict[str, Any] | None = None,
        read_only: bool = False,
        inline: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ValueError(f"a tool's name must be printable text, not {name!r}")
        if not callable(handler):
            raise TypeError(f"tool {name!r} needs a handler: a function that takes one dict of arguments")
        if not isinstance(input_schema, dict | None):
            raise TypeError(f"the input_schema of tool {name!r} must be a JSON Schema, as a dict")
        self.name = name
        self.description = description
        self.input_schema = {"type": "object"} if input_schema is None else input_schema
        self.output_schema = output_schema
        self.handler = handler
        self.read_only = read_only
        self.function: Callable[..., Any] = handler  # as the user wrote it
        self._inline = inline

    @classmethod
    def from_function(
        cls,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        read_only: bool = False,
        inline: bool = False,
    ) -> Self:
        """A tool whose parameters and types are those of `function`.

        `name` and `description` replace the function's own name and docstring. `read_only` and `inline` are
        as for `Tool`.
        """
        from codemode.tools.functions import FunctionParameters, return_schema

        name = name or name_of(function)
        if name == "<lambda>":
            raise ValueError("a lambda has no name to call it by; use Tool.from_function(f, name=...)")
        parameters = FunctionParameters(name, function)
        tool = cls(
            name,
            (inspect.getdoc(_without_partial(function)) or "") if description is None else description,
            parameters.input_schema(),
            parameters.call,
            return_schema(function),
            read_only,
            inline,
        )
        tool.function, tool.parameters = function, parameters
        return tool

    @cached_property
    def parameters(self) -> Parameters:
        """What checks a call's arguments."""
        from codemode.tools.schemas import SchemaParameters

        return SchemaParameters(self.name, self.input_schema)

    @cached_property
    def place(self) -> Place:
        """Where its handler runs."""
        if is_async(self.function):
            return Place.LOOP
        if self._inline:
            return Place.INLINE
        return Place.THREAD if self.read_only else Place.SERIAL

    @property
    def is_known_harmless(self) -> bool:
        """Whether it is read-only on the word of someone who is trusted, and so may go without approval."""
        return self.read_only

    def detached(self) -> Self:
        """This tool, but if async, run on the kind of event loop it was written for, not the caller's."""
        tool = copy.copy(self)
        if self.place is Place.LOOP:
            tool.place = Place.BACKGROUND
        return tool

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


ToolLike = Tool | Callable[..., Any]


def name_of(tool: ToolLike) -> str:
    """The name that `as_tool` would give it, without the cost of reading its signature."""
    if isinstance(tool, Tool):
        return tool.name
    function = _without_partial(tool)
    return getattr(function, "__name__", type(function).__name__)


def _without_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def as_tool(tool: ToolLike) -> Tool:
    """`tool` itself, or a Tool made from it if it is a function."""
    if isinstance(tool, Tool):
        return tool
    if not callable(tool):
        raise TypeError(f"a tool is a function or a Tool, not {type(tool).__name__}")
    return Tool.from_function(tool)
