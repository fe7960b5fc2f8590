"""A session: runs that share one worker, and so their variables."""

import weakref
from typing import TYPE_CHECKING, Self

from codemode.model_tool import History, ModelTool
from codemode.runner import Finished, Runner
from codemode.runtime.seat import Seat

if TYPE_CHECKING:
    from codemode.facade import CodeMode
    from codemode.tools.description import Mode


class Session(Runner):
    """Its runs take turns. It holds a worker from its first run until it is reset or closed."""

    _seat: Seat

    def __init__(self, mode: "CodeMode") -> None:
        self._owner = mode
        self._seat = Seat()
        self._history = History()
        weakref.finalize(self, self._seat.vacate)

    @property
    def _mode(self) -> "CodeMode":
        return self._owner

    def tool(self, *, mode: "Mode" = "only") -> ModelTool:
        """What a model is given. Its scripts share this session's variables, store and resume ids."""
        return ModelTool(self._owner, self, mode)

    def reset(self) -> Finished:
        """Forgets the variables, and makes a lost session usable again. The store stays."""
        self._seat.vacate()
        return Finished()

    def close(self) -> Finished:
        self._seat.is_closed = True
        return self.reset()

    def __enter__(self) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self
