"""A session: runs that share one worker, and so their variables and files."""

import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import IO, TYPE_CHECKING, Any, BinaryIO, Self, cast

from codemode.model_tool import History, ModelTool
from codemode.runner import Finished, Runner
from codemode.runtime.engine import Engine
from codemode.runtime.files.content import (
    Content,
    checked,
    parts_of,
    pieces_of,
    pieces_of_stream,
    require_scratch,
)
from codemode.runtime.files.folder import Upload, WorkingFolder, no_such_file
from codemode.runtime.result import Result
from codemode.runtime.session_state import SessionState
from codemode.tools.tool import ToolLike

if TYPE_CHECKING:
    from codemode.tools.description import Mode


class Session(Runner):
    """Runs that share one worker, and so their variables and files. They take turns.

    Make one with `CodeMode.session`, which supplies the `engine`. Its `tools` are added to all of its runs.
    It holds a worker from its first run until it is reset or closed.
    """

    _state: SessionState

    def __init__(self, engine: Engine, tools: Iterable[ToolLike] = ()) -> None:
        super().__init__(engine, SessionState(), tools)
        self._history = History()
        weakref.finalize(self._history, self._state.reset)  # Its model tools hold the history too.

    def tool(
        self, *, tools: Iterable[ToolLike] = (), mode: "Mode" = "only", budget: int | None = None
    ) -> ModelTool:
        """What a model is given. Its scripts share this session's tools, variables, store and resume ids.

        `tools`, `mode` and `budget` are as for `CodeMode.tool`.
        """
        return ModelTool(
            self._engine, mode, self._state, self._history, budget=budget, tools=self._tools.plus(tools)
        )

    @property
    def is_lost(self) -> bool:
        """Whether a run has found its worker dead, so that the next would raise SessionLost."""
        return self._state.lost is not None

    @property
    def paused(self) -> Result | None:
        """The result of the script that is paused, if one is. No other runs until that is resumed."""
        parked = self._state.parked
        return parked.result() if parked else None

    def put_file(self, name: str, content: Content | IO[Any]) -> None:
        """Stores a file under `name`, a relative path in the session's working folder.

        `content` is bytes, text, a `Path` to copy or a stream to read. Like the other methods for files,
        this blocks, so async code calls it on a thread.
        """
        what = f"the file {name!r}"
        if hasattr(content, "read"):
            pieces: Iterable[bytes | memoryview] = pieces_of_stream(cast(IO[Any], content), what)
        else:
            pieces = pieces_of(checked(content, what))
        with self.create_file(name) as file:
            for piece in pieces:
                file.write(piece)

    def create_file(self, name: str) -> AbstractContextManager[Upload]:
        """For a `with` block that calls `write(bytes)`. The file gets its `name` only if the block succeeds.

        Raises ValueError for a bad name, and its subclass NoRoom if scratch space cannot hold the file.
        """
        parts_of(name)
        return self._engine.folder_of(self._state).create(name)

    def open_file(self, name: str) -> BinaryIO:
        """Opens the regular file with this `name` for reading, or raises FileNotFoundError."""
        return self._folder_with(name).open(name)

    def remove_file(self, name: str) -> None:
        """Deletes the file with this `name`, or raises FileNotFoundError."""
        self._folder_with(name).remove(name)

    def list_files(self) -> dict[str, int]:
        """The size in bytes of each regular file in the working folder, by its name."""
        require_scratch(self._engine.policy)
        return folder.sizes() if (folder := self._state.folder) else {}

    def _folder_with(self, name: str) -> WorkingFolder:
        require_scratch(self._engine.policy)
        parts_of(name)
        if folder := self._state.folder:
            return folder
        raise no_such_file(name)

    def reset(self) -> Finished:
        """Forgets the variables and files, and makes a lost session usable again. The store stays."""
        self._state.reset()
        return Finished()

    def close(self) -> Finished:
        """Ends the session for good. Its worker is killed, and its variables and files are lost."""
        self._state.close()
        return Finished()

    def __enter__(self) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self
