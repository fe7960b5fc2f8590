"""The rules on which calls go through. Patterns are shell-style, and match a tool's real name."""

import copy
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
        deny: Iterable[str | Tool] = (),
        ask: Iterable[str | Tool] = (),
        approve: Hook | None = None,
        before: Hook | None = None,
        after: Hook | None = None,
    ) -> None:
        for name, hook in (("approve", approve), ("before", before), ("after", after)):
            if hook is not None:
                _check_hook(name, hook)
        self._unproven: list[tuple[str, str]] = []
        self.deny, self.ask = self._read("deny", deny), self._read("ask", ask)
        self.approvers: tuple[Hook, ...] = () if approve is None else (approve,)
        """Each must agree to a call that the gate asks about."""
        self.before, self.after = before, after

    @property
    def has_hooks(self) -> bool:
        """Whether a call may have to wait for something before its tool."""
        return bool(self.ask or self.approvers or self.before)

    def with_approver(self, approve: Hook) -> "Gate":
        _check_hook("approve", approve)
        gate = copy.copy(self)
        gate.approvers += (approve,)
        return gate

    def names(self, name: str) -> bool:
        return _matches(name, self.deny + self.ask)

    def denies(self, tool: Tool) -> bool:
        return _matches(tool.name, self.deny)

    def asks(self, tool: Tool) -> bool:
        if self.ask:
            return _matches(tool.name, self.ask)
        return bool(self.approvers) and not tool.read_only

    def check_patterns(self, tools: Iterable[Tool]) -> None:
        """A pattern that matches nothing is most likely a slip that leaves some tool unguarded.

        Once all have matched, none is a slip, so later sets of tools may lack some.
        """
        names = [tool.name for tool in tools]
        for option, pattern in self._unproven:
            if not any(_matches(name, [pattern]) for name in names):
                close = suggestion(pattern, names)
                remedy = f"Did you mean {close!r}?" if close else "Correct it or remove it."
                raise ValueError(
                    f"the {option} pattern {pattern!r} matches no tool. {remedy} "
                    "To name a tool that only some runs add, give its Tool in place of a pattern"
                )
        self._unproven = []

    def _read(self, option: str, rules: Iterable[str | Tool]) -> tuple[str, ...]:
        patterns = []
        for rule in [rules] if isinstance(rules, str | Tool) else rules:
            if isinstance(rule, Tool):  # it cannot be mistyped, so it need not be there yet
                patterns.append(rule.name)
            elif isinstance(rule, str):
                patterns.append(rule)
                self._unproven.append((option, rule))
            else:
                raise TypeError(
                    f"{option} takes patterns and Tools, not {type(rule).__name__}; give its name"
                )
        return tuple(patterns)


def _check_hook(name: str, hook: object) -> None:
    if not callable(hook):
        raise TypeError(f"{name} must be a function, not {type(hook).__name__}")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
