"""`codemode exec`: runs one command in a sandbox, and passes on its streams and its status."""

import argparse
import errno
import gc
import os
import select
import signal
import sys
from dataclasses import replace

import sandbox
from codemode.cli import TIMED_OUT

_CANNOT_EXECUTE, _NOT_FOUND = 126, 127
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
    grants.add_argument("--network", action="store_true", help="allow the network")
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
        read=args.read, write=args.write, network=args.network or None
    )
    if args.scratch is not None:
        policy = replace(policy, scratch=args.scratch)
    given = {name: getattr(args, name) for name in _LIMIT_FLAGS if getattr(args, name) is not None}
    try:
        done = sandbox.run_sync(
            command,
            policy=policy,
            backend=args.backend,
            cwd=args.cwd,
            env=dict(map(_variable, args.env)),
            stdin=0 if sys.__stdin__ else None,
            limits=replace(sandbox.Limits(output=None), **given),
            keep=8192,  # enough to spot a denial
            on_output=_relay,
            log=args.log,
        )
    except sandbox.StartError as error:
        _say(error.strerror or str(error))
        return _NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_EXECUTE
    gc.freeze()  # or the interpreter would spend milliseconds collecting on its way out
    if done.limit:
        _say(f"stopped at the {done.limit} limit; {_flag(done.limit)} sets it")
        return TIMED_OUT if done.status == "timeout" else done.exit_code or 128 + signal.SIGKILL
    if done.hint:
        _say(f"{done.hint}. Grant more with --read, --write or --network.")
    return done.exit_code


def _flag(limit: str) -> str:
    return "--" + limit.replace("_", "-")


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise ValueError(f"--env {name!r}: no such variable is set; write NAME=VALUE")
    return name, value if equals else os.environ[name]


def _relay(stream: str, data: bytes) -> None:
    fd, pending = 1 if stream == "stdout" else 2, memoryview(data)
    while pending:
        try:
            pending = pending[os.write(fd, pending) :]
        except BlockingIOError:  # Node leaves its children's pipes non-blocking
            select.select([], [fd], [])


def _say(message: str) -> None:
    print(f"codemode: {message}", file=sys.stderr)
