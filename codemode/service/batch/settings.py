"""What each result says of the settings that it was made under, so that two kinds are never mixed unawares.

Only what differs from the defaults is named, so a later release's new setting does not orphan an output.
"""

import hashlib
import inspect
import json
import os
from collections.abc import Mapping
from typing import Any

import sandbox
from codemode.tools.tool import Tool, name_of, underlying
from sandbox.profile_file import PROFILES

Settings = dict[str, Any]
"""JSON values by name. What is long, or may be secret, is there as a fingerprint."""


def of_sandbox(options: Mapping[str, Any]) -> Settings:
    """The settings among the options that `CodeMode` and `Judge` have in common."""
    packages, interpreter = options.get("packages") or (), options.get("interpreter")
    return {
        "policy": options.get("policy") and _policy(options["policy"]),
        "packages": [packages] if isinstance(packages, str) else sorted({*packages}),
        "interpreter": interpreter and os.fspath(interpreter),
    }


def of_scripts(options: Mapping[str, Any]) -> Settings:
    """The settings among the options of a `CodeMode`."""
    rules = {name: _patterns(options[name]) for name in ("ask", "deny") if options.get(name)}
    hooks = {name: _code(options[name]) for name in ("approve", "before", "after") if options.get(name)}
    settings = of_sandbox(options) | {
        "language": options.get("language"),
        "limits": getattr(options.get("limits"), "named", None),
        "tools": _fingerprint(_tools(options.get("tools") or ())),
        "mcp_servers": _fingerprint(_servers(options.get("mcp_servers"))),
        "rules": _fingerprint(rules | hooks),
    }
    defaults = {"policy": "strict", "language": "python"}
    return {name: value for name, value in settings.items() if value and value != defaults.get(name)}


def differences(earlier: Settings, now: Settings) -> str:
    """Says how they differ, for a person."""

    def show(value: object) -> str:
        return "the default" if value is None else f"{json.dumps(value):.200}"

    names = [name for name in earlier | now if earlier.get(name) != now.get(name)]
    return "; ".join(f"{n:.40} was {show(earlier.get(n))}, and is now {show(now.get(n))}" for n in names)


def _fingerprint(value: object) -> str | None:
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12] if value else None


def _policy(policy: sandbox.Policy) -> str:
    if policy.name in PROFILES and policy == sandbox.Policy.load(policy.name):
        said = policy.name
    else:
        usual = vars(sandbox.Policy())
        said = str(
            _fingerprint({name: value for name, value in vars(policy).items() if value != usual[name]})
        )
    return said if policy.working_directory == "none" else f"{said} in {_fingerprint(os.getcwd())}"


def _patterns(rules: Any) -> list[str]:
    rules = [rules] if isinstance(rules, str | Tool) else rules
    return sorted(rule if isinstance(rule, str) else name_of(rule) for rule in rules)


def _tools(tools: Any) -> list[Any]:
    if hasattr(tools, "sources"):  # Files are not loaded for this: only the hosts may have what they import.
        return [[line.rstrip() for line in text.splitlines() if line.strip()] for text in tools.sources()]
    return sorted((name_of(tool), _code(tool.function if isinstance(tool, Tool) else tool)) for tool in tools)


def _code(function: Any) -> str:
    try:
        return inspect.getsource(underlying(function))
    except (OSError, TypeError):  # It is built in, or was typed at a prompt.
        return name_of(function)


def _servers(mapping: Any) -> dict[str, Any]:
    """Their variables and headers are left out, since those hold credentials that expire."""
    if not mapping:
        return {}
    from codemode.tools.mcp.config import parse_servers

    return {
        name: [server.command, server.args, server.url, server.disabled_tools]
        for name, server in parse_servers(mapping).items()
    }
