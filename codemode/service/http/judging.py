"""`POST /v1/judge`, and SandboxFusion's `POST /run_code`. Their requests queue, and are not refused."""

import logging
import os
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, TypeVar

import anyio
import msgspec
from msgspec import Meta
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

import sandbox
from codemode import CodeMode
from codemode.judge import Grade, Judge, LanguageUnavailable
from codemode.judge.fusion import RunCodeResponse, run_code
from codemode.judge.grading import grade
from codemode.judge.jobs import Jobs
from codemode.judge.languages import language_named
from codemode.judge.task import MIB, BadTask, as_bytes, checked_task, full_limits
from codemode.runtime.files.content import checked_files
from codemode.runtime.json_options import Base64, decode_file
from codemode.runtime.observers import status_of
from codemode.runtime.observers.audit import AuditLog
from codemode.service.http.admission import Admission
from codemode.service.http.lifetimes import cancelled_on_departure
from codemode.service.http.messages import Strict, blaming_the_client, read, reply

HEARTBEAT_SECONDS = 3
_Seconds = Annotated[float, Meta(gt=0, le=1e9)]
T = TypeVar("T", Grade, RunCodeResponse)
_log = logging.getLogger("codemode")


class JudgeRequest(Strict):
    """A task, with the keywords of `Judge.grade`. No limit can be above the server's."""

    solution: Annotated[str, Meta(examples=["def add(a, b): return a + b"])]
    language: str = "python"
    tests: Annotated[str | None, Meta(examples=["assert add(1, 2) == 3"])] = None
    setup: str | None = None
    entry_point: str | None = None
    cases: list[dict[str, Any]] | None = None
    all_cases: bool = False
    tolerance: float | dict[str, float] | None = None
    ignore_case: bool = False
    exact_spacing: bool = False
    checker: str | None = None
    together: bool = False
    limits: dict[str, float | str | None] | None = None
    id: Annotated[Any, Meta(description="It comes back in the grade.")] = None


class RunCodeRequest(msgspec.Struct, kw_only=True):
    """As SandboxFusion takes it. Files are in base64, and a memory limit of -1 is the server's."""

    code: Annotated[str, Meta(examples=["print(1)"])]
    language: Annotated[str, Meta(examples=["python"])]
    stdin: str | None = None
    compile_timeout: _Seconds = 10
    run_timeout: _Seconds = 10
    memory_limit_MB: Annotated[int, Meta(le=2**40)] | None = -1
    files: dict[str, Base64 | None] = {}
    fetch_files: list[str] = []


def judge_like(cm: CodeMode) -> Judge:
    """A judge on the same backend, Python and packages. Solutions get none of what `cm`'s policy grants."""
    interpreter = cm.interpreter if cm.language == "python" else None
    return Judge(
        backend=cm.backend, interpreter=interpreter, packages=cm.packages or None, workers=cm.workers
    )


