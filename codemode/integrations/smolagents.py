"""smolagents: an executor for `CodeAgent`. Its code runs in a session, and its tools stay on the host."""

# ruff: noqa: E402
import io
from functools import partial
from typing import Any

from codemode.facade import CodeMode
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
def _bind(name, tool):
    def call(*args, **kwargs):
        return tool(*args, **kwargs)

    def finish(*args, **kwargs):
        if len(args) == 1 and not kwargs and answer:  # a lone dict is the answer, not the arguments
            args, kwargs = (), {answer: args[0]}
        tool(*args, **kwargs)
        raise SystemExit

    answer = _answer
    globals()[name] = finish if name == "final_answer" else call

for _name in _names:
    _bind(_name, __import__("builtins").tools[_name])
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
        try:
            result = self._session.run_sync(code_action, tools=self._tools)
        except SessionLost as error:
            raise InterpreterError(f"Nothing was run. {self._start_again()}") from error
        logs = truncate_content(result.stdout + result.stderr, DEFAULT_MAX_LEN_OUTPUT)
        self.state["_print_outputs"] = logs
        loss = f"\n{self._start_again()}" if self._session.is_lost else ""
        if self._answers:
            return CodeOutput(self._answers[0], logs, is_final_answer=True)
        if not result.ok:
            raise InterpreterError(truncate_content(report_of(result)) + loss)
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
        inputs = {**self._variables, "_names": [tool.name for tool in self._tools], "_answer": answer}
        try:
            result = self._session.run_sync(_BARE_NAMES, inputs=inputs, tools=self._tools)
        except SessionLost:
            self.cleanup()
            result = self._session.run_sync(_BARE_NAMES, inputs=inputs, tools=self._tools)
        if not result.ok:
            self.cleanup()
            raise InterpreterError(f"The agent's tools and variables could not be set up: {result.text}")
        self._is_prepared = True

    def _call(self, name: str, tool: Any, arguments: Arguments) -> Any:
        if self._answers:  # a bare `except:` has caught the exit
            raise RuntimeError("the final answer has been given")
        result = tool(**{key: _for_host(value) for key, value in arguments.items()})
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
    if not isinstance(value, PIL.Image.Image):
        return value
    png = io.BytesIO()
    (value.to_raw() if isinstance(value, AgentImage) else value).save(png, format="png")
    return Image(png.getvalue())


def _for_host(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"type", "mimeType", "data"} and value["type"] == "image":
        return PIL.Image.open(io.BytesIO(Image.parse(value).data), formats=_IMAGE_FORMATS)
    return value
