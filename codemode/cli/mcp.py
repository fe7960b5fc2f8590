"""`codemode mcp`: the model's tool, served to one MCP client over stdio."""

import argparse
import signal
from functools import partial

import trio

from codemode import Limits
from codemode.cli import options
from codemode.cli.tools import add_budget, add_mode, mode_of
from codemode.tools.extras import require

_TIMEOUT = 285  # Codex gives up on a call after 300 s, and would miss our report of what was done by then.


def configure(parser: argparse.ArgumentParser) -> None:
    add_mode(parser)
    add_budget(parser)
    options.add_options(parser)


def main(args: argparse.Namespace) -> int:
    require("mcp", extra="mcp")
    from codemode.service.mcp import serve_stdio
    from codemode.service.pausing import key_from_environment

    key = key_from_environment() or _stored_key
    settings = options.settings(args)
    settings["limits"] = Limits(**{"timeout": _TIMEOUT, **settings.get("limits", Limits()).named})
    # The SDK's read of standard input cannot be cancelled. Workers and servers end when we do.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with options.build(settings) as cm:
        trio.run(partial(serve_stdio, cm, mode=mode_of(args, settings), budget=args.budget, ledger_key=key))
    return 0


def _stored_key() -> str:
    from codemode.service.pausing import stored_key
    from codemode.tools.mcp.oauth import token_folder

    return stored_key(token_folder())
