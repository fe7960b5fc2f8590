"""The flags of every command that runs scripts, and the `CodeMode` that they describe."""

import argparse
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import codemode
import sandbox
from codemode.runtime.languages import LANGUAGES
from sandbox.limits import parse_size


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
    add("--allow", action="append", metavar="HOST", help="let scripts reach this host too")
    add(
        "--package", "--packages", action="append", default=[], metavar="NAME", help="let scripts import this"
    )
    add("--backend", help="bwrap, unshare, landlock or sandbox-exec (default: the first that works)")
    add("--language", choices=LANGUAGES)
    add("--interpreter", metavar="PATH")
    add("--workers", type=int, metavar="N", help="runs at once")
    add("--timeout", type=float, metavar="SECONDS")
    add("--cpu-time", type=float, metavar="SECONDS", help="for each run (default: 30)")
    add("--memory", metavar="SIZE", help="for each run, such as 256M (default: 1G)")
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
    found["policy"] = sandbox.Policy.load(found.get("policy", "strict")).grant(
        read=args.read, write=args.write, network=args.allow
    )
    memory = None if args.memory is None else parse_size(args.memory)
    flags = {"timeout": args.timeout, "cpu_time": args.cpu_time, "memory": memory}
    if named := {name: value for name, value in flags.items() if value is not None}:
        found["limits"] = codemode.Limits(**found.get("limits", codemode.Limits()).named | named)
    found["packages"] = [*found.get("packages", ()), *(n for names in args.package for n in names.split(","))]
    if args.tools:
        from codemode.cli.tool_files import ToolFiles

        found["tools"] = ToolFiles(args.tools)
    return found


@contextmanager
def importing(found: dict[str, Any]) -> Iterator[None]:
    """For a command to import the runtime in, while another core makes the sandbox's trial run."""
    gc.disable()  # modules last until the exit, so no collection need go through them
    try:
        with sandbox.selecting(found.get("backend", "auto"), found["policy"]):
            import_module("codemode.facade")
            yield
    finally:
        gc.freeze()
        gc.enable()


def build(found: dict[str, Any]) -> "codemode.CodeMode":
    cm = codemode.CodeMode(**{name: value for name, value in found.items() if name != "mode"})
    if not found.get("mcp_servers"):  # a slip is the operator's to hear of, not some later client's
        cm.gate.check_patterns(cm.catalogue.everything)
    return cm
