"""A whole OAuth flow, against an MCP server and its authorisation server on loopback."""

import base64
import hashlib
import json
import secrets
import stat
import time
from contextlib import closing
from urllib.parse import parse_qsl, urlencode, urlsplit
from urllib.request import ProxyHandler, build_opener

import pytest

import sandbox
from codemode import CodeMode
from codemode.cli import config, main
from tests.codemode.tools.test_mcp_outcomes import JSON, Mock, said, serving


class Guarded(Mock):
    """Takes only its latest access token, and each refresh token once."""

    def do_GET(self):
        url, origin = urlsplit(self.path), self.server.url.removesuffix("/mcp")
        if url.path.startswith("/.well-known/oauth-protected-resource"):
            return self.send(resource=self.server.url, authorization_servers=[origin])
        if url.path == "/.well-known/oauth-authorization-server":
            return self.send(
                issuer=origin,
                authorization_endpoint=f"{origin}/authorize",
                token_endpoint=f"{origin}/token",
                registration_endpoint=f"{origin}/register",
                response_types_supported=["code"],
                code_challenge_methods_supported=["S256"],
            )
        if url.path != "/authorize":
            return self.is_refused() or super().do_GET()
        asked = self.server.asked = dict(parse_qsl(url.query))
        answer = urlencode({"state": asked["state"], **self.server.decision})
        self.send_response(302)
        self.send_header("Location", f"{asked['redirect_uri']}?{answer}")
        return self.end_headers()

    def do_POST(self):
        server = self.server
        if self.path == "/register":
            return self.send(201, **json.loads(self.body()), client_id="registered")
        if self.path != "/token":
            return self.is_refused() or super().do_POST()
        form = dict(parse_qsl(self.body()))
        if form["grant_type"] == "authorization_code":
            digest = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
            is_valid = (
                form["code"] == "code" and digest.decode().rstrip("=") == server.asked["code_challenge"]
            )
        else:
            is_valid = form["refresh_token"] == server.refresh
        if not is_valid:
            return self.send(400, error="invalid_grant")
        server.grants.append(form["grant_type"])
        server.access, server.refresh = secrets.token_hex(), secrets.token_hex()
        tokens = {"access_token": server.access, "refresh_token": server.refresh}
        return self.send(**tokens, token_type="Bearer", expires_in=server.lifetime)

    def is_refused(self):
        if self.headers["Authorization"] == f"Bearer {self.server.access}":
            return False
        self.body()
        self.server.refusals += 1
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Bearer error="invalid_token"')
        self.end_headers()
        return True

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()

    def send(self, status=200, **document):
        self.reply(status, JSON, json.dumps(document))


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setattr("webbrowser.open", lambda url: build_opener(ProxyHandler({})).open(url).close())
    with serving(Guarded) as server:
        server.access = server.refresh = "none yet"
        server.grants, server.refusals, server.lifetime = [], 0, 3600
        server.decision, server.answer = {"code": "code"}, (200, JSON, said("done"))
        yield server


def write_config(folder, server, **entry):
    (file := folder / "servers.json").write_text(
        json.dumps({"mcpServers": {"desk": {"url": server.url, **entry}}})
    )
    return str(file)


@pytest.mark.parametrize(
    "entry", [{}, {"type": "sse"}, {"oauth": {"clientId": "by-hand", "scopes": ["read"]}}], ids=str
)
def test_logging_in_then_refreshing_then_losing_the_login(server, tmp_path, entry):
    file = write_config(tmp_path, server, **entry)
    remedy, script = f"codemode login desk --config {file}", "await tools.desk.write()"
    with closing(CodeMode(**config.load(file))) as cm:
        assert "HTTP 401" in cm.tool().description and remedy in cm.run_sync(script).text

        assert main(["login", "desk", "--config", file]) == 0
        assert server.asked["client_id"] == ("by-hand" if "oauth" in entry else "registered")
        assert cm.run_sync(script).value == "done" and server.grants == ["authorization_code"]

        server.access = "revoked"
        assert cm.run_sync(script).value == "done"
        assert (server.grants[1:], server.calls) == (["refresh_token"], 2)

        server.access = server.refresh = "revoked"
        failed = cm.run_sync(script)
        assert failed.calls[0].status == "error" and remedy in failed.text and server.calls == 2

        assert main(["login", "desk", "--config", file]) == 0
        assert cm.run_sync(script).value == "done"


def test_a_token_that_has_expired_is_refreshed_before_it_is_sent(server):
    server.lifetime = 1
    assert main(["login", server.url]) == 0
    time.sleep(1.1)
    server.access, server.refusals, server.lifetime = "expired", 0, 3600
    with closing(CodeMode(mcp_servers={"desk": {"url": server.url}})) as cm:
        assert cm.run_sync("await tools.desk.write()").value == "done"
    assert (server.grants, server.refusals) == (["authorization_code", "refresh_token"], 0)


def test_the_tokens_are_the_owners_alone_until_a_logout_deletes_them(server, tmp_path):
    assert main(["login", server.url]) == 0
    [file] = (tmp_path / ".local/state/codemode").iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]

    (project := tmp_path / "project").mkdir()
    token = server.access.encode()
    for profile in sandbox.PROFILES:
        policy = sandbox.Policy.load(profile)
        assert token not in sandbox.run_sync(["cat", file], policy=policy, cwd=project).stdout
        assert token in sandbox.run_sync(["cat", file], policy=policy.grant(read=file), cwd=project).stdout

    assert main(["login", server.url, "--logout"]) == 0
    assert token not in file.read_bytes()


def test_a_login_that_cannot_be_made_says_why(server, tmp_path, capsys):
    server.decision = {"error": "access_denied"}
    file = write_config(tmp_path, server)
    assert main(["login", "desk", "--config", file]) == 1 and "access_denied" in capsys.readouterr().err
    assert main(["login", "dsek", "--config", file]) == 2 and "servers are: desk" in capsys.readouterr().err
    assert main(["login", "desk"]) == 2 and "--config" in capsys.readouterr().err
    assert server.grants == []
