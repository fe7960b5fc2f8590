"""Says how a run ended. Limits, timeouts and crashes are the host's own findings."""

import signal

import sandbox
from codemode.runtime.endings import node_advice, python_advice
from codemode.runtime.limits import Limits
from codemode.runtime.request import Request
from codemode.runtime.result import Failure, Status
from codemode.runtime.workers.protocol import Raised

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


def _explain(limit: str, limits: Limits) -> str:
    return f"The script went past its {limit} limit of {limits.describe(limit)}. {_REMEDIES[limit]}"


def killed(verdict: str | None, status: int | None, limits: Limits, line: int | None) -> Ending:
    if verdict == "timeout":
        return "timeout", Failure("TimeoutError", _explain(verdict, limits), line), verdict
    if verdict == "scratch":
        message = "The script filled its scratch space. Write less, or delete files when done with them."
        return "limit", Failure("LimitExceeded", message, line), verdict
    if verdict in _REMEDIES:
        return "limit", Failure("LimitExceeded", _explain(verdict, limits), line), verdict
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
    advice = None
    if limit and getattr(request.limits, limit):
        advice = _explain(limit, request.limits)
    else:
        limit = None
        adviser = python_advice.advise if language == "python" else node_advice.advise
        advice = adviser(error, request.script, request.catalogue, policy)
    failure.message = "\n".join(filter(None, (failure.message, advice)))
    return "limit" if limit else "error", failure, limit
