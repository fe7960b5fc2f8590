"""`run` and `run_sync`, which a `CodeMode` and its sessions share."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from typing import Unpack

from codemode.runtime.engine import Engine, RunOptions
from codemode.runtime.result import Result
from codemode.runtime.session_state import SessionState
from codemode.tools.tool import ToolLike


class Finished:
    """What `close` and `reset` return. Their work is done, so awaiting it is allowed but not needed."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class Runner(ABC):
    def __init__(self, engine: Engine, session: SessionState | None, tools: Iterable[ToolLike] = ()) -> None:
        self._engine, self._state, self._tools = engine, session, engine.inventory.for_user(tools)

    async def run(self, script: str, **options: Unpack[RunOptions]) -> Result:
        """Runs the source in `script`. Whatever it does wrong is in the Result. Cancelling this kills it.

        These `options` give it data. Each of `inputs` becomes a global variable. `files` maps names in its
        working folder to bytes, text or a `Path` to copy, and `stdin` is its standard input. With `plain`, it
        runs as `python main.py` would, with no tools and no value.

        `tools` are added for this run, and `limits` changes those limits that it names. `approve` is this
        run's approver, and `on_event` is given its output and its calls as they happen.

        `resume` is an earlier Result, or its `ledger`, whose calls are not to be made again. `checkpoint` is
        given the ledger a line at a time, to store in case this process dies.
        """
        return await self._engine.run(script, self._state, self._with_tools(options))

    def run_sync(self, script: str, **options: Unpack[RunOptions]) -> Result:
        """Like `run`, with the same `script` and `options`, but blocks.

        Async tools run on an event loop of our own.
        """
        return self._engine.run_sync(script, self._state, self._with_tools(options))

    def _with_tools(self, options: RunOptions) -> RunOptions:
        return {**options, "tools": self._tools.plus(options.get("tools") or ())} if self._tools else options

    @abstractmethod
    def close(self) -> Finished: ...

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aexit__(self, *_: object) -> None:
        self.close()
