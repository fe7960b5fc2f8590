"""OAuth for MCP servers, on the SDK's client. Only `log_in` opens a browser; the rest use what it stored."""

import shlex
from pathlib import Path

from mcp.client.oauth import (
    AuthorizationHandler,
    FileOAuthStore,
    OAuthApp,
    RegisteredClient,
    ServerSettings,
    UserAuth,
    authorize_in_browser,
)

from codemode.tools.mcp.config import OAuth, Server
from sandbox.paths import state_folder


def token_folder() -> Path:
    """Where logins are stored. Sandboxes cannot see it."""
    return Path(state_folder())


async def stored_login(server: Server) -> UserAuth | None:
    """What signs the server's requests and refreshes its token, if the user has logged in to it."""
    if server.has_own_credentials or not token_folder().is_dir():
        return None
    tokens = await _auth(server).get_tokens()
    return _auth(server, tokens.authorization_server.issuer) if tokens else None


async def log_in(server: Server) -> None:
    """Has the user authorise us in a browser, and stores the tokens. Raises OAuthError."""
    settings, issuer = server.oauth or OAuth(), None
    if settings.client_id and not settings.issuer:
        issuer = (await _auth(server).discover()).authorization_server.issuer
    await _auth(server, issuer, authorize_in_browser).authorize()


async def log_out(server: Server) -> bool:
    """Deletes the tokens, and asks their issuer to revoke them. False if there were none."""
    if auth := await stored_login(server):
        await auth.delete_tokens()
    return auth is not None


def how_to_log_in(name: str, server: Server) -> str:
    """A sentence on what to do when `server`, which is called `name`, refuses our credentials."""
    if server.has_own_credentials:
        return "Check the `Authorization` in its `headers`"
    command = shlex.join(["codemode", "login", name, "--config", server.config_file or "FILE"])
    return f"To log in, the user must run: {command}"


def _auth(server: Server, issuer: str | None = None, handler: AuthorizationHandler | None = None) -> UserAuth:
    """`issuer` is where the server's own client is registered, unless its entry says."""
    given = server.oauth or OAuth()
    client = None
    if given.client_id and (issuer := given.issuer or issuer):
        client = RegisteredClient(issuer=issuer, client_id=given.client_id, client_secret=given.client_secret)
    # A client that was registered by hand has a fixed address to return to.
    fixed = f"http://localhost:{given.callback_port}/callback" if given.callback_port else None
    settings = ServerSettings(
        client=client,
        issuer=None if client else given.issuer,
        scopes=given.scopes.split() if isinstance(given.scopes, str) else given.scopes,
        redirect_uri=fixed,
        allow_fixed_redirect_uri=bool(fixed),
    )
    store = FileOAuthStore(token_folder(), encryption_key=None)
    app = OAuthApp(
        "codemode", store=store, authorization_handler=handler, server_settings={server.url: settings}
    )
    return app.auth(server.url, user_id="local")
