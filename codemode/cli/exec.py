"""`codemode exec`: runs one command in a sandbox, and passes on its streams and its status."""

import argparse
import errno
import gc
import os
import select
import signal
import sys
from contextlib import suppress
from dataclasses import replace

import sandbox
from codemode.cli import TIMED_OUT
from codemode.cli.terminal import printable

_OUTPUT_LOST, _CANNOT_EXECUTE, _NOT_FOUND = 74, 126, 127
_LIMIT_FLAGS = {
    "timeout": (float, "SECONDS", "wall time"),
    "cpu_time": (float, "SECONDS", "CPU time of all processes"),
    "memory": (sandbox.parse_size, "SIZE", "memory of all processes (default: 4G)"),
    "processes": (int, "N", "processes and threads (default: 512)"),
    "output": (sandbox.parse_size, "SIZE", "stdout and stderr together"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    profiles = ", ".join(sandbox.PROFILES)
    parser.add_argument(
        "--policy", default="read-only", help=f"{profiles}, or a TOML file (default: read-only)"
    )
    parser.add_argument("--backend", default="auto", help="see `codemode doctor` (default: auto)")
    parser.add_argument("--cwd", metavar="FOLDER", help="the working directory (default: this one)")
    parser.add_argument("--log", metavar="FILE", help="append the command line and its output to this file")
    grants = parser.add_argument_group("grants")
    grants.add_argument("--read", action="append", default=[], metavar="PATH", help="allow reading it")
    grants.add_argument("--write", action="append", default=[], metavar="PATH", help="allow changing it")
    grants.add_argument(
        "--hide",
        action="append",
        default=[],
        metavar="PATTERN",
        help="keep it unreadable inside what is granted",
    )
    grants.add_argument(
        "--protect",
        action="append",
        default=[],
        metavar="PATTERN",
        help="keep it read-only inside what is writable",
    )
    network = grants.add_mutually_exclusive_group()
    network.add_argument("--network", action="store_true", help="allow the whole network")
    network.add_argument(
        "--allow",
        action="append",
        metavar="HOST",
        help="allow one host, such as example.com or *.example.org:443",
    )
    grants.add_argument(
        "--env", action="append", default=[], metavar="NAME[=VALUE]", help="set a variable, or pass yours on"
    )
    limits = parser.add_argument_group("limits", "a SIZE is bytes, or such as 512M or 2G")
    for name, (kind, metavar, meaning) in _LIMIT_FLAGS.items():
        limits.add_argument(_flag(name), type=kind, metavar=metavar, help=meaning)
    limits.add_argument("--scratch", type=sandbox.parse_size, metavar="SIZE", help="private temporary space")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def main(args: argparse.Namespace) -> int:
    command = args.arguments[1:] if args.arguments[:1] == ["--"] else args.arguments
    if not command:
        raise ValueError("name a command, as in: codemode exec -- ls -l")
    policy = sandbox.Policy.load(args.policy).grant(
        read=args.read,
        write=args.write,
        network="allow" if args.network else args.allow,
        hide=args.hide,
        protect=args.protect,
    )
    if args.scratch is not None:
        policy = replace(policy, scratch=args.scratch)
    given = {name: getattr(args, name) for name in _LIMIT_FLAGS if getattr(args, name) is not None}
    has_terminal = os.isatty(0) and os.isatty(1)
    output = _Output(has_terminal)
    try:
        done = sandbox.run_sync(
            command,
            policy=policy,
            backend=args.backend,
            cwd=args.cwd,
            env=dict(map(_variable, args.env)),
            stdin=0 if sys.__stdin__ else None,
            stderr=sandbox.STDOUT if _is_one_file(1, 2) else sandbox.PIPE,
            terminal=has_terminal,
            limits=replace(sandbox.Limits(output=None), **given),
            keep=8192,  # enough to spot a denial
            on_output=output.relay,
            log=args.log,
        )
    except sandbox.StartError as error:
        _say(error.strerror or str(error))
        return _NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_EXECUTE
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            raise
        _say(f"the command was stopped, because its output could not be written: {error.strerror}")
        return _OUTPUT_LOST
    finally:
        output.end()
    gc.freeze()  # or the interpreter would spend milliseconds collecting on its way out
    for field in ("hide", "protect") if done.unmatched else ():
        for entry in getattr(args, field):
            choices = getattr(sandbox.Policy().grant(**{field: entry}), field)
            if all((field, choice) in done.unmatched for choice in choices):
                where = "granted" if field == "hide" else "writable"
                _say(f"--{field} {entry!r} matched nothing that is {where}, so it had no effect")
    for line in done.hint.split("\n") if done.hint else ():
        _say(line)
    if done.limit:
        _say(f"stopped at the {done.limit} limit; {_flag(done.limit)} sets it")
        return TIMED_OUT if done.status == "timeout" else done.exit_code or 128 + signal.SIGKILL
    return done.exit_code


def _flag(limit: str) -> str:
    return "--" + limit.replace("_", "-")


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise ValueError(f"--env {name!r}: no such variable is set; write NAME=VALUE")
    return name, value if equals else os.environ[name]


def _is_one_file(first: int, second: int) -> bool:
    try:
        return os.path.sameopenfile(first, second)
    except OSError:
        return False


class _Output:
    """Passes the command's streams on. A terminal gets only text and colours, unless it `may_draw`."""

    def __init__(self, may_draw: bool) -> None:
        self._filters = {}
        for fd in filter(os.isatty, (1, 2)):
            from codemode.cli.colours import OnlyColours

            self._filters[fd] = OnlyColours(may_draw)

    def relay(self, stream: str, data: bytes) -> None:
        fd = 1 if stream == "stdout" else 2
        _write(fd, self._filters[fd].filter(data) if fd in self._filters else data)

    def end(self) -> None:
        for fd, colours in self._filters.items():
            with suppress(OSError):
                _write(fd, colours.end())


def _write(fd: int, data: bytes) -> None:
    pending = memoryview(data)
    while pending:
        try:
            pending = pending[os.write(fd, pending) :]
        except BlockingIOError:  # Node leaves its children's pipes non-blocking
            select.select([], [fd], [])


def _say(message: str) -> None:
    with suppress(OSError):  # The disk may be full, and the status must still be given.
        _write(2, f"codemode: {printable(message)}\n".encode(errors="backslashreplace"))
