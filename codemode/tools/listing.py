"""Lists tools in the room that a description has for them, in as much detail as fits."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import zip_longest

from codemode.tools.catalogue import Catalogue
from codemode.tools.declarations import declare, one_line, outline
from codemode.tools.tool import Tool


def size(text: str) -> int:
    """The length of `text` in bytes, which is how room is counted."""
    return len(text.encode(errors="replace"))


def declarations(catalogue: Catalogue, language: str, room: int) -> str | None:
    """Every tool's whole declaration, if they fit in `room` bytes."""
    entries = _all_within(
        _sorted(catalogue), lambda tool: f"\n\n{declare(tool, catalogue.spelling(tool), language)}", room
    )
    return None if entries is None else "".join(entries.values())


def signatures(catalogue: Catalogue, language: str, room: int) -> str | None:
    """Every tool's signature, if they fit. The room that is left goes to what the tools say of themselves."""
    groups = _grouped(catalogue)
    room -= sum(size(f"\n\n{group}:") for group in groups)
    names = {tool: name for members in groups.values() for tool, name in members.items()}

    def entry(tool: Tool, summary: bool = False, notes: bool = False) -> str:
        return f"\n{outline(tool, names[tool], language, summary=summary, notes=notes)}"

    if (entries := _all_within(names, entry, room)) is None:
        return None
    for richer in partial(entry, summary=True), partial(entry, summary=True, notes=True):
        _enrich(entries, richer, room)
    return "".join(
        f"\n\n{group}:{''.join(map(entries.__getitem__, tools))}" for group, tools in groups.items()
    )


def names(catalogue: Catalogue, room: int, language: str | None = None) -> str:
    """Names by group. Where not all fit, each group gets an even share.

    With a `language`, the room that is left goes to signatures.
    """
    groups = _grouped(catalogue)
    shown: dict[str, dict[Tool, str]] = groups
    if (spare := room - size(_in_lines(groups, shown))) < 0:
        shown = _even_shares(groups, room)
    elif language:
        entries = {tool: name for members in groups.values() for tool, name in members.items()}
        room = spare + sum(map(size, entries.values()))
        _enrich(entries, lambda tool: outline(tool, entries[tool], language), room)
        shown = {group: {tool: entries[tool] for tool in members} for group, members in groups.items()}
    return _in_lines(groups, shown)


def _even_shares(groups: dict[str, dict[Tool, str]], room: int) -> dict[str, dict[Tool, str]]:
    room -= len("\n... and 1,000,000 more groups")
    shown: dict[str, dict[Tool, str]] = {}
    for group in groups:
        if (cost := size(f"\n{group}: , ... 1,000,000 more")) <= room:
            room -= cost
            shown[group] = {}
    for tools in zip_longest(*(groups[group] for group in shown)):
        for group, tool in zip(shown, tools, strict=True):
            if tool and (cost := size(f"{groups[group][tool]}, ")) <= room:
                room -= cost
                shown[group][tool] = groups[group][tool]
    return shown


def _in_lines(groups: dict[str, dict[Tool, str]], shown: dict[str, dict[Tool, str]]) -> str:
    text = ""
    for group, listed in shown.items():
        left_out = len(groups[group]) - len(listed)
        text += (
            f"\n{group}: {', '.join([*listed.values(), *([f'... {left_out:,} more'] if left_out else [])])}"
        )
    return text + (f"\n... and {len(groups) - len(shown):,} more groups" if len(shown) < len(groups) else "")


def _all_within(tools: Iterable[Tool], entry: Callable[[Tool], str], room: int) -> dict[Tool, str] | None:
    entries = {}
    for tool in tools:
        entries[tool] = entry(tool)
        if (room := room - size(entries[tool])) < 0:
            return None
    return entries


def _enrich(entries: dict[Tool, str], richer: Callable[[Tool], str], room: int) -> None:
    """Replaces as many entries as `room` allows, by taking first those that grow least."""
    room -= sum(map(size, entries.values()))
    better = {tool: richer(tool) for tool in entries}
    costs = {tool: size(better[tool]) - size(entries[tool]) for tool in entries}
    for tool in sorted(entries, key=costs.__getitem__):
        if (room := room - costs[tool]) < 0:
            return
        entries[tool] = better[tool]


def _grouped(catalogue: Catalogue) -> dict[str, dict[Tool, str]]:
    """The tools' last names, under the expressions that lead to them."""
    groups: dict[str, dict[Tool, str]] = defaultdict(dict)
    for tool in _sorted(catalogue):
        spelling = one_line(catalogue.spelling(tool))
        group, _, name = ("tools", "", spelling[5:]) if spelling.endswith("]") else spelling.rpartition(".")
        groups[group][tool] = name
    return groups


def _sorted(catalogue: Catalogue) -> list[Tool]:
    return sorted(catalogue, key=lambda tool: tool.name)
