"""Clients' JSON Schemas, compiled and applied in a sandbox.

A schema of a few kilobytes can keep a validator busy for minutes, and a thread is no help: it holds the GIL.
"""

import os
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException

import codemode.tools
import sandbox
from codemode import CodeMode, Limits, Result, Session, SessionLost
from codemode.service.http.messages import blaming_the_client
from codemode.tools import encoding
from codemode.tools.arguments import Arguments, Parameters
from codemode.tools.large_values import Encoded

_LIMITS = Limits(cpu_time=2)
_TOOLS_FOLDER = os.path.dirname(os.path.realpath(codemode.tools.__file__))
# The library's own checks, imported without the rest of the library.
_COMPILE = f"""
import sys, types
sys.modules["codemode.tools"] = package = types.ModuleType("codemode.tools")
package.__path__ = [{_TOOLS_FOLDER!r}]
from codemode.tools.schemas import SchemaParameters

declared = {{name: SchemaParameters(name, schema) for name, schema in schemas.items()}}
[(one.fault(), one.tool, list(one.names), one.required, one.takes_others) for one in declared.values()]
"""
_CHECK = "declared[name].check(declared[name].bind([given], {}) if is_lone else given)"


def make_sandbox(cm: CodeMode) -> CodeMode:
    """Starts on first use. In `cm` itself, a check could queue behind the run that waits for it."""
    return CodeMode(
        policy=sandbox.Policy.load("strict").grant(read=[_TOOLS_FOLDER]),
        packages=["jsonschema_rs"],
        limits=_LIMITS,
        backend=cm.isolation.backend,
        workers=cm.workers,
    )


class _Lone(Arguments):
    """A call's only argument. It takes the schema to tell whether this is all the arguments or the first."""


class _Unchecked(Parameters):
    """Knows the parameters' names, and leaves the rest to the tool's handler, which asks a `Checker`."""

    def bind(self, positional: list[Any], keywords: Arguments) -> Arguments:
        match positional:
            case [dict() as lone] if not keywords and self.names:
                if lone and lone.keys().isdisjoint(self.names):
                    return {next(iter(self.names)): lone}
                return _Lone(lone)
        return super().bind(positional, keywords)

    def check(self, arguments: Arguments) -> Arguments:
        return arguments


class Checker:
    """Holds the schemas of one request."""

    def __init__(self, session: Session) -> None:
        self._session = session

    async def compile(self, schemas: Mapping[str, dict[str, Any]]) -> dict[str, Parameters]:
        """Refuses the request if one is broken, or they cost too much."""
        with blaming_the_client():
            encoding.encode_inputs(inputs := {"schemas": schemas})
        result = await self._session.run(_COMPILE, inputs=inputs)
        if not result.ok:
            raise HTTPException(400, f"compiling the tools' schemas {_failure(result)}; simplify them")
        for fault, name, *_ in result.value:
            if fault:
                raise HTTPException(400, f"the input_schema of {name!r} is broken: {fault:.500}")
        return {name: _Unchecked(name, *outline) for _, name, *outline in result.value}

    async def check(self, name: str, given: Arguments) -> bytes:
        """What `Parameters.check` gives, encoded, or else what it raises."""
        inputs = {"name": name, "given": dict(given), "is_lone": isinstance(given, _Lone)}
        try:
            result = await self._session.run(_CHECK, inputs=inputs)
        except SessionLost:
            raise RuntimeError(
                f"{name}() was not called: an earlier check of arguments was stopped"
            ) from None
        if result.ok:
            checked = result.held("value")
            return checked.data if isinstance(checked, Encoded) else encoding.encode(checked)
        if result.error and result.error.type == "TypeError":
            raise TypeError(result.error.message)
        raise RuntimeError(f"{name}() was not called: checking its arguments {_failure(result)}")


def _failure(result: Result) -> str:
    if result.limit:
        return f"went past the {result.limit} limit for schemas"
    return f"failed with {result.error.type if result.error else result.status}"
