"""What a sandbox with processes has of its own: loopback, Unix sockets, ptys and shared memory."""

import os
import select
import socket
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace

import pytest

import sandbox
from codemode import CodeMode
from sandbox.backends import mounts
from tests.conftest import require

MIB = 1 << 20
WORKSPACE = sandbox.Policy.load("workspace")
USES = {
    "loopback": """
server = socket.create_server(("localhost", 0))
socket.create_connection(("localhost", server.getsockname()[1])).send(b"!")
assert server.accept()[0].recv(1) == b"!" and socket.if_nametoindex("lo")
""",
    "unix_sockets": """
import multiprocessing
assert multiprocessing.Manager().dict(a=1)["a"] == 1
os.mkdir(folder := os.environ["TMPDIR"] + "/folder")
open(folder + ".txt", "w").close()
os.rename(folder + ".txt", folder + "/moved")
""",
    "ptys": """
import pty, tty
pid, fd = pty.fork()
if not pid:
    tty.setraw(terminal := os.open("/dev/tty", os.O_RDWR))
    os.write(terminal, os.ttyname(0).encode())
    os._exit(0)
assert os.read(fd, 99) == b"/dev/pts/0"
""",
    "shared_memory": """
shared = mmap.mmap(-1, 10)
os.waitpid(os.fork() or os._exit(shared.write(b"!")), 0)
assert shared[0] == ord("!") and libc.shmget(0, 4096, 0o1600) >= 0
""",
}
PRELUDE = "import ctypes, mmap, os, socket, time\nlibc = ctypes.CDLL(None)\n"


@pytest.fixture
def python(project):
    def run(backend, source, policy=WORKSPACE, **options):
        command = [sys.executable, "-I", "-S", "-c", PRELUDE + source]
        return sandbox.run_sync(command, backend=backend, policy=policy, cwd=project, timeout=50, **options)

    return run


def require_unix_sockets():
    if not mounts._can_tell_sockets_apart():
        pytest.skip("this kernel's Landlock cannot tell whose a Unix socket is")


@pytest.mark.parametrize("name", USES)
def test_each_works_until_a_profile_turns_it_off(namespaced, python, name):
    if name == "unix_sockets":
        require_unix_sockets()
    assert (done := python(namespaced, USES[name])).exit_code == 0, done.stderr
    assert python(namespaced, USES[name], replace(WORKSPACE, **{name: False})).exit_code == 1


@pytest.mark.parametrize("name", USES)
def test_strict_and_landlock_have_none(namespaced, landlock, python, name):
    assert python(namespaced, USES[name], "strict").exit_code == 1
    assert python(landlock, USES[name]).exit_code == 1


def test_scripts_have_them_too(namespaced):
    require_unix_sockets()
    with closing(CodeMode(policy="data", backend=namespaced.name)) as cm:
        for source in USES.values():
            assert (result := cm.run_sync(PRELUDE + source)).ok, result.text


def test_unix_sockets_stay_refused_where_the_kernel_cannot_keep_the_hosts_out(
    namespaced, python, monkeypatch
):
    monkeypatch.setattr(mounts, "_can_tell_sockets_apart", lambda: False)
    sandbox.stop_idle_supervisor()
    assert b"not permitted" in python(namespaced, "socket.socket(socket.AF_UNIX)").stderr
    assert python(namespaced, USES["loopback"]).exit_code == 0
    sandbox.stop_idle_supervisor()


@pytest.mark.parametrize("network", ["deny", "allow"])
def test_a_socket_that_the_host_makes_after_the_start_is_out_of_reach(namespaced, python, project, network):
    require_unix_sockets()
    source = f"""
print(flush=True)
while not os.path.exists("ready"):
    time.sleep(0.01)
(own := socket.socket(socket.AF_UNIX)).bind("own")
own.listen()
for address in ("own", "hosts", "\\0{project}"):
    print(socket.socket(socket.AF_UNIX).connect_ex(address) == 0)
"""
    with socket.socket(socket.AF_UNIX) as named, socket.socket(socket.AF_UNIX) as abstract:

        def listen(*_):
            if not (project / "ready").exists():
                for listener, address in ((named, str(project / "hosts")), (abstract, f"\0{project}")):
                    listener.bind(address)
                    listener.listen()
                (project / "ready").touch()

        done = python(namespaced, source, replace(WORKSPACE, network=network), on_output=listen)
        assert done.stdout.split() == [b"True", b"False", b"False"], done.stderr
        assert not select.select([named, abstract], [], [], 0)[0]


