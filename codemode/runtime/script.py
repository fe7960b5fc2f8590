"""Takes a script as a model or an editor wrote it. Only text is handled here: the host never parses one."""

import re
from typing import Annotated

import msgspec

from codemode.runtime.limits import MAX_SCRIPT_BYTES, Limits
from codemode.tools.catalogue import Catalogue

_FENCE = re.compile(r"\s*(`{3,}|~{3,})[\w+#.-]*[ \t]*\n")
_OPTIONS = re.compile(r"\s*(?:#|//)[ \t]*@options:(.*)")
_FIRST_INDENT = re.compile(r"^([ \t]*+)[^\s#]", re.MULTILINE)
_MENTION = re.compile(r"tools\.(\w++)(\.\w++)?")
_USE = re.compile(
    r"""\btools\b(?! \w)(?:\.([\w.]++)\(((?:[^()"'#]++|"[^"\\\n]*+"|'[^'\\\n]*+'|\([^()"'#]*+\))*+)\))?"""
)
_KEYWORD = re.compile(r"\b(\w++)\s*+=(?!=)")
_MAX_OPTIONS = 200


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    timeout_ms: Annotated[float, msgspec.Meta(ge=1, lt=2**53)] | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1, lt=2**53)] | None = None


def is_too_long(script: str) -> bool:
    if len(script) > MAX_SCRIPT_BYTES or script.isascii():
        return len(script) > MAX_SCRIPT_BYTES
    return len(script.encode(errors="replace")) > MAX_SCRIPT_BYTES


def clean(script: str) -> str:
    """Without a BOM, carriage returns, a fence around it, or an indent that it has as a whole."""
    script = script.removeprefix("\ufeff")
    if "\r" in script:
        script = script.replace("\r\n", "\n").replace("\r", "\n")
    if script[:1].isalnum():
        return script
    if fence := _FENCE.match(script):
        inside = script[fence.end() :].rstrip()
        script = inside.removesuffix(fence[1]).rstrip(" \t") if inside.endswith(fence[1]) else script
    if (first := _FIRST_INDENT.search(script)) and first[1]:
        script = "\n".join(line.removeprefix(first[1]) for line in script.split("\n"))
    return script


def mentioned_tools(script: str, catalogue: Catalogue) -> list[str]:
    """The paths after `tools.` anywhere in the text, comments and strings included, that lead somewhere."""
    if "tools." not in script:
        return []
    paths = {path for first, second in _MENTION.findall(script) for path in (first, first + second)}
    return list(filter(catalogue.knows, paths))


def is_plainly_right(script: str, catalogue: Catalogue) -> bool:
    """Whether the text alone shows each use of `tools` to be a call to a real one, with its own keywords.

    If so, the worker can spare itself the exact check, which takes a syntax tree and a round trip.
    """
    for use in _USE.finditer(script) if "tools" in script else ():
        tool = use[1] and catalogue.get(use[1])
        if not tool or "tools" in use[2]:
            return False
        try:
            tool.parameters.check_names(_KEYWORD.findall(use[2]))
        except TypeError:
            return False
    return True


def apply_options(script: str, limits: Limits) -> Limits:
    """`limits`, lowered by the script's options line. Raises ValueError for a bad one."""
    if "@options" not in script or not (line := _OPTIONS.match(script)):
        return limits
    try:
        options = msgspec.json.decode(line[1][:_MAX_OPTIONS], type=_Options)
    except ValueError as error:
        example = '{"timeout_ms": 5000, "max_output_tokens": 2000}'
        raise ValueError(f"the @options line is not valid: {error}. Write it as {example}") from None
    timeout = options.timeout_ms and options.timeout_ms / 1000
    return limits.lowered(timeout=timeout, output_tokens=options.max_output_tokens)
