"""Reads one profile's TOML file, and leaves its values for `Policy` to check."""

import tomllib
from typing import Any

from sandbox.errors import PolicyError
from sandbox.limits import format_size
from sandbox.lookalikes import lookalike_hint

PROFILES = ("strict", "data", "read-only", "workspace")
_MAX_FILE = 1 << 20


def read_table(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE + 1)
        if len(text) > _MAX_FILE:
            raise ValueError(f"it is over {format_size(_MAX_FILE)}")
        return tomllib.loads(text)
    except OSError as error:
        raise PolicyError(
            f"{path}: {error.strerror}; name a TOML file or one of {', '.join(PROFILES)}"
        ) from None
    except tomllib.TOMLDecodeError as error:
        raise PolicyError(f"{path}: not valid TOML: {error}{lookalike_hint(error, text)}") from None
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{path}: not a profile in UTF-8 TOML: {error}") from None
