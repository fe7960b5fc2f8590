import subprocess
import sys

import pytest

CODEMODE = [sys.executable, "-c", "import sys; from codemode.cli import main; sys.exit(main())"]


@pytest.fixture
def codemode(project):
    def run(*arguments, **options):
        options = {"input": "", **options}
        return subprocess.run([*CODEMODE, *arguments], cwd=project, capture_output=True, text=True, **options)

    return run


def test_exec_passes_on_streams_and_status(codemode):
    done = codemode(
        "exec", "--env", "A=1", "--", "sh", "-c", "cat; echo $A $1 >&2; exit 9", "sh", "--", input="in"
    )
    assert (done.returncode, done.stdout, done.stderr) == (9, "in", "1 --\n")


def test_a_denial_is_followed_by_what_the_policy_allows_and_a_flag_lifts_it(codemode, secret):
    denied = codemode("exec", "--", "cat", secret)
    assert denied.returncode == 1
    assert denied.stderr.splitlines()[-1].startswith("codemode: policy 'read-only' allows reading")
    assert codemode("exec", "--read", secret, "--", "cat", secret).stdout == "hunter2"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--timeout", "0.1", "--", "sleep", "20"], 124, "timeout limit"),
        (["--", "no-such-program"], 127, "not on PATH"),
        (["--policy", "nope", "--", "true"], 2, "read-only, workspace"),
        ([], 2, "name a command"),
    ],
)
def test_exec_says_why_it_did_not_finish(codemode, arguments, status, message):
    done = codemode("exec", *arguments)
    assert done.returncode == status
    assert message in done.stderr


def test_exec_ends_quietly_when_its_reader_leaves(project):
    with subprocess.Popen([*CODEMODE, "exec", "--", "yes"], cwd=project, stdout=-1, stderr=-1) as process:
        process.stdout.read(10)
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")


def test_doctor_lists_backends_and_interpreters(codemode):
    done = codemode("doctor")
    assert done.returncode == 0
    for word in ("bwrap", "unshare", "landlock", "sandbox-exec", "(auto)", sys.version.split()[0], "node"):
        assert word in done.stdout
