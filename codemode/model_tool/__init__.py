"""The one tool that a model is given."""

import json
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Unpack

import sandbox
from codemode.model_tool.history import UNKNOWN_RESUME_ID, History
from codemode.model_tool.providers import ProviderShapes
from codemode.runtime.engine import Engine, RunOptions
from codemode.runtime.result import Failure, Result
from codemode.runtime.session_state import SessionLost, SessionPaused, SessionState
from codemode.runtime.workers.environment import time_zone
from codemode.tools.catalogue import Catalogue
from codemode.tools.tool import ToolLike, name_of

if TYPE_CHECKING:
    from codemode.tools.description import Mode, Setting

__all__ = ["History", "ModelTool"]

Arguments = Mapping[str, Any] | str
"""As the model gave them: an object, or its JSON text."""


class _Turn:
    """One script from the model, on its way."""

    def __init__(
        self, script: str, resume_id: str | None = None, resumed: Result | str | None = None
    ) -> None:
        self.script, self.resume_id, self.resumed = script, resume_id, resumed
        self.was_reset = False


class ModelTool(ProviderShapes):
    """The one tool that a model is given. It takes a script, and its description declares the other tools.

    Make one with `CodeMode.tool` or `Session.tool`, which say what `mode`, `budget` and `tools` mean. They
    supply the `engine` that runs the scripts and, in a session, the `session` and its `history` of runs.
    """

    name = "codemode"

    def __init__(
        self,
        engine: Engine,
        mode: "Mode",
        session: SessionState | None = None,
        history: History | None = None,
        *,
        budget: int | None = None,
        tools: Iterable[ToolLike] = (),
    ) -> None:
        from codemode.tools.description import BUDGET, check_budget

        if mode not in ("on", "only"):
            raise ValueError(f"mode must be 'on' or 'only', not {mode!r}")
        self.mode = mode
        self.budget = BUDGET if budget is None else check_budget(budget)
        self._engine, self._session, self._history = engine, session, history
        self._tools = engine.inventory.for_user(self._others(tools))
        self._described: tuple[Catalogue | None, str] = None, ""

    @property
    def description(self) -> str:
        """The text that tells a model how to write scripts, and which tools they can call."""
        catalogue, described = self._catalogue, self._described
        if described[0] is not catalogue:
            self._described = described = catalogue, self._describe(catalogue)
        return described[1]

    def description_with(self, tools: Iterable[ToolLike]) -> str:
        """The description for calls that will add `tools`."""
        return self._describe(self._engine.inventory.catalogue_with(self._all(tools)))

    @property
    def input_schema(self) -> dict[str, Any]:
        """The JSON Schema of its arguments: a `script` and, in a session, a `resume` id."""
        properties = {"script": {"type": "string", "description": "The script's source code"}}
        if self._session:
            properties["resume"] = {
                "type": "string",
                "description": "The resume id of a failed run, when this script is its corrected version",
            }
        return {
            "type": "object",
            "properties": properties,
            "required": ["script"],
            "additionalProperties": False,
        }

    def split_definition(self, most: int) -> tuple[str, dict[str, Any]]:
        """The description and the input schema, for a client that cuts descriptions at `most` characters.

        What does not fit goes in the description of the `script` parameter.
        """
        from codemode.tools.description import describe_in_two

        catalogue, schema = self._catalogue, self.input_schema
        description, rest = describe_in_two(catalogue, self._setting(), self.budget, most)
        if rest:
            schema["properties"]["script"]["description"] = rest
        return description, schema

    @property
    def read_only(self) -> bool:
        """Whether no script can change anything without an approval."""
        engine = self._engine
        is_strict = engine.policy == sandbox.Policy.load("strict") and engine.backend != "unsafe-none"
        return is_strict and all(tool.is_known_harmless or engine.gate.asks(tool) for tool in self._catalogue)

    async def call(self, arguments: Arguments, **options: Unpack[RunOptions]) -> Result:
        """Runs the script in the model's `arguments`, which are an object or its JSON text.

        Arguments that make no sense give a failed Result for the model to read. The `options`, such as
        `tools`, `files`, `on_event` and `approve`, are those of `CodeMode.run`. To go on from a paused
        result, give the same `arguments`, and that result or its ledger as `resume`.
        """
        await self._engine.open_async()
        if isinstance(turn := self._begin(arguments, options), Result):
            return turn
        while True:
            try:
                return self._finish(turn, await self._engine.run(turn.script, self._session, options))
            except SessionPaused as error:
                return self._put_off(turn, error)
            except SessionLost:
                if not self._reset(turn):
                    raise

    def call_sync(self, arguments: Arguments, **options: Unpack[RunOptions]) -> Result:
        """Like `call`, with the same parameters, but blocks."""
        if isinstance(turn := self._begin(arguments, options), Result):
            return turn
        while True:
            try:
                return self._finish(turn, self._engine.run_sync(turn.script, self._session, options))
            except SessionPaused as error:
                return self._put_off(turn, error)
            except SessionLost:
                if not self._reset(turn):
                    raise

    @property
    def _catalogue(self) -> Catalogue:
        return self._engine.inventory.catalogue_with(self._tools)

    def _all(self, added: Iterable[ToolLike]) -> Iterable[ToolLike]:
        return self._tools.plus(self._others(added))

    def _describe(self, catalogue: Catalogue) -> str:
        from codemode.tools.description import describe

        return describe(catalogue, self._setting(), self.budget)

    def _setting(self) -> "Setting":
        from codemode.tools.description import Setting

        engine = self._engine
        return Setting(
            language=engine.language,
            version=_version(engine),
            packages=engine.packages,
            isolation=_isolation(engine.policy, engine.backend),
            has_network=engine.policy.network != "deny",
            has_files=bool(engine.policy.scratch) and engine.policy.working_directory == "none",
            time_zone=time_zone(),
            timeout=engine.limits.timeout,
            persistent=self._session is not None,
            has_mcp_tools=engine.inventory.servers is not None,
            mode=self.mode,
        )

    def _others(self, tools: Iterable[ToolLike]) -> list[ToolLike]:
        """A framework may pass all its tools, and a script must not start scripts."""
        return [tool for tool in tools if name_of(tool) != self.name]

    def _begin(self, arguments: Arguments, options: RunOptions) -> _Turn | Result:
        """Completes `options` with this tool's own tools, and with the run that the model wants resumed."""
        options["tools"] = self._all(options.get("tools", ()))
        try:
            given = json.loads(arguments) if isinstance(arguments, str) else arguments
            turn = self._read(given, options.get("resume"))
        except json.JSONDecodeError as error:
            problem = f"The arguments are not valid JSON: {error}."
        except (ValueError, RecursionError) as error:
            problem = str(error)
        else:
            options["resume"] = turn.resumed
            return turn
        return Result(
            "error", self._engine.isolation, error=Failure("InvalidInput", f"{problem} Nothing was run.")
        )

    def _read(self, arguments: object, resume: Result | str | None) -> _Turn:
        if not isinstance(arguments, Mapping) or not isinstance(arguments.get("script"), str):
            raise ValueError('Give the source code as a string: {"script": "..."}.')
        for key in arguments.keys() - {"script", "resume"}:
            raise ValueError(f"There is no parameter {key!r:.50}; put everything in `script`.")
        if (resume_id := arguments.get("resume")) in (None, ""):
            return _Turn(arguments["script"], None, resume)
        if resume is not None:  # It already holds the run that the model named.
            return _Turn(arguments["script"], str(resume_id), resume)
        if self._history and (resumed := self._history.take(str(resume_id))):
            return _Turn(arguments["script"], resume_id, resumed)
        raise ValueError(UNKNOWN_RESUME_ID.format(resume_id))

    def _put_off(self, turn: _Turn, error: SessionPaused) -> Result:
        if self._history and turn.resume_id and isinstance(turn.resumed, Result):
            self._history.put_back(turn.resume_id, turn.resumed)
        return Result("error", self._engine.isolation, error=Failure("SessionPaused", str(error)))

    def _reset(self, turn: _Turn) -> bool:
        if self._session is None or turn.was_reset:
            return False
        if self._session.lost:  # or else a call beside this one has just seen to it
            self._session.reset()
        turn.was_reset = True
        return True

    def _finish(self, turn: _Turn, result: Result) -> Result:
        if self._session is None or self._history is None:
            return result
        notes = result.notes
        lost = "variables and files" if self._engine.policy.scratch else "variables"
        if turn.was_reset:
            notes.append(
                f"The session was reset before this script: earlier {lost} are gone, the store is kept."
            )
        if self._session.lost:
            notes.append("This ended the sandbox, so the session will be reset and its variables are gone.")
        self._history.add(turn.script, turn.resume_id, result)
        return result


def _version(engine: Engine) -> tuple[int, ...]:
    """As much of the interpreter's version as decides what a script can use."""
    if engine.language == "python":
        return (sandbox.python(engine.interpreter).version if engine.interpreter else sys.version_info)[:2]
    from codemode.runtime.workers.node import find_node

    try:
        return (int(find_node(engine.interpreter, engine.backend).version.partition(".")[0]),)
    except sandbox.SandboxUnavailable:  # A description needs no sandbox, and a run will report this.
        return ()


def _isolation(policy: sandbox.Policy, backend: object) -> str:
    if backend == "unsafe-none":
        return "The script is not sandboxed."
    if policy == sandbox.Policy.load("strict"):
        return "The sandbox has no network, no files and no subprocesses: only tools reach the outside."
    packages = " Every installed package can be imported." if policy.packages else ""
    return f"The sandbox {policy.describe().removeprefix(f'policy {policy.name!r} ')}.{packages}"
