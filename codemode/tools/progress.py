"""How a tool that is running tells of its progress."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

Reporter = Callable[[float, float | None, str | None], None]
"""Takes the work done, the total if it is known, and a message. Any thread may call it."""

reporter: ContextVar[Reporter | None] = ContextVar("reporter", default=None)
"""Set for a call whose run has somebody listening."""


def reporting(handler: Callable[[Any], Any], report: Reporter) -> Callable[[Any], Any]:
    """The async `handler`, with `report` as its reporter."""

    async def call(arguments: Any) -> Any:
        reporter.set(report)  # Each call has a context of its own.
        return await handler(arguments)

    return call
