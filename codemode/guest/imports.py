"""Acts when a module is first imported, for modules that are too slow to import just in case."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class AfterImport:
    """An import finder that calls `action(module)` once, before the importer gets the module."""

    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self._name, self._action = name, action
        sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        # A new list, because another thread's import may be part of the way through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                del spec.loader.exec_module
                self.cancel()
                self._action(module)

            spec.loader.exec_module = execute_and_act
        return spec
