"""Tools over real data that every machine has: the source of Python's standard library."""

import sysconfig
from pathlib import Path

_FILES = {path.stem: path for path in Path(sysconfig.get_path("stdlib")).glob("*.py")}


def list_modules() -> list[str]:
    """The names of the standard library's single-file modules."""
    return sorted(name for name in _FILES if not name.startswith("_"))


def read_module(name: str) -> str:
    """A module's source code. Raises KeyError for an unknown name."""
    return _FILES[name].read_text(encoding="utf-8")
