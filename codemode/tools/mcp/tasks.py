"""Calls a tool that runs only as a task, as revision 2025-11-25 has them, and waits for its result."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import trio
from mcp import types
from pydantic import TypeAdapter

_AS_SENT = TypeAdapter(dict[str, Any])
_TO_CANCEL = 2.0  # seconds


async def call_as_task(message: Any, call_next: Any) -> dict[str, Any]:
    """The SDK's middleware for a `tools/call`. Gives the result that a plain call would have had."""
    reply: dict[str, Any] = await call_next(replace(message, params={**message.params, "task": {}}))
    if "content" in reply or not isinstance(task := reply.get("task"), dict):
        return reply

    async def ask(method: str) -> dict[str, Any]:
        request = types.Request[dict[str, Any], str](method=method, params={"taskId": task.get("taskId")})
        return await message.context.send_request(request, _AS_SENT)  # type: ignore[no-any-return]

    try:
        return await ask("tasks/result")
    except trio.Cancelled:
        with trio.move_on_after(_TO_CANCEL, shield=True), suppress(Exception):
            await ask("tasks/cancel")
        raise
    except Exception as error:  # The task has begun, so no error may pass for a refusal of the call.
        raise RuntimeError(f"its task gave no result: {error}") from None
