"""A fork of a fork server is isolated as a whole sandbox is, under each kind of policy."""

import json
import os
import sys
import tempfile
import venv
from contextlib import closing
from dataclasses import replace

import pytest

import sandbox
from codemode import CodeMode, Limits, cli
from sandbox import fork_trial
from sandbox.backends.bwrap import Bubblewrap
from tests.sandbox.conftest import BACKENDS, usable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has fork servers")

MIB = 2**20
DATA = replace(sandbox.Policy.load("data"), scratch=4 * MIB, packages=False)
POLICIES = {
    "data": DATA,
    "scratch-alone": sandbox.Policy(scratch=4 * MIB),
    "processes-alone": replace(DATA, scratch=0),
}
# Forks of one server share their hash seed, and whole sandboxes do not.
SEED = "hash('seed')"
VIEW = """
import ctypes, errno, os, resource, socket, sys
libc = ctypes.CDLL(None, use_errno=True)
scratch = os.environ.get("TMPDIR", "/no-scratch")
def attempt(action):
    try:
        return action()
    except OSError as error:
        return errno.errorcode[error.errno]
def call(name, *args):
    return errno.errorcode[ctypes.get_errno()] if getattr(libc, name)(*args) == -1 else "allowed"
def mounts():  # A mount hides those that were made before it, at its place or below.
    seen = {}
    for line in open("/proc/self/mountinfo"):
        words, _, rest = line.partition(" - ")
        place, options = words.split()[4:6]
        seen[place] = [options, rest.split()[0]]
    return {place: seen[place] for place in seen if not place.endswith("/sandbox/init")}  # the server's code
def status():
    lines = (line.partition(":") for line in open("/proc/self/status"))
    return {name: value for name, _, value in lines if name.startswith(("Cap", "NoNew", "SigBlk", "SigIgn"))}
sets = ctypes.create_string_buffer(24)
{
    "mounts": attempt(mounts),
    "status": attempt(status),
    "capabilities": [libc.capget(bytes.fromhex("2205082000000000"), sets), sets.raw.hex()],
    "no_new_privs": libc.prctl(39, 0, 0, 0, 0),
    "user": [os.getuid(), os.getgid(), socket.gethostname(), os.umask(0)],
    "environment": {name: value.replace(scratch, "$TMPDIR") for name, value in os.environ.items()},
    "directory": os.getcwd().replace(scratch, "$TMPDIR"),
    "folders": [attempt(lambda: sorted({*os.listdir(path)} - {"proc"})) for path in ("/", "/dev", scratch)],
    "proc": os.path.exists("/proc/self") and attempt(lambda: sum(map(str.isdigit, os.listdir("/proc")))),
    "descriptors": sum(attempt(lambda: os.get_inheritable(fd)) != "EBADF" for fd in range(1024)),
    "limits": [resource.getrlimit(each) for each in (resource.RLIMIT_NOFILE, resource.RLIMIT_CORE)],
    # What only the server's filter allows. With these arguments, none of them does anything.
    "filter": [
        call("unshare", 0), call("setns", -1, 0), call("mount", None, None, None, 0, None),
        call("umount2", b"", 0), call("capset", None, None), call("prctl", 24, 999, 0, 0, 0),
        call("prctl", 4, 9, 0, 0, 0), call("flock", -1, 0), call("sendmsg", -1, None, 0),
        call("ioctl", -1, ctypes.c_ulong(0xC0502100), None), call("syscall", 434, -1, 0),
        call("syscall", 446, -1, 0),
    ],
    "processes": attempt(lambda: os.waitpid(os.fork() or os._exit(0), 0)[1]),
}
"""


@pytest.fixture(params=BACKENDS[:3])
def backend(request):
    return usable(request.param)


def is_forked(mode):
    return mode.run_sync(SEED).value == mode.run_sync(SEED).value


def value(mode, script, **options):
    result = mode.run_sync(script, **options)
    assert result.ok, result.text
    return result.value


