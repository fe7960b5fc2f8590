"""Says how a run ended. Limits, timeouts and crashes are the host's own findings."""

import signal

import sandbox
from codemode.runtime.advice import advise
from codemode.runtime.limits import Limits
from codemode.runtime.protocol import Raised
from codemode.runtime.request import Request
from codemode.runtime.result import Failure, Status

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
_CAUSES = {
    "closed": "The CodeMode or session was closed during the run.",
    "unwatched": "The host ran out of descriptors to watch the worker with, and killed it.",
}
_MAX_TEXT = 2**18


def over_limit(name: str, limits: Limits, line: int | None) -> Ending:
    message = f"The script went past its {name} limit of {limits.describe(name)}. {_REMEDIES[name]}"
    if name == "timeout":
        return "timeout", Failure("TimeoutError", message, line), name
    return "limit", Failure("LimitExceeded", message, line), name


def killed(verdict: str | None, status: int | None, limits: Limits, line: int | None) -> Ending:
    if verdict in _REMEDIES:
        return over_limit(verdict, limits, line)
    if verdict:
        message = _CAUSES.get(verdict) or f"The worker sent {verdict}, and was killed."
    elif status is None:
        message = "The worker died, along with its sandbox."
    elif status < 0:
        name = signal.Signals(-status).name if -status in tuple(signal.Signals) else f"signal {-status}"
        message = f"The worker was killed by {name}."
    else:
        message = f"The worker exited with status {status} before the script had finished."
    return "crashed", Failure("WorkerCrashed", message, line), None


def raised(error: Raised, request: Request, language: str, policy: sandbox.Policy) -> Ending:
    failure = Failure(error.type, error.message[:_MAX_TEXT], error.line, error.traceback[-_MAX_TEXT:])
    # The kernel refuses memory before the host could see it used. A thread's stack is memory too.
    limit = error.limit or ("memory" if error.message == "can't start new thread" else None)
    if limit and getattr(request.limits, limit):
        _, explained, _ = over_limit(limit, request.limits, None)
        advice = explained and explained.message
    else:
        limit, advice = (
            None,
            advise(error, request.script, request.catalogue, policy) if language == "python" else None,
        )
    failure.message = "\n".join(filter(None, (failure.message, advice)))
    return "limit" if limit else "error", failure, limit
