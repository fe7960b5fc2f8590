"""Says how a run ended. Limits, timeouts and crashes are the findings of the supervisor and the host."""

import signal
from collections.abc import Sequence

import sandbox
from codemode.runtime.endings import node_advice, python_advice
from codemode.runtime.endings.advice import for_missing_file
from codemode.runtime.limits import Limits
from codemode.runtime.request import Request
from codemode.runtime.result import Call, Failure, Status
from codemode.runtime.workers.protocol import Raised
from codemode.runtime.workers.worker import StopReason

Ending = tuple[Status, Failure | None, str | None]
"""The status, the error, and the limit that was passed."""

_REMEDIES = {
    "timeout": "Do less in one script, or make slow calls at the same time.",
    "cpu_time": "Look for an endless loop, or compute less.",
    "memory": "Hold less data at once.",
    "processes": "Start fewer threads or processes.",
    "tool_calls": "Make fewer calls, or split the work over several scripts.",
    "output": "Print less.",
    "ledger": "Send less data to tools.",
}
_MAX_TEXT = 2**18


def stopped(
    reason: StopReason | None, offence: str, exit: sandbox.Exit | None, limits: Limits, line: int | None
) -> Ending:
    """For a run whose worker was killed for `reason`, or else died."""
    if reason == "scratch":
        message = "The script filled its scratch space. Write less, or delete files when done with them."
        return "limit", Failure("LimitExceeded", message, line), reason
    if reason in _REMEDIES:
        remedy = (reason == "timeout" and _starvation(exit)) or _REMEDIES[reason]
        message = f"The script went past its {reason} limit of {limits.describe(reason)}. {remedy}"
        if reason == "timeout":
            return "timeout", Failure("TimeoutError", message, line), reason
        return "limit", Failure("LimitExceeded", message, line), reason
    if reason == "closed":
        message = "The CodeMode or session was closed during the run."
    elif reason == "protocol":
        message = f"The worker sent {offence}, and was killed."
    elif exit is None or exit.error:
        message = "The worker died, along with its sandbox."
    elif number := exit.signal:
        message = f"The worker was killed by {_name_of(number)}."
    else:
        message = f"The worker exited with status {exit.exit_code} before the script had finished."
    return "crashed", Failure("WorkerCrashed", message, line), None


def _starvation(exit: sandbox.Exit | None) -> str | None:
    """A script whose own threads kept a core busy throughout has only itself to blame."""
    if not exit or min(exit.starved, exit.usage.wall_time - exit.usage.cpu_time) < exit.usage.wall_time / 5:
        return None
    return (
        f"It was starved: it waited {exit.starved:.2f} s for a free core, and computed for "
        f"{exit.usage.cpu_time:.2f} s. Run fewer scripts at once, or allow a longer timeout."
    )


def exited(exit: sandbox.Exit) -> Ending:
    """For a plain program that ended by itself."""
    if exit.signal:
        return "crashed", Failure("Signal", f"The program was killed by {_name_of(exit.signal)}."), None
    if exit.exit_code:
        return "error", Failure("ExitCode", f"The program exited with status {exit.exit_code}."), None
    return "ok", None, None


def _name_of(number: int) -> str:
    return signal.Signals(number).name if number in tuple(signal.Signals) else f"signal {number}"


def raised(
    error: Raised, request: Request, language: str, policy: sandbox.Policy, files: Sequence[str] = ()
) -> Ending:
    """For a script that failed by itself, with `files` in its folder. Its words choose only the advice."""
    advice: str | None
    is_missing = error.type == "FileNotFoundError" or error.message.startswith("ENOENT:")
    if any(why in error.message for why in request.catalogue.absent.values()):
        advice = None  # It quotes why a server did not start, which is no doing of the script's sandbox.
    elif is_missing and files and not error.from_tool:
        advice = for_missing_file(error.message[:1000], files, language)
    else:
        advise = python_advice.advise if language == "python" else node_advice.advise
        advice = advise(error, request.script, request.catalogue, policy)
    message = "\n".join(filter(None, (error.message[:_MAX_TEXT], advice)))
    return "error", Failure(error.type, message, error.line, error.traceback[-_MAX_TEXT:]), None


def lessons_of(error: Raised, request: Request, calls: Sequence[Call], language: str) -> list[str]:
    """Notes on the tools that a failed script misused, or whose results it misread."""
    if not len(request.catalogue):
        return []
    from codemode.runtime.endings.lessons import lessons  # It is slow to import, and most runs succeed.

    return lessons(error, request, calls, language)
