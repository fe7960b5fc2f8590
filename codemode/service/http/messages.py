"""What clients send, and how every reply is written."""

import codecs
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from codemode.runtime.json_options import JsonOptions

T = TypeVar("T")
JSON_LINES = "application/x-ndjson"
BYTES = "application/octet-stream"
MAX_CLIENT_TOOLS = 1000


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class ClientTool(Strict):
    """A tool that the client runs. Its calls come in the stream as `tool_call` lines."""

    name: Annotated[str, Meta(min_length=1, max_length=128)]
    description: str = ""
    input_schema: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None
    read_only: bool = False


ClientTools = Annotated[tuple[ClientTool, ...], Meta(max_length=MAX_CLIENT_TOOLS)]


class Order(JsonOptions, kw_only=True):
    """What the two requests that run a script have in common."""

    session: Annotated[str | None, Meta(description="The id of the session to run in.")] = None
    tools: Annotated[ClientTools, Meta(description="The client's own tools. They need `stream`.")] = ()
    stream: Annotated[bool, Meta(description="Reply with events as JSON lines, and the result last.")] = False
    pause: Annotated[bool, Meta(description="Pause at a call that needs approval, and give a `ledger`.")] = (
        False
    )
    resume: Annotated[str | None, Meta(description="The `ledger` of an earlier result, to go on from.")] = (
        None
    )
    answers: Annotated[
        dict[str, bool], Meta(description="Whether each pending call is approved, by `pause_id`.")
    ] = msgspec.field(default_factory=dict)


class RunRequest(Order, kw_only=True):
    """Each of `limits` applies where it is stricter than the server's, and is in seconds or bytes."""

    script: Annotated[str, Meta(examples=["1 + 1"])]
    inputs: Annotated[dict[str, Any] | None, Meta(description="Each becomes a global variable.")] = None
    plain: bool = False


class ToolCallRequest(Order, kw_only=True):
    """A model's call to the tool. The other fields are as for a run."""

    arguments: Annotated[dict[str, Any] | str, Meta(description="As the model gave them.")]


class ToolRequest(Strict):
    format: Literal["anthropic", "openai", "openai_responses"] = "anthropic"
    for_session: Annotated[bool, Meta(description="Whether its calls will be made in a session.")] = False
    tools: ClientTools = ()


class Answer(Strict):
    """What a client's tool returned, or else why it failed."""

    value: Any = None
    error: str | None = None


def read(request: Request, kind: type[T]) -> T:
    body: bytes = request.scope["body"].removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.json.decode(body or b"{}", type=kind)
    except msgspec.ValidationError as error:
        problem = f"{error!s:.500}; /openapi.json lists the fields"
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        problem = f"the body must be JSON in UTF-8: {error}"
    except RecursionError:
        problem = "the body is nested too deeply"
    raise HTTPException(400, problem)


@contextmanager
def blaming_the_client() -> Iterator[None]:
    """For checks of what the client sent. Nothing in it may start a sandbox, which raises these too."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise HTTPException(400, f"{error!s:.1000}") from None
    except RecursionError:
        raise HTTPException(400, "the request is nested too deeply") from None


def reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def overloaded(what: str) -> HTTPException:
    return HTTPException(429, f"{what}; try again shortly", {"Retry-After": "1"})


def describe(refusal: HTTPException) -> dict[str, Any]:
    return {"error": {"status": refusal.status_code, "message": refusal.detail}}


def refusal_reply(refusal: HTTPException) -> Response:
    return reply(describe(refusal), refusal.status_code, refusal.headers)
