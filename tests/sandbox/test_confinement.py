"""Each denial beside a control: the same attempt where it is allowed."""

import os
import select
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

import sandbox
from sandbox import Policy, launcher, seccomp

READ_ONLY = Policy.load("read-only")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="a Linux mechanism")

# Prints the name of each attempt that succeeds.
ATTEMPTS = """
import ctypes, fcntl, mmap, os, resource, socket, sys
for name, attempt in dict(%s).items():
    try:
        if attempt() != -1:
            print(name)
    except OSError:
        pass
"""


def succeeding(py, backend, attempts, *arguments, **options):
    source = ", ".join(f"{name}=lambda: {code}" for name, code in attempts.items())
    done = py(backend, ATTEMPTS % source, *arguments, **options)
    assert done.exit_code == 0, done.stderr
    return set(done.stdout.decode().split())


def test_a_file_is_readable_only_once_granted(variant, sh, secret):
    denied = sh(variant, 'cat "$1"', secret)
    assert (denied.exit_code, denied.stdout) == (1, b"")
    assert f"--read {secret}" in denied.hint
    assert sh(variant, 'cat "$1"', secret, policy=READ_ONLY.grant(read=[secret])).stdout == b"hunter2"


def test_a_link_in_the_working_directory_leads_nowhere(backend, sh, project, secret):
    (project / "link").symlink_to(secret)
    (project / "plain").write_text("plain")
    assert sh(backend, "cat link plain").stdout == b"plain"


CHANGES = {
    "append": "open('file', 'a').write('x')",
    "create": "open('new', 'w')",
    "truncate_on_open": "os.open('file', os.O_RDONLY | os.O_TRUNC)",
    "chmod": "os.chmod('file', 0o700)",
    "fchmod": "os.fchmod(os.open('file', os.O_RDONLY), 0o750)",
    "chown": "os.chown('file', os.getuid(), -1)",
    "utime": "os.utime('file', (1, 1))",
    "mkdir": "os.mkdir('folder')",
    "symlink": "os.symlink('file', 'link')",
    "unlink": "os.unlink('spare')",
}


def test_only_workspace_changes_the_working_directory(variant, py, project):
    (project / "file").write_text("text")
    (project / "spare").touch()
    before = (project / "file").stat()
    assert succeeding(py, variant, CHANGES | {"truncate": "os.truncate('file', 0)"}) == set()
    assert (project / "file").stat().st_ctime_ns == before.st_ctime_ns
    assert sorted(os.listdir(project)) == ["file", "spare"]

    assert succeeding(py, variant, CHANGES, policy="workspace") >= set(CHANGES) - {"truncate_on_open"}
    after = (project / "file").stat()
    assert (after.st_mode & 0o777, after.st_mtime) == (0o750, 1)


def test_a_link_does_not_carry_a_change_outside(variant, sh, secret):
    before = secret.stat().st_ctime_ns
    script = 'ln -s "$1" l; chmod 777 l; touch -c l; ln "$1" hard; touch -h l && echo done'
    policy = Policy.load("workspace").grant(read=[secret])
    assert sh(variant, script, secret, policy=policy).stdout == b"done\n"
    assert secret.stat().st_ctime_ns == before


@linux_only
def test_no_set_id_file_can_be_made(variant, py, project):
    attempts = {
        "plain": "os.open('a', os.O_CREAT, 0o755)",
        "created": "os.open('b', os.O_CREAT, 0o4755)",
        "changed": "os.chmod('a', 0o6755)",
    }
    assert succeeding(py, variant, attempts, policy="workspace") == {"plain"}


def test_the_network_is_closed_until_granted(variant, py):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        attempts = {
            "tcp": f"socket.socket().connect({tcp.getsockname()})",
            "udp": f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'!', {udp.getsockname()})",
        }
        assert succeeding(py, variant, attempts) <= {"udp"}  # It may be sent, to the sandbox's own loopback.
        assert not select.select([tcp, udp], [], [], 0.1)[0]
        assert succeeding(py, variant, attempts, policy=READ_ONLY.grant(network="allow")) == {"tcp", "udp"}
        assert select.select([udp], [], [], 10)[0]


