"""Tells an MCP call that was turned away from one that may have taken effect.

Only a definite refusal counts as the first. The SDK makes up errors of its own under the servers' codes, so
an error's code is read together with the HTTP statuses that the call met.
"""

import httpx2
from mcp import MCPError, types
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError

from codemode.tools.tool import OutcomeUnknown

# Not the codes for a parse error or an invalid request, which the SDK gives to replies that it cannot read.
_REFUSING_CODES = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
_TIMEOUT_STATUSES = (408, 499)  # the second is a proxy's word for a request that was cut off
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)


class _Failed(RuntimeError, OutcomeUnknown):
    """To a script it is a RuntimeError, like any other failure on a connection that is still up."""


def failure(server: str, error: Exception, statuses: list[int], remedy: str = "") -> Exception:
    """What the script is told of a call that gave no result. `statuses` answered its HTTP requests."""
    code = error.code if isinstance(error, MCPError) else None
    reason = f"{error.message if isinstance(error, MCPError) else error!s:.2000}"
    if statuses and statuses[-1] >= 300:
        reason = f"{status_line(statuses[-1])}: {reason}"
        is_refusal = all(300 <= status < 500 and status not in _TIMEOUT_STATUSES for status in statuses)
        is_refusal = is_refusal and code != types.REQUEST_TIMEOUT
    else:  # With no token to be had, the request is not sent at all.
        is_refusal = code in _REFUSING_CODES or (isinstance(error, OAuthError) and not statuses)
    if remedy:
        reason = f"{reason.rstrip('.')}. {remedy}"
    if is_refusal:
        return (ValueError if code == types.INVALID_PARAMS else RuntimeError)(reason)
    if not statuses and isinstance(error.__cause__, _NEVER_SENT):
        return ConnectionRefusedError(f"MCP server {server!r} could not be reached, so the call was not sent")
    if isinstance(error, ConnectionClosedError):
        return OutcomeUnknown(
            f"the connection to MCP server {server!r} was lost, so this call may or may not have "
            "taken effect; the next call connects again"
        )
    return _Failed(f"{reason} (from MCP server {server!r}; the call may or may not have taken effect)")


def status_line(status: int) -> str:
    """An HTTP `status` with its phrase, as in `HTTP 404 Not Found`."""
    return f"HTTP {status} {httpx2.codes.get_reason_phrase(status)}".strip()
