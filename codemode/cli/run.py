"""`codemode run`: one script, with its output shown as it comes."""

import argparse
import json
import sys
from contextlib import closing, nullcontext, redirect_stdout
from typing import Any

from codemode.cli import SCRIPT_FAILED, TIMED_OUT, options
from codemode.runtime.limits import MAX_SCRIPT_BYTES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", metavar="SCRIPT", help="a file, or - for standard input")
    parser.add_argument("--input", action="append", default=[], metavar="NAME=JSON", help="a global variable")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON")
    options.add_options(parser)


def main(args: argparse.Namespace) -> int:
    script, inputs = _read(args.script), dict(map(_parse_input, args.input))
    settings = options.settings(args)
    if args.script.lower().endswith((".js", ".mjs", ".ts", ".mts")):
        settings.setdefault("language", "javascript")
    with options.importing(settings):
        from codemode.cli.display import Display

    display = Display(sys.stdout, sys.stderr)
    # What a tool prints must not mix with what the script does.
    with redirect_stdout(sys.stderr), closing(options.build(settings)) as mode:
        result = mode.run_sync(script, inputs=inputs, on_event=None if args.json else display.echo)
    if args.json:
        print(json.dumps(result.to_dict()))
    else:
        display.conclude(result)
    return 0 if result.ok else TIMED_OUT if result.status == "timeout" else SCRIPT_FAILED


def _read(path: str) -> str:
    with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        data = file.read(MAX_SCRIPT_BYTES + 1)
    if len(data) > MAX_SCRIPT_BYTES:
        raise ValueError(f"{path}: a script is at most 1 MiB; let a tool hand over its data")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path}: this is not UTF-8 text; save it as UTF-8") from None


def _parse_input(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise ValueError(
            f"--input {text}: write NAME=JSON, with a string in quotes: region='\"EU\"'"
        ) from None
