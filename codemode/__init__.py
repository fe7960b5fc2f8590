"""Runs model-written scripts that call your tools, on the real interpreter, confined by the kernel."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from codemode.facade import CodeMode
    from codemode.model_tool import ModelTool
    from codemode.runtime.calls.calls import call_key, resumed_call
    from codemode.runtime.calls.checkpoints import CheckpointFailed
    from codemode.runtime.limits import Limits
    from codemode.runtime.result import Call, CallEnded, CallProgress, CallStarted, Event, Output, Result
    from codemode.runtime.result.ledger import BadLedger
    from codemode.runtime.session_state import SessionLost, SessionPaused
    from codemode.session import Session
    from codemode.tools.gate import Pause, Refused
    from codemode.tools.images import Image
    from codemode.tools.tool import OutcomeUnknown, Tool

# Imported on first use, so that `codemode exec` starts without them.
_HOMES = {
    "CodeMode": "facade",
    "ModelTool": "model_tool",
    "Limits": "runtime.limits",
    "SessionLost": "runtime.session_state",
    **dict.fromkeys(
        ("Call", "CallEnded", "CallProgress", "CallStarted", "Event", "Output", "Result"), "runtime.result"
    ),
    "Session": "session",
    "SessionPaused": "runtime.session_state",
    "BadLedger": "runtime.result.ledger",
    "CheckpointFailed": "runtime.calls.checkpoints",
    **dict.fromkeys(("call_key", "resumed_call"), "runtime.calls.calls"),
    "OutcomeUnknown": "tools.tool",
    "Pause": "tools.gate",
    "Refused": "tools.gate",
    "Image": "tools.images",
    "Tool": "tools.tool",
}
__all__ = [
    "BadLedger",
    "Call",
    "CallEnded",
    "CallProgress",
    "CallStarted",
    "CheckpointFailed",
    "CodeMode",
    "Event",
    "Image",
    "Limits",
    "ModelTool",
    "OutcomeUnknown",
    "Output",
    "Pause",
    "Refused",
    "Result",
    "Session",
    "SessionLost",
    "SessionPaused",
    "Tool",
    "call_key",
    "resumed_call",
]


def _in_place_of_sandbox() -> str | None:
    """The file or folder that `import sandbox` would find, if that is not the package beside this one."""
    ours = os.path.join(os.path.dirname(os.path.dirname(__file__)), "sandbox")
    spec = (
        getattr(sys.modules["sandbox"], "__spec__", None)
        if "sandbox" in sys.modules
        else find_spec("sandbox")
    )
    if spec is None or not os.path.isdir(ours):  # a bundler has laid the packages out in its own way
        return None
    found = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return found if found and os.path.realpath(found) != os.path.realpath(ours) else None


def _refuse_another_sandbox() -> None:
    """Runs before anything imports `sandbox`, so that a module of the user's is not run by mistake."""
    if found := _in_place_of_sandbox():
        message = (
            f"{found!r} is in the way of the `sandbox` package that codemode needs: "
            "rename it, or move it off Python's import path"
        )
        # This word of the interpreter's command line is the script, or the module after -m.
        if [os.path.basename(word) for word in sys.orig_argv[-len(sys.argv) :][:1]] == ["codemode"]:
            print(f"codemode: {message}", file=sys.stderr)
            sys.exit(2)
        raise ImportError(message, name="sandbox", path=found)


_refuse_another_sandbox()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'codemode' has no attribute {name!r}")
        try:
            return getattr(import_module(f"codemode.{_HOMES[name]}"), name)
        except (
            AttributeError
        ) as error:  # Python would take it to mean that there is no such name, and drop it
            raise ImportError(f"importing codemode.{name} failed: {error}") from error
