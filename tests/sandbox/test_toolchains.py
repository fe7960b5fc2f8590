"""A command finds the programs that its caller would, and none of their credentials."""

import os
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

import sandbox
from tests.conftest import require

READABLE = 'for file; do cat "$file" > /dev/null 2>&1 && echo "$file"; done; true'


def write(path, text="", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def script(path, text):
    return write(path, f"#!/bin/sh\n{text}\n", 0o755)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder, and a PATH of system folders."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    for name in list(os.environ):
        if name.startswith(("PYENV", "CARGO", "RUSTUP", "GO", "NVM", "XDG", "UV_", "VIRTUAL", "CONDA")):
            monkeypatch.delenv(name)
    return tmp_path / "home"


@pytest.fixture
def prepend(monkeypatch):
    return lambda folder: monkeypatch.setenv("PATH", str(folder), prepend=":")


@pytest.mark.parametrize("folder", [".", "services/api"])
def test_uv_keeps_the_projects_environment(backend, sh, project, prepend, folder):
    uv = shutil.which("uv", path=f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    require(uv, "uv")
    (project.parent / "bin").mkdir()
    (project.parent / "bin/uv").symlink_to(uv)
    prepend(project.parent / "bin")
    write(
        project / folder / "pyproject.toml", '[project]\nname = "a"\nversion = "1"\nrequires-python = ">=3"'
    )
    venv.create(project / folder / ".venv", symlinks=True)
    write(
        next((project / folder).glob(".venv/lib/*/site-packages")) / "kept.py",
        "import sys; print(sys.version)",
    )
    done = sh(backend, 'cd "$1" && uv run --offline python -m kept', folder, policy="workspace")
    assert done.stdout.decode() == f"{sys.version}\n", done.stderr


def test_an_environment_whose_python_stays_closed_cannot_be_deleted(namespaced, sh, project, home):
    write(project / ".venv/pyvenv.cfg", f"home = {home}/private")
    (project / ".venv/bin").mkdir()
    (project / ".venv/bin/python").symlink_to(script(home / "private/python", "echo token"))
    assert sh(namespaced, "cat .venv/bin/python; rm -rf .venv", policy="workspace").stdout == b""
    assert (project / ".venv/pyvenv.cfg").exists()
    (home / "private/python").unlink()  # Now it is broken outside too.
    assert sh(namespaced, "rm -rf .venv", policy="workspace").exit_code == 0


@pytest.mark.parametrize("symlinks", [True, False])
def test_a_shell_activates_the_projects_environment(backend, sh, project, home, symlinks):
    venv.create(project / "any name", symlinks=symlinks)
    done = sh(
        backend, ". 'any name/bin/activate'; python -c 'import sqlite3, sys; print(sys.prefix, sys.version)'"
    )
    assert done.stdout.decode() == f"{project}/any name {sys.version}\n", done.stderr


@pytest.mark.parametrize("command", ["python3 -VV", "node -v", "cargo -V", "mvn -v", "go version"])
def test_this_machines_programs_are_the_same_inside(backend, sh, project, command):
    outside = subprocess.run(command, shell=True, cwd=project, capture_output=True)
    if outside.returncode or (command == "mvn -v" and backend.name != "bwrap"):
        pytest.skip("it is not installed, or slow to start")
    assert sh(backend, command).stdout.splitlines()[0] == outside.stdout.splitlines()[0]


def test_a_version_manager_picks_what_it_picks_outside(backend, sh, project, home, prepend, monkeypatch):
    root = home / ".pyenv"
    pick = "${PYENV_VERSION:-$(cat ../.python-version || cat $PYENV_ROOT/version)}"
    script(root / "libexec/pyenv", f'exec "$PYENV_ROOT/versions/{pick}/bin/python3"')
    script(root / "shims/python3", f"exec {root}/libexec/pyenv")
    for version in "123":
        script(root / f"versions/{version}/bin/python3", f"echo {version}")
    write(root / "version", "1")
    prepend(root / "shims")
    token = write(root / "versions/1/pip.conf", "hunter2")
    assert sh(backend, 'python3; cat "$1"', token).stdout == b"1\n"
    write(project.parent / ".python-version", "2")
    assert sh(backend, "python3").stdout == b"2\n"
    monkeypatch.setenv("PYENV_VERSION", "3")
    assert sh(backend, "python3").stdout == b"3\n"


def test_toolchains_come_without_their_credentials(backend, sh, home, prepend, monkeypatch):
    node = ".nvm/versions/node/v22"
    for program in (
        ".cargo/bin/cargo",
        f"{node}/bin/node",
        "conda/bin/tool",
        "sdk/go/bin/go",
        "maven/bin/mvn",
        "bin/x",
    ):
        prepend(script(home / program, "").parent)
    shown = [
        ".rustup/toolchains/stable/lib/std", ".cargo/registry/src/serde", ".cargo/config.toml", ".nvm/nvm.sh",
        f"{node}/lib/node_modules/npm/cli.js", "conda/share/data", "sdk/go/pkg/tool/link",
        "sdk/go/src/fmt.go", "go/pkg/mod/cache/download/list", "maven/bin/m2.conf", "maven/lib/core.jar",
        ".m2/repository/junit.jar", ".local/share/uv/python/cpython-3.13/bin/python",
        ".local/lib/python3.13/site-packages/mine.py",
    ]  # fmt: skip
    closed = [
        ".cargo/credentials.toml", f"{node}/etc/npmrc", ".npmrc", "conda/.condarc", "conda/conda-meta/state",
        "conda/etc/conda/activate.d/env.sh", "go/pkg/mod/cache/vcs/config", "maven/conf/settings.xml",
        ".netrc", ".m2/settings.xml", ".local/share/uv/credentials/credentials.toml", "bin/.env", "bin/notes",
        "lib/mine",
    ]  # fmt: skip
    for name in shown + closed:
        write(home / name, "[build]\njobs = 1")
    monkeypatch.setenv("CARGO_REGISTRY_TOKEN", "hunter2")
    monkeypatch.setenv("UV_INDEX_URL", "https://me:hunter2@example.invalid/simple")
    done = sh(backend, READABLE, *(home / name for name in shown + closed))
    assert done.stdout.decode().split() == [str(home / name) for name in shown]
    variables = sh(backend, "env").stdout.decode()
    assert f"CARGO_HOME={home}/.cargo\n" in variables
    assert "hunter2" not in variables
    write(home / ".cargo/config.toml", '[registry]\ntoken = "hunter2"')
    assert sh(backend, READABLE, home / ".cargo/config.toml").stdout == b""


def test_a_link_on_path_brings_its_installation(backend, sh, home, prepend):
    tool = home / ".local/share/pipx/venvs/tool"
    venv.create(tool, symlinks=True)
    write(next(tool.glob("lib/*/site-packages")) / "greeting.py", "print('mine')")
    write(tool / "bin/date", f"#!{tool}/bin/python\nimport greeting", 0o755)
    (home / ".local/bin").mkdir()
    (home / ".local/bin/date").symlink_to(tool / "bin/date")
    prepend(home / ".local/bin")
    assert sh(backend, "date").stdout == b"mine\n"


def test_each_change_to_path_shows_in_the_next_run(backend, sh, home, prepend):
    def run():
        time.sleep(0.03)  # so that what it finds is remembered
        return sh(backend, 'uname; cat "$HOME_BIN/notes"', env={"HOME_BIN": f"{home}/bin"}).stdout

    prepend(home / "bin")
    system = run()
    script(home / "bin/uname", "echo first")
    assert run() == b"first\n"
    write(home / "bin/notes", "hunter2")
    (home / "bin/uname").chmod(0o644)
    assert run() == system
    (home / "bin/uname").chmod(0o755)
    assert run() == b"first\n"
    (home / "bin/uname").unlink()
    (home / "bin/uname").symlink_to(script(home / "other/uname", "echo second"))
    assert run() == b"second\n"


def test_what_a_command_plants_on_path_opens_nothing(backend, sh, project, home, prepend):
    private = script(home / "private/bin/deploy", "echo token")
    notes = write(home / "private/lib/notes")
    (project / "bin").mkdir()
    (project / "bin/deploy").symlink_to(private)
    write(project / "bin/script", f"#!{private}", 0o755)
    (project / "tools").symlink_to(private.parent)
    write(project / ".venv/pyvenv.cfg", f"home = {private.parent}")
    (project / "venv").symlink_to(home / "private")
    for folder in (project / "bin", project / "tools"):
        prepend(folder)
    assert sh(backend, READABLE, private, notes, policy="workspace").stdout == b""
    prepend(private.parent)
    assert sh(backend, READABLE, private, policy="workspace").stdout.decode() == f"{private}\n"


def test_a_relative_folder_on_path_counts_for_the_first_word(backend, project, home, prepend):
    script(project / "bin/uname", "echo mine")
    prepend(Path("bin"))
    assert sandbox.run_sync(["uname"], cwd=project, backend=backend).stdout == b"mine\n"
