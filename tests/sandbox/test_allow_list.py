"""An allow list, from inside real sandboxes. Every server is the test's own, on loopback."""

import io
import json
import shutil
import socket
import subprocess
import tarfile
import threading
import zipfile
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import sandbox
from codemode import CodeMode, cli
from tests.conftest import require

WORKSPACE = sandbox.Policy.load("workspace")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A file, a wheel, an npm package and a git repository, served on a port."""
    root = tmp_path_factory.mktemp("site")
    (root / "file").write_text("fetched")
    with zipfile.ZipFile(root / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr(
            "tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
    with tarfile.open(root / "tiny.tgz", "w:gz") as package:
        manifest = json.dumps({"name": "tiny", "version": "1.0.0"}).encode()
        (entry := tarfile.TarInfo("package/package.json")).size = len(manifest)
        package.addfile(entry, io.BytesIO(manifest))
    script = "git init -q w; git -C w -c user.name=a -c user.email=a@b commit -q --allow-empty -m a"
    script += "; git clone -q --bare w tiny.git; git -C tiny.git update-server-info"
    subprocess.run(["sh", "-ec", script], cwd=root, check=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


@pytest.fixture
def looked_up(monkeypatch):
    """Every name leads to loopback, and none reaches a real resolver."""
    names, real = [], socket.getaddrinfo

    def getaddrinfo(name, *rest, **options):
        names.append(name)
        return real("127.0.0.1", *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names


CLIENTS = {
    "curl": "curl -fsS {}/file",
    "pip": "python3 -m pip download -qd $TMPDIR --no-index --no-deps --retries 0 {}/tiny-1-py3-none-any.whl",
    "npm": "npm pack --silent --fetch-retries 0 --no-update-notifier {}/tiny.tgz",
    "git": "git clone -q {}/tiny.git $TMPDIR/clone",
}


@pytest.mark.parametrize("client", CLIENTS)
def test_real_clients_fetch_from_a_listed_host_and_from_no_other(site, looked_up, sh, client):
    require(shutil.which(client), client)
    backend = sandbox.select("auto", policy := WORKSPACE.grant(network=["listed.test", f"127.0.0.1:{site}"]))
    done = sh(backend, CLIENTS[client].format(f"http://listed.test:{site}"), policy=policy, timeout=100)
    assert (done.exit_code, done.refused_hosts) == (0, ()), done.stderr
    done = sh(backend, CLIENTS[client].format(f"http://unlisted.test:{site}"), policy=policy, timeout=100)
    assert done.exit_code and done.refused_hosts == (f"unlisted.test:{site}",)
    assert f"--allow unlisted.test:{site}" in done.hint
    assert "unlisted.test" not in looked_up


def test_a_listed_name_that_leads_to_loopback_is_refused_unless_that_is_listed(
    namespaced, site, looked_up, sh
):
    done = sh(
        namespaced,
        f"curl -fsS http://listed.test:{site}/file",
        policy=WORKSPACE.grant(network=["listed.test"]),
    )
    assert done.exit_code and done.refused_hosts


def test_a_listed_port_of_the_hosts_loopback_needs_no_proxy_setting(namespaced, site, sh):
    script = f"curl -fsS --noproxy '*' http://localhost:{site}/file"
    assert sh(namespaced, script, policy=WORKSPACE.grant(network=[f"localhost:{site}"])).stdout == b"fetched"
    for policy in (WORKSPACE, WORKSPACE.grant(network=["example.test"])):
        done = sh(namespaced, script, policy=policy)
        assert done.exit_code and f"--allow 127.0.0.1:{site}" in done.hint


@pytest.mark.parametrize("profile", ["strict", "data"])
def test_each_run_of_a_script_is_told_of_its_own_refusals(namespaced, site, looked_up, profile):
    policy = sandbox.Policy.load(profile).grant(network=["listed.test", f"127.0.0.1:{site}"])
    script = f"import urllib.request\nurllib.request.urlopen(f'http://{{host}}:{site}/file').read().decode()"
    with closing(CodeMode(policy=policy, backend=namespaced.name)) as cm, cm.session() as session:
        for runner in (cm, session):
            refused = runner.run_sync(script, inputs={"host": "other.test"})
            assert (refused.status, refused.refused_hosts) == ("error", [f"other.test:{site}"])
            assert "other.test" in refused.text
            allowed = runner.run_sync(script, inputs={"host": "listed.test"})
            assert (allowed.value, allowed.refused_hosts) == ("fetched", []), allowed.text


def test_javascript_reaches_a_listed_port(namespaced, site):
    require(shutil.which("node"), "Node")
    policy = sandbox.Policy.load("strict").grant(network=[f"127.0.0.1:{site}"])
    with closing(CodeMode(policy=policy, backend=namespaced.name, language="javascript")) as cm:
        result = cm.run_sync(f"await (await fetch('http://127.0.0.1:{site}/file')).text()")
    assert result.value == "fetched", result.text


def test_landlock_refuses_a_list_that_it_could_not_enforce(landlock, sh):
    with pytest.raises(sandbox.SandboxUnavailable, match="needs a network namespace"):
        sh(landlock, "true", policy=WORKSPACE.grant(network=["example.test"]))


def test_lists_add_up_and_an_empty_one_is_no_network(tmp_path):
    (tmp_path / "a.toml").write_text('network = ["a.test"]\n')
    (tmp_path / "b.toml").write_text('extends = "a.toml"\nnetwork = ["b.test:443"]\n')
    policy = sandbox.Policy.load(tmp_path / "b.toml").grant(network=["*.c.test"])
    assert policy.network == ("a.test", "b.test:443", "*.c.test")
    assert policy.grant(network=[]).network == policy.network
    assert sandbox.Policy(network=[]).network == "deny"
    for wrong in ("example.test", ["http://example.test"], ["*"], 1):
        with pytest.raises(sandbox.PolicyError, match="network"):
            policy.grant(network=wrong)


def test_the_flag_is_allow(namespaced, site, project, capfd):
    command = [
        "--backend",
        namespaced.name,
        "--cwd",
        str(project),
        "--",
        "curl",
        "-fsS",
        f"127.0.0.1:{site}/file",
    ]
    assert cli.main(["exec", "--allow", f"127.0.0.1:{site}", *command]) == 0
    assert capfd.readouterr().out == "fetched"
