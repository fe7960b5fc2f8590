"""The folder in scratch space where a script starts. Temporary files and caches stay outside it."""

from __future__ import annotations

import os
import sys
from _frozen_importlib_external import FileFinder, _get_supported_file_loaders  # type: ignore[attr-defined]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

WORK = "codemode-run"


class _FreshFinder(FileFinder):
    """Lists the folder each time. A script can write a module within one tick of the folder's clock."""

    def find_spec(self, name: str, target: Any = None) -> Any:
        self.invalidate_caches()
        return super().find_spec(name, target)


class WorkingFolder:
    """Make it after the fork, since each fork has scratch space of its own."""

    def __init__(self, missing_names: list[str]) -> None:
        self.path = f"{os.environ['TMPDIR']}/{WORK}"
        self._is_entered = False
        if missing_names:  # Debian, for one, has no `python`.
            os.mkdir(programs := f"{os.environ['TMPDIR']}/.bin")
            for name in missing_names:
                os.symlink(sys.executable, f"{programs}/{name}")
            os.environ["PATH"] = f"{programs}:{os.environ['PATH']}"

    def enter(self) -> None:
        """Only the first call moves, so a session stays wherever its scripts go."""
        if self._is_entered:
            return
        self._is_entered = True
        try:
            os.mkdir(self.path)
        except FileExistsError:  # The host has put files there.
            pass
        os.chdir(self.path)
        self.allow_imports()

    def allow_imports(self) -> None:
        if self.path not in sys.path:
            sys.path.insert(0, self.path)
            sys.path_importer_cache[self.path] = _FreshFinder(self.path, *_get_supported_file_loaders())
