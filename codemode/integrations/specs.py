"""A framework's tools, as a script and a model see them. The framework itself makes the calls."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from codemode.facade import CodeMode
from codemode.tools.arguments import Arguments
from codemode.tools.tool import Tool

_ADVICE = (
    "If a person denies a call, the script ends there. The calls before it were made: do not repeat them."
)


class Spec(NamedTuple):
    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None

    def tool(self, call: Callable[[str, Arguments], Any]) -> Tool:
        return Tool(
            self.name, self.description, self.input_schema, partial(call, self.name), self.output_schema
        )


def refuse_own_tools(mode: CodeMode) -> None:
    if mode.catalogue.everything:
        raise ValueError("give the tools to the framework, not to this CodeMode, or it could not guard them")


def describe(mode: CodeMode, specs: Iterable[Spec]) -> str:
    return f"{mode.tool().description_with(spec.tool(lambda *_: None) for spec in specs)}\n\n{_ADVICE}"
