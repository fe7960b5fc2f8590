"""Runs, sessions, the model's tool and MCP over HTTP: an ASGI application, and `codemode serve`."""

from typing import TYPE_CHECKING

from codemode.service.http.bounds import Bounds
from codemode.tools.extras import require

if TYPE_CHECKING:
    from codemode import CodeMode
    from codemode.judge import Judge
    from codemode.service.http.app import App
    from codemode.tools.description import Mode

__all__ = ["Bounds", "create_app"]


def create_app(
    cm: "CodeMode",
    *,
    token: str,
    bounds: Bounds | None = None,
    mode: "Mode" = "only",
    judge: "Judge | None" = None,
    ledger_key: str | None = None,
) -> "App":
    """An ASGI application, for asyncio or trio, that runs scripts in `cm`. The caller closes `cm`.

    Clients must send `token`. `bounds` says how much they may ask of it. With `mode="on"`, the model is
    taken to have the tools directly too, and MCP lists them. `judge` grades solutions, and the caller
    closes it; without one, the application makes its own. `ledger_key` seals the ledgers of paused runs;
    without one, the token does.
    """
    for module in ("mcp", "prometheus_client", "starlette"):
        require(module, extra="http")
    from codemode.service.http.app import App

    return App(cm, token, bounds or Bounds(), mode, judge, ledger_key)
