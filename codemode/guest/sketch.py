"""The start of what a script assigned last. Nobody asked for the whole, which may be far too large."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MOST_VALUES = 2000


def sketch(names: list[str], namespace: dict[str, Any]) -> dict[str, Any]:
    budget = [MOST_VALUES]
    return {name: _sketch(namespace[name], budget) for name in names if name in namespace}


def _sketch(value: Any, budget: list[int], depth: int = 0) -> Any:
    budget[0] -= 1
    if isinstance(value, (str, bytes)) and len(value) > 100:
        kept = value[: max(100, budget[0] * 10)]
        budget[0] -= len(kept) // 10
        return value if len(kept) == len(value) else f"{kept!s}... ({len(value) - len(kept)} more)"
    if not isinstance(value, (dict, list, tuple, set, frozenset)):
        return (
            value if value is None or isinstance(value, (str, bytes, int, float)) else _brief(value, budget)
        )
    items = []
    for item in value:
        if budget[0] <= 0 or depth > 20:
            break
        items.append((item, _sketch(value[item] if isinstance(value, dict) else item, budget, depth + 1)))
    if len(items) < len(value):
        items.append(("...", f"... ({len(value) - len(items)} more)"))
    return dict(items) if isinstance(value, dict) else [part for _, part in items]


def _brief(value: Any, budget: list[int]) -> Any:
    try:
        return _sketch(repr(value), budget)
    except Exception:
        return object.__repr__(value)
