"""The tools of a run, and the spellings by which a script reaches each."""

import json
import keyword
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from codemode.tools.arguments import suggestion
from codemode.tools.tool import Tool

if TYPE_CHECKING:
    from codemode.tools.search import Index

_NAMES_IN_AN_ERROR = 20


class Catalogue:
    """Iterates over the tools that are not hidden. A hidden one is still found, for the gate to refuse."""

    def __init__(
        self,
        tools: Iterable[Tool],
        hidden: Callable[[Tool], bool] = lambda _: False,
        absent: Mapping[str, str] | None = None,
        instructions: Mapping[str, str] | None = None,
    ) -> None:
        self.absent = absent or {}
        """By name, the servers and the tools that should be here and are not, each with a sentence on why."""
        self.instructions = instructions or {}
        """By name, what servers say of how to use their tools."""
        self.everything = tuple(tools)
        self._hidden = set(filter(hidden, self.everything))
        self._visible = [tool for tool in self.everything if tool not in self._hidden]
        self._by_spelling = {tool.name: tool for tool in self.everything}
        if len(self._by_spelling) < len(self.everything):
            [(name, _)] = Counter(tool.name for tool in self.everything).most_common(1)
            raise ValueError(f"two tools are named {name!r}; rename one with Tool.from_function(f, name=...)")

        # `read-file` may be spelt `read_file` only if that could mean nothing else.
        aliases = {tool.name: as_attributes(tool.name) for tool in self.everything}
        claims = Counter(aliases.values())
        self._attributes = {
            name: alias for name, alias in aliases.items() if name == alias or claims[alias] == 1
        }
        self._by_spelling |= {alias: self._by_spelling[name] for name, alias in self._attributes.items()}
        self._groups = {
            spelling[: dot.start()] for spelling in self._by_spelling for dot in re.finditer(r"\.", spelling)
        }

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._visible)

    def __len__(self) -> int:
        return len(self._visible)

    def spelling(self, tool: Tool) -> str:
        """How a script best writes `tool`."""
        attributes = self._attributes.get(tool.name)
        return f"tools.{attributes}" if attributes else f"tools[{json.dumps(tool.name, ensure_ascii=False)}]"

    def get(self, spelling: str) -> Tool | None:
        return self._by_spelling.get(spelling)

    def knows(self, spelling: str) -> bool:
        """Whether `spelling` is a tool, or leads to some as `tools.server` does."""
        return spelling in self._by_spelling or spelling in self._groups

    def find(self, spelling: str) -> Tool:
        if tool := self._by_spelling.get(spelling):
            return tool
        raise LookupError(self.miss(spelling))

    def group(self, spelling: str) -> list[Tool]:
        """The visible tools that `spelling` leads to, as `tools.server` does."""
        prefix = f"{as_attributes(spelling)}."
        return [tool for tool in self if as_attributes(tool.name).startswith(prefix)]

    def miss(self, spelling: str) -> str:
        wanted = f"{as_attributes(spelling[:1000])}."
        for name, why in self.absent.items():
            if wanted.startswith(f"{as_attributes(name)}."):
                return f"{spelling!r:.100} is not available now. {why}"
        return f"There is no tool named {spelling!r:.100}. {self._hint(spelling)}"

    def hides(self, tool: Tool) -> bool:
        return tool in self._hidden

    def named(self, name: str) -> Tool | None:
        """The visible tool that a bare `name` stands for, inside a group or not."""
        return next((tool for tool in self if as_attributes(tool.name).rpartition(".")[2] == name), None)

    def _hint(self, spelling: str) -> str:
        close = suggestion(spelling, (tool.name for tool in self))
        tool = self.named(spelling.rpartition(".")[2]) or (self._by_spelling[close] if close else None)
        if tool:
            return f"Did you mean {self.spelling(tool)}?"
        if len(self) > _NAMES_IN_AN_ERROR:
            return "Use search_tools() to find one."
        return f"The tools are: {', '.join(map(self.spelling, self))}." if self else "This run has no tools."

    @cached_property
    def index(self) -> "Index":
        from codemode.tools.search import Index

        return Index(self._visible)


def as_attributes(name: str) -> str:
    """`name` as a script can write it after `tools.`."""
    return ".".join(map(_as_identifier, name.split(".")))


def _as_identifier(part: str) -> str:
    if not part.isascii():
        import unicodedata

        part = unicodedata.normalize("NFKC", part)  # as Python does to the names in a script
    if not part.isidentifier():
        part = "".join(letter if f"_{letter}".isidentifier() else "_" for letter in part)
    if part.startswith("__") or not part.isidentifier():
        part = f"_{part.lstrip('_')}"
    return f"{part}_" if keyword.iskeyword(part) else part
