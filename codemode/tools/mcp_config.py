"""The `mcpServers` mapping, as Claude Desktop, Claude Code, Cursor and VS Code write it."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

# `${NAME}`, `${NAME:-fallback}` and `${env:NAME}`
_VARIABLE = re.compile(r"\$\{(?P<explicit>env:)?(?P<name>[A-Za-z_]\w*)(?::-(?P<fallback>[^}]*))?\}")
# Other clients' keys that it would be wrong to pass over.
_UNSUPPORTED = {
    "envFile": 'put the variables in `env`, as "${env:NAME}" if secret',
    **dict.fromkeys(
        ("includeTools", "excludeTools", "allowedTools", "enabledTools", "enabled_tools"),
        "list the tools to leave out in `disabledTools`",
    ),
}


class Server(msgspec.Struct, frozen=True, rename="camel"):
    """One entry. Clients add keys of their own, which mean nothing here and are passed over."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "sse"] | None = None
    command: str = ""
    args: list[str | int] = []
    env: dict[str, str | int | float | bool] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    disabled: bool = False
    enabled: bool = True
    disabled_tools: list[str] = []
    startup_timeout: Annotated[float, msgspec.Meta(gt=0)] = 60


def parse_servers(mapping: Mapping[str, Any]) -> dict[str, Server]:
    """The enabled servers of `mapping`, with variables expanded. A ValueError names a faulty one."""
    if not isinstance(mapping, Mapping):
        raise TypeError("MCP servers must be a mapping from each server's name to its `command` or `url`")
    if isinstance(mapping.get("mcpServers"), Mapping):
        mapping = mapping["mcpServers"]
    servers = {}
    for name, entry in mapping.items():
        try:
            if not isinstance(name, str) or not all(name.split(".")):
                raise ValueError("a name must be text, with no dot at either end")
            server = msgspec.convert(msgspec.to_builtins(entry, enc_hook=os.fspath), Server)
            if server.enabled and not server.disabled:
                _check_keys(entry)
                servers[name] = _checked(_expanded(server))
        except (msgspec.ValidationError, TypeError, ValueError) as error:
            raise ValueError(f"MCP server {name!r}: {error}") from None
    return servers


def _check_keys(entry: Mapping[str, Any]) -> None:
    known = Server.__struct_encode_fields__
    for key in entry:
        if key in _UNSUPPORTED:
            raise ValueError(f"`{key}` is not supported; {_UNSUPPORTED[key]}")
        if key not in known and (close := difflib.get_close_matches(key, known, n=1, cutoff=0.85)):
            raise ValueError(f"unknown key {key!r}; did you mean {close[0]!r}?")


def _checked(server: Server) -> Server:
    if bool(server.command) == bool(server.url):
        raise ValueError("give either `command`, for a program to start, or `url`")
    if server.type and (server.type == "stdio") != bool(server.command):
        raise ValueError(f"type {server.type!r} needs `{'url' if server.command else 'command'}`")
    if server.url and not server.url.startswith(("http://", "https://")):
        raise ValueError("`url` must start with http:// or https://")
    return server


def _expanded(server: Server) -> Server:
    return msgspec.structs.replace(
        server,
        command=os.path.expanduser(_expand(server.command)),
        args=[_expand(argument) for argument in server.args],
        env={key: _expand(value) for key, value in server.env.items()},
        cwd=server.cwd and os.path.expanduser(_expand(server.cwd)),
        url=_expand(server.url, required=True),
        headers={key: _expand(value, required=True) for key, value in server.headers.items()},
    )


def _expand(value: str | float, *, required: bool = False) -> str:
    def replacement(match: re.Match[str]) -> str:
        name = match["name"]
        found = str(Path.home()) if name == "userHome" else os.environ.get(name, match["fallback"])
        if found is None and (required or match["explicit"]):
            raise ValueError(f"the environment variable {name} is not set")
        # Otherwise it may be meant for the shell of an `sh -c` command.
        return match[0] if found is None else found

    return _VARIABLE.sub(
        replacement, value if isinstance(value, str) else msgspec.json.encode(value).decode()
    )
