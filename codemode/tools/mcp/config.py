"""The `mcpServers` mapping, as Claude Desktop, Claude Code, Cursor and VS Code write it."""

import inspect
import logging
import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

import sandbox
from codemode.tools.arguments import letters, suggestion
from codemode.tools.mcp.unknown_keys import misspelling_of, restriction_in

_log = logging.getLogger("codemode")

# `${NAME}`, `${NAME:-fallback}` and `${env:NAME}`
_VARIABLE = re.compile(r"\$\{(?P<explicit>env:)?(?P<name>[A-Za-z_]\w*)(?::-(?P<fallback>[^}]*))?\}")
_EDITORS_VARIABLE = re.compile(r"\$\{(input|command|config):[A-Za-z_][^}]*\}")
_LEAVE_OUT = "list the tools to leave out in `disabledTools`"
_USE_ASK = "put 'server.tool' patterns in `ask`, beside the servers"
_USE_HEADERS = (
    'put the values in `headers`, as in {"Authorization": "Bearer ${TOKEN}"}, or use `codemode login`'
)
_USE_POLICY = "the server would run unconfined. Give it a `policy` instead"
# Any other key with one of these in it bears on credentials, or on whom a connection trusts.
_SENSITIVE = re.compile(
    "auth(?!ors?$)|token(?!s|limit)|secret|credential|passw|apikey|header|bearer|cert|tls|ssl|proxy|audience"
)
# Other clients' keys that it would be wrong to pass over.
_UNSUPPORTED = {
    **dict.fromkeys(("envFile", "env_vars"), 'put the variables in `env`, as "${env:NAME}" if secret'),
    **dict.fromkeys(("headersHelper", "http_headers", "env_http_headers"), _USE_HEADERS),
    **dict.fromkeys(("sandbox", "sandboxEnabled"), _USE_POLICY),
    **dict.fromkeys(("scopes", "oauth_resource"), "give `scopes` under `oauth`"),
    "default_tools_approval_mode": _USE_ASK,
    **dict.fromkeys(
        ("includeTools", "excludeTools", "allowedTools", "enabledTools", "enabled_tools"), _LEAVE_OUT
    ),
}
_INSTEAD = {
    "deny": "did you mean 'disabledTools'?",
    "ask": _USE_ASK,
    "allow": _LEAVE_OUT,
}


class OAuth(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """For an authorisation server that does not register clients by itself, or to choose the scopes."""

    client_id: str | None = None
    client_secret: str | None = None
    issuer: str | None = None
    callback_port: Annotated[int, msgspec.Meta(gt=0, lt=2**16)] | None = None
    scopes: list[str] | str | None = None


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
    required: bool = False
    resources: bool | None = None
    trust_read_only_hint: bool = False
    policy: Any = None
    """Once it is parsed, a `sandbox.Policy` or None."""
    oauth: OAuth | None = None
    config_file: str | None = None
    """The file that lists it, for the message that says how to log in."""

    @property
    def has_own_credentials(self) -> bool:
        return any(name.lower() == "authorization" for name in self.headers)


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
            if not isinstance(entry, Mapping):
                raise ValueError("expected an object with a `command` or a `url`")
            if is_enabled(entry):
                _check_keys(entry)
                servers[name] = _checked(_expanded(_converted(entry)))
        except (msgspec.ValidationError, sandbox.PolicyError, TypeError, ValueError) as error:
            raise ValueError(f"MCP server {name!r}: {error}") from None
    return servers


def is_enabled(entry: Mapping[str, Any]) -> bool:
    """Whether a server's `entry` is in use, by either of the keys that clients have for that."""
    return entry.get("enabled") is not False and entry.get("disabled") is not True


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


def _converted(entry: Mapping[str, Any]) -> Server:
    plain = {key: value for key, value in entry.items() if key != "policy"}
    for key, unit in ("startup_timeout_sec", 1), ("startup_timeout_ms", 1000):  # as Codex writes it
        if isinstance(plain.get(key), int | float):
            plain.setdefault("startupTimeout", plain[key] / unit)
    server = msgspec.convert(msgspec.to_builtins(plain, enc_hook=os.fspath), Server)
    return msgspec.structs.replace(server, policy=load_policy(entry.get("policy")))


def load_policy(given: Any, folder: Path = Path()) -> sandbox.Policy | None:
    """From a Policy, a profile's name or file, or a table of grants. Paths are relative to `folder`."""

    def located(path: Any) -> Any:
        return folder / os.path.expanduser(_expand(path, required=True)) if isinstance(path, str) else path

    if not isinstance(given, Mapping):
        return (
            None
            if given is None
            else sandbox.Policy.load(given if given in sandbox.PROFILES else located(given))
        )
    grants = {key: value for key, value in given.items() if key != "extends"}
    known = [name for name in inspect.signature(sandbox.Policy.grant).parameters if name != "self"]
    for key in grants.keys() - known:
        raise ValueError(f"unknown key 'policy.{key}'; the keys are extends, {', '.join(known)}")
    for key in grants.keys() & {"read", "write"}:
        grants[key] = list(map(located, grants[key] if isinstance(grants[key], list) else [grants[key]]))
    base = load_policy(given.get("extends") or "data", folder)
    return base and base.grant(**grants)


def _check_keys(entry: Mapping[str, Any]) -> None:
    known = Server.__struct_encode_fields__
    for key, value in entry.items():
        if key == "sandboxEnabled" and not value:
            continue
        if key in _UNSUPPORTED:
            raise ValueError(f"`{key}` is not supported; {_UNSUPPORTED[key]}")
        if key == "tools" and isinstance(value, dict) and value:
            raise ValueError(f"`{key}` is not supported; {_USE_ASK}")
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
        if key not in known and value and _SENSITIVE.search(letters(key)):
            raise ValueError(f"`{key}` is not supported, and bears on credentials or trust; {_USE_HEADERS}")


def _checked(server: Server) -> Server:
    if bool(server.command) == bool(server.url):
        raise ValueError("give either `command`, for a program to start, or `url`")
    if server.type and (server.type == "stdio") != bool(server.command):
        raise ValueError(f"type {server.type!r} needs `{'url' if server.command else 'command'}`")
    if server.url and not server.url.startswith(("http://", "https://")):
        raise ValueError("`url` must start with http:// or https://")
    if server.url and server.policy:
        raise ValueError(
            "a `policy` confines a program, so it cannot hold for a `url`; the scripts' own goes at the top"
        )
    if server.oauth and (server.command or server.has_own_credentials):
        raise ValueError(
            "`oauth` is for a `url` with no `Authorization` in its `headers`; remove one of them"
        )
    if server.oauth and server.oauth.client_secret and not (server.oauth.issuer and server.oauth.client_id):
        raise ValueError("a `clientSecret` needs its `clientId`, and the `issuer` to which it may be sent")
    return server


def _expanded(server: Server) -> Server:
    oauth = msgspec.structs.asdict(server.oauth) if server.oauth else {}
    texts = {key: _expand(value, required=True) for key, value in oauth.items() if isinstance(value, str)}
    return msgspec.structs.replace(
        server,
        oauth=server.oauth and msgspec.structs.replace(server.oauth, **texts),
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

    if isinstance(value, str) and (asked := _EDITORS_VARIABLE.search(value)):
        raise ValueError(f"only an editor can fill in {asked[0]}; use ${{env:NAME}} instead")
    return _VARIABLE.sub(
        replacement, value if isinstance(value, str) else msgspec.json.encode(value).decode()
    )
