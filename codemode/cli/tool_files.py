"""Loads the files given to `--tools`. They are the caller's own, and run outside the sandbox."""

import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from codemode.tools.tool import Tool, as_tool


class ToolFiles:
    """Only paths until it is iterated, so that it can go to another process and be loaded there."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = [os.path.realpath(path, strict=True) for path in paths]

    def __iter__(self) -> Iterator[Tool]:
        return (tool for path in self._paths for tool in _load(path))

    def sources(self) -> list[str]:
        """Their text, by which a batch knows that its tools have changed."""
        return [Path(path).read_text("utf-8-sig", errors="replace") for path in self._paths]


def _load(path: str) -> list[Tool]:
    """Our loop is trio, so the file's async tools get one of their own."""
    folder, name = os.path.split(path)
    loader = SourceFileLoader(f"codemode_tools_{os.path.splitext(name)[0]}", path)
    spec = spec_from_loader(loader.name, loader)
    assert spec
    module = sys.modules[loader.name] = module_from_spec(spec)
    sys.path.insert(0, folder)  # as for a program, so that it can import its neighbours
    try:
        with redirect_stdout(sys.stderr):
            loader.exec_module(module)
        tools = getattr(module, "TOOLS", None)
        loaded = [as_tool(tool).detached() for tool in (_public(module) if tools is None else tools)]
    except Exception as error:
        raise ValueError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    if not loaded:
        raise ValueError(f"{path} has no tools: define public functions in it, or a list named TOOLS")
    return loaded


def _public(module: ModuleType) -> Iterable[Any]:
    named = [value for name, value in vars(module).items() if not name.startswith("_")]
    tools = [value for value in named if isinstance(value, Tool)]
    wrapped = [tool.function for tool in tools]
    own = (f for f in named if inspect.isfunction(inspect.unwrap(f)) and f.__module__ == module.__name__)
    return dict.fromkeys([*tools, *(function for function in own if function not in wrapped)])
