"""Runs a program as SandboxFusion's `run_code` does, for the trainers that speak its API."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import sandbox
from codemode.judge.jobs import Jobs, breach
from codemode.judge.programs import COMPILER_LIMITS, Program, read_files, succeeded
from codemode.judge.worker import Worker

_KILLED = 137


@dataclass
class CommandRunResult:
    """How the compiler or the program ended."""

    status: Literal["Finished", "TimeLimitExceeded"]
    execution_time: float
    return_code: int | None
    stdout: str
    stderr: str


@dataclass
class RunCodeResponse:
    """`Failed` is the program's fault, and `SandboxError` is the server's."""

    status: Literal["Success", "Failed", "SandboxError"]
    message: str = ""
    compile_result: CommandRunResult | None = None
    run_result: CommandRunResult | None = None
    executor_pod_name: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)


def run_code(
    jobs: Jobs,
    *,
    language: str,
    code: str,
    stdin: bytes,
    files: Mapping[str, bytes],
    fetch_files: list[str],
    compile_timeout: float,
    limits: sandbox.Limits,
) -> RunCodeResponse:
    program, response = Program(jobs, language, code, files), RunCodeResponse("Failed")
    if program.is_compiled:
        timeout = min(compile_timeout, COMPILER_LIMITS.timeout or compile_timeout)
        with program.compiling(replace(COMPILER_LIMITS, timeout=timeout)) as worker:
            response.compile_result = _result(worker)
            if not succeeded(worker):
                return response
    with program.running(stdin, limits, keep_files=bool(fetch_files)) as worker:
        response.status, response.run_result = "Success" if succeeded(worker) else "Failed", _result(worker)
        plain_names = {path: path.removeprefix("./") for path in fetch_files}
        found = read_files(worker, *plain_names.values()) if fetch_files else {}
        response.files = {path: found[name] for path, name in plain_names.items() if name in found}
    return response


def _result(worker: Worker) -> CommandRunResult:
    stdout, stderr = (stream.decode(errors="replace") for stream in (worker.stdout, worker.stderr))
    seconds = worker.usage.wall_time
    if not (passed := breach(worker)):
        return CommandRunResult(
            "Finished", seconds, worker.exit.exit_code if worker.exit else _KILLED, stdout, stderr
        )
    if passed[0] == "time_limit":
        return CommandRunResult("TimeLimitExceeded", seconds, None, stdout, stderr)
    return CommandRunResult(
        "Finished", seconds, _KILLED, stdout, f"{stderr}\nKilled: {passed[1]}".lstrip("\n")
    )