HOARDS = {
    "pages that are no longer mapped": """
libc.mmap.restype = ctypes.c_size_t
for _ in range(pieces):
    start = libc.mmap(None, 8 << 20, 3, 0x21, -1, 0)
    ctypes.memset(start, 1, 8 << 20)
    libc.munmap(ctypes.c_size_t(start + 4096), (8 << 20) - 4096)
""",
    "segments that are no longer attached": """
libc.shmat.restype = ctypes.c_size_t
for _ in range(pieces):
    start = libc.shmat(libc.shmget(0, 8 << 20, 0o1600), None, 0)
    ctypes.memset(start, 1, 8 << 20)
    libc.shmdt(ctypes.c_size_t(start))
""",
    "connections that were closed unread": """
server = socket.create_server(("127.0.0.1", 0), backlog=999)
held = 0
while held < pieces * (8 << 20):
    with socket.create_connection(server.getsockname()) as client:
        client.setblocking(False)
        held += client.send(bytes(4 << 20))
""",
}


@pytest.mark.parametrize("hoard", HOARDS)
def test_what_they_hold_counts_against_the_memory_limit(namespaced, python, hoard):
    limits = sandbox.Limits(memory=80 * MIB)
    done = python(namespaced, f"pieces = 2{HOARDS[hoard]}time.sleep(0.2)", limits=limits)
    assert (done.status, done.exit_code) == ("exited", 0), done.stderr
    assert python(namespaced, f"pieces = 16{HOARDS[hoard]}time.sleep(20)", limits=limits).limit == "memory"


def test_shared_memory_that_was_given_back_does_not_count(namespaced, python):
    source = "kept = mmap.mmap(-1, 10)\nfor _ in range(200): mmap.mmap(-1, 8 << 20).close()\ntime.sleep(0.1)"
    assert python(namespaced, source, limits=sandbox.Limits(memory=80 * MIB)).status == "exited"


def test_a_leak_checker_finds_what_it_finds_outside(namespaced, project):
    (project / "leak.c").write_text(
        "#include <stdlib.h>\nint main(int n, char **v) { if (n > 1) v = malloc(9); v = 0; }"
    )
    built = subprocess.run(["gcc", "-fsanitize=address", "leak.c"], cwd=project).returncode == 0
    require(built, "gcc with AddressSanitizer")
    for arguments, code in (([], 0), (["leak"], 1)):
        done = sandbox.run_sync(["./a.out", *arguments], backend=namespaced, policy=WORKSPACE, cwd=project)
        assert (done.exit_code, b"9 byte(s) leaked" in done.stderr) == (code, bool(code)), done.stderr


def test_a_command_can_have_a_terminal_of_its_own(backend, project):
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), sandbox.TERMINAL)
    script = "trap 'echo interrupted; exit 7' INT; stty size > /dev/tty; while :; do sleep 0.1; done"
    with sandbox.spawn(
        ["sh", "-c", script], backend=backend, cwd=project, terminal_size=(30, 99), **streams
    ) as process:
        assert process.terminal.readline() == b"30 99\r\n"
        process.terminal.write(b"\x03")
        assert process.wait(30).exit_code == 7


def test_a_terminal_of_the_callers_cannot_be_changed(backend, project):
    ours, theirs = os.openpty()
    before = os.get_terminal_size(theirs)
    with sandbox.spawn(["stty", "rows", "7"], backend=backend, cwd=project, stdin=theirs) as process:
        assert process.wait(30).exit_code == 1
    assert os.get_terminal_size(theirs) == before
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("policy", ["strict", "read-only"])
def test_repeated_commands_share_nothing_and_see_the_files_of_the_moment(backend, project, tmp_path, policy):
    file = tmp_path / "granted"
    file.touch()
    granted = sandbox.Policy.load(policy).grant(read=file)
    script = 'read line < "$0"; echo "$line $WORD"'
    script += '; test ! -e "$TMPDIR/left" && : > "$TMPDIR/left"' * bool(granted.scratch)
    for number in range(6):
        if number % 3 == 0:
            (new := tmp_path / "new").write_text(f"{number}\n")
            new.replace(file)
        command = ["sh", "-c", script, file]
        done = sandbox.run_sync(
            command, backend=backend, policy=granted, cwd=project, env={"WORD": "ab"[number % 2]}
        )
        assert (done.stdout, done.exit_code) == (f"{number // 3 * 3} {'ab'[number % 2]}\n".encode(), 0), (
            done.stderr
        )


def test_commands_from_many_threads_get_their_own_results(backend, project):
    results = {}

    def run(number):
        command = ["sh", "-c", f"echo {number}; exit {number}"]
        results[number] = [sandbox.run_sync(command, backend=backend, cwd=project) for _ in range(3)]

    threads = [threading.Thread(target=run, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in range(8):
        assert {(done.stdout, done.exit_code) for done in results[number]} == {(b"%d\n" % number, number)}


def test_a_hidden_file_stays_hidden_however_often_the_host_saves_it(namespaced, project, sh):
    (project / ".env").write_text("secret")
    for _ in range(3):
        done = sh(namespaced, "cat .env", policy=WORKSPACE.grant(hide=".env"))
        assert (done.exit_code, done.stdout) == (1, b"")
        for _ in range(2):  # The second save gets the first inode's number again.
            (project / "new").write_text("secret")
            (project / "new").replace(project / ".env")
    assert sh(namespaced, "cat .env", policy=WORKSPACE).stdout == b"secret"
