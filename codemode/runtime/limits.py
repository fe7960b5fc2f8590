"""What one run may use."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import sandbox

MIB = 2**20
MAX_SCRIPT_BYTES = MIB
MAX_MESSAGE_TO_WORKER = 256 * MIB


@dataclass(frozen=True, kw_only=True)
class Limits(sandbox.Limits):
    """What one run may use. Times are in seconds and sizes in bytes, and `None` lifts a limit.

    A run is ended when it passes its `timeout` by the wall clock, its `cpu_time`, its `memory`, its number of
    `processes` and threads, its printed `output` or its number of `tool_calls`. `ledger` bounds the record of
    its calls: arguments past that end the run, and results past it are not kept.

    The others end nothing. Calls past `concurrent_calls` wait their turn. `output_tokens` shortens
    `Result.text`. At most `files` files come back, with `file_bytes` in all.
    """

    timeout: float | None = 300
    cpu_time: float | None = 30
    memory: int | None = 1024 * MIB
    processes: int | None = 64
    output: int | None = 16 * MIB
    tool_calls: int | None = 10_000
    concurrent_calls: int | None = 32
    output_tokens: int | None = 10_000
    ledger: int | None = 64 * MIB
    files: int | None = 1000
    """How many files come back. Those past this limit or the next are named, and the run still succeeds."""
    file_bytes: int | None = 64 * MIB

    _MAY_BE_ZERO = frozenset({"tool_calls", "output", "files", "file_bytes"})

    def __new__(cls, **named: Any) -> Self:
        limits = super().__new__(cls)
        vars(limits)["_named"] = tuple(named)  # Only here can a default be told from a value that equals it.
        return limits

    @property
    def named(self) -> dict[str, Any]:
        """The limits that were named when these were made."""
        return {name: getattr(self, name) for name in vars(self)["_named"]}

    def over(self, usual: Self) -> Self:
        """`usual`, with the limits that were named when these were made."""
        named = self.named
        return self if len(named) == len(fields(self)) else replace(usual, **named)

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
        """The value of the limit called `name`, with its unit, for a message."""
        value = getattr(self, name)
        if name in self._SECONDS:
            return f"{value:g} s"
        if name in ("memory", "output", "ledger", "file_bytes"):
            return f"{value // MIB} MiB" if value and value % MIB == 0 else f"{value:,} bytes"
        return f"{value:,}"
