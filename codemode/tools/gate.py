"""The rules on which calls go through. Patterns are shell-style, and match a tool's real name."""

import copy
import logging
from collections.abc import Callable, Iterable
from typing import Any

from codemode.tools.arguments import suggestion
from codemode.tools.patterns import matches, typo_test
from codemode.tools.tool import Tool

Hook = Callable[..., Any]
_log = logging.getLogger("codemode")


class Refused(PermissionError):
    """Raised by a hook to refuse a call. The script sees the message."""


class Pause(Exception):
    """Raised by an approver, a `before` hook or a tool that has done nothing yet, to put its call off.

    The run ends with the status `paused`, and can be resumed later. The script cannot catch it.
    """


class Gate:
    """Decides which calls go ahead. The parameters are those of the same names on `CodeMode`."""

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
        self.unproven: list[tuple[str, str]] = []
        """The patterns that have yet to match one of the CodeMode's own tools, each after its option."""
        self._reported: set[str] = set()
        self.deny, self.ask = self._read("deny", deny), self._read("ask", ask)
        self.approvers: tuple[Hook, ...] = () if approve is None else (approve,)
        """Each must agree to a call that the gate asks about."""
        self.run_approver: Hook | None = None
        """The last of those, if it is the run's own."""
        self.before, self.after = before, after

    @property
    def has_hooks(self) -> bool:
        """Whether a call may have to wait for something before its tool."""
        return bool(self.ask or self.approvers or self.before)

    def with_approver(self, approve: Hook) -> "Gate":
        _check_hook("approve", approve)
        gate = copy.copy(self)
        gate.approvers += (approve,)
        gate.run_approver = approve
        return gate

    def names(self, name: str) -> bool:
        return matches(name, self.deny + self.ask)

    def denies(self, tool: Tool) -> bool:
        return matches(tool.name, self.deny)

    def asks(self, tool: Tool) -> bool:
        if self.ask:
            return matches(tool.name, self.ask)
        return bool(self.approvers) and not tool.is_known_harmless

    def guards(self, name: str, option: str) -> bool:
        """Whether the tool is already held as tightly as a pattern in `deny` or `ask` would hold it."""
        return matches(name, self.deny) if option == "deny" else self.names(name)

    def check_patterns(
        self, tools: Iterable[Tool], may_wait: Callable[[str], bool] = lambda _: False
    ) -> None:
        """A pattern that matches none of a CodeMode's own tools most likely leaves one unguarded by a slip.

        One that has matched is no slip, so an MCP server's later lists may lack its tool. One that
        `may_wait`, for a server that is down, is checked again next time.
        """
        names = [tool.name for tool in tools]
        unproven = [rule for rule in self.unproven if not any(matches(name, [rule[1]]) for name in names)]
        for option, pattern in unproven:
            if not may_wait(pattern):
                close = suggestion(pattern, names)
                remedy = f"Did you mean {close!r}?" if close else "Correct it or remove it."
                raise ValueError(
                    f"the {option} pattern {pattern!r} matches no tool. {remedy} "
                    "To name a tool that only some runs add, give its Tool in place of a pattern"
                )
        self.unproven = unproven

    def check_for_slips(self, tools: Iterable[Tool]) -> None:
        """For the tools of one user, who may rightly have none that a pattern matches.

        So only a pattern that is a slip of the fingers away from one of them is refused. The outcome depends
        on these tools alone, never on who came before.
        """
        names = [tool.name for tool in tools]
        for option, pattern in self.unproven:
            if any(matches(name, [pattern]) for name in names):
                continue
            is_typo_for = typo_test(pattern)
            for name in names:
                if is_typo_for(name) and not self.guards(name, option):
                    raise ValueError(
                        f"the {option} pattern {pattern!r} matches no tool. Did you mean {name!r}? "
                        "If it names another tool, give that Tool in place of the pattern"
                    )
            if pattern not in self._reported:
                self._reported.add(pattern)
                _log.warning("the %s pattern %r matches none of a run's tools; is it right?", option, pattern)

    def _read(self, option: str, rules: Iterable[str | Tool]) -> tuple[str, ...]:
        patterns = []
        for rule in [rules] if isinstance(rules, str | Tool) else rules:
            if isinstance(rule, Tool):  # it cannot be mistyped, so it need not be there yet
                patterns.append(rule.name)
            elif isinstance(rule, str):
                patterns.append(rule)
                self.unproven.append((option, rule))
            else:
                raise TypeError(
                    f"{option} takes patterns and Tools, not {type(rule).__name__}; give its name"
                )
        return tuple(patterns)


def _check_hook(name: str, hook: object) -> None:
    if not callable(hook):
        raise TypeError(f"{name} must be a function, not {type(hook).__name__}")
