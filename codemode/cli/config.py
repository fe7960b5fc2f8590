"""Reads the file given to `--config`: an MCP client's JSON, or our own TOML."""

import dataclasses
import json
import os
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from codemode import Limits
from codemode.cli import jsonc
from codemode.runtime.languages import Language
from codemode.tools.arguments import suggestion
from codemode.tools.mcp.config import is_enabled, load_policy, parse_servers
from codemode.tools.mcp.unknown_keys import misspelling_of, restriction_in
from sandbox import PolicyError, lookalike_hint

MAX_BYTES = 16 * 2**20
_SERVER_TABLES = ("mcp_servers", "mcpServers", "servers")
_KEYS: dict[str, Any] = {
    "policy": str,
    "packages": list[str],
    "limits": dict[str, Any],
    "backend": str,
    "language": Language,
    "interpreter": str,
    "workers": Annotated[int, msgspec.Meta(gt=0)],
    "ask": list[str],
    "deny": list[str],
    "mode": Literal["on", "only"],
    **dict.fromkeys(_SERVER_TABLES, dict[str, Any]),
}
_LIMITS = [field.name for field in dataclasses.fields(Limits)]
_INSTEAD = {
    "deny": "did you mean 'deny'?",
    "ask": "did you mean 'ask'?",
    "allow": "list the tools to leave out in 'deny'",
}
# Handed down to the servers that a file starts, so that one which leads back to the file is caught.
_ANCESTORS = "CODEMODE_CONFIGS_IN_USE"


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Keyword arguments for `CodeMode`, and `mode` for its tool. A ValueError names the file and the key."""
    file = Path(path).expanduser().absolute()
    try:
        text = _read(file)
        return _options(_parse(text, file), file)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path}: this is not UTF-8 text; save it as UTF-8") from None
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        syntax = "JSON" if isinstance(error, json.JSONDecodeError) else "TOML"
        raise ValueError(f"{path}: not valid {syntax}: {error}{lookalike_hint(error, text)}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def _read(file: Path) -> str:
    with file.open(encoding="utf-8-sig") as stream:
        text = stream.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise ValueError(f"a configuration file is at most {MAX_BYTES // 2**20} MiB")
    return text


def _parse(text: str, file: Path) -> dict[str, Any]:
    if file.suffix.lower() != ".json" and not text.lstrip().startswith(("{", "//", "/*")):
        document = tomllib.loads(text)
        _refuse_slips(document)
        _refuse_unknown(document, _KEYS)
        return document

    document = jsonc.loads(text)
    if not isinstance(document, dict) or not document.keys() & _KEYS:
        raise ValueError('expected an object with the key "mcpServers"')
    # A client keeps its own settings in the same file, so only likely slips are refused.
    _refuse_slips(document)
    return {key: value for key, value in document.items() if key in _KEYS}


def _refuse_slips(document: dict[str, Any]) -> None:
    for key, value in document.items():
        if key not in _KEYS and (remedy := _remedy(key, value)):
            raise ValueError(f"unknown key {key!r}; {remedy}")


def _remedy(key: str, value: Any) -> str | None:
    """What to write instead, if an unknown setting looks meant for us."""
    if close := misspelling_of(key, _KEYS):
        return f"did you mean {close!r}?"
    if kind := restriction_in(key, value):
        return _INSTEAD[kind]
    if key == "permissions" and isinstance(value, dict):  # as Claude Code writes them
        for kind in "deny", "ask":
            if any(str(rule).startswith("mcp__") for rule in value.get(kind) or ()):
                return f"its rules on MCP tools would not hold, so write them as 'server.tool' in {kind!r}"
    if isinstance(value, str) and (key.lower() == "profile" or suggestion(key, ["policy"], likeness=0.7)):
        return "did you mean 'policy'?"
    if isinstance(value, dict) and suggestion(key, ["limits"]) and value.keys() & _LIMITS:
        return "did you mean 'limits'?"
    if type(value) in (int, float) and (close := suggestion(key, _LIMITS, likeness=0.85)):
        return f"put {close!r} under 'limits'"
    return None


def _refuse_unknown(keys: Iterable[str], known: Collection[str], table: str = "") -> None:
    for key in keys:
        if key not in known:
            close = suggestion(key, known)
            hint = f"did you mean {close!r}?" if close else f"the keys are {', '.join(known)}"
            raise ValueError(f"unknown key {table + key!r}; {hint}")


def _options(document: dict[str, Any], file: Path) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in document.items():
        try:
            options[key] = msgspec.convert(value, _KEYS[key])
        except msgspec.ValidationError as error:
            raise ValueError(f"{key}: {error}") from None
    for key in options.keys() & {"policy", "interpreter"}:
        if "/" in options[key] or options[key].endswith(".toml"):
            options[key] = str(file.parent / os.path.expanduser(options[key]))
    if "limits" in options:
        options["limits"] = _limits(options["limits"])
    tables = [options.pop(key) for key in _SERVER_TABLES if key in options]
    if len(tables) > 1:
        raise ValueError(f"list the servers under only one of {', '.join(_SERVER_TABLES)}")
    if tables:
        options["mcp_servers"] = _servers(tables[0], file)
    return options


def _limits(table: dict[str, Any]) -> Limits:
    _refuse_unknown(table, _LIMITS, "limits.")
    values: dict[str, Any] = {name: None if value == "none" else value for name, value in table.items()}
    try:
        return Limits(**values)
    except (TypeError, ValueError) as error:
        raise ValueError(f'limits: {error}, and in this file that is written "none"') from None


def _servers(table: dict[str, Any], file: Path) -> dict[str, Any]:
    ancestors = os.environ.get(_ANCESTORS, "").splitlines()
    if str(file.resolve()) in ancestors:
        raise ValueError("one of these servers starts codemode on this same file; mark it `disabled`")
    lineage = "\n".join([*ancestors, str(file.resolve())])
    # An editor keeps its file in a folder of its own, and means paths from the project above.
    folder = file.parent.parent if file.parent.name in (".cursor", ".vscode") else file.parent
    escaped = json.dumps(str(folder))[1:-1]
    table = json.loads(json.dumps(table, default=str).replace("${workspaceFolder}", escaped))

    # In TOML, a line added at the end of the file lands in the last server's table.
    for name, entry in table.items():
        if not isinstance(entry, dict):
            continue
        for key in (_KEYS.keys() - {"policy"}) & entry.keys():
            raise ValueError(
                f"MCP server {name!r}: {key!r} has no effect here; move it to the top of the file"
            )
        if "policy" in entry and is_enabled(entry):
            try:
                entry["policy"] = load_policy(entry["policy"], folder)
            except (PolicyError, ValueError) as error:
                raise ValueError(f"MCP server {name!r}: {error}") from None

    servers = {}
    for name, server in parse_servers(table).items():
        entry = table[name]
        if server.command:
            cwd = folder / (server.cwd or "")
            # The file may be the very one in which a client lists codemode.
            named = (os.path.expanduser(str(argument).removeprefix("--config=")) for argument in server.args)
            if "mcp" in server.args and any(
                os.path.realpath(cwd / one) == str(file.resolve()) for one in named
            ):
                continue
            entry = {**entry, "cwd": str(cwd), "env": {**entry.get("env", {}), _ANCESTORS: lineage}}
        else:
            entry = {**entry, "configFile": str(file)}
        servers[name] = entry
    return servers
