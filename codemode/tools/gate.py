"""The rules on which calls go through. Patterns are shell-style, and match a tool's real name."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from codemode.tools.arguments import suggestion
from codemode.tools.tool import Tool

Hook = Callable[..., Any]


class Refused(PermissionError):
    """Raised by a hook to refuse a call. The script sees the message."""


class Gate:
    def __init__(
        self,
        *,
        deny: Iterable[str] = (),
        ask: Iterable[str] = (),
        approve: Hook | None = None,
        before: Hook | None = None,
        after: Hook | None = None,
    ) -> None:
        for name, hook in (("approve", approve), ("before", before), ("after", after)):
            if hook is not None and not callable(hook):
                raise TypeError(f"{name} must be a function, not {type(hook).__name__}")
        self.deny, self.ask = _patterns(deny), _patterns(ask)
        self.approve, self.before, self.after = approve, before, after
        self.is_open = not (self.deny or self.ask or approve or before)

    def asking(self, approve: Hook) -> "Gate":
        """This gate, with `approve` to ask about the `ask` patterns if it has nobody."""
        if self.approve or not self.ask:
            return self
        return Gate(deny=self.deny, ask=self.ask, approve=approve, before=self.before, after=self.after)

    def denies(self, tool: Tool) -> bool:
        return any(_matches(tool, pattern) for pattern in self.deny)

    def asks(self, tool: Tool) -> bool:
        if self.ask:
            return any(_matches(tool, pattern) for pattern in self.ask)
        return self.approve is not None and not tool.read_only

    def check_patterns(self, tools: Iterable[Tool]) -> None:
        """A pattern that matches nothing is most likely a slip that leaves some tool unguarded."""
        tools = list(tools)
        for option, patterns in (("deny", self.deny), ("ask", self.ask)):
            for pattern in patterns:
                if not any(_matches(tool, pattern) for tool in tools):
                    close = suggestion(pattern, (tool.name for tool in tools))
                    remedy = f"Did you mean {close!r}?" if close else "Correct it or remove it."
                    raise ValueError(f"the {option} pattern {pattern!r} matches no tool. {remedy}")


def _patterns(patterns: Iterable[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def _matches(tool: Tool, pattern: str) -> bool:
    return tool.name == pattern or fnmatchcase(tool.name, pattern)
