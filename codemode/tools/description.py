"""The text that tells a model how to use the tool. A pure function, so that prompt caches hold."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from codemode.tools.catalogue import Catalogue
from codemode.tools.declarations import declare, one_line
from codemode.tools.tool import Tool

BUDGET = 3000
"""Tokens, for the whole description."""

# Prose takes over four bytes a token and code somewhat fewer, so this errs towards too many tokens.
_BYTES_PER_TOKEN = 3.5

Mode = Literal["on", "only"]


@dataclass(frozen=True)
class Setting:
    """What a script may count on, apart from its tools."""

    language: str = "python"
    packages: tuple[str, ...] = ()
    isolation: str = ""
    """What the sandbox allows, as whole sentences."""
    timeout: float | None = None
    persistent: bool = False
    has_mcp_tools: bool = False
    mode: Mode = "only"


@dataclass(frozen=True)
class _Wording:
    name: str
    calling: str
    together: str
    output: str
    search: str
    describe: str
    failure: str
    parse: str
    untyped: str
    library: str
    comment: str


_PYTHON = _Wording(
    name="Python",
    calling="await tools.name(key=value)",
    together="asyncio.gather",
    output="print",
    search="search_tools",
    describe="describe_tool",
    failure="raises ToolError",
    parse="json.loads",
    untyped="Any",
    library="This is real CPython, with its standard library",
    comment="#",
)
_JAVASCRIPT = _Wording(
    name="JavaScript",
    calling="await tools.name({key: value})",
    together="Promise.all",
    output="console.log",
    search="searchTools",
    describe="describeTool",
    failure="throws",
    parse="JSON.parse",
    untyped="any",
    library="Timers, URL, TextEncoder and the like are there; `require`, `import` and `fetch` are not",
    comment="//",
)


def count_tokens(text: str) -> int:
    """An estimate, since each model has a tokenizer of its own."""
    return math.ceil(len(text.encode()) / _BYTES_PER_TOKEN)


def describe(catalogue: Catalogue, setting: Setting) -> str:
    words = _PYTHON if setting.language == "python" else _JAVASCRIPT
    guide = _guide(words, setting)
    tools = sorted(catalogue, key=lambda tool: tool.name)
    if not tools:
        return f"{guide}\n\nThere are no tools to call at present."
    if setting.mode == "on":
        heading = (
            f"A script can call the tools that you also have directly. `{words.describe}` gives return types."
        )
    elif declared := _with_declarations(f"{guide}\n\nTools:", tools, catalogue, setting.language):
        return declared
    else:
        heading = (
            f"There are {len(tools):,} tools. Do not guess their parameters: first run a script that returns "
            f"`{words.search}(...)` or `{words.describe}(...)` for those you need."
        )
    return _with_index(f"{guide}\n\n{heading}", map(catalogue.spelling, tools))


def _guide(words: _Wording, setting: Setting) -> str:
    packages = ", ".join(sorted(setting.packages))
    results = "Results are already parsed"
    if setting.has_mcp_tools:
        results += f", but a server's tool typed `{words.untyped}` gives text: `{words.parse}` it if JSON"
    timeout = f" A run may take {setting.timeout:g} s." if setting.timeout else ""
    if setting.persistent:
        state = (
            "Variables last from one script to the next. `store(key, value)` and `load(key)` keep JSON data "
            "even if the sandbox restarts, provided that the script succeeds.\n"
            "- If a script fails after calling tools, fix it and pass the `resume` id from its result: calls "
            "already made are answered from the record, not made again."
        )
    else:
        state = (
            "Each script starts afresh: variables, `store(key, value)` and `load(key)` last for one run only."
        )
    lines = [
        f"Run a {words.name} script that calls tools. Chain, loop and filter in one script, and return only "
        "what you need to see.",
        f"Call a tool as `{words.calling}`, and several at once with `{words.together}`. {results}. "
        f"A failed call {words.failure}.",
        f'`{words.search}("what you need")` and `{words.describe}("name")` give tools\' full signatures; '
        "`ALL_TOOLS` lists them all.",
        f"Top-level `await` and `return` work. You see what the script returns, what it passes to "
        f"`{words.output}` or `text`, and pictures passed to `image`. Long output is cut.",
        f"{words.library}{f' and these packages: {packages}' if packages else ''}.",
        f"{setting.isolation}{timeout}".strip(),
        state,
        f'A first line `{words.comment} @options: {{"timeout_ms": 5000, "max_output_tokens": 2000}}` lowers '
        "the limits.",
    ]
    return "\n- ".join(filter(None, lines))


def _with_declarations(text: str, tools: list[Tool], catalogue: Catalogue, language: str) -> str | None:
    for tool in tools:
        text += f"\n\n{declare(tool, catalogue.spelling(tool), language)}"
        if count_tokens(text) > BUDGET:
            return None
    return text


def _with_index(text: str, spellings: Iterable[str]) -> str:
    """Names by group. Where not all fit, each group gets an even share."""
    groups: dict[str, list[str]] = defaultdict(list)
    for spelling in map(one_line, spellings):
        group, _, name = ("tools", "", spelling[5:]) if spelling.endswith("]") else spelling.rpartition(".")
        groups[group].append(name)

    room = int(BUDGET * _BYTES_PER_TOKEN) - len(text.encode()) - len("\n... and 1,000,000 more groups")
    shown: dict[str, list[str]] = {}
    for group in groups:
        cost = len(f"\n{group}: , ... 1,000,000 more".encode())
        if cost <= room:
            room -= cost
            shown[group] = []
    for names in zip_longest(*(groups[group] for group in shown)):
        for group, name in zip(shown, names, strict=True):
            if name and (cost := len(f"{name}, ".encode())) <= room:
                room -= cost
                shown[group].append(name)

    for group, listed in shown.items():
        left_out = len(groups[group]) - len(listed)
        text += f"\n{group}: {', '.join([*listed, f'... {left_out:,} more'] if left_out else listed)}"
    return text + (f"\n... and {len(groups) - len(shown):,} more groups" if len(shown) < len(groups) else "")
