"""The flags of every command that runs scripts, and the `CodeMode` that they describe."""

import argparse
import inspect
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any

import sandbox
from codemode import CodeMode, Limits, Tool
from codemode.facade import LANGUAGES
from codemode.tools.tool import as_tool


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tools and sandbox").add_argument
    add(
        "--tools",
        action="append",
        default=[],
        metavar="FILE.py",
        help="its TOOLS, or else its public functions",
    )
    add("--config", metavar="FILE", help="a TOML file of settings, or an MCP client's JSON")
    add("--policy", help="a profile's name or TOML file (default: strict)")
    add("--read", action="append", default=[], metavar="PATH", help="let scripts read this too")
    add("--write", action="append", default=[], metavar="PATH", help="let scripts write here too")
    add(
        "--package", "--packages", action="append", default=[], metavar="NAME", help="let scripts import this"
    )
    add("--backend", help="bwrap, unshare, landlock or sandbox-exec (default: the first that works)")
    add("--language", choices=LANGUAGES)
    add("--interpreter", metavar="PATH")
    add("--workers", type=int, metavar="N", help="runs at once")
    add("--timeout", type=float, metavar="SECONDS")
    add("--audit-log", metavar="FILE", help="record every run and call here, as JSON lines")


def settings(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `CodeMode`, and perhaps `mode` for its tool. Flags outrank the file."""
    found: dict[str, Any] = {}
    if args.config:
        from codemode.cli import config

        found = config.load(args.config)
    for name in ("policy", "backend", "language", "interpreter", "workers", "audit_log"):
        if (value := getattr(args, name)) is not None:
            found[name] = value
    if args.read or args.write:
        found["policy"] = sandbox.Policy.load(found.get("policy", "strict")).grant(
            read=args.read, write=args.write
        )
    if args.timeout is not None:
        found["limits"] = replace(found.get("limits", Limits()), timeout=args.timeout)
    found["packages"] = [*found.get("packages", ()), *(n for names in args.package for n in names.split(","))]
    found["tools"] = [tool for path in args.tools for tool in load_tools(path)]
    return found


def build(found: dict[str, Any]) -> CodeMode:
    return CodeMode(**{name: value for name, value in found.items() if name != "mode"})


def load_tools(path: str) -> list[Tool]:
    """Runs the file, which is the caller's own. Our loop is trio, so its async tools get one of theirs."""
    file = Path(path).resolve(strict=True)
    loader = SourceFileLoader(f"codemode_tools_{file.stem}", str(file))
    spec = spec_from_loader(loader.name, loader)
    assert spec
    module = sys.modules[loader.name] = module_from_spec(spec)
    sys.path.insert(0, str(file.parent))  # as for a program, so that it can import its neighbours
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


def _public(module: Any) -> Iterable[Any]:
    named = [value for name, value in vars(module).items() if not name.startswith("_")]
    tools = [value for value in named if isinstance(value, Tool)]
    wrapped = [tool.function for tool in tools]
    own = (f for f in named if inspect.isfunction(inspect.unwrap(f)) and f.__module__ == module.__name__)
    return dict.fromkeys([*tools, *(function for function in own if function not in wrapped)])
