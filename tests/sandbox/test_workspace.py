"""Real work, and what must stay out of its reach."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

import sandbox
from sandbox import Policy

WORKSPACE = Policy.load("workspace")


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def repository(project):
    (project / "file").write_text("old\n")
    git(project, "init")
    git(project, "add", "file")
    git(project, "commit", "-m", "first")
    return project


def executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_git_reads_a_repository_that_cannot_be_changed(namespaced, sh, repository):
    script = "echo new > file; git status --short; git diff; touch .git/hooks/x || mv .git moved || echo kept"
    output = sh(namespaced, script, policy="workspace").stdout
    assert output.startswith(b" M file\n")
    assert output.endswith(b"-old\n+new\nkept\n")


def test_landlock_refuses_a_repository_until_it_is_granted(landlock, sh, repository):
    with pytest.raises(sandbox.SandboxUnavailable, match=r"write=\[.*\.git'\]"):
        sh(landlock, "true", policy="workspace")
    granted = WORKSPACE.grant(write=[repository / ".git"])
    assert sh(landlock, "echo new > file; git add file; git status -s", policy=granted).stdout == b"M  file\n"


def test_the_target_of_a_gitdir_file_cannot_be_changed_or_moved(namespaced, sh, project):
    (project / "deep").mkdir()
    git(project, "init", "--separate-git-dir", "deep/store")
    script = "touch deep/store/x || mv deep moved || echo x > .git || touch deep/fine"
    assert sh(namespaced, script, policy="workspace").exit_code == 0
    assert sorted(os.listdir(project / "deep")) == ["fine", "store"]


def test_a_part_of_the_repository_can_be_granted(namespaced, sh, repository):
    policy = WORKSPACE.grant(write=[repository / ".git/objects"])
    assert sh(namespaced, "touch .git/objects/x && ! touch .git/x", policy=policy).exit_code == 0


def test_an_archive_unpacks(backend, sh):
    script = "mkdir -p a/b out; ln -s b a/link; tar cf a.tar a && tar xf a.tar -C out && cp -a out copy"
    done = sh(backend, script, policy="workspace")
    assert (done.exit_code, done.stderr) == (0, b"")


def test_git_works_in_a_linked_worktree(backend, sh, repository, tmp_path):
    git(repository, "worktree", "add", tmp_path / "linked")
    assert sh(backend, "git log --format=%s", cwd=tmp_path / "linked").stdout == b"first\n"


def test_a_planted_gitdir_file_grants_nothing(backend, sh, project, secret):
    (project / ".git").write_text(f"gitdir: {secret.parent}\n")
    assert sh(backend, 'cat "$1" .git', secret).stdout.startswith(b"gitdir")


def test_a_grant_through_a_link_in_the_workspace_is_refused(sh, project, secret):
    (project / "output").symlink_to(secret)
    with pytest.raises(sandbox.PolicyError, match="could have made"):
        sh("auto", "true", policy=WORKSPACE.grant(write=[project / "output"]))


def test_the_home_folder_must_be_granted_by_name(sh, project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    with pytest.raises(sandbox.PolicyError, match="home folder"):
        sh("auto", "true")
    assert sh("auto", "true", policy=Policy.load("read-only").grant(read=[project])).exit_code == 0


def test_make_builds_and_runs_a_c_program(backend, sh, project):
    (project / "hello.c").write_text('#include <stdio.h>\nint main(void) { puts("built"); }\n')
    (project / "Makefile").write_text("run: hello\n\t./hello\n")
    done = sh(backend, "make -s -j2", policy="workspace")
    assert (done.stdout, done.stderr) == (b"built\n", b"")


def test_pytest_runs_with_multiprocessing(namespaced, project):
    (project / "test_pool.py").write_text(
        "import multiprocessing\n"
        "def test_pool():\n"
        "    with multiprocessing.get_context('fork').Pool(2) as pool:\n"
        "        assert pool.map(abs, [-1, -2]) == [1, 2]\n"
    )
    packages = os.path.dirname(os.path.dirname(pytest.__file__))
    done = sandbox.run_sync(
        [sys.executable, "-m", "pytest", "-q"],
        policy=WORKSPACE.grant(read=[packages]),
        backend=namespaced,
        cwd=project,
        env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": packages},
    )
    assert b"1 passed" in done.stdout, done


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_node_runs_with_children_and_alone(backend, project):
    script = "fs.writeFileSync('out', child_process.execSync('echo hi'))"
    sandbox.run_sync(["node", "-e", script], policy="workspace", backend=backend, cwd=project)
    assert (project / "out").read_text() == "hi\n"
    assert sandbox.run_sync(["node", "-p", "6 * 7"], policy="strict", backend=backend).stdout == b"42\n"


def test_files_are_copied_with_their_modes(variant, py, project):
    executable(project / "tool", "text")
    done = py(variant, "import shutil; shutil.copy2('tool', 'copy')", policy="workspace")
    assert done.stderr == b""
    assert (project / "copy").stat().st_mode & 0o777 == 0o755


def test_a_program_in_a_venv_on_path_runs_without_exposing_its_neighbours(backend, project, tmp_path):
    home = tmp_path / "elsewhere"
    venv.create(home, symlinks=True)
    (home / "notes").write_text("hunter2")
    next(home.glob("lib/*/site-packages")).joinpath("greeting.py").write_text("print('hello')")
    executable(home / "bin/greet", f"#!{home}/bin/python\nimport greeting\nopen({str(home / 'notes')!r})")
    done = sandbox.run_sync(["greet"], backend=backend, cwd=project, env={"PATH": f"{home}/bin"})
    assert (done.stdout, done.exit_code) == (b"hello\n", 1)


def test_a_venv_in_the_workspace_reaches_its_base_interpreter(backend, project):
    venv.create(project / ".venv", symlinks=True)
    done = sandbox.run_sync(
        [".venv/bin/python", "-c", "import sqlite3; print(1)"], backend=backend, cwd=project
    )
    assert done.stdout == b"1\n"


def test_a_lone_script_on_path_runs(backend, project, tmp_path):
    executable(tmp_path / "tools/hello", "#!/usr/bin/env sh\necho hello")
    env = {"PATH": f"{tmp_path}/tools:/usr/bin:/bin"}
    assert sandbox.run_sync(["hello"], backend=backend, cwd=project, env=env).stdout == b"hello\n"


def test_a_planted_link_to_a_private_script_names_the_grant(project, tmp_path):
    private = executable(tmp_path / "private/deploy", "#!/bin/sh\necho token")
    (project / "build").symlink_to(private)
    with pytest.raises(sandbox.StartError, match=f"{private}.*grant read access"):
        sandbox.run_sync(["./build"], cwd=project)
    granted = Policy.load("read-only").grant(read=[private])
    assert sandbox.run_sync(["./build"], cwd=project, policy=granted).stdout == b"token\n"
