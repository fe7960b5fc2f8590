"""What the server allows its clients. Importable without the `http` extra."""

import math
from dataclasses import dataclass, fields

from codemode.runtime.limits import MIB

_MAY_BE_ZERO = ("max_queue", "drain_timeout")


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """Sizes are in bytes and times in seconds. Each field is also a flag of `codemode serve`."""

    max_body: int = 16 * MIB
    """The size of a request's body."""
    max_queue: int = 256
    """How many runs may wait for a worker."""
    max_sessions: int = 100
    """How many sessions may be open, and as many again over MCP."""
    max_connections: int = 2048
    """How many connections may be open. Only `codemode serve` applies it."""
    read_timeout: float = 30
    """The wait for a request's body and, in `codemode serve`, for its head."""
    session_timeout: float = 600
    """How long a session may be idle."""
    drain_timeout: float = 25
    """How long runs have to finish after SIGTERM. Only `codemode serve` applies it."""

    def __post_init__(self) -> None:
        for field in fields(self):
            check_bound(field.name, getattr(self, field.name), field.name)


def check_bound(name: str, value: object, spelling: str) -> None:
    """Raises ValueError if the field `name`, which the user knows as `spelling`, cannot be `value`."""
    if not (
        isinstance(value, int | float) and (0 < value < math.inf or (value == 0 and name in _MAY_BE_ZERO))
    ):
        raise ValueError(f"{spelling} must be a positive number, not {value!r}")


def checked_token(token: object, spelling: str) -> str:
    """`token` without the space around it. An empty one would let everybody in, so it is a ValueError."""
    if not (isinstance(token, str) and (token := token.strip()) and token.isascii() and token.isprintable()):
        raise ValueError(
            f"{spelling} must be printable ASCII and not empty; `openssl rand -hex 32` makes one"
        )
    return token
