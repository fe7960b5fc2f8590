"""The `mcpServers` mapping, as Claude Desktop, Claude Code, Cursor and VS Code write it."""

import logging
import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from codemode.tools.arguments import letters, suggestion
from codemode.tools.settings import misspelling_of, restriction_in

_log = logging.getLogger("codemode")

# `${NAME}`, `${NAME:-fallback}` and `${env:NAME}`
_VARIABLE = re.compile(r"\$\{(?P<explicit>env:)?(?P<name>[A-Za-z_]\w*)(?::-(?P<fallback>[^}]*))?\}")
_LEAVE_OUT = "list the tools to leave out in `disabledTools`"
# Other clients' keys that it would be wrong to pass over.
_UNSUPPORTED = {
    "envFile": 'put the variables in `env`, as "${env:NAME}" if secret',
    **dict.fromkeys(
        ("includeTools", "excludeTools", "allowedTools", "enabledTools", "enabled_tools"), _LEAVE_OUT
    ),
}
_INSTEAD = {
    "deny": "did you mean 'disabledTools'?",
    "ask": "put 'server.tool' patterns in `ask`, beside the servers",
    "allow": _LEAVE_OUT,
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
        for key, value in mapping.items():
            if restriction_in(str(key), value):
                raise ValueError(
                    f"{key!r} has no effect beside 'mcpServers'; give `deny` and `ask` to CodeMode"
                )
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


def check_disabled_tools(name: str, server: Server, offered: list[str]) -> None:
    """Refuses an entry that leaves running a tool that it was most likely meant for."""
    running = [tool for tool in offered if tool not in server.disabled_tools]
    for entry in server.disabled_tools:
        if entry in offered:
            continue
        # It may have been taken for a pattern, or have the server's name before it, as in `deny`.
        matches = (
            tool for tool in running if fnmatchcase(tool, entry) or fnmatchcase(f"{name}.{tool}", entry)
        )
        bare = letters(entry).removeprefix("mcp").removeprefix(letters(name))
        if close := next(matches, None) or suggestion(entry, running, 0.7) or suggestion(bare, running, 0.7):
            raise ValueError(
                f"MCP server {name!r}: `disabledTools` takes exact names, and there is no tool {entry!r}; "
                f"did you mean {close!r}? If not, remove it"
            )
        _log.warning("MCP server %r has no tool %r, which its `disabledTools` names", name, entry)


def _check_keys(entry: Mapping[str, Any]) -> None:
    known = Server.__struct_encode_fields__
    for key, value in entry.items():
        if key in _UNSUPPORTED:
            raise ValueError(f"`{key}` is not supported; {_UNSUPPORTED[key]}")
        if key == "sandboxEnabled" and value:
            raise ValueError(
                f"`{key}` is not supported, and the server would run unconfined; remove it to accept that"
            )
        if (
            key == "tools"
            and isinstance(value, list)
            and "*" not in value
            and all(type(one) is str for one in value)
        ):
            raise ValueError(f"`{key}` is not supported; {_LEAVE_OUT}")
        if close := misspelling_of(key, known):
            raise ValueError(f"unknown key {key!r}; did you mean {close!r}?")
        if key not in known and (kind := restriction_in(key, value)):
            raise ValueError(f"unknown key {key!r}; {_INSTEAD[kind]}")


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
