"""The helper functions that every script has. The host does their work."""

from __future__ import annotations

import builtins
import io

from .figures import render
from .values import safe_repr

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .bridge import Bridge


class Helpers:
    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge

    def text(self, value: Any) -> None:
        """Prints a string as it is, and anything else as JSON."""
        if not isinstance(value, str):
            value = self._bridge.ask("show", value, describe=safe_repr)
        print(value)

    def image(self, source: Any) -> None:
        """Shows the model an image: bytes, base64, a matplotlib figure, a PIL image or one from a tool."""
        figure = getattr(source, "figure", source)
        buffer = source if isinstance(source, io.BytesIO) else io.BytesIO()
        if hasattr(figure, "savefig"):
            render(figure, buffer)
        elif hasattr(source, "getpixel"):
            source.save(buffer, format="png")
        self._bridge.ask("image", buffer.getvalue() or source)

    def store(self, key: str, value: Any) -> None:
        """Keeps `value` for later runs of this session, if this run succeeds. None removes it."""
        self._bridge.ask("store", key, value)

    def load(self, key: str, default: Any = None) -> Any:
        """What `store` kept under `key`."""
        value = self._bridge.ask("load", key)
        return default if value is None else value

    def describe_tool(self, name: Any) -> Any:
        """A tool's full declaration."""
        return self._bridge.ask("describe_tool", getattr(name, "__name__", name))

    def search_tools(self, query: str, limit: int = 8) -> Any:
        """The tools that best match `query`, each with its name and declaration."""
        return self._bridge.ask("search_tools", query, limit)

    def last_output(self) -> Any:
        """The whole text of this session's latest result that was cut."""
        return self._bridge.ask("last_output")


def awaitable(name: str, named: Any, value: Any) -> Any:
    """Wraps `value` in `await name(...)`, unless the script has given that name to something of its own."""
    return _ready(value) if named is vars(builtins).get(name, builtins) else value


async def _ready(value: Any) -> Any:
    return value
