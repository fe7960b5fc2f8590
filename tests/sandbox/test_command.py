import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sandbox
from sandbox.capture import HeadAndTail


def test_streams_and_exit_code_come_back(backend, sh):
    done = sh(backend, "cat; echo oops >&2; exit 3", stdin=b"\xff\x00")
    assert (done.status, done.exit_code, done.stdout, done.stderr) == ("exited", 3, b"\xff\x00", b"oops\n")
    assert (done.backend, done.hint) == (backend.name, None)


def test_a_signal_is_reported(backend, sh):
    done = sh(backend, "kill -TERM $$")
    assert (done.status, done.signal, done.exit_code) == ("signaled", signal.SIGTERM, 143)


def test_a_high_exit_code_is_not_taken_for_a_signal(backend, sh):
    done = sh(backend, "exit 143")
    assert (done.exit_code, done.status) == (143, "exited")


def test_full_pipes_in_every_direction_do_not_deadlock(backend, py):
    script = "import os\nwhile data := os.read(0, 4096): os.write(1, data); os.write(2, data)"
    data = os.urandom(2 << 20)
    done = py(backend, script, stdin=data)
    assert done.stdout == done.stderr == data


def test_unread_input_is_no_error(backend, sh):
    assert sh(backend, "exec <&-; sleep 0.02", stdin=bytes(1 << 20)).exit_code == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can look into a pipe")
@pytest.mark.parametrize("kind", ["socket", "named pipe"])
def test_input_that_is_not_read_stays_in_its_source(sh, tmp_path, kind):
    data = b"one\ntwo\n" + os.urandom(400_000)
    with ExitStack() as stack:
        if kind == "socket":
            source, sink = (end.detach() for end in socket.socketpair())
        else:
            os.mkfifo(path := tmp_path / "pipe")
            sink, source = os.open(path, os.O_RDWR), os.open(path, os.O_RDONLY)

        def write():
            with open(sink, "wb") as file:
                file.write(data)

        stack.enter_context(ThreadPoolExecutor(1)).submit(write)
        stack.callback(lambda: open(source, "rb").close())
        parts = [
            sh("auto", "sleep 0.05", stdin=source).stdout,
            sh("auto", "read line; echo $line", stdin=source).stdout,
            sh("auto", "head -c 4", stdin=source).stdout,
            sh("auto", "dd bs=1000 count=150 iflag=fullblock", stdin=source).stdout,
            sh("auto", "cat", stdin=source).stdout,
        ]
    assert parts == [b"", b"one\n", b"two\n", data[8:150_008], data[150_008:]]


