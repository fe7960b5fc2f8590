"""A hint names what was refused and the flag that grants it. Where nothing was refused, there is none."""

import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from sandbox import Policy, run_sync

WORKSPACE = Policy.load("workspace")


def test_a_hint_names_the_path_and_the_flag(backend, sh, py, project, secret):
    (project / "link").symlink_to(secret)
    for done in (sh(backend, "cat ../secret"), sh(backend, "cat link"), py(backend, f"open('{secret}')")):
        assert (
            done.hint == f"policy 'read-only' does not allow reading '{secret}'; --read {secret} grants that"
        )
    for done in (sh(backend, "touch new"), sh(backend, "echo > new"), py(backend, "open('new', 'w')")):
        assert done.hint.endswith(f"writing '{project}/new'; --write {project} grants that")


@pytest.mark.parametrize(
    "script",
    [
        "cat nosuchfile",
        "cat /no/such/file",
        "cat ../typo",
        "nosuchprogram",
        "./plain",
        "cd typo",
        "touch a/b/c",
    ],
)
def test_a_mistake_of_the_commands_own_gets_no_hint(backend, sh, project, script):
    (project / "plain").write_text("true")
    done = sh(backend, script)
    assert done.exit_code
    assert done.hint is None


def test_a_hint_names_the_feature(backend, sh, py):
    assert (
        "new processes; --policy data"
        in py(backend, "import subprocess; subprocess.run('x')", policy="strict").hint
    )
    said = "echo 'curl: (6) Could not resolve host: example.invalid' >&2; exit 6"
    assert "reaching 'example.invalid'; --" in sh(backend, said).hint
    assert sh(backend, said, policy=WORKSPACE.grant(network=True)).hint is None


def test_a_hint_says_what_is_hidden_or_protected(namespaced, sh, project):
    for name in (".env", ".envrc", "lock"):
        (project / name).touch()
    policy = WORKSPACE.grant(hide=".env", protect="lock")
    assert f"hides '{project}/.env'" in sh(namespaced, "cat .env", policy=policy).hint
    assert f"keeps '{project}/lock' read-only; drop" in sh(namespaced, "rm lock", policy=policy).hint
    assert f"--write {project}/.envrc" in sh(namespaced, "echo x > .envrc", policy=policy).hint


def test_a_silent_git_stash_names_the_repository(namespaced, sh, project):
    identity = "-c user.name=a -c user.email=a@example.invalid"
    made = f"git init; echo a > f; git add f; git {identity} commit -m a; echo b > f"
    subprocess.run(made, shell=True, cwd=project, check=True, capture_output=True)
    assert f"--write {project}/.git grants" in sh(namespaced, "git stash", policy=WORKSPACE).hint
    assert sh(namespaced, "git stash", policy=WORKSPACE.grant(write=project / ".git")).exit_code == 0


def test_a_hint_follows_a_change_of_folder_or_names_no_folder(backend, sh, project):
    (project / "sub").mkdir()
    (project / "sub/Makefile").write_text("all:\n\ttouch new\n")
    (project / "build.sh").write_text("cd sub; touch new")
    for script in "cd sub && touch new", "make -C sub":
        assert sh(backend, script).hint.endswith(f"'{project}/sub/new'; --write {project}/sub grants that")
    assert sh(backend, "sh build.sh").hint.endswith(f"writing 'new'; --write {project} grants that")
    assert sh(backend, "d=sub; cd $d; touch new").hint is None


def test_a_hint_names_the_file_that_the_message_leaves_out(namespaced, sh, project):
    for name in ".env", "uv.lock":
        (project / name).write_text("l")
    policy = WORKSPACE.grant(hide=".env", protect="uv.lock")
    assert (
        f"keeps '{project}/uv.lock' read-only" in sh(namespaced, "sed -i s/l/m/ uv.lock", policy=policy).hint
    )
    hint = sh(namespaced, "cp -r .env /tmp/", policy=policy).hint
    assert hint == f"policy 'workspace' hides '{project}/.env'; drop it from `hide` to open it"


def test_a_hint_says_that_git_misreads_a_split_index(namespaced, sh, project):
    made = "git init; mkdir sub; echo a > sub/a; echo a > uv.lock; git add .; git update-index --split-index"
    subprocess.run(made, shell=True, cwd=project, check=True, capture_output=True)
    assert (
        f"git tracks '{project}/sub/a'"
        in sh(namespaced, "git status", policy=WORKSPACE.grant(hide="sub")).hint
    )
    assert f"--read {project}" in sh(namespaced, "git status", cwd=project / "sub").hint
    assert sh(namespaced, "git status", policy=WORKSPACE.grant(protect="sub")).hint is None


def test_a_hint_says_that_there_is_no_working_directory(backend, sh, project, monkeypatch):
    assert sh(backend, "make test", policy="data").hint is None
    (project / "Makefile").write_text("test:\n\ttrue\n")
    monkeypatch.chdir(project)
    for script in "make test", "cat Makefile":
        assert f"did not start in '{project}'" in sh(backend, script, policy="data", cwd=None).hint
        assert f"'{project}" in sh(backend, script, policy="data").hint
    done = run_sync([sys.executable, "-IS", "Makefile"], policy="data", backend=backend)
    assert f"did not start in '{project}'" in done.hint
    assert sh(backend, "cat typo", policy="data").hint is None
    assert sh(backend, "make test").exit_code == 0


@pytest.mark.parametrize(
    ("name", "words", "script"),
    [
        ("loopback", "ports of its own", "import socketserver as s; s.TCPServer(('127.0.0.1', 0), None)"),
        ("loopback", "ports of its own", "import socket; socket.socket().bind(('127.0.0.1', 0))"),
        ("unix_sockets", "Unix sockets", "import socket; socket.socket(socket.AF_UNIX).bind('/tmp/s')"),
        ("ptys", "pseudo-terminals", "import os; os.openpty()"),
        ("shared_memory", "shared memory", "import mmap; mmap.mmap(-1, 9)"),
    ],
)
def test_a_hint_names_the_opening_and_a_remedy_that_works(
    backend, project, has_unix_sockets, name, words, script
):
    (project / "test.py").write_text(script)
    command, policy = [sys.executable, "-IS", "test.py"], Policy.load("read-only")
    off, on = (
        run_sync(command, backend=backend, cwd=project, policy=replace(policy, **{name: flag}))
        for flag in (False, True)
    )
    if backend.name == "landlock":
        expected = f"cannot have {words} here; they need namespaces: see `codemode doctor`"
        assert on.hint == off.hint
    elif name == "unix_sockets" and not has_unix_sockets:
        expected = f"cannot have {words} here; to keep the host's out takes Landlock and Linux 7.1"
    else:
        expected = f"does not allow {words}; `{name} = true` in a profile grants that"
        assert on.exit_code == 0
    assert off.hint == f"policy 'read-only' {expected}"


def test_a_hint_names_the_hosts_port_only_if_something_listens_there(backend, py):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        port = server.getsockname()[1]
        script = f"import urllib.request as r; r.urlopen('http://127.0.0.1:{port}/', timeout=5)"
        if backend.name == "landlock":
            assert py(backend, script).hint.endswith("reaching the network; --network grants that")
            return
        assert py(backend, script).hint is None
        server.listen()
        assert py(backend, script).hint.endswith(f"--allow 127.0.0.1:{port} opens that")
        assert py(backend, f"exit('a test of localhost:{port} failed')").hint is None
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
