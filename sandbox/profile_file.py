"""Reads one profile's TOML file, and checks its keys and their types."""

import tomllib
from typing import Any, Literal

from sandbox.errors import PolicyError
from sandbox.limits import format_size, parse_size
from sandbox.lookalikes import lookalike_hint

Network = Literal["deny", "allow"]

PROFILES = ("strict", "data", "read-only", "workspace")
_MAX_FILE = 1 << 20
_KEYS: dict[str, Any] = {
    "extends": str,
    "read": list[str],
    "write": list[str],
    "system": list[str],
    "network": Network,
    "processes": bool,
    "scratch": int | str,
    "packages": bool,
    "locks": bool,
    "working_directory": Literal["none", "read", "write"],
}


def read_table(path: str, is_ours: bool) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE + 1)
        if len(text) > _MAX_FILE:
            raise ValueError(f"it is over {format_size(_MAX_FILE)}")
        table = tomllib.loads(text)
    except OSError as error:
        raise PolicyError(
            f"{path}: {error.strerror}; name a TOML file or one of {', '.join(PROFILES)}"
        ) from None
    except tomllib.TOMLDecodeError as error:
        raise PolicyError(f"{path}: not valid TOML: {error}{lookalike_hint(error, text)}") from None
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{path}: not a profile in UTF-8 TOML: {error}") from None
    for key, value in table.items():
        if key not in _KEYS:
            raise PolicyError(f"{path}: unknown key {key!r}; the keys are {', '.join(_KEYS)}")
        try:
            if not is_ours:  # the tests check those, which saves each `codemode exec` a slow import
                import msgspec

                msgspec.convert(value, _KEYS[key])
            if key == "scratch":
                table[key] = parse_size(str(value))
        except ValueError as error:
            choices = [
                repr(choice) for choice in getattr(_KEYS[key], "__args__", ()) if isinstance(choice, str)
            ]
            advice = f"; use {' or '.join(choices)}" if choices else ""
            raise PolicyError(f"{path}: {key}: {error}{advice}") from None
    return table
