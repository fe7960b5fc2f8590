"""`hide`, `protect`, and what a writable folder protects by default."""

import os
import subprocess
import time
from contextlib import suppress
from dataclasses import replace

import pytest

import sandbox
from sandbox import Policy, PolicyError, launcher
from sandbox.patterns import compiled

WORKSPACE = Policy.load("workspace")
WRITABLE = 'for file; do (echo changed > "$file") 2> /dev/null && echo "$file"; done; true'
READABLE = 'for file; do cat "$file" > /dev/null 2>&1 && echo "$file"; done; true'


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("# old\n")
    return names


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


def said(done):
    return done.stdout.decode().split()


def test_what_the_host_runs_unasked_is_read_only_at_any_depth(namespaced, sh, project):
    closed = make(
        project, ".envrc", ".mcp.json", ".claude/settings.json", ".vscode/tasks.json",
        "sub/.git/hooks/pre-commit", "a/b/c/d/.git/config", "a/b/.envrc",
        "node_modules/@mine/linked/.git/config", ".config/fish/config.fish",
    )  # fmt: skip
    free = make(project, "sub/code.py", "a/b/file", "node_modules/pkg/.vscode/tasks.json", ".config/other")
    assert said(sh(namespaced, WRITABLE, *closed, *free, policy=WORKSPACE)) == list(free)
    script = "mv sub moved1; mv a/b moved2; mv .envrc moved3; ln .envrc moved4 && echo x > moved4; rm -rf a"
    sh(namespaced, script, policy=WORKSPACE)
    assert {(project / name).read_text() for name in closed} == {"# old\n"}
    granted = WORKSPACE.grant(write=[project / ".vscode"])
    assert said(sh(namespaced, WRITABLE, *closed, policy=granted)) == [".vscode/tasks.json"]


def test_hooks_are_protected_wherever_git_finds_them(namespaced, sh, project, tmp_path, monkeypatch):
    closed = make(
        project, "my hooks/pre-commit", "scripts/check", "included/pre-push", "global/pre-push", "extra"
    )
    git(project, "init")
    git(project, "config", "core.hooksPath", "my hooks")
    git(project, "config", "include.path", "../extra")
    (project / "extra").write_bytes(b'\xef\xbb\xbf[Core]\r\n\tHooksPath = "included" ; why\r\n')
    (project / "my hooks/pre-push").symlink_to("../scripts/check")
    (tmp_path / "gitconfig").write_text("[core] hooksPath = global\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    assert said(sh(namespaced, WRITABLE, *closed, "scripts/other", policy=WORKSPACE)) == ["scripts/other"]
    from_below = sh(namespaced, WRITABLE, "check", "other", cwd=project / "scripts", policy=WORKSPACE)
    assert said(from_below) == ["other"]


def test_what_appears_is_reported_and_then_protected(namespaced, sh, project):
    make(project, "deep/er/file")
    (project / ".envrc").symlink_to("deep/er/file")
    time.sleep(0.03)  # so that the folders are remembered
    assert sh(namespaced, "touch plain", policy=WORKSPACE).hint is None
    done = sh(namespaced, "touch deep/er/.mcp.json; ln -sf plain .envrc", policy=WORKSPACE)
    assert f"'{project}/deep/er/.mcp.json'" in done.hint
    assert f"'{project}/.envrc'" in done.hint
    assert said(sh(namespaced, WRITABLE, "deep/er/.mcp.json", "plain", "new", policy=WORKSPACE)) == ["new"]


def test_a_read_grant_inside_a_writable_folder_is_read_only(namespaced, sh, project):
    names = make(project, "notes", "docs/a", "free")
    policy = WORKSPACE.grant(read=[project, project / "notes", project / "docs"])
    assert said(sh(namespaced, WRITABLE, *names, policy=policy)) == ["free"]


def test_hidden_paths_cannot_be_read(backend, sh, project):
    closed = make(project, ".env", "a/b/.env", "node_modules/x/lib/key.pem", "vault/key", "logs/1.log", "one")
    free = make(project, "a/.envoy", "vault/open/file", "a/one", "a/logs/1.log")
    hide = [".env", "*.pem", "vault/", f"{project}/logs/*.log", project / "one"]
    policy = Policy.load("read-only").grant(hide=hide, read=project / "vault/open")
    assert said(sh(backend, READABLE, *closed, *free, policy=policy)) == list(free)
    assert said(sh(backend, READABLE, *closed)) == list(closed)


def test_hidden_and_protected_paths_cannot_be_changed_or_moved(namespaced, sh, project):
    names = make(project, "a/.env", "b/vault/key", "c/uv.lock", "c/free")
    policy = WORKSPACE.grant(hide=[".env", "vault"], protect="*.lock")
    assert said(sh(namespaced, WRITABLE, *names, "b/vault/new", policy=policy)) == ["c/free"]
    script = (
        "for path in a a/.env b b/vault c c/uv.lock; do mv $path $path.moved || ln $path $path.moved; done"
    )
    assert said(sh(namespaced, f"{script}; {READABLE}", *names, policy=policy)) == ["c/uv.lock", "c/free"]
    assert not list(project.rglob("*.moved"))


@pytest.mark.parametrize("grant", [{"hide": "file"}, {"protect": "file"}, {"read": "file"}])
def test_landlock_refuses_what_it_cannot_hold(landlock, sh, project, monkeypatch, grant):
    monkeypatch.chdir(project)
    make(project, "file")
    with pytest.raises(sandbox.SandboxUnavailable, match=f"Landlock cannot .*{project}/file"):
        sh(landlock, "true", policy=WORKSPACE.grant(**grant))
    assert sh(landlock, "true", policy=WORKSPACE).exit_code == 0


@pytest.mark.parametrize(
    ("grant", "message"),
    [
        ({"protect": "missing"}, "only what exists can be protected"),
        ({"hide": "./missing"}, "does not exist"),
        ({"protect": "link"}, "symbolic link that the command could replace"),
        ({"hide": "link"}, "symbolic link that the command could replace"),
        ({"hide": "."}, "covers the working directory"),
        ({"hide": "a/../file"}, "could match nothing"),
    ],
)
def test_an_entry_that_cannot_hold_is_refused(sh, project, monkeypatch, grant, message):
    monkeypatch.chdir(project)
    make(project, "file")
    (project / "link").symlink_to("file")
    with pytest.raises(PolicyError, match=message):
        sh("auto", "true", policy=WORKSPACE.grant(**grant))


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        ("*.pem", "/a/.b.pem", "/a.pem/b"),
        ("**/id_?sa", "/a/id_rsa", "/a/id_sa"),
        ("a/**/[xy]", "/p/a/b/c/x", "/p/ba/x"),
        ("keys/**", "/p/keys", "/p/keys2"),
        ("/p/*/[!a]", "/p/q/b", "/p/q/r/b"),
        ("a+(b)", "/new\nline/a+(b)", "/aab"),
    ],
)
def test_patterns(pattern, matching, other):
    patterns = compiled((pattern,))
    assert patterns.paths.fullmatch(matching)
    assert patterns.names.fullmatch(os.path.basename(matching))
    assert not patterns.paths.fullmatch(other)