@pytest.mark.parametrize(
    ("name", "policy"),
    [(name, policy) for name in BACKENDS for policy in POLICIES if policy == "data" or "-" not in name],
)
def test_a_fork_sees_what_a_whole_sandbox_sees(name, policy, monkeypatch):
    views = []
    closed = replace(
        POLICIES[policy], unix_sockets=False, ptys=False, shared_memory=False
    )  # Only forks have these.
    for forks in (True, False):
        with closing(CodeMode(policy=closed, backend=usable(name))) as mode:
            views.append(value(mode, VIEW))
            assert is_forked(mode) == forks
        monkeypatch.setattr(sandbox, "can_fork", lambda *_: False)
        monkeypatch.setattr("sandbox.command_server._Servers.launch", lambda *_: "refused")
    for key in views[0]:
        assert views[0][key] == views[1][key], key
    assert views[0]["capabilities"] == [0, "00" * 24]
    assert (views[0]["processes"] == 0) == POLICIES[policy].processes


@pytest.mark.parametrize("name", BACKENDS)
def test_runs_at_the_same_time_do_not_meet(name):
    keep = """
import os
open("mine", "w").write("first")
os.chmod("mine", 0o600)
[os.getpid(), os.path.abspath("mine")]"""
    reach = """
import os
def attempt(action, *args):
    try:
        action(*args)
    except OSError:
        pass
attempt(os.chmod, path, 0o400)
pid == os.getpid() or attempt(os.kill, pid, 9)
attempt(lambda: print(open(path).read()))"""
    with closing(CodeMode(policy=DATA, backend=usable(name))) as mode, mode.session() as session:
        pid, path = value(session, keep)
        assert mode.run_sync(reach, inputs={"pid": pid, "path": path}).stdout == ""
        assert value(session, "[open('mine').read(), os.stat('mine').st_mode & 0o777]") == ["first", 0o600]


def test_grants_inside_tmp_reach_each_fork_and_the_rest_of_it_does_not(backend):
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        os.makedirs(f"{root}/out/.git" if backend.name != "landlock" else f"{root}/out")
        os.mkdir(f"{root}/in")
        for name in ("in/a", "lone", "private"):
            with open(f"{root}/{name}", "w") as file:
                file.write(name)
        os.symlink("in", f"{root}/link")
        script = """
import os
def can(action, *args):
    try:
        action(*args)
    except OSError:
        return False
    return True
os.chdir(root)
open("out/log", "a").write(open("link/a").read() + open("lone").read())
found_left = can(open, "left")
can(open, "left", "w")
[found_left, can(open, "private"), *(can(open, name, "a") for name in ("in/a", "lone", "out/.git/x"))]"""
        policy = DATA.grant(read=[f"{root}/link", f"{root}/lone"], write=f"{root}/out")
        with closing(CodeMode(policy=policy, backend=backend)) as mode:
            assert [value(mode, script, inputs={"root": root}) for _ in range(2)] == [[False] * 5] * 2
            assert is_forked(mode)
        with open(f"{root}/out/log") as log:
            assert log.read() == "in/alone" * 2
        assert not os.path.exists(f"{root}/left")


def test_limits_count_a_forks_whole_tree_and_none_of_its_siblings(backend):
    children = (
        "import os, time\nfor _ in range(%d):\n    if not os.fork():\n        %s\n        os._exit(0)\n"
    )
    wait = "for _ in range(%d): os.wait()"
    cases = {
        "memory": (4, "held = b'!' * (24 << 20); time.sleep(20)", 64 * MIB),
        "processes": (12, "time.sleep(20)", 8),
        "cpu_time": (4, "while time.process_time() < 0.08: pass", 0.2),
    }
    with closing(CodeMode(policy=DATA, backend=backend)) as mode, mode.session() as sibling:
        value(sibling, "held = b'!' * (80 << 20)")
        for limit, (count, line, most) in cases.items():
            result = mode.run_sync(children % (count, line) + wait % count, limits=Limits(**{limit: most}))
            assert (result.status, result.limit) == ("limit", limit), result.text
        within = Limits(memory=64 * MIB, processes=8)
        value(mode, children % (2, "held = b'!' * (8 << 20); time.sleep(0.1)") + wait % 2, limits=within)
        fill = "import time\nfor n in range(%d): open(str(n), 'wb').write(bytes(1 << 20))\ntime.sleep(%d)"
        value(sibling, fill % (3, 0))
        value(mode, fill % (3, 0))
        assert mode.run_sync(fill % (6, 20)).limit == "scratch"
        assert value(sibling, "len(held)") == 80 << 20


