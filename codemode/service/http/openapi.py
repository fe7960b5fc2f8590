"""The OpenAPI document. Requests are described by the very types that read them."""

import re
from functools import cache
from importlib.metadata import version
from typing import Any, Literal

import msgspec
from msgspec import Struct

from codemode.judge import Verdict
from codemode.judge.fusion import RunCodeResponse
from codemode.runtime.result import CallStatus, Failure, Isolation, Status
from codemode.service.http.guard import OPEN_PATHS
from codemode.service.http.judging import JudgeRequest, RunCodeRequest
from codemode.service.http.messages import BYTES, JSON_LINES, Answer, RunRequest, ToolCallRequest, ToolRequest
from sandbox import Usage

_JSON = "application/json"


class StartedCall(Struct):
    id: int
    tool: str
    arguments: Any


class Call(StartedCall):
    status: CallStatus
    error: str | None
    pause_id: str | msgspec.UnsetType = msgspec.UNSET


class Image(Struct):
    mime_type: str
    data: bytes


class Result(Struct):
    """How the run ended. A script that fails still gets 200."""

    ok: bool
    status: Status
    value: Any
    stdout: str
    stderr: str
    error: Failure | None
    limit: str | None
    calls: list[Call]
    images: list[Image]
    files: dict[str, bytes]
    files_left_out: dict[str, str]
    exit_code: int | None
    refused_hosts: list[str]
    usage: Usage
    isolation: Isolation
    text: str
    pending: list[Call] | msgspec.UnsetType = msgspec.UNSET
    ledger: str | msgspec.UnsetType = msgspec.UNSET


class CaseGrade(Struct):
    verdict: Verdict
    message: str
    cpu_time: float
    peak_memory: int


class Grade(CaseGrade):
    """How the solution did. One that fails still gets 200."""

    format: int
    passed: bool
    stdout: str
    stderr: str
    score: float
    cases: list[CaseGrade]
    together: bool
    id: Any = None


class Problem(Struct):
    status: int
    message: str


class Refusal(Struct):
    error: Problem


class OpenedSession(Struct):
    id: str
    idle_timeout: float


class FileList(Struct):
    """The size in bytes of each regular file, by its name."""

    files: dict[str, int]


class OutputLine(Struct, tag="output"):
    stream: Literal["stdout", "stderr"]
    text: str


class CallStartedLine(Struct, tag="call_started"):
    call: StartedCall


class CallProgressLine(Struct, tag="call_progress"):
    call_id: int
    progress: float
    total: float | None
    message: str | None


class CallEndedLine(Struct, tag="call_ended"):
    call: Call


class ToolCallLine(Struct, tag="tool_call"):
    """A call to one of the client's tools. Post the answer to /v1/calls/{id}."""

    id: str
    tool: str
    arguments: Any


class HeartbeatLine(Struct, tag="heartbeat"):
    pass


class ResultLine(Struct, tag="result"):
    result: Result


class ErrorLine(Refusal, tag="error"):
    pass


Line = (
    OutputLine
    | CallStartedLine
    | CallProgressLine
    | CallEndedLine
    | ToolCallLine
    | HeartbeatLine
    | ResultLine
    | ErrorLine
)
_RAN = {_JSON: Result, JSON_LINES: Line}
_RAN_CODE = {_JSON: RunCodeResponse}
_OBJECT = {_JSON: dict[str, Any]}
_FILE = "/v1/sessions/{id}/files/{name}"
_OPERATIONS: list[tuple[str, str, str, str, type | None, int, dict[str, Any]]] = [
    ("post", "/v1/run", "run", "Run a script", RunRequest, 200, _RAN),
    ("post", "/v1/calls/{id}", "answer", "Answer a call to one of your tools", Answer, 204, {}),
    ("get", "/v1/tool", "getTool", "The tool to give a model", None, 200, _OBJECT),
    ("post", "/v1/tool", "describeTool", "The same, with options", ToolRequest, 200, _OBJECT),
    ("post", "/v1/tool/call", "callTool", "Run a model's call to that tool", ToolCallRequest, 200, _RAN),
    ("post", "/v1/sessions", "openSession", "Open a session", None, 201, {_JSON: OpenedSession}),
    ("delete", "/v1/sessions/{id}", "closeSession", "Close a session", None, 204, {}),
    ("post", "/v1/sessions/{id}/reset", "resetSession", "Forget a session's variables", None, 204, {}),
    ("get", "/v1/sessions/{id}/files", "listFiles", "List a session's files", None, 200, {_JSON: FileList}),
    ("put", _FILE, "putFile", "Store a file in a session", bytes, 204, {}),
    ("get", _FILE, "getFile", "Fetch a file from a session", None, 200, {BYTES: bytes}),
    ("delete", _FILE, "removeFile", "Remove a file from a session", None, 204, {}),
    ("post", "/v1/judge", "judge", "Grade a solution", JudgeRequest, 200, {_JSON: Grade}),
    ("post", "/run_code", "runCode", "Run a program, as SandboxFusion does", RunCodeRequest, 200, _RAN_CODE),
    ("get", "/v1/ping", "ping", "SandboxFusion's check of health", None, 200, {_JSON: str}),
    ("get", "/healthz", "health", "Whether the server takes runs", None, 200, _OBJECT),
    ("get", "/metrics", "metrics", "Prometheus metrics", None, 200, {"text/plain": str}),
]


@cache
def document() -> dict[str, Any]:
    schemas: dict[str, Any] = {}

    def content(kinds: dict[str, Any]) -> dict[str, Any]:
        if BYTES in kinds:  # msgspec would describe base64.
            return {"content": {BYTES: {"schema": {"type": "string", "format": "binary"}}}}
        found, components = msgspec.json.schema_components(
            kinds.values(), ref_template="#/components/schemas/{name}"
        )
        schemas.update(components)
        return {"content": {media: {"schema": one} for media, one in zip(kinds, found, strict=True)}}

    paths: dict[str, dict[str, Any]] = {}
    refused = {"description": "Refused; the message says why", **content({_JSON: Refusal})}
    for method, path, name, summary, body, status, kinds in _OPERATIONS:
        done = {"description": "Done", **(content(kinds) if kinds else {})}
        operation: dict[str, Any] = {"operationId": name, "summary": summary}
        if names := re.findall(r"{(\w+)}", path):
            operation["parameters"] = [
                {"name": one, "in": "path", "required": True, "schema": {"type": "string"}} for one in names
            ]
        if body:
            operation["requestBody"] = content({BYTES if body is bytes else _JSON: body})
        if path in OPEN_PATHS:
            operation["security"] = []
        operation["responses"] = {str(status): done, "4XX": refused, "503": refused}
        paths.setdefault(path, {})[method] = operation
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "codemode",
            "version": version("codemode-sandbox"),
            "description": "Runs scripts in a kernel sandbox. The Model Context Protocol is served at /mcp.",
        },
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