def test_a_profile_adds_to_its_parents_entries(tmp_path):
    (tmp_path / "base.toml").write_text('hide = [".env"]')
    (tmp_path / "mine.toml").write_text(
        'extends = "base.toml"\nhide = ["./*.key"]\nprotect = ["./base.toml"]'
    )
    policy = Policy.load(tmp_path / "mine.toml")
    assert (policy.hide, policy.protect) == ((".env", f"{tmp_path}/*.key"), (f"{tmp_path}/base.toml",))


def test_git_finds_its_history_from_a_subfolder(backend, sh, project, tmp_path, monkeypatch):
    make(project, "sub/deep/file", "top")
    git(project, "init")
    git(project, "add", ".")
    git(project, "commit", "-m", "first")
    git(project, "worktree", "add", tmp_path / "linked")
    make(project, ".env")
    script = "git log --format=%s; cat ../../.env; touch ../../.git/x && echo wrote"
    for top in (project, tmp_path / "linked"):
        assert said(sh(backend, script, cwd=top / "sub/deep", policy=WORKSPACE)) == ["first"]
    monkeypatch.setenv("HOME", str(project))
    assert said(sh(backend, script, cwd=project / "sub/deep")) == []


@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_folder_that_becomes_a_link_as_a_sandbox_starts_opens_nothing(
    namespaced, project, tmp_path, is_swapped
):
    make(project, "sub/.envrc")
    make(tmp_path, "private/.envrc", "private/key")
    script = "cat sub/key ../private/key; ls -l /proc/self/fd/ /proc/1/fd/ | grep project; echo ran"
    backend, job = launcher.prepare(["sh", "-c", script], WORKSPACE, namespaced, project, {})
    if is_swapped:
        (project / "sub").rename(project / "old")
        (project / "sub").symlink_to("../private")
    output = b""
    streams = (sandbox.DEVNULL, sandbox.PIPE, sandbox.DEVNULL)
    with suppress(sandbox.StartError), launcher.launch(backend, job, streams, None) as process:
        output = process.stdout.read()
    assert output == (b"" if is_swapped else b"ran\n")
    # One folder's failure must cost no other folder its warm sandbox, which alone has terminals.
    opened = sandbox.run_sync(
        ["ls", "/dev/ptmx"], policy=WORKSPACE, backend=namespaced, cwd=tmp_path / "private"
    )
    assert opened.exit_code == 0


def test_our_own_logins_are_hidden_unless_granted_by_name(backend, sh, project, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(project))
    (project / "codemode").mkdir()
    (project / "codemode" / "tokens").write_text("hunter2")
    assert sh(backend, "cat codemode/tokens").stdout == b""
    policy = sandbox.Policy.load("read-only").grant(read=project / "codemode")
    assert sh(backend, "cat codemode/tokens", policy=policy).stdout == b"hunter2"


