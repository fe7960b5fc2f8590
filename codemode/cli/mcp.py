"""`codemode mcp`: the model's tool, served to one MCP client over stdio."""

import argparse
import signal
from functools import partial

import trio

from codemode.cli import options
from codemode.cli.tools import add_mode, mode_of
from codemode.tools.extras import require


def configure(parser: argparse.ArgumentParser) -> None:
    add_mode(parser)
    options.add_options(parser)


def main(args: argparse.Namespace) -> int:
    require("mcp", extra="mcp")
    from codemode.service.mcp import serve_stdio

    settings = options.settings(args)
    # The SDK's read of standard input cannot be cancelled. Workers and servers end when we do.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with options.build(settings) as cm:
        trio.run(partial(serve_stdio, cm, mode=mode_of(args, settings)))
    return 0
