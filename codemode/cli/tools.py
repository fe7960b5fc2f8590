"""`codemode tools`: what the model sees, and its size."""

import argparse
import json
import sys
from contextlib import closing
from typing import Any

from codemode.cli import options
from codemode.cli.terminal import printable
from codemode.tools.declarations import declare
from codemode.tools.description import BUDGET, Mode, count_tokens


def add_mode(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mode",
        choices=("only", "on"),
        help="whether the model has only codemode (the default), or the other tools directly as well",
    )


def add_budget(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--budget",
        type=int,
        default=BUDGET,
        metavar="TOKENS",
        help="the description's greatest size (default: %(default)s)",
    )


def mode_of(args: argparse.Namespace, settings: dict[str, Any]) -> Mode:
    """The mode that the flags in `args` name, or else the one in the configuration's `settings`."""
    return args.mode or settings.get("mode", "only")  # type: ignore[no-any-return]


def configure(parser: argparse.ArgumentParser) -> None:
    add_mode(parser)
    add_budget(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print the tool's whole definition as JSON")
    add("--search", metavar="QUERY", help="print the declarations that a script's search would find")
    add("--all", action="store_true", help="print every tool's declaration, whatever the budget")
    options.add_options(parser)


def main(args: argparse.Namespace) -> int:
    settings = options.settings(args)
    # Not opened: a description needs no sandbox.
    with closing(options.build(settings)) as cm:
        tool, catalogue = cm.session().tool(mode=mode_of(args, settings), budget=args.budget), cm.catalogue
        if args.all or args.search is not None:
            found = catalogue if args.all else catalogue.index.search(args.search)
            print(printable("\n\n".join(declare(one, catalogue.spelling(one), cm.language) for one in found)))
            return 0
        description = tool.description
        print(json.dumps(tool.anthropic(), indent=2) if args.json else printable(description), flush=True)
    size = (
        f"{len(description.encode()):,} bytes, about {count_tokens(description):,} of {args.budget:,} tokens"
    )
    print(f"\n{len(catalogue):,} tools; the description is {size}", file=sys.stderr)
    return 0
