"""Finds the tools whose results a line of a script may have used, by following its variables back.

The host never parses a script, so this reads only its words. It picks which facts to show, and nothing more.
"""

import re

from codemode.tools.catalogue import Catalogue

_MOST_CHARACTERS = 20_000  # before the failing line
_WORD = re.compile(r"(?<![\w.$])[^\W\d][\w$]*+")
_TOOL = re.compile(r"""\btools((?:\.\w++)++)|["']([^"'\n]{1,200})["']""")
_ASSIGNED = re.compile(r"^[\w$\s,()\[\]{}*:]{1,200}?=(?![=>])")
_FED = re.compile(
    r"\bfor\b.{1,100}?\b(?:in|of)\b|\bas \w++|\b\w++\.(?:append|extend|update|push)\(|\b\w++ ?[+:]="
)


def tools_behind(lines: list[str], catalogue: Catalogue) -> list[str]:
    """The names of those behind the last of `lines`, the nearest first."""
    *earlier, failing = _statements(lines)
    live, used = set(_WORD.findall(failing)), [failing]
    for statement in reversed(earlier):
        assigned = set(_WORD.findall("".join(_ASSIGNED.findall(statement))))
        fed = set(_WORD.findall(" ".join(_FED.findall(statement))))
        if live & ((assigned | fed) - {"const", "let", "var", "for", "in", "of", "as", "await"}):
            used.append(statement)
            live = (live - assigned) | set(_WORD.findall(_ASSIGNED.sub("", statement)))
    paths = (path[1:] or quoted for statement in used for path, quoted in _TOOL.findall(statement))
    return list(dict.fromkeys(tool.name for tool in map(catalogue.get, paths) if tool))


def _statements(lines: list[str]) -> list[str]:
    """Joins the lines that open brackets hold together."""
    statements, depth = [""], 0
    for line in "\n".join(lines)[-_MOST_CHARACTERS:].split("\n"):
        if depth:
            statements[-1] += f" {line}"
        else:
            statements.append(line)
        depth = max(0, depth + sum(map(line.count, "([")) - sum(map(line.count, ")]")))
    return statements