def test_a_unix_socket_in_a_readable_folder_is_out_of_reach(backend, py, project, monkeypatch):
    monkeypatch.chdir(project)
    with (
        socket.socket(socket.AF_UNIX) as stream,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagram,
    ):
        stream.bind("stream")
        stream.listen()
        datagram.bind("datagram")
        attempts = {
            "stream": "socket.socket(socket.AF_UNIX).connect('stream')",
            "pair": "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'!', 'datagram')",
        }
        assert succeeding(py, "unsafe-none", attempts) == set(attempts)
        assert succeeding(py, backend, attempts, policy=READ_ONLY.grant(network="allow")) == set()


def test_the_environment_is_an_allow_list_with_a_private_home(backend, sh, monkeypatch):
    monkeypatch.setenv("API_KEY", "hunter2")
    script = 'env; cat /proc/1/environ /proc/1/cmdline; echo x > "$HOME/note" && echo wrote'
    done = sh(backend, script, env={"GIVEN": "a b\n--bind"})
    assert b"hunter2" not in done.stdout
    assert b"GIVEN=a b\n--bind\n" in done.stdout
    assert b"wrote" in done.stdout
    assert sh(backend, 'ls -A "$HOME"').stdout == b""


def test_only_the_descriptors_passed_are_inherited(backend, secret):
    with open(secret) as passed, open(secret) as stray:
        os.set_inheritable(stray.fileno(), True)
        script = "import os; print(*[fd for fd in range(3, 999) if os.path.exists(fd)])"
        command = [sys.executable, "-IS", "-c", script]
        with sandbox.spawn(command, policy="strict", backend=backend, pass_fds=[passed.fileno()]) as process:
            assert process.stdout.read().split() == [b"%d" % passed.fileno()]


def test_a_file_given_as_input_cannot_be_reopened(backend, sh, secret):
    with open(secret, "rb") as file:
        assert sh(backend, "cat; echo x > /proc/self/fd/0", stdin=file).stdout == b"hunter2"
        with pytest.raises(ValueError, match="use a pipe"):
            sandbox.spawn(["cat"], policy="data", backend=backend, stdin=file.fileno())
    assert secret.read_text() == "hunter2"


@linux_only
def test_a_process_outside_cannot_be_touched(variant, py):
    with subprocess.Popen(["sleep", "20"], start_new_session=True) as outsider:
        attempts = {
            "signal": f"os.kill({outsider.pid}, 0)",
            "group": f"os.killpg({outsider.pid}, 0)",
            "limits": f"resource.prlimit({outsider.pid}, resource.RLIMIT_CORE, (0, 0))",
            "priority": f"os.setpriority(os.PRIO_PROCESS, {outsider.pid}, 19)",
            "owner": f"fcntl.fcntl(1, fcntl.F_SETOWN, {outsider.pid})",
            "command_line": f"open('/proc/{outsider.pid}/cmdline')",
        }
        try:
            assert succeeding(py, "unsafe-none", attempts) == set(attempts)
            assert succeeding(py, variant, attempts) == set()
        finally:
            outsider.kill()


def test_signals_work_inside_the_tree(variant, sh):
    script = "sleep 20 & kill $!; wait $!; echo $?; timeout 0.05 sleep 20; echo $?"
    assert sh(variant, script).stdout == b"143\n124\n"


