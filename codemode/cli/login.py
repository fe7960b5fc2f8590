"""`codemode login`: authorises codemode with an MCP server that uses OAuth."""

import argparse
import sys

import trio

from codemode.cli import config
from codemode.cli.terminal import printable
from codemode.tools.extras import require
from codemode.tools.mcp.config import Server, parse_servers


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("server", metavar="SERVER", help="a server's name in the file, or its URL")
    parser.add_argument("--config", metavar="FILE", help="the file that lists the server")
    parser.add_argument("--logout", action="store_true", help="delete the server's tokens instead")


def main(args: argparse.Namespace) -> int:
    require("mcp", extra="mcp")
    from mcp.client.oauth import OAuthError, PreRegistrationRequiredError

    from codemode.tools.mcp.oauth import log_in, log_out, token_folder

    server = _find(args.server, args.config)
    try:
        if args.logout:
            said = "Logged out of" if trio.run(log_out, server) else "You were not logged in to"
            print(printable(f"{said} {args.server}."))
        else:
            trio.run(log_in, server)
            print(printable(f"Logged in to {args.server}. The tokens are in {token_folder()}."))
    except OAuthError as error:
        reason = str(error)
        if isinstance(error, PreRegistrationRequiredError):
            reason = f"register a client with {error.issuer}, and put its `clientId` in the server's `oauth`"
        print(printable(f"codemode: OAuth with {args.server} failed: {reason}"), file=sys.stderr)
        return 1
    return 0


def _find(name: str, file: str | None) -> Server:
    if file is None:
        if not name.startswith(("http://", "https://")):
            raise ValueError(f"give the file that lists {name!r} as --config, or else the server's URL")
        return parse_servers({"server": {"url": name}})["server"]
    servers = parse_servers(config.load(file).get("mcp_servers", {}))
    if name not in servers:
        raise ValueError(f"{file} has no server {name!r}; its servers are: {', '.join(servers) or 'none'}")
    if not servers[name].url:
        raise ValueError(
            f"{name!r} is a program, and takes its credentials in `env`; only a `url` has a login"
        )
    if servers[name].has_own_credentials:
        raise ValueError(f"{name!r} has an `Authorization` in its `headers`; remove that to use a login")
    return servers[name]
