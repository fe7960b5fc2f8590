"""Takes a script as a model or an editor wrote it. Only text is handled here: the host never parses one."""

import re
from typing import Annotated

import msgspec

from codemode.runtime.limits import MAX_SCRIPT_BYTES, Limits
from codemode.tools.catalogue import Catalogue

_FENCE = re.compile(r"\s*(`{3,}|~{3,})[\w+#.-]*[ \t]*\n")
_OPTIONS = re.compile(r"\s*(?:#|//)[ \t]*@options:(.*)")
_MENTION = re.compile(r"tools\.(\w++)(\.\w++)?")
_MAX_OPTIONS = 200


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    timeout_ms: Annotated[float, msgspec.Meta(ge=1, lt=2**53)] | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1, lt=2**53)] | None = None


def is_too_long(script: str) -> bool:
    if len(script) > MAX_SCRIPT_BYTES or script.isascii():
        return len(script) > MAX_SCRIPT_BYTES
    return len(script.encode(errors="replace")) > MAX_SCRIPT_BYTES


def clean(script: str) -> str:
    """Without a BOM, carriage returns or a fence around it. Both languages read any line end as a newline."""
    script = script.removeprefix("\ufeff")
    if "\r" in script:
        script = script.replace("\r\n", "\n").replace("\r", "\n")
    if script[:1].isalnum():
        return script
    if fence := _FENCE.match(script):
        inside = script[fence.end() :].rstrip()
        script = inside.removesuffix(fence[1]).rstrip(" \t") if inside.endswith(fence[1]) else script
    return script


def mentioned_tools(script: str, catalogue: Catalogue) -> list[str]:
    """The paths after `tools.` anywhere in the text, comments and strings included, that lead somewhere."""
    if "tools." not in script:
        return []
    paths = {path for first, second in _MENTION.findall(script) for path in (first, first + second)}
    return list(filter(catalogue.knows, paths))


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