def test_runs_do_not_meet_in_a_temporary_file_that_a_package_has_mapped(backend, tmp_path):
    venv.create(tmp_path, symlinks=True)
    (next(tmp_path.glob("lib/*/site-packages")) / "mapper.py").write_text(
        "import mmap, os, tempfile\n"
        "with tempfile.TemporaryFile(buffering=0) as file:\n"
        "    file.write(b'clean')\n"
        "    shared, importer = mmap.mmap(file.fileno(), 5), os.getpid()\n"
        "kept = tempfile.TemporaryFile(buffering=0)\n"
    )
    script = """
import mapper, os, tempfile
before = mapper.shared[:]
if not os.fork():
    mapper.shared[:] = b"dirty"
    os._exit(0)
os.wait()
tempfile.TemporaryFile().close()
[before, mapper.shared[:], id(mapper)]"""
    options = {"interpreter": str(tmp_path / "bin/python"), "packages": ["mapper"]}
    with closing(CodeMode(policy=DATA, backend=backend, **options)) as mode:
        first, second = value(mode, script), value(mode, script)
    assert first[:2] == [b"clean", b"dirty"]
    assert first == second  # The same address shows that the server imported it.


def test_a_granted_file_that_is_replaced_is_seen_by_the_next_run(backend, tmp_path):
    (path := tmp_path / "settings").write_text("old")
    read = f"open({str(path)!r}).read()"
    with closing(CodeMode(policy=DATA.grant(read=path), backend=backend)) as mode, mode.session() as session:
        assert value(mode, read) == value(session, f"kept = {read}; kept") == "old"
        for text in ("new", "newer"):
            (tmp_path / "draft").write_text(text)
            (tmp_path / "draft").replace(path)
            assert value(mode, read) == text
        assert value(session, "kept") == "old"  # Its server lasts as long as it does.


def test_a_repository_that_appears_later_is_protected(backend, tmp_path):
    write = f"open({str(tmp_path)!r} + '/' + name, 'w').close()"
    with closing(CodeMode(policy=DATA.grant(write=tmp_path), backend=backend)) as mode:
        value(mode, write, inputs={"name": "first"})
        (tmp_path / ".git").mkdir()
        if backend.name == "landlock":
            with pytest.raises(sandbox.SandboxUnavailable, match="cannot keep"):
                mode.run_sync(write, inputs={"name": ".git/config"})
        else:
            assert "Read-only" in mode.run_sync(write, inputs={"name": ".git/config"}).text
        assert not os.listdir(tmp_path / ".git")
        (tmp_path / ".git").rmdir()
        value(mode, write, inputs={"name": "second"})


def test_where_forks_are_refused_whole_sandboxes_serve_and_doctor_says_so(monkeypatch, capsys):
    usable("bwrap")
    monkeypatch.setattr(fork_trial, "_refusals", {})
    monkeypatch.setattr(Bubblewrap, "capabilities", lambda *_: ())  # as Ubuntu's AppArmor profile has it
    with closing(CodeMode(policy=DATA, backend="bwrap")) as mode:
        assert mode.run_sync("open('a', 'w').write('b')").files == {"a": b"b"}
        assert not is_forked(mode)
    assert cli.main(["doctor", "--policy", "data", "--json"]) == 0
    reasons = {each["name"]: each["why_no_forks"] for each in json.loads(capsys.readouterr().out)["backends"]}
    assert "not permitted" in reasons["bwrap"]
    assert reasons["unshare"] is reasons["landlock"] is None
    cli.main(["doctor", "--policy", "data"])
    assert capsys.readouterr().out.count("starts a whole sandbox") == 1


def test_a_package_that_scripts_can_change_is_never_loaded_by_a_server(backend, tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "data").mkdir()
    name = f"changeable_{backend.name}"  # What is found for a name is remembered.
    (tmp_path / "code" / f"{name}.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path / "code")
    for folder, forks in (("data", True), ("code", False)):
        policy = POLICIES["data"].grant(write=tmp_path / folder)
        with closing(CodeMode(policy=policy, backend=backend, packages=[name])) as mode:
            assert is_forked(mode) == forks
