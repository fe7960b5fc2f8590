"""The text that tells a model how to use the tool. A pure function, so that prompt caches hold."""

import math
from dataclasses import dataclass
from typing import Literal

from codemode.tools import listing
from codemode.tools.catalogue import Catalogue
from codemode.tools.declarations import one_line
from codemode.tools.listing import size

BUDGET = 3000
"""Tokens, for the whole description."""
LEAST_BUDGET = 200

# Prose takes over four bytes a token and code somewhat fewer, so this errs towards too many tokens.
_BYTES_PER_TOKEN = 3.5
_MAX_REASON = 240
# What models take for granted in JavaScript, by the version of Node that first has it.
_NEW_IN_NODE = {
    21: "Object.groupBy, Map.groupBy",
    22: "Array.fromAsync, Promise.withResolvers, Set methods such as union, iterator helpers",
}

Mode = Literal["on", "only"]


@dataclass(frozen=True)
class Setting:
    """What a script may count on, apart from its tools."""

    language: str = "python"
    version: tuple[int, ...] = ()
    """The interpreter's, as far as it is to be told."""
    packages: tuple[str, ...] = ()
    isolation: str = ""
    """What the sandbox allows, as whole sentences."""
    has_files: bool = False
    """Whether it starts in a folder of scratch space."""
    has_network: bool = False
    time_zone: str = ""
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
    together="`asyncio.gather`, after `import asyncio`",
    output="print",
    search="search_tools",
    describe="describe_tool",
    failure="raises ToolError",
    parse="json.loads",
    untyped="Any",
    library="This is real CPython{}. Nothing is imported for you; you may import the standard library",
    comment="#",
)
_JAVASCRIPT = _Wording(
    name="JavaScript",
    calling="await tools.name({key: value})",
    together="`Promise.all`",
    output="console.log",
    search="searchTools",
    describe="describeTool",
    failure="throws",
    parse="JSON.parse",
    untyped="any",
    library="This is Node{}, with timers, URL and the like, but no `require` or `import`",
    comment="//",
)
_NODE_WITH_FILES = "This is Node{}. `require` and `import` give only its own modules"


def count_tokens(text: str) -> int:
    """An estimate, since each model has a tokenizer of its own."""
    return math.ceil(size(text) / _BYTES_PER_TOKEN)


def check_budget(budget: object) -> int:
    """Returns `budget`, a description's size in tokens, or raises ValueError if it is no such size."""
    if type(budget) is not int or budget < LEAST_BUDGET:
        raise ValueError(f"budget must be a whole number of tokens from {LEAST_BUDGET} up, not {budget!r}")
    return budget