@linux_only
def test_routes_to_uncounted_memory_are_closed(backend, py):
    attempts = {
        "memfd": "ctypes.CDLL(None).memfd_create(b'x', 0)",
        "shared": "mmap.mmap(-1, 4096)",
        "zero": "mmap.mmap(os.open('/dev/zero', os.O_RDWR), 4096)",
        "buffer": "(end := socket.socketpair()[0]).setsockopt(1, socket.SO_SNDBUF, 1 << 20) or "
        "end.getsockopt(1, socket.SO_SNDBUF) > socket.socketpair()[0].getsockopt(1, 7) or os.close(-1)",
        "pipe": "fcntl.fcntl(os.pipe()[0], fcntl.F_SETPIPE_SZ, 1 << 17)",
    }
    assert succeeding(py, "unsafe-none", attempts) == set(attempts)
    assert succeeding(py, backend, attempts) <= {"shared"}  # Where it is open, it is counted.
    assert succeeding(py, backend, attempts, policy=replace(READ_ONLY, shared_memory=False)) == set()


def test_no_capability_is_left_and_no_host_device_is_writable(namespaced, py):
    script = (
        "import os; print(open('/proc/self/status').read(), os.statvfs('/dev/null').f_flag & os.ST_RDONLY)"
    )
    report = py(namespaced, script).stdout.decode()
    for line in ("CapEff:\t" + "0" * 16, "CapBnd:\t" + "0" * 16, "NoNewPrivs:\t1", "Seccomp:\t2"):
        assert line in report
    assert report.split()[-1] == "1" or os.geteuid() != 0


def test_strict_allows_threads_and_nothing_more(variant, py, project):
    (project / "file").touch()
    attempts = {
        "thread": "__import__('threading').Thread().start()",
        "fork": "os.fork() or os._exit(0)",
        "temporary": "__import__('tempfile').TemporaryFile()",
        "project": f"open({str(project / 'file')!r})",
        "package": f"open({pytest.__file__!r})",
    }
    assert succeeding(py, "unsafe-none", attempts, policy="data") == set(attempts)
    assert succeeding(py, variant, attempts, policy="strict") == {"thread"}


@linux_only
def test_only_landlock_lets_outside_paths_be_stated(backend, sh, secret):
    assert sh(backend, 'test -e "$1"', secret).exit_code == (0 if backend.name == "landlock" else 1)


def test_a_hidden_folder_stays_closed_inside_a_needed_one(backend, tmp_path):
    for name in ("open", "hidden/closed", "hidden/granted"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name + " ")
    needs = sandbox.Needs(read=(str(tmp_path), f"{tmp_path}/hidden/granted"), hide=(f"{tmp_path}/hidden",))
    command = ["cat", *(tmp_path / name for name in ("open", "hidden/closed", "hidden/granted"))]
    with sandbox.spawn(command, policy="data", backend=backend, needs=needs) as process:
        assert process.stdout.read() == b"open hidden/granted "


FORK_SERVER = """
import ctypes, os, struct, sys, threading
seal, placeholder = map(bytes.fromhex, sys.argv[1:])
def attempts():
    for name, attempt in dict(
        fork=lambda: os.fork() or os._exit(0), parent=lambda: os.kill(os.getppid(), 0),
        itself=lambda: os.kill(os.getpid(), 0), thread=lambda: threading.Thread().start(),
    ).items():
        try:
            attempt()
            print(name, end=" ", flush=True)
        except OSError:
            pass
    print(flush=True)
if worker := os.fork():
    os.waitpid(worker, 0)
else:
    attempts()
    code = ctypes.create_string_buffer(seal.replace(placeholder, struct.pack("I", os.getpid())))
    assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(seal) // 8, ctypes.addressof(code))) == 0
    attempts()
"""


@linux_only
def test_the_second_filter_takes_forks_and_siblings_from_a_worker(variant):
    command = [sys.executable, "-IS", "-c", FORK_SERVER, *(part.hex() for part in seccomp.worker_filter())]
    prepared = launcher.prepare(command, "strict", variant, None, {}, sandbox.Needs(), (), fork_server=True)
    with sandbox.Process(*prepared).launch((sandbox.DEVNULL, sandbox.PIPE, sandbox.PIPE), None) as process:
        assert process.stdout.read() == b"fork parent itself thread \nitself thread \n"
