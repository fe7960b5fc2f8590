"""The macOS profile and launch, as far as they can be tried on any machine."""

import json
import sys

import pytest

import sandbox
from sandbox import trial
from sandbox.backends.seatbelt import Seatbelt


def stand_in(tmp_path, body):
    path = tmp_path / "sandbox-exec"
    path.write_text(f"#!{sys.executable} -IS\nimport json, os, sys\n{body}")
    path.chmod(0o755)
    return Seatbelt(executable=str(path))


@pytest.fixture
def launch(tmp_path, project):
    """The profile's rules with their parameters filled in, its raw text, and the command."""
    recorder = stand_in(tmp_path, "print(json.dumps(sys.argv[1:]))")

    def launch(policy):
        done = sandbox.run_sync(["true", "-x"], policy=policy, backend=recorder, cwd=project)
        flag, text, *rest = json.loads(done.stdout)
        assert flag == "-p"
        filled = text
        for definition in rest[: rest.index("--")]:
            name, _, path = definition.removeprefix("-D").partition("=")
            filled = filled.replace(f'(param "{name}")', path)
        assert "(param" not in filled
        return filled.splitlines(), text, rest[rest.index("--") + 1 :]

    return launch


def test_strict_denies_by_default_and_grants_no_fork_write_or_network(launch):
    rules, text, command = launch("strict")
    assert [rule for rule in rules if rule.startswith("(")][:2] == ["(version 1)", "(deny default)"]
    for operation in ("process-fork", "network", "mach-lookup", "file-map-executable file-write*"):
        assert operation not in text
    assert text.count("(") == text.count(")")
    assert command[0].endswith("/true")
    assert command[1:] == ["-x"]


def test_a_path_never_becomes_profile_text(launch, tmp_path):
    hostile = tmp_path / '")) (allow default) ;'
    hostile.mkdir()
    rules, text, _ = launch(sandbox.Policy.load("data").grant(read=[hostile]))
    assert "allow default" not in text
    assert f"(allow file-read* file-map-executable (subpath {hostile}))" in rules
    assert f"(allow file-read-metadata (literal {tmp_path}))" in rules


def test_the_denial_for_git_comes_after_the_workspaces_grant(launch, project):
    (project / ".git").mkdir()
    rules, _, _ = launch("workspace")
    grant = rules.index(f"(allow file-read* file-map-executable file-write* (subpath {project}))")
    assert rules.index(f"(deny file-write* (subpath {project}/.git))") > grant
    assert "(allow process-fork)" in rules


def test_the_trial_run_rejects_a_launcher_that_confines_nothing(tmp_path):
    idle = stand_in(tmp_path, "command = sys.argv[sys.argv.index('--') + 1 :]; os.execv(command[0], command)")
    with pytest.raises(sandbox.SandboxUnavailable, match="did not deny reading"):
        trial.proven(idle, sandbox.Policy())


def test_there_is_no_fork_server(tmp_path):
    with pytest.raises(ValueError, match="unsafe on macOS"):
        sandbox.spawn(["true"], policy="strict", backend=stand_in(tmp_path, ""), fork_server=True)
