"""What the server allows its clients. Importable without the `http` extra."""

from dataclasses import dataclass

from codemode.runtime.limits import MIB


@dataclass(frozen=True, kw_only=True)
class Bounds:
    max_body: int = 16 * MIB
    max_queue: int = 256
    max_sessions: int = 100
    max_connections: int = 2048
    read_timeout: float = 30
    session_timeout: float = 600
    drain_timeout: float = 25
