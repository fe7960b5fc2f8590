"""A hint names what was refused and the flag that grants it. Where nothing was refused, there is none."""

import subprocess

import pytest

from sandbox import Policy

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
