"""Gathers a CodeMode's own tools, its MCP servers' and a run's into a catalogue."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any

from codemode.tools.catalogue import Catalogue
from codemode.tools.gate import Gate
from codemode.tools.patterns import matches, may_match_within, resembles
from codemode.tools.tool import Tool, ToolLike, as_tool

if TYPE_CHECKING:
    from concurrent.futures import Future

    from codemode.tools.mcp.servers import McpServers, Offer

_log = logging.getLogger("codemode")
_Latest = tuple[tuple[object, ...], Catalogue] | None
"""The last catalogue that was made with added tools, after what it was made of."""


class UserTools:
    """The tools of one session or model tool. Their catalogue is kept here, so that it goes when they do."""

    def __init__(self, tools: tuple[Tool, ...] = ()) -> None:
        self._tools = tools
        self.latest: _Latest = None

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools)

    def __len__(self) -> int:
        return len(self._tools)

    def plus(self, others: Iterable[ToolLike]) -> Iterable[ToolLike]:
        """These, and those that one run adds."""
        return (*self, *added) if (added := tuple(others)) else self


class Inventory:
    """Keeps the catalogue of `tools` and of the tools of `mcp_servers`, less what `gate` hides."""

    def __init__(self, tools: Iterable[ToolLike], mcp_servers: Mapping[str, Any] | None, gate: Gate) -> None:
        self.servers: McpServers | None = None
        self._gate = gate
        self._own = tuple(map(as_tool, tools))
        self._offer: Offer | None = None
        self._catalogue = self._list(self._own)
        self.latest: _Latest = None
        self._is_closed = False
        if mcp_servers:
            from codemode.tools.mcp import servers as module

            self.servers = module.McpServers(mcp_servers)
        elif self._own:  # with none, the patterns are for the tools that runs add
            gate.check_patterns(self._own)

    def catalogue(self) -> Catalogue:
        """The tools as they are now. With MCP servers, this connects to them first."""
        if self.servers and not self._is_closed:
            self.servers.open()
            if (offer := self.servers.offer) is not self._offer:
                self._catalogue, self._offer = self._gather(offer), offer
        return self._catalogue

    def awaited_by(self, script: str) -> "Future[None] | None":
        """What `script` should wait for before it takes its catalogue: servers that it names, if down."""
        return self.servers.awaited_by(script) if self.servers else None

    def catalogue_with(self, tools: Iterable[ToolLike]) -> Catalogue:
        """Callers tend to add the same tools to run after run, so the latest catalogue is kept."""
        base, added = self.catalogue(), tuple(tools)
        if not added:
            return base
        keeper = tools if isinstance(tools, UserTools) else self
        key, latest = (base, *added), keeper.latest
        if not latest or len(latest[0]) != len(key) or not all(map(_is_same, latest[0], key)):
            catalogue = self._list((*base.everything, *map(as_tool, added)), base.absent, base.instructions)
            self._gate.check_for_slips(catalogue.everything)
            latest = keeper.latest = key, catalogue
        return latest[1]

    def for_user(self, tools: Iterable[ToolLike]) -> UserTools:
        """Refuses a bad tool or a clash of names now, unless that would mean connecting to MCP servers."""
        own = UserTools(tuple(map(as_tool, tools)))
        if not self.servers:
            self.catalogue_with(own)
        return own

    def _gather(self, offer: "Offer") -> Catalogue:
        faults, withheld = dict(offer.left_out), self._withheld(offer)
        tools = {tool.name: tool for tool in self._own}
        for server in (name for name in offer.tools if name not in withheld):
            for tool in self._without_closed_resources(offer.tools[server], offer):
                if tool.name in tools:
                    _log.warning("a server's tool %r is left out, because another has its name", tool.name)
                elif fault := tool.parameters.fault():
                    faults[tool.name] = f"its input schema is broken: {fault!r:.300}"
                else:
                    tools[tool.name] = tool
        for name, doubt in self._in_doubt(tools, offer).items():
            faults[name] = doubt
            del tools[name]
        absent = withheld | {
            name: f"The tool {name!r} is left out, because {fault}"
            for name, fault in faults.items()
            if not matches(name, self._gate.deny)
        }
        for name, why in absent.items():
            if why != self._catalogue.absent.get(name):
                _log.warning("%s", why)
        return Catalogue(tools.values(), self._gate.denies, {**offer.down, **absent}, offer.instructions)

    def _without_closed_resources(self, tools: tuple[Tool, ...], offer: "Offer") -> Iterable[Tool]:
        """A server's resources may hold the very data that a pattern guards in one of its tools."""
        gate = self._gate
        if any(map(gate.denies, tools)):
            return (tool for tool in tools if tool.name not in offer.unasked)
        if any(gate.names(tool.name) for tool in tools if tool.name not in offer.unasked):
            return (tool for tool in tools if tool.name not in offer.unasked or gate.names(tool.name))
        return tools

    def _in_doubt(self, names: Collection[str], offer: "Offer") -> dict[str, str]:
        """While a server is down, a pattern that matches nothing may be for that server, or may be mistyped.

        So the tools that it resembles are held back until it matches. Each is given with the reason.
        """
        return {
            name: f"the {option} pattern {pattern!r} matches no tool yet, and may be a mistake for this one. "
            "If it is for another server, start it with that server's name"
            for option, pattern in self._gate.unproven
            if not any(pattern.startswith(f"{server}.") for server in (*offer.down, *offer.tools))
            and not any(matches(name, [pattern]) for name in offer.left_out)
            for name in names
            if resembles(name, pattern) and not self._gate.guards(name, option)
        }

    def _withheld(self, offer: "Offer") -> dict[str, str]:
        """A pattern that matches nothing fails the opening. Later, it costs the servers it was for."""

        def may_wait(pattern: str, server: str | None = None) -> bool:
            return (
                (server is not None and not may_match_within(pattern, server))
                or any(may_match_within(pattern, name) for name in offer.down)
                or any(matches(name, [pattern]) for name in offer.left_out)
            )

        tools = (*self._own, *(tool for own in offer.tools.values() for tool in own))
        if self._offer is None:
            self._gate.check_patterns(tools, may_wait)
        withheld = {}
        for name in offer.tools:
            try:
                self._gate.check_patterns(tools, partial(may_wait, server=name))
            except ValueError as error:
                withheld[name] = f"MCP server {name!r} is left out, because {error}"
        return withheld

    def _list(
        self,
        tools: tuple[Tool, ...],
        absent: Mapping[str, str] | None = None,
        instructions: Mapping[str, str] | None = None,
    ) -> Catalogue:
        for tool in tools:
            if fault := tool.parameters.fault():
                _log.warning(
                    "tool %r cannot be called, because its input schema is broken: %s", tool.name, fault
                )
        return Catalogue(tools, self._gate.denies, absent, instructions)

    def close(self) -> None:
        self._is_closed = True
        if self.servers:
            self.servers.close()


def _is_same(one: object, other: object) -> bool:
    """Equal callables may hold different users' state. A method is a new object each time it is named."""
    if isinstance(one, MethodType) and isinstance(other, MethodType):
        return one.__self__ is other.__self__ and one.__func__ is other.__func__
    return one is other
