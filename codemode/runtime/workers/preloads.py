"""What each worker has imported ahead. A module saves a script 1 to 50 ms, but slows every fork or start."""

import re

Modules = frozenset[str]

BARE: Modules = frozenset()
LIGHT = BARE | {
    "__future__", "bisect", "collections", "copy", "enum", "functools", "heapq", "io", "itertools", "json",
    "math", "operator", "os", "random", "re", "string", "sys", "time", "typing",
}  # fmt: skip
FULL = LIGHT | {
    "asyncio", "base64", "concurrent.futures.thread", "csv", "dataclasses", "datetime", "decimal",
    "difflib", "fractions", "hashlib", "html.parser", "pathlib", "statistics", "textwrap", "traceback",
    "unicodedata", "urllib.parse", "uuid", "zoneinfo", "xml.etree.ElementTree", "_strptime",
}  # fmt: skip
"""And the caller's packages."""

_FILES = frozenset({"glob", "shutil", "tempfile"})
WITH_FILES = {LIGHT: LIGHT | _FILES, FULL: FULL | _FILES | {"subprocess", "unittest.mock", "zipfile"}}
"""What a tier's fork server imports where there is scratch space, for programs with files and their tests."""

PLAIN: Modules = frozenset({"<plain>"})
"""Node's workers for plain programs, which load none of what tool scripts need."""

TIERS = (BARE, LIGHT, FULL)
_IMPORT = re.compile(r"\bfrom ++(\w++)[\w.]*+ ++import\b|\bimport ++([\w., ]++)")
_NAME = re.compile(r"(?:^|,) *+(\w+)")


def tier_for(script: str, has_files: bool) -> Modules:
    """The smallest that has all that the script seems to import. A wrong guess costs only time."""
    if "import" not in script:
        return BARE
    names = (name for match in _IMPORT.finditer(script) for name in _NAME.findall(match[1] or match[2]))
    return LIGHT if (WITH_FILES[LIGHT] if has_files else LIGHT).issuperset(names) else FULL
