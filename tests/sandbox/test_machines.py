"""Other users and other machines, each in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import sandbox
from sandbox import trial
from sandbox.backends import bwrap

HERE = Path(__file__).parent
NOBODY = 65534
# The tests in which it matters who the user is: what is granted, who owns a file, and metering and killing.
BY_USER = (
    "test_confinement or git or archive or modes or streams or cannot_start or scratch "
    "or adds_up or count_once or are_counted or whole_tree or outlives_a_command"
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="imitates Linux machines")

# Docker's default profile without CAP_SYS_ADMIN, as far as it concerns sandboxes. Then it runs its arguments.
IN_DOCKER = """
import errno, os, sys, pyseccomp as seccomp
rules = seccomp.SyscallFilter(seccomp.ALLOW)
for call in f"unshare setns mount umount2 pivot_root pidfd_getfd kcmp keyctl {sys.argv[1]}".split():
    rules.add_rule(seccomp.ERRNO(errno.EPERM), call)
rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
for flag in (0x20000, 0x10000000):
    rules.add_rule(seccomp.ERRNO(errno.EPERM), "clone", seccomp.Arg(0, seccomp.MASKED_EQ, flag, flag))
rules.load()
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
"""
CODEMODE = ["-c", "import sys; from codemode.cli import main; sys.exit(main())"]


def in_docker(*arguments, refusing=""):
    return subprocess.run(
        [sys.executable, "-c", IN_DOCKER, refusing, *arguments], capture_output=True, text=True
    )


def pytest_arguments(*files):
    paths = [
        HERE.with_name("security" if name == "forks" else "sandbox") / f"test_{name}.py" for name in files
    ]
    return ["-m", "pytest", "-qx", "-p", "no:cacheprovider", *map(str, paths)]


def test_under_dockers_filter_auto_picks_landlock_and_explains_the_others(landlock):
    report = json.loads(in_docker(*CODEMODE, "doctor", "--json").stdout)
    assert report["auto"] == "landlock"
    assert "use the landlock backend" in report["backends"][1]["reason"]
    assert report["interpreters"][0]["usable"]


def test_under_dockers_filter_landlock_still_confines(landlock, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)  # Those are for the outer run.
    done = in_docker(*pytest_arguments("confinement", "workspace"), "-k", "[landlock]")
    assert done.returncode == 0, done.stdout


def test_with_no_backend_nothing_runs_and_each_remedy_is_given(tmp_path):
    command = ["exec", "--policy", "workspace", "--cwd", tmp_path, "--", "touch", "ran"]
    done = in_docker(*CODEMODE, *command, refusing="landlock_create_ruleset")
    assert (done.returncode, os.listdir(tmp_path)) == (125, [])
    assert "allow unprivileged user namespaces" in done.stderr
    assert "lsm=" in done.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="this run is an ordinary user's already")
@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (("confinement", "limits", "command", "workspace"), f"not landlock- and ({BY_USER})"),
        (("forks",), "(sees and data and not landlock-) or (inside_tmp and bwrap)"),
    ],
    ids=["commands", "forks"],
)
def test_the_suite_passes_for_an_ordinary_user(files, chosen):
    as_nobody = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    # Ours may lie in root's home, where only the system's build of the same version can stand in for it.
    for python in filter(
        None, [sys.executable, shutil.which(f"python3.{sys.version_info[1]}", path=os.defpath)]
    ):
        if subprocess.run(["test", "-x", python, "-a", "-r", __file__], **as_nobody).returncode == 0:
            break
    else:
        pytest.skip("an ordinary user can reach no interpreter for this environment")
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, NOBODY, NOBODY)
        paths = [str(HERE.parents[1]), os.path.dirname(os.path.dirname(pytest.__file__))]
        env = {
            "HOME": home,
            "PATH": os.defpath,
            "PYTHONPATH": os.pathsep.join(paths),
            "CI": os.getenv("CI", ""),
            "HYPOTHESIS_STORAGE_DIRECTORY": home,
        }
        command = [python, *pytest_arguments(*files), f"--basetemp={home}/tests", "-k", chosen]
        done = subprocess.run(command, env=env, cwd=HERE, capture_output=True, text=True, **as_nobody)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def bubblewrap_without(tmp_path, monkeypatch):
    """Puts in a bubblewrap that fails with `message` when given `option`, and otherwise is the real one."""

    def install(option, message):
        path = tmp_path / "bwrap"
        path.write_text(
            f"#!/bin/sh\ngrep -qze '^{option}$' /proc/self/fd/$2 "
            f'&& {{ echo "bwrap: {message}" >&2; exit 1; }}\n'
            f'exec {shutil.which("bwrap")} "$@"\n'
        )
        path.chmod(0o755)
        monkeypatch.setattr(bwrap, "helper", lambda *_: str(path))
        monkeypatch.setattr(trial, "_verdicts", {})

    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    return install


def test_an_old_bubblewrap_serves_scripts_and_is_passed_over_for_scratch(bubblewrap_without):
    bubblewrap_without("--size", "Unknown option --size")
    assert sandbox.select("auto", "strict").name == "bwrap"
    assert sandbox.select("auto", "data").name == "unshare"
    assert "install bubblewrap 0.7" in sandbox.detect("data")[0].reason


def test_a_bubblewrap_that_binds_only_by_name_is_passed_over_for_a_protected_path(sh, project, monkeypatch):
    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    monkeypatch.setattr(bwrap, "_binds_fds", lambda: False)
    assert sh("auto", "true", policy="workspace").backend == "bwrap"
    (project / ".envrc").touch()
    assert sh("auto", "true", policy="workspace").backend == "unshare"


def test_where_proc_cannot_be_mounted_it_is_left_out(bubblewrap_without, sh):
    bubblewrap_without("--proc", "Can't mount proc on /newroot/proc: Operation not permitted")
    assert sh("bwrap", "test -e /proc || echo none").stdout == b"none\n"


def test_a_trial_made_ahead_is_the_one_that_select_goes_by(bubblewrap_without):
    bubblewrap_without("--unshare-user", "No permissions to create a new namespace")
    with sandbox.selecting("bwrap"):
        pass
    os.unlink(bwrap.helper())  # so no later trial could learn what it says
    with sandbox.selecting("bwrap"):
        pass
    with pytest.raises(sandbox.SandboxUnavailable, match="namespaces are refused"):
        sandbox.select("bwrap")


def test_on_windows_the_package_imports_and_points_to_wsl2():
    script = """
import subprocess, shutil, sys
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["resource", "fcntl", "pyseccomp"]))
import sandbox
assert not any(each.usable for each in sandbox.detect())
sandbox.run_sync(["true"])
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "SandboxUnavailable" in error
    assert "WSL2" in error