class Judging:
    """The routes of `judge`. They keep to the limits of `cm`, and write to its audit log."""

    def __init__(self, judge: Judge, cm: CodeMode, admission: Admission) -> None:
        self._judge, self._ceiling, self._admission = judge, cm.limits, admission
        self._audit_logs = [observer for observer in cm.observers if isinstance(observer, AuditLog)]
        for log in self._audit_logs:
            log.check_hidden_under(judge.policy)

    def routes(self) -> list[Route]:
        return [
            Route("/v1/judge", self._grade, methods=["POST"]),
            Route("/run_code", self._run_code, methods=["POST"]),
            Route("/v1/ping", self._ping),
        ]

    def _capped(self, limits: sandbox.Limits) -> sandbox.Limits:
        lowered = self._ceiling.lowered(**vars(limits))
        return replace(limits, **{name: getattr(lowered, name) for name in vars(limits)})

    async def _on_record(self, work: Callable[[Jobs], T], limits: sandbox.Limits, **subject: object) -> T:
        """Does `work` in its turn, between two records in the audit log."""
        run, policy = secrets.token_hex(16), vars(self._judge.policy)
        for log in self._audit_logs:
            log.write("judge_started", run, pid=os.getpid(), **subject, policy=policy, limits=vars(limits))
        ending: dict[str, object] = {}
        try:
            outcome = await self._judge.in_turn(work)
            ending = {
                "status": outcome.verdict if isinstance(outcome, Grade) else outcome.status,
                "error": None,
            }
            return outcome
        except BaseException as error:
            ending = {
                "status": status_of(error),
                "error": {"type": type(error).__name__, "message": str(error)},
            }
            raise
        finally:
            for log in self._audit_logs:
                log.write("judge_ended", run, **ending)

    async def _ping(self, request: Request) -> Response:
        self._admission.check_open()
        return reply("pong")

    async def _grade(self, request: Request) -> ASGIApp:
        options = msgspec.structs.asdict(read(request, JudgeRequest))
        labels = {} if (id := options.pop("id")) is None else {"id": id}
        with blaming_the_client():
            task = checked_task(options, self._judge.limits)
        task = replace(task, limits=self._capped(task.limits))
        subject = {"route": "/v1/judge", "language": task.language, "script": task.solution}
        subject |= {name: options[name] for name in ("setup", "tests", "checker", "together")}

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with self._admission.without_bound():
                try:
                    outcome = await self._on_record(partial(grade, task=task), task.limits, **subject)
                except BadTask as error:
                    raise HTTPException(400, str(error)) from None
                except LanguageUnavailable as error:
                    raise HTTPException(503, _unavailable(task.language, error)) from None
                await reply(labels | outcome.to_dict())(scope, receive, send)

        return cancelled_on_departure(respond)

    async def _run_code(self, request: Request) -> ASGIApp:
        order = read(request, RunCodeRequest)
        try:
            language = language_named(order.language)
        except ValueError as error:
            return reply(RunCodeResponse("SandboxError", str(error)))
        named: dict[str, float | None] = {"timeout": order.run_timeout, "cpu_time": None}
        named["memory"] = order.memory_limit_MB * MIB if (order.memory_limit_MB or 0) > 0 else None  # type: ignore[operator]
        with blaming_the_client():
            given = {path: decode_file(path, text) for path, text in order.files.items() if text is not None}
            files = {path: as_bytes(data) for path, data in checked_files(given, self._judge.policy).items()}
        limits = self._capped(full_limits(named))
        subject = {"route": "/run_code", "language": language, "script": order.code}
        sizes = {path: len(data) for path, data in files.items()}
        work = partial(
            run_code, language=language, code=order.code, stdin=as_bytes(order.stdin or ""), files=files,
            fetch_files=order.fetch_files, compile_timeout=order.compile_timeout, limits=limits,
        )  # fmt: skip

        async def run() -> RunCodeResponse:
            try:
                return await self._on_record(work, limits, **subject, files=sizes)
            except LanguageUnavailable as error:
                return RunCodeResponse("SandboxError", _unavailable(language, error))
            except (sandbox.SandboxUnavailable, OSError) as error:
                _log.error("a request failed: %s", error)
                return RunCodeResponse("SandboxError", "the server cannot run programs now; its log says why")

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with self._admission.without_bound():
                await _reply_patiently(run, scope, receive, send)

        return cancelled_on_departure(respond)


def _unavailable(language: str, error: LanguageUnavailable) -> str:
    """The cause may name the host's paths, so it goes to the operator and not to the client."""
    _log.error("a request failed: %s", error)
    return f"this server cannot run {language}; its log says why"


async def _reply_patiently(
    run: Callable[[], Awaitable[object]], scope: Scope, receive: Receive, send: Send
) -> None:
    """Sends spaces, which JSON ignores, for as long as `run` takes.

    Trainers give up on a server that is silent for little more than the program's timeouts, and score the
    case as failed. In a long queue that would turn a right solution into a wrong one.
    """
    outcomes: list[object] = []
    done, has_begun = anyio.Event(), False

    async def work() -> None:
        outcomes.append(await run())
        done.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(work)
        while not done.is_set():
            with anyio.move_on_after(HEARTBEAT_SECONDS) as wait:
                await done.wait()
            if wait.cancelled_caught:
                if not has_begun:
                    headers = [(b"content-type", b"application/json")]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                has_begun = True
                await send({"type": "http.response.body", "body": b" ", "more_body": True})
    if has_begun:
        await send({"type": "http.response.body", "body": msgspec.json.encode(outcomes[0])})
    else:
        await reply(outcomes[0])(scope, receive, send)