def describe(catalogue: Catalogue, setting: Setting, budget: int = BUDGET) -> str:
    """At most `budget` tokens. The guide leaves a quarter of them to the tools."""
    room = int(budget * _BYTES_PER_TOKEN)
    absences = _absences(catalogue, room // 5)
    guide, _ = _fit(_guide(catalogue, setting), room * 3 // 4 - size(absences))
    text = guide + absences
    return text + _tools(catalogue, setting, room - size(text))


def describe_in_two(catalogue: Catalogue, setting: Setting, budget: int, most: int) -> tuple[str, str]:
    """For a client that cuts a description at `most` bytes: what a model most needs, and then the rest.

    The rest is to be the description of the `script` parameter. It is empty if the whole would not be cut.
    """
    if size(whole := describe(catalogue, setting, budget)) <= most:
        return whole, ""
    absences = _absences(catalogue, most // 5)
    heading = f"{absences}\n\nThe tools are below. The description of `script` says more."
    names = listing.names(catalogue, most // 2 - size(absences))
    guide, later = _fit(_guide(catalogue, setting), most - size(heading + names))
    first, rest = guide + heading + names, "\n- ".join(["The script's source code.", *later])
    if setting.mode == "on":
        return first, rest
    room = int(budget * _BYTES_PER_TOKEN) - size(first + rest)
    return first, rest + (_tools(catalogue, setting, room) if room > most // 4 else "")


def _tools(catalogue: Catalogue, setting: Setting, room: int) -> str:
    words, language = _words(setting), setting.language
    if not len(catalogue):
        return "\n\nThere are no tools to call at present."
    if setting.mode == "on":
        heading = (
            "\n\nA script can call the tools that you also have directly. "
            f"`{words.describe}` gives return types."
        )
        return heading + listing.names(catalogue, room - size(heading))
    for heading, step in (
        ("\n\nTools:", listing.declarations),
        ("\n\nEvery tool's signature follows, so call them with no look-up first.", listing.signatures),
    ):
        if listed := step(catalogue, language, room - size(heading)):
            return heading + listed
    heading = (
        f"\n\nThere are {len(catalogue):,} tools. Do not guess parameters that are not shown: first return "
        f"`{words.search}(...)` or `{words.describe}(...)`."
    )
    return heading + listing.names(catalogue, room - size(heading), language)


def _absences(catalogue: Catalogue, room: int) -> str:
    """Each missing server or tool with its cause, or as many of their names as fit."""
    if not catalogue.absent:
        return ""
    absent = sorted(catalogue.absent.items())
    text = "\n- ".join(["\n\nNot available now:", *(one_line(why)[:_MAX_REASON] for _, why in absent)])
    if size(text) <= room:
        return text
    text = f"\n\nNot available now (a call says why): {one_line(', '.join(name for name, _ in absent))}"
    return text if size(text) <= room else f"{text.encode()[: room - 3].decode(errors='ignore')}..."


def _fit(lines: list[str], room: int) -> tuple[str, list[str]]:
    """The first lines that fit, as one text, and those that are left."""
    count = len(lines)
    while size(text := "\n- ".join(lines[:count])) > room and count > 1:
        count -= 1
    return text, lines[count:]


def _words(setting: Setting) -> _Wording:
    return _PYTHON if setting.language == "python" else _JAVASCRIPT


def _calling(catalogue: Catalogue, setting: Setting) -> str:
    """A model copies this form to the letter, so it must be one that works."""
    form = f"`{_words(setting).calling}`"
    depths = {catalogue.spelling(tool).count(".") for tool in catalogue}
    grouped = form.replace("tools.name", "tools.server.name")
    if max(depths, default=1) < 2:
        return form
    return grouped if min(depths) > 1 else f"{form} or, under a server's heading, {grouped}"


def _guide(catalogue: Catalogue, setting: Setting) -> list[str]:
    """The lines that matter most come first, since a small budget drops the last."""
    words = _words(setting)
    results = "Results are already parsed."
    if setting.has_mcp_tools:
        results = (
            f"A result has the type shown. A server's tool typed `{words.untyped}` gives its text as a "
            f"string (`{words.parse}` it if JSON), or a list if it sends several blocks. Text beside a "
            "structured result is under `_text`."
        )
    timeout = f" A run may take {setting.timeout:g} s." if setting.timeout else ""
    if setting.persistent:
        state = [
            "Variables last from one script to the next. `store(key, value)` and `load(key)` keep JSON data "
            "even if the sandbox restarts, provided that the script succeeds.",
            "If a script fails after calling tools, fix it and pass the `resume` id from its result: calls "
            "already made are answered from the record, not made again.",
        ]
    else:
        state = [
            "Each script starts afresh: variables, `store(key, value)` and `load(key)` last for one run only."
        ]
    lines = [
        f"Run a {words.name} script that calls tools. Chain, loop and filter in one script, and return only "
        "what you need to see.",
        f"Call a tool as {_calling(catalogue, setting)}, and several at once with {words.together}. "
        f"A failed call {words.failure}.",
        f"Top-level `await` and `return` work. You see what the script returns, what it passes to "
        f"`{words.output}` or `text`, and pictures passed to `image`. Long output is cut.",
        results,
        _files(setting),
        _interpreter(setting),
        f"{setting.isolation}{timeout}".strip(),
        f'`{words.search}("what you need")` and `{words.describe}("tool or server")` give whole '
        "declarations; `ALL_TOOLS` lists all tools.",
        *state,
        f"Local time is {one_line(setting.time_zone):.60}." if setting.time_zone else "",
        f'A first line `{words.comment} @options: {{"timeout_ms": 5000, "max_output_tokens": 2000}}` lowers '
        "the limits.",
    ]
    return list(filter(None, lines))


def _files(setting: Setting) -> str:
    if not setting.has_files:
        return ""
    lasting = "They last through the session" if setting.persistent else "The next script will not find them"
    return (
        "The user's files are in the working directory, and files that a script makes or changes there reach "
        f"the user. {lasting}. Keep temporary files in $TMPDIR."
    )


def _interpreter(setting: Setting) -> str:
    library = (
        _NODE_WITH_FILES if setting.has_files and setting.language != "python" else _words(setting).library
    )
    text = library.format(f" {'.'.join(map(str, setting.version))}".rstrip())
    if setting.language != "python" and not setting.has_network:
        text += ", and there is no `fetch`"
    if setting.packages:
        text += f" and these packages: {', '.join(sorted(setting.packages))}"
    if setting.language != "python" and setting.version:
        lacking = ", ".join(names for first, names in _NEW_IN_NODE.items() if setting.version[0] < first)
        text += f". This version lacks {lacking}" if lacking else ""
    return f"{text}."