def test_each_choice_in_braces_is_an_entry(namespaced, sh, project):
    closed = make(project, ".env", "a/key.pem", "b/x", "c/d/x", "{{name}}", "odd{1,2}/f", "{p,q}")
    free = make(project, "a/key.pub", "c/x")
    hide = ["*.{env,pem}", f"{project}/{{b,c/{{d,d/x}}}}", "{{name}}", project / "odd{1,2}", "[{]p,q}"]
    policy = WORKSPACE.grant(hide=hide)
    assert said(sh(namespaced, READABLE, *closed, *free, policy=policy)) == list(free)
    assert Policy(hide=(".env{,.local}",)).hide == (".env", ".env.local")
    for entry, reason in (("key{1..3}", "a range"), ("{a,b}" * 40, "over 256"), ("./{no,such}", "not exist")):
        with pytest.raises(PolicyError, match=reason):
            WORKSPACE.grant(hide=entry)


@pytest.mark.parametrize("form", ["plain", "--index-version=4", "--split-index", "sha256", "worktree"])
def test_a_tracked_path_cannot_be_hidden_from_a_git_that_can_commit(sh, project, tmp_path, form):
    top = tmp_path / "main" if form == "worktree" else project
    make(top, "a" * 200, "later", "sub/a.txt", "subway", "uv.lock", "z/.env")
    git(top, "init", *(["--object-format=sha256"] if form == "sha256" else []))
    git(top, "add", "--", ".", ":!later")
    git(top, "commit", "-m", "first")
    git(top, "add", "--intent-to-add", "later")  # Its entry is longer than the others.
    if form.startswith("--"):
        git(top, "update-index", form)
    if form == "worktree":
        git(top, "worktree", "add", project)
    make(project, ".env", "su")
    policy = WORKSPACE.grant(write=top / ".git")
    for entry, path in (("sub", "sub/a.txt"), ("*.lock", "uv.lock")):
        with pytest.raises(PolicyError, match=f"git tracks '{project}/{path}'"):
            sh("auto", "true", policy=policy.grant(hide=entry))
        assert sh("auto", "true", policy=WORKSPACE.grant(hide=entry)).exit_code == 0
    assert sh("auto", "true", policy=policy.grant(hide=[project / ".env", "su"])).exit_code == 0


@pytest.fixture
def repository(project):
    make(project, "top", "other/file", "sub/file", "sub/gone", "sub/uv.lock")
    git(project, "init")
    git(project, "add", ".")
    git(project, "commit", "-m", "first")
    (project / "sub/file").write_text("# new\n")  # The size is the same, and most likely the second too.
    (project / "sub/gone").unlink()
    return project


def test_a_commit_from_a_subfolder_needs_the_whole_work_tree(namespaced, sh, repository):
    commit = "git -c user.name=a -c user.email=a@example.invalid commit -qam b"
    commit += " && git show --format= --name-status"
    policy, sub = WORKSPACE.grant(write=repository / ".git"), repository / "sub"
    by_name = Policy.load("data").grant(write=[repository / ".git", sub])
    for each, cwd in (policy, sub), (by_name, None):
        with pytest.raises(PolicyError, match=rf"record it as deleted.*read=\['{repository}'\]"):
            sh(namespaced, commit, policy=each, cwd=cwd)
    done = sh(namespaced, commit, policy=policy.grant(read=repository), cwd=sub)
    assert said(done) == ["M", "sub/file", "D", "sub/gone"]


@pytest.mark.parametrize("version", ["2", "4"])
def test_git_takes_no_unseen_file_for_deleted(namespaced, sh, repository, version):
    git(repository, "update-index", "--index-version", version)
    script, changes = "git diff --name-status && git fsck", ["M", "sub/file", "D", "sub/gone"]
    assert said(sh(namespaced, script, cwd=repository / "sub")) == changes
    whole = replace(WORKSPACE, unix_sockets=False, ptys=False, shared_memory=False)
    done = sh(namespaced, script, policy=whole.grant(hide=["*.lock", "other"]))
    assert (said(done), done.stderr, done.hint) == (changes, b"", None)
    git(repository, "add", "sub/file")
    assert said(sh(namespaced, script, cwd=repository / "sub")) == changes[2:]


def test_a_profile_cannot_be_changed_by_its_own_sandbox(namespaced, sh, project):
    (project / "base.toml").write_text('extends = "workspace"')
    (project / "mine.toml").write_text('extends = "base.toml"')
    policy, names = Policy.load(project / "mine.toml"), ("base.toml", "mine.toml", "free")
    assert said(sh(namespaced, WRITABLE, *names, policy=policy)) == ["free"]
    assert said(sh(namespaced, WRITABLE, *names, policy=policy.grant(write=project / "base.toml"))) == [
        "base.toml",
        "free",
    ]
