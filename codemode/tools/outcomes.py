"""Tells from a tool's exception whether its call may have taken effect all the same."""

import socket
import sys

from codemode.tools.tool import OutcomeUnknown

# Timeouts that neither derive from TimeoutError nor are raised from one.
_TIMEOUTS = {
    "subprocess": "TimeoutExpired",
    "trio": "TooSlowError",
    "httpx": "TimeoutException",
    "httpx2": "TimeoutException",
    "requests": "Timeout",
}
_MOST_CAUSES = 20


def may_have_acted(error: BaseException) -> bool:
    """True if it, or what caused it, says that the tool gave up on an answer or lost its connection."""
    timeouts = (getattr(sys.modules.get(module), name, TimeoutError) for module, name in _TIMEOUTS.items())
    in_doubt = (TimeoutError, ConnectionError, *timeouts)
    causes = [error]
    for cause in causes:
        if isinstance(cause, OutcomeUnknown):
            return True
        if isinstance(cause, in_doubt) and not isinstance(cause, ConnectionRefusedError | socket.gaierror):
            return True
        if len(causes) < _MOST_CAUSES:
            causes += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
            earlier = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
            causes += [earlier] if earlier else []
    return False
