"""Bounds on a whole process tree."""

import math
import re
from dataclasses import dataclass, fields

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Seconds, bytes and counts, each summed over the tree. `None` lifts one."""

    timeout: float | None = None
    cpu_time: float | None = None
    memory: int | None = 4 << 30
    processes: int | None = 512
    """Threads count."""
    output: int | None = 1 << 30
    """Bytes of stdout and stderr together. Only `run` and `run_sync` see the streams, so only they count."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None and (type(value) not in (int, float) or not 0 < value < math.inf):
                raise ValueError(
                    f"{field.name} must be a positive number, or None for no limit, not {value!r}"
                )


def parse_size(text: str) -> int:
    """Bytes in a size such as "512 MiB" or "2G". Every unit is a power of 1024."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*(?:([KMGT])i?)?B?", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f'{text!r} is not a size: write bytes, or a number and a unit, as in "512 MiB"')
    return int(float(match[1]) * (1 << 10 * "BKMGT".index((match[2] or "B").upper())))


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.4g} {_UNITS[power]}"
