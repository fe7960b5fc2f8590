"""`codemode run`: one script, with its output shown as it comes."""

import argparse
import json
import sys
from contextlib import AbstractContextManager, closing, nullcontext, redirect_stdout
from typing import Any, BinaryIO

from codemode.cli import SCRIPT_FAILED, TIMED_OUT, options
from codemode.runtime.limits import MAX_SCRIPT_BYTES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", metavar="SCRIPT", help="a file, or - for standard input")
    parser.add_argument("--input", action="append", default=[], metavar="NAME=JSON", help="a global variable")
    add = parser.add_argument
    add("--file", action="append", default=[], metavar="[NAME=]PATH", help="a file or folder for the script")
    add("--out", metavar="FOLDER", help="save the files that the script writes here")
    add("--overwrite", action="store_true", help="let them replace files that are in that folder")
    add("--plain", action="store_true", help="run it as python or node would, and exit with its status")
    add("--stdin", metavar="FILE", help="its standard input, or - for ours, which a plain program has anyway")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON")
    options.add_options(parser)


def main(args: argparse.Namespace) -> int:
    script, inputs = _read(args.script), dict(map(_parse_input, args.input))
    settings = options.settings(args)
    if args.script.lower().endswith((".js", ".cjs", ".mjs", ".ts", ".cts", ".mts")):
        settings.setdefault("language", "javascript")
    with options.importing(settings):
        from codemode.cli import files
        from codemode.cli.display import Display

    given = files.gather(args.file)
    if args.out is not None:
        files.prepare_folder(args.out, settings["policy"])

    display = Display(sys.stdout, sys.stderr)
    # What a tool prints must not mix with what the script does.
    with redirect_stdout(sys.stderr), _open_stdin(args) as stdin, closing(options.build(settings)) as mode:
        echo = None if args.json else display.echo
        result = mode.run_sync(
            script, inputs=inputs, on_event=echo, files=given, stdin=stdin, plain=args.plain
        )
    if args.json:
        print(json.dumps(result.to_dict()))
    else:
        display.echo_rest(result)
        if result.exit_code is None or result.status == "crashed":  # A plain program speaks for itself.
            display.conclude(result)
    files.deliver(result, args.out, overwrites=args.overwrite, is_quiet=args.json)
    if result.exit_code is not None:
        return result.exit_code
    return 0 if result.ok else TIMED_OUT if result.status == "timeout" else SCRIPT_FAILED


def _open_stdin(args: argparse.Namespace) -> AbstractContextManager[BinaryIO | None]:
    if args.stdin not in (None, "-"):
        return open(args.stdin, "rb")
    if args.stdin == args.script:
        raise ValueError("standard input cannot be both the script and its input; put one in a file")
    is_ours = (args.stdin or args.plain) and args.script != "-" and sys.stdin
    return nullcontext(sys.stdin.buffer if is_ours else None)


def _read(path: str) -> str:
    with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        data = file.read(MAX_SCRIPT_BYTES + 1)
    if len(data) > MAX_SCRIPT_BYTES:
        raise ValueError(f"{path}: a script is at most 1 MiB; pass its data with --file")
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
