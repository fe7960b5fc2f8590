"""How a tool that is running tells of its progress."""

from collections.abc import Callable
from contextvars import ContextVar

Reporter = Callable[[float, float | None, str | None], None]
"""Takes the work done, the total if it is known, and a message. Any thread may call it."""

reporter: ContextVar[Reporter | None] = ContextVar("reporter", default=None)
"""Set for a call whose run has somebody listening."""
