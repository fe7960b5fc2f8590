import os
import shlex
import subprocess
import sys

import pytest

from codemode.cli.colours import OnlyColours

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


def test_a_denial_is_followed_by_the_flag_that_lifts_it(codemode, secret):
    denied = codemode("exec", "--", "cat", secret)
    assert denied.returncode == 1
    assert denied.stderr.splitlines()[-1].endswith(f"; --read {secret} grants that")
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


def shell(project, script, **options):
    """Runs `script` with `sandboxed` standing for `codemode exec`."""
    define = f'sandboxed() {{ {shlex.join(CODEMODE)} exec "$@"; }}; '
    return subprocess.run(["bash", "-c", define + script], cwd=project, capture_output=True, **options)


def test_exec_takes_from_a_file_only_what_the_command_reads(project):
    (project / "list").write_text("a\nb\nc\n" + "filler\n" * 50_000)
    script = "{ read x; sandboxed -- echo $x; sandboxed -- sh -c 'read y; echo $y'; head -1; wc -l; } < list"
    assert shell(project, script).stdout.split()[:3] == [b"a", b"b", b"c"]


def test_exec_keeps_the_order_of_streams_that_go_to_one_place(project):
    done = shell(project, "sandboxed -- sh -c 'for i in $(seq 200); do echo o$i; echo e$i >&2; done' 2>&1")
    assert done.stdout.decode().split() == [f"{stream}{i}" for i in range(1, 201) for stream in "oe"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("script", ["sandboxed -- echo a > /dev/full", "sandboxed --log /dev/full -- echo a"])
def test_a_full_disk_has_a_status_of_its_own(project, script):
    done = shell(project, script)
    assert done.returncode == 74
    assert b"No space left" in done.stderr


ESCAPES = (
    "\x1b[31mr\u00e9d\x1b]52;c;aGk=\x07\x1b[2J\x1b[6n\x1bP$q\x1b\\\x1bc\x9b2J\x07\x1b]0;title\x1b\\ end\n"
)


def test_only_colour_reaches_a_terminal(project):
    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb"):
        command = [*CODEMODE, "exec", "--", "cat"]
        subprocess.run(command, cwd=project, input=ESCAPES.encode(), stdout=theirs, check=True)
        os.write(theirs, b"$")
        shown = b""
        while not shown.endswith(b"$"):
            shown += terminal.read(100)
    assert shown.decode() == "\x1b[31mr\u00e9d end\r\n\x1b[0m$"
    assert subprocess.check_output(command, cwd=project, input=ESCAPES.encode()) == ESCAPES.encode()


def test_escape_codes_are_filtered_wherever_the_stream_is_cut():
    data = ESCAPES.encode()
    for cut in range(len(data)):
        colours = OnlyColours()
        assert (colours.filter(data[:cut]) + colours.filter(data[cut:])).decode() == "\x1b[31mr\u00e9d end\n"


def test_exec_hides_and_protects(namespaced, codemode, project):
    for name in ("a.pem", "lock", "free"):
        (project / name).write_text(name)
    flags = ["--policy", "workspace", "--hide", "*.pem", "--protect", "lock"]
    done = codemode("exec", *flags, "--", "sh", "-c", "echo x | tee lock free >&2; cat a.pem lock free")
    assert done.stdout == "lockx\n"


def test_an_entry_that_matches_nothing_is_named(codemode, project):
    (project / ".env").touch()
    entries = ["--hide", ".evn", "--hide", "*.{env,pem}", "--hide", "./*.key", "--protect", "*.lock"]
    done = codemode("exec", "--policy", "workspace", *entries, "--", "true")
    assert done.returncode == 0
    assert [line.partition(" matched nothing")[0] for line in done.stderr.splitlines()] == [
        "codemode: --hide '.evn'",
        "codemode: --hide './*.key'",
        "codemode: --protect '*.lock'",
    ]


def test_a_whole_command_line_as_one_argument_points_to_a_shell(codemode):
    assert "`sh -c`" in codemode("exec", "--", "make -C a/b test").stderr
    assert "`sh -c`" in codemode("exec", "--", "make test").stderr
    assert "`sh -c`" not in codemode("exec", "--", "/no such/program").stderr


def test_a_backend_that_would_refuse_the_folder_is_not_reported_to_work(landlock, codemode, project):
    assert "landlock      works" in codemode("doctor", "--policy", "workspace").stdout
    (project / ".git").mkdir()
    assert "landlock      unusable" in codemode("doctor", "--policy", "workspace").stdout
    done = codemode("verify", "--policy", "workspace", "--backend", "landlock")
    assert (done.returncode, done.stdout) == (125, "")
    assert f"Landlock cannot keep '{project}/.git'" in done.stderr
