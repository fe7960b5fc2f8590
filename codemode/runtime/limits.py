"""What one run may use."""

from dataclasses import dataclass, fields, replace
from typing import Self

MIB = 2**20
MAX_SCRIPT_BYTES = MIB
MAX_MESSAGE_TO_WORKER = 256 * MIB
_SECONDS = ("timeout", "cpu_time")
_MAY_BE_ZERO = ("tool_calls", "output")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """`None` lifts a limit. Times are in seconds and sizes in bytes."""

    timeout: float | None = 300
    cpu_time: float | None = 30
    memory: int | None = 1024 * MIB
    processes: int | None = 64
    tool_calls: int | None = 10_000
    concurrent_calls: int | None = 32
    output: int | None = 16 * MIB
    output_tokens: int | None = 10_000
    ledger: int | None = 64 * MIB

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None:
                continue
            kind = "number" if name in _SECONDS else "whole number"
            if isinstance(value, bool) or not isinstance(value, int | float if name in _SECONDS else int):
                raise TypeError(f"the {name} limit must be a {kind} or None, not {value!r}")
            if not (0 < value < 2**62 or (value == 0 and name in _MAY_BE_ZERO)):
                raise ValueError(f"the {name} limit must be a positive {kind}, not {value!r}; None lifts it")

    def lowered(self, **wanted: float | None) -> Self:
        """These limits, with each of `wanted` where that is the stricter."""
        asked = replace(self, **wanted)  # type: ignore[arg-type]
        stricter = {
            name: value
            for name in wanted
            if (value := getattr(asked, name)) is not None
            and (getattr(self, name) is None or value < getattr(self, name))
        }
        return replace(self, **stricter)

    def describe(self, name: str) -> str:
        value = getattr(self, name)
        if name in _SECONDS:
            return f"{value:g} s"
        if name in ("memory", "output", "ledger"):
            return f"{value // MIB} MiB" if value and value % MIB == 0 else f"{value:,} bytes"
        return f"{value:,}"