def test_long_output_keeps_its_head_and_tail(sh):
    done = sh("auto", "echo first; head -c 1000000 /dev/zero; echo last", keep=12)
    assert (done.status, done.stdout) == ("exited", b"first\n\n[... 999999 bytes cut ...]\n\0last\n")
    assert done.truncated == 999_999


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 70_000), max_size=8), st.integers(0, 200_000))
def test_head_and_tail_do_not_depend_on_how_the_stream_was_split(sizes, size):
    pieces = [os.urandom(each) for each in sizes]
    kept, whole = HeadAndTail(size), b"".join(pieces)
    for piece in pieces:
        kept.add(piece)
    cut = len(whole) - size
    expected = whole[: size // 2] + b"\n[... %d bytes cut ...]\n" % cut + whole[size // 2 + cut :]
    assert bytes(kept) == (expected if cut > 0 else whole)


def test_output_arrives_while_the_command_runs(backend, sh):
    reading, writing = os.pipe()
    seen = []

    def answer(stream, data):
        seen.append((stream, data))
        os.write(writing, b"pong\n")

    with open(reading), open(writing):
        sh(backend, "echo ping; read reply; echo $reply >&2", stdin=reading, on_output=answer)
    assert seen == [("stdout", b"ping\n"), ("stderr", b"pong\n")]


def test_a_failing_callback_ends_the_command(sh, sleepers):
    with pytest.raises(ZeroDivisionError):
        sh("auto", 'echo; sleep "$1"', sleepers.seconds, on_output=lambda *_: 1 / 0)
    assert sleepers.alive() == []


def test_the_log_opens_with_the_command_and_holds_no_environment(tmp_path):
    log = tmp_path / "log"
    sandbox.run_sync(["echo", "a b\x1b"], policy="data", env={"TOKEN": "hunter2"}, log=log)
    assert log.read_bytes() == b"$ echo 'a b\\x1b'\na b\x1b\n"
    (tmp_path / "link").symlink_to(log)
    with pytest.raises(ValueError, match="symbolic link"):
        sandbox.run_sync(["true"], policy="data", log=tmp_path / "link")


def test_a_long_lived_child_talks_and_takes_signals(backend):
    script = "trap 'exit 7' USR1; read line; echo $line; while :; do sleep 0.01; done"
    with sandbox.spawn(["sh", "-c", script], policy="data", backend=backend, stdin=sandbox.PIPE) as process:
        process.stdin.write(b"hello\n")
        process.stdin.flush()
        assert process.stdout.readline() == b"hello\n"
        assert process.meter().sample().tasks in (1, 2)
        process.send_signal(signal.SIGUSR1)
        assert process.wait(20).exit_code == 7


def test_a_sandbox_outlives_the_thread_that_spawned_it(backend):
    with ThreadPoolExecutor(1) as pool:
        process = pool.submit(sandbox.spawn, ["sleep", "0.1"], policy="data", backend=backend).result()
    with process:
        assert process.wait().exit_code == 0


def test_many_threads_run_at_once_and_leak_nothing(backend, sh):
    sandbox.stop_idle_supervisor()
    before = psutil.Process().num_fds()
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(lambda n: sh(backend, "cat", stdin=str(n)).stdout, range(12)))
    assert outputs == [b"%d" % n for n in range(12)]
    sandbox.stop_idle_supervisor()
    assert psutil.Process().num_fds() <= before + 1  # the last wake-up pipe may still be closing


@pytest.mark.parametrize(
    ("content", "mode", "message"),
    [
        (None, 0, "there is no file"),
        (b"#!/bin/sh\n", 0o644, "not an executable file"),
        (b"#!/no/such/shell\n", 0o755, "#! line"),
        (b"#!/bin/sh\r\n", 0o755, "Windows line endings"),
        (b"\x7fELF damaged", 0o755, "no program for this machine"),
    ],
)
def test_a_program_that_cannot_start_is_an_error(backend, project, content, mode, message):
    if content:
        (project / "tool").write_bytes(content)
        (project / "tool").chmod(mode)
    with pytest.raises(sandbox.StartError, match=message):
        sandbox.run_sync(["./tool"], cwd=project, backend=backend)


def test_a_failed_exec_is_not_taken_for_the_programs_exit(backend, project):
    needs = sandbox.Needs(read=(str(project),))  # not the program, nor its loader
    with sandbox.spawn(["true"], policy="strict", backend=backend, needs=needs) as process:
        assert process.exited.result().status == "unstarted"
        with pytest.raises(sandbox.StartError, match="cannot start"):
            process.wait()


@pytest.mark.parametrize(
    ("command", "options", "error", "message"),
    [
        ("ls -l", {}, TypeError, "list of arguments"),
        ([], {}, ValueError, "empty"),
        (["no-such-program"], {}, sandbox.StartError, "not on PATH"),
        (["true"], {"env": {"A": "\0--bind"}}, ValueError, "NUL"),
        (["true"], {"cwd": "/no/such/folder"}, NotADirectoryError, "not a folder"),
        (["true"], {"backend": "docker"}, ValueError, "unknown backend"),
        (["true"], {"cwd": "/"}, sandbox.PolicyError, "grant it by name"),
    ],
)
def test_bad_arguments_are_refused_with_the_remedy(command, options, error, message):
    with pytest.raises(error, match=message):
        sandbox.run_sync(command, **options)


def test_a_grant_given_as_an_option_points_to_the_policy():
    with pytest.raises(TypeError, match=r"Policy\.grant.*grant\(hide="):
        sandbox.run_sync(["true"], hide=[".env"])
    with pytest.raises(TypeError, match="no option 'timout'; the options are policy"):
        sandbox.run_sync(["true"], timout=1)
