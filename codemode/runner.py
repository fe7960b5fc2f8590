"""`run` and `run_sync`, which a `CodeMode` and its sessions share."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Unpack

from codemode.runtime.engine import Engine, RunOptions
from codemode.runtime.result import Result
from codemode.runtime.session_state import SessionState


class Finished:
    """What `close` and `reset` return. Their work is done, so awaiting it is allowed but not needed."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class Runner(ABC):
    def __init__(self, engine: Engine, session: SessionState | None) -> None:
        self._engine, self._state = engine, session

    async def run(self, script: str, **options: Unpack[RunOptions]) -> Result:
        """Runs `script`. Whatever it does wrong is in the Result, and cancelling this kills it."""
        return await self._engine.run(script, self._state, options)

    def run_sync(self, script: str, **options: Unpack[RunOptions]) -> Result:
        """Like `run`, but blocks. Async tools run on an event loop of our own."""
        return self._engine.run_sync(script, self._state, options)

    @abstractmethod
    def close(self) -> Finished: ...

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aexit__(self, *_: object) -> None:
        self.close()
