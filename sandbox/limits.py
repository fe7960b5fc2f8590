"""Bounds on a whole process tree."""

import re
from dataclasses import dataclass, fields
from typing import Literal

StopReason = Literal["timeout", "cpu_time", "memory", "processes", "scratch", "output"]
"""Each limit for which a process can be stopped. `scratch` is set by the policy."""

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on a whole process tree, which is killed when it passes one. `None` lifts a limit.

    `timeout` is seconds by the wall clock, and `cpu_time` is seconds of computing. `memory` is the bytes that
    it holds, `processes` counts its processes and threads, and `output` is the bytes that it prints.
    """

    timeout: float | None = None
    cpu_time: float | None = None
    memory: int | None = 4 << 30
    processes: int | None = 512
    """Threads count."""
    output: int | None = 1 << 30
    """Bytes of stdout and stderr together. Only `run` and `run_sync` see the streams, so only they count."""

    _SECONDS = ("timeout", "cpu_time")
    _MAY_BE_ZERO = frozenset({"output"})

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None:
                continue
            kind = "number" if name in self._SECONDS else "whole number"
            problem = f"the {name} limit must be a positive {kind}, not {value!r}; None lifts it"
            if isinstance(value, bool) or not isinstance(value, int | float):
                raise TypeError(problem)
            if not (0 < value < 2**62 or (value == 0 and name in self._MAY_BE_ZERO)):
                raise ValueError(problem)
            if name not in self._SECONDS:
                if value % 1:
                    raise ValueError(problem)
                object.__setattr__(self, name, int(value))  # It may have been written as 1e9.


def parse_size(text: str) -> int:
    """The bytes in `text`, a size such as "512 MiB" or "2G". Every unit is a power of 1024."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*(?:([KMGT])i?)?B?", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f'{text!r} is not a size: write bytes, or a number and a unit, as in "512 MiB"')
    return int(float(match[1]) * (1 << 10 * "BKMGT".index((match[2] or "B").upper())))


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.4g} {_UNITS[power]}"
