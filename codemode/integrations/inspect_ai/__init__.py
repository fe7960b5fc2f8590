"""Inspect: the sandbox provider `codemode`, for evaluations on machines that have no Docker."""

# ruff: noqa: E402
import errno
import os
import pwd
from contextlib import suppress
from typing import Any, Literal, overload

import anyio
from pydantic import BaseModel, ConfigDict

import sandbox
from codemode.integrations.inspect_ai.client import Client, Stopped, Tail
from codemode.tools.extras import require
from sandbox import checks
from sandbox.launcher import check_environment, checked_arguments

require("inspect_ai", extra="inspect")

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

_CANNOT_EXECUTE, _NOT_FOUND, _KILLED = 126, 127, 137
_FILE_SECONDS = 600


class CodeModeConfig(BaseModel):
    """A sample's sandbox.

    `policy` is a profile's name or file, and `backend` is as for `sandbox.run`. `memory`, in bytes, and
    `processes` bound all of the sample's commands together.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    policy: str = "workspace"
    backend: str = "auto"
    memory: int | None = sandbox.Limits.memory
    processes: int | None = sandbox.Limits.processes


@sandboxenv(name="codemode")
class CodeModeSandboxEnvironment(SandboxEnvironment):
    """One sandbox for each sample. `config` is a `CodeModeConfig`, or just its `policy`.

    Files are read and written from inside, so no path or link that a model chose is opened on the host.
    """

    def __init__(self, config: SandboxEnvironmentConfigType | None = None) -> None:
        super().__init__()
        if not isinstance(config, CodeModeConfig):
            config = CodeModeConfig.model_validate({} if config is None else {"policy": config})
        limits = sandbox.Limits(memory=config.memory, processes=config.processes)
        self._client = Client(sandbox.Policy.load(config.policy), limits, config.backend)

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return CodeModeConfig.model_validate(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        environment = CodeModeSandboxEnvironment(config)
        try:
            await environment._client.start()
        except BaseException:
            await environment._client.close()
            raise
        return {"default": environment}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(CodeModeSandboxEnvironment)._client.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _check_user(user)
        command, env = checked_arguments(cmd), env or {}
        check_environment(env)
        stdout, stderr = (Tail(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE) for _ in range(2))
        request: list[object] = ["execute", command, checks.path("cwd", cwd or "."), env]
        try:
            with anyio.fail_after(timeout):
                status = await self._client.request(request, _encoded(input or b""), stdout, stderr)
        except TimeoutError:
            printed = stdout.text() + stderr.text()
            raise SandboxTimeoutError(
                f"Command timed out after {timeout} s", printed, reason="command"
            ) from None
        except Stopped as stopped:
            status = _KILLED
            stderr.add(f"codemode: {stopped}\n".encode())
        if status == -errno.EACCES:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), command[0])
        if status < 0:
            place = f" in {cwd!r}" if cwd else ""
            stderr.add(f"cannot start {command[0]!r}{place}: {os.strerror(-status)}\n".encode())
            status = _NOT_FOUND if status == -errno.ENOENT else _CANNOT_EXECUTE
        return ExecResult(status == 0, status, stdout.text(), stderr.text())

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _check_user(user)
        await self._transfer(["write", file], _encoded(contents), Tail(0))

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        _check_user(user)
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        await self._transfer(["read", file, most + 1], b"", contents := Tail(most + 1))
        if len(contents.data) > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return contents.data.decode() if text else bytes(contents.data)

    async def _transfer(self, request: list[object], data: bytes, output: Tail) -> None:
        file = checks.text("file", request[1])
        try:
            # A command in the background could stop the process that does the work.
            with anyio.fail_after(_FILE_SECONDS):
                number = -await self._client.request(request, data, output, Tail(0))
        except Stopped as stopped:
            raise SandboxUnavailableError(str(stopped)) from None
        if number:
            # Inspect shows a PermissionError to the model, where any other error would end the sample.
            kind = PermissionError if number == errno.EROFS else OSError
            raise kind(number, os.strerror(number), file)


def _encoded(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data


def _check_user(user: str | None) -> None:
    if user is None or user == str(os.geteuid()):
        return
    with suppress(KeyError):
        if pwd.getpwnam(user).pw_uid == os.geteuid():
            return
    raise SandboxUserUnsupportedError(f"a codemode sandbox has only the current user, and not {user!r}")
