"""The kinds of worker, and which of them a source needs."""

import re
import sys
from typing import Literal, NamedTuple

COMMON = (
    "__future__", "bisect", "collections", "copy", "functools", "heapq", "itertools", "math", "operator",
    "random", "string", "typing",
)  # fmt: skip
"""The modules that every Python worker has ready."""
# With only these modules, and none of these words, a source has no way to a file or a process.
_COMPUTING = frozenset({*COMMON, "array", "cmath", "enum", "hashlib", "json", "re", "sys", "time"})
_WORDS_THAT_REACH_OUT = re.compile(r"open(?<!\wopen)\b(?!\([01]\b)|__import__|exec\b|\.modules\b")
_IMPORT = re.compile(r"from\s++(\w++)[\w.]*+\s++import\b|import\b((?:[\w., \t]|\\\r?\n)++)")
_NAME = re.compile(r"(?:^|,)[\s\\]*+(\w+)")
_OWNER = re.compile(r"\.(\w++)(?<=[a-z])")  # of an attribute, in reversed text, where the dot comes first
_OFTEN_UNIMPORTED = ("np", "numpy", "pd", "pandas", "pytest")

Tier = Literal["computing", "library", "packages"]


class Kind(NamedTuple):
    """Workers of one kind share a fork server."""

    tier: Tier
    is_trusted: bool = False
    language: str = "python"
    compiles: bool = False


def tier_for(source: str, is_tests: bool = False) -> Tier:
    """The quickest kind of worker that has all that `source` can be seen to use.

    A source that hides what it uses can only be refused it, so nothing is gained by misleading this.
    """
    names = {name for match in _IMPORT.finditer(source) for name in _NAME.findall(match[1] or match[2])}
    if is_tests:  # They may use a module without importing it.
        owners = set(_OWNER.findall(source[::-1]))
        names |= {
            name
            for owner in owners
            if (name := owner[::-1]) in sys.stdlib_module_names or name in _OFTEN_UNIMPORTED
        }
    names -= {"solution", "_judge"}
    if names - sys.stdlib_module_names:
        return "packages"
    return "computing" if names <= _COMPUTING and not _WORDS_THAT_REACH_OUT.search(source) else "library"
