"""The `codemode` command. Each subcommand is a module with `configure(parser)` and `main(args)`."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from codemode.cli.terminal import printable
from codemode.tools.extras import MissingExtra

SCRIPT_FAILED, USAGE, TIMED_OUT, NO_SANDBOX, INTERRUPTED, PIPE_CLOSED = 1, 2, 124, 125, 130, 141
COMMANDS = {
    "run": "run a script with tools in the sandbox",
    "exec": "run any command in the sandbox",
    "tools": "print the tool that a model is given",
    "doctor": "show which sandboxes and interpreters work here",
    "verify": "prove the sandbox's guarantees on this machine",
    "mcp": "serve the tool to an MCP client over stdio",
    "login": "log in to an MCP server that uses OAuth",
    "serve": "serve runs over HTTP",
    "batch": "run a JSON-lines file of scripts",
    "judge": "grade solutions against tests that they cannot see",
}


def _imported(name: str) -> ModuleType:
    """Modules last until the exit, so no collection need go through them."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="codemode", description="Run scripts and commands in a kernel sandbox."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # Only the one in use is built and imported, for a quick start.
    chosen = argv[0] if argv and argv[0] in COMMANDS else None
    for name in [chosen] if chosen else COMMANDS:
        summary = COMMANDS[name]
        subparser = subparsers.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if chosen:
            command = _imported(f"codemode.cli.{name}")
            command.configure(subparser)
    args = parser.parse_args(argv)
    from sandbox import SandboxUnavailable

    try:
        status: int = command.main(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
        return PIPE_CLOSED
    except (SandboxUnavailable, MissingExtra, ValueError, OSError) as error:
        print(f"codemode: {printable(str(error))}", file=sys.stderr)
        return NO_SANDBOX if isinstance(error, SandboxUnavailable) else USAGE
    return status
