"""`codemode serve`: runs over HTTP, behind a bearer token."""

import argparse
import gc
import ipaddress
import os
import resource
import secrets
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from codemode.cli import options
from codemode.cli.tools import add_mode, mode_of
from codemode.service.http.bounds import Bounds, check_bound, checked_token
from codemode.tools.extras import require
from sandbox.limits import parse_size

TOKEN_VARIABLE = "CODEMODE_TOKEN"
_BOUNDS: dict[str, tuple[Callable[[str], float], str, str]] = {
    "max_body": (parse_size, "SIZE", "bytes in a request's body"),
    "max_queue": (int, "N", "runs that may wait for a worker"),
    "max_sessions": (int, "N", "open sessions, and as many again over MCP"),
    "max_connections": (int, "N", "open connections"),
    "read_timeout": (float, "SECONDS", "for a request's head, and again for its body"),
    "session_timeout": (float, "SECONDS", "before an idle session is closed"),
    "drain_timeout": (float, "SECONDS", "for runs to finish after SIGTERM"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Clients send the token in {TOKEN_VARIABLE}. Without one, a token is made and shown once."
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add_mode(parser)
    add = parser.add_argument_group("bounds").add_argument
    for name, (kind, unit, meaning) in _BOUNDS.items():
        default = getattr(Bounds, name)
        add(_flag(name), type=kind, default=default, metavar=unit, help=f"{meaning} (default: {default:,})")
    options.add_options(parser)


def main(args: argparse.Namespace) -> int:
    bounds, given = _bounds(args), _given_token()
    for module in ("mcp", "prometheus_client", "starlette", "uvicorn", "uvloop"):
        require(module, extra="http")
    from codemode.service.http import create_app, server
    from codemode.service.pausing import key_from_environment

    key = key_from_environment()
    token, settings = given or secrets.token_hex(32), options.settings(args)
    _allow_many_files()
    with server.listen(args.host, args.port, bounds) as listener, options.build(settings) as cm:
        app = create_app(cm, token=token, bounds=bounds, mode=mode_of(args, settings), ledger_key=key)
        announce = partial(_announce, listener, cm.isolation.backend, None if given else token)
        # Requests make many short-lived objects, and each collection would hold up all of them.
        gc.freeze()
        gc.set_threshold(20_000)
        server.serve(app, listener, bounds, announce)
    return 0


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _bounds(args: argparse.Namespace) -> Bounds:
    if not 0 <= args.port <= 65535:
        raise ValueError(f"--port must be from 0 to 65535, not {args.port}")
    if not args.host:  # as from an unset variable; it would mean every address
        raise ValueError("--host is empty; give an address, or leave the flag out")
    values = {name: getattr(args, name) for name in _BOUNDS}
    for name, value in values.items():
        check_bound(name, value, _flag(name))
    return Bounds(**values)


def _given_token() -> str | None:
    token = os.environ.pop(TOKEN_VARIABLE, None)  # so that no program that a tool starts inherits it
    return None if token is None else checked_token(token, TOKEN_VARIABLE)


def _allow_many_files() -> None:
    """Connections and workers take several thousand descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _announce(listener: socket.socket, backend: str, token: str | None) -> None:
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    lines = [f"Token, shown only now: {token}"] if token else []
    if not address.is_loopback:
        lines.append("Other machines can reach this, and it speaks plain HTTP: put TLS in front of it.")
    lines.append(f"Serving on http://{f'[{host}]' if address.version == 6 else host}:{port} with {backend}")
    print("\n".join(lines), file=sys.stderr, flush=True)
