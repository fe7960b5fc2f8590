"""A session: runs that share one worker, and so their variables."""

import weakref
from typing import TYPE_CHECKING, Self

from codemode.model_tool import History, ModelTool
from codemode.runner import Finished, Runner
from codemode.runtime.engine import Engine
from codemode.runtime.session_state import SessionState

if TYPE_CHECKING:
    from codemode.tools.description import Mode


class Session(Runner):
    """Its runs take turns. It holds a worker from its first run until it is reset or closed."""

    _state: SessionState

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, SessionState())
        self._history = History()
        weakref.finalize(self._history, self._state.reset)  # Its model tools hold the history too.

    def tool(self, *, mode: "Mode" = "only", budget: int | None = None) -> ModelTool:
        """As `CodeMode.tool`, but its scripts share this session's variables, store and resume ids."""
        return ModelTool(self._engine, mode, self._state, self._history, budget=budget)

    @property
    def is_lost(self) -> bool:
        """Whether a run has found its worker dead, so that the next would raise SessionLost."""
        return self._state.lost is not None

    def reset(self) -> Finished:
        """Forgets the variables, and makes a lost session usable again. The store stays."""
        self._state.reset()
        return Finished()

    def close(self) -> Finished:
        self._state.close()
        return Finished()

    def __enter__(self) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self
