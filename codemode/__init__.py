"""Runs model-written scripts that call your tools, on the real interpreter, confined by the kernel."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from codemode.facade import CodeMode
    from codemode.model_tool import ModelTool
    from codemode.runtime.limits import Limits
    from codemode.runtime.result import Call, CallEnded, CallStarted, Event, Output, Result
    from codemode.runtime.seat import SessionLost
    from codemode.session import Session
    from codemode.tools.gate import Refused
    from codemode.tools.images import Image
    from codemode.tools.tool import Tool

# Imported on first use, so that `codemode exec` starts without them.
_HOMES = {
    "CodeMode": "facade",
    "ModelTool": "model_tool",
    "Limits": "runtime.limits",
    "SessionLost": "runtime.seat",
    **dict.fromkeys(("Call", "CallEnded", "CallStarted", "Event", "Output", "Result"), "runtime.result"),
    "Session": "session",
    "Refused": "tools.gate",
    "Image": "tools.images",
    "Tool": "tools.tool",
}
__all__ = [
    "Call",
    "CallEnded",
    "CallStarted",
    "CodeMode",
    "Event",
    "Image",
    "Limits",
    "ModelTool",
    "Output",
    "Refused",
    "Result",
    "Session",
    "SessionLost",
    "Tool",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'codemode' has no attribute {name!r}")
        return getattr(import_module(f"codemode.{_HOMES[name]}"), name)
