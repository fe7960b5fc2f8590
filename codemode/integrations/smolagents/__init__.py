"""smolagents: an executor for `CodeAgent`. Its code runs in a session, and its tools stay on the host."""

# ruff: noqa: E402
import io
from functools import partial
from typing import Any

from codemode.facade import CodeMode
from codemode.integrations.smolagents import last_block
from codemode.integrations.specs import with_images
from codemode.model_tool.content import remarks_on
from codemode.runtime.rendering import report_of
from codemode.runtime.result import Result
from codemode.runtime.session_state import SessionLost
from codemode.tools.arguments import Arguments
from codemode.tools.extras import require
from codemode.tools.images import Image
from codemode.tools.tool import Tool

require("smolagents", extra="smolagents")

import PIL.Image
from smolagents import AgentImage
from smolagents.local_python_executor import (
    DEFAULT_MAX_LEN_OUTPUT,
    CodeOutput,
    InterpreterError,
    PythonExecutor,
)
from smolagents.utils import truncate_content

_FINAL = "final_answer"
_IMAGE_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
# This script has no `await`, so its functions block, as smolagents' tools do, whichever step calls them.
_BARE_NAMES = """
def _bind(names, variables, answer):
    import builtins, importlib.util, sys

    has_pillow = importlib.util.find_spec("PIL")

    def convert(value, change):
        if (changed := change(value)) is not value:
            return changed
        if type(value) is dict:
            return {key: convert(item, change) for key, item in value.items()}
        return [convert(item, change) for item in value] if type(value) in (list, tuple) else value

    def from_pillow(value):
        if not isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
            return value
        import base64, io

        value.save(png := io.BytesIO(), format="png")
        return {"type": "image", "mimeType": "image/png", "data": base64.b64encode(png.getvalue()).decode()}

    def to_pillow(value):
        is_block = type(value) is dict and value.keys() == {"type", "mimeType", "data"}
        if not is_block or value["type"] != "image":
            return value
        import base64, io, PIL.Image

        return PIL.Image.open(io.BytesIO(base64.b64decode(value["data"])))

    def bare(tool):
        def call(*args, **kwargs):
            if not has_pillow:
                return tool(*args, **kwargs)
            return convert(tool(*convert(args, from_pillow), **convert(kwargs, from_pillow)), to_pillow)

        return call

    def finish(*args, **kwargs):
        if len(args) == 1 and not kwargs and answer:  # a lone dict is the answer, not the arguments
            args, kwargs = (), {answer: args[0]}
        bare(builtins.tools.final_answer)(*args, **kwargs)
        raise SystemExit

    own = globals()
    own.update({name: convert(own[name], to_pillow) for name in variables if has_pillow})
    own.update({name: finish if name == "final_answer" else bare(builtins.tools[name]) for name in names})

_bind(*_names)
"""


class CodeModeExecutor(PythonExecutor):  # type: ignore[misc]
    """Give one to each agent. They may share `mode`, which sets the policy, packages and limits."""

    def __init__(self, mode: CodeMode | None = None) -> None:
        self.state = {"_print_outputs": ""}  # where the agent looks for a failed step's output
        self._session = (mode or CodeMode()).session()
        self._tools: list[Tool] = []
        self._variables: dict[str, Any] = {}
        self._is_prepared = False
        self._answers: list[Any] = []

    def send_variables(self, variables: dict[str, Any]) -> None:
        self._variables = {name: _for_script(value) for name, value in variables.items()}
        self._prepare()  # now, so that a value which cannot be sent is the caller's error

    def send_tools(self, tools: dict[str, Any]) -> None:
        self._tools = [
            Tool(name, tool.description, _schema(tool.inputs), partial(self._call, name, tool))
            for name, tool in tools.items()
        ]
        self._is_prepared = False

    def __call__(self, code_action: str) -> CodeOutput:
        self.state["_print_outputs"], self._answers = "", []
        if not self._is_prepared:
            self._prepare()
        rewritten = last_block.keeping_its_value(code_action)
        try:
            result = self._session.run_sync(rewritten or code_action, tools=self._tools)
        except SessionLost as error:
            raise InterpreterError(f"Nothing was run. {self._start_again()}") from error
        logs = truncate_content(result.stdout + result.stderr, DEFAULT_MAX_LEN_OUTPUT)
        if result.ok and (remarks := remarks_on(result)):
            logs += f"{remarks}\n"
        self.state["_print_outputs"] = logs
        loss = f"\n{self._start_again()}" if self._session.is_lost else ""
        if rewritten and result.value is None and not loss:  # A failed step too must leave no value behind.
            assigned = self._session.run_sync(last_block.SHOW_ASSIGNED)
            result = assigned if result.ok else result
        if self._answers:
            return CodeOutput(self._answers[0], logs, is_final_answer=True)
        if not result.ok:
            raise InterpreterError(truncate_content(last_block.as_written(report_of(result))) + loss)
        return CodeOutput(_output(result), logs, is_final_answer=False)

    def cleanup(self) -> None:
        """Ends the worker. The agent calls this at the end of its `with` block."""
        self._session.reset()
        self._is_prepared = False

    def _start_again(self) -> str:
        self.cleanup()
        return "The sandbox has ended, so the variables of earlier steps are gone."

    def _prepare(self) -> None:
        answer = next((name for t in self._tools if t.name == _FINAL for name in t.parameters.names), None)
        inputs = {**self._variables, "_names": [[t.name for t in self._tools], [*self._variables], answer]}
        script = last_block.SET_UP + _BARE_NAMES
        try:
            result = self._session.run_sync(script, inputs=inputs, tools=self._tools)
        except SessionLost:
            self.cleanup()
            result = self._session.run_sync(script, inputs=inputs, tools=self._tools)
        if not result.ok:
            self.cleanup()
            raise InterpreterError(f"The agent's tools and variables could not be set up: {result.text}")
        self._is_prepared = True

    def _call(self, name: str, tool: Any, arguments: Arguments) -> Any:
        if self._answers:  # a bare `except:` has caught the exit
            raise RuntimeError("the final answer has been given")
        result = tool(**{key: with_images(value, _pillow) for key, value in arguments.items()})
        if name == _FINAL:
            return self._answers.append(result)
        return _for_script(result)


def _schema(inputs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Names alone: smolagents' types include "image" and "any", and its own executor checks none."""
    return {
        "type": "object",
        "properties": {name: {"description": about.get("description", "")} for name, about in inputs.items()},
        "required": [name for name, about in inputs.items() if not about.get("nullable")],
    }


def _output(result: Result) -> Any:
    """As in smolagents' own executor, a last statement that assigns shows what it assigned."""
    return next(iter(result.assigned.values())) if len(result.assigned) == 1 else result.value


def _for_script(value: Any) -> Any:
    if type(value) is dict:
        return {key: _for_script(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [*map(_for_script, value)]
    if not isinstance(value, PIL.Image.Image):
        return value
    png = io.BytesIO()
    (value.to_raw() if isinstance(value, AgentImage) else value).save(png, format="png")
    return Image(png.getvalue())


def _pillow(image: Image) -> PIL.Image.Image:
    return PIL.Image.open(io.BytesIO(image.data), formats=_IMAGE_FORMATS)
