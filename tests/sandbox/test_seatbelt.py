"""The macOS profile and launch, as far as they can be tried on any machine."""

import json
import os
import re
import subprocess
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


def forms(text):
    """A profile as nested lists."""
    stack = [[]]
    for token in re.findall(r'"[^"]*"|;.*|[()]|[^\s()]+', text):
        if token == "(":
            stack.append([])
        elif token == ")":
            stack[-2].append(stack.pop())
        elif not token.startswith(";"):
            stack[-1].append(token.strip('"'))
    (top,) = stack
    return top


@pytest.mark.parametrize("name", sandbox.PROFILES)
def test_what_deny_default_leaves_open_is_denied_and_other_processes_stay_out_of_sight(launch, name):
    _, text, _ = launch(sandbox.Policy.load(name).grant(network=True))
    denied, allowed = set(), []
    for action, *rest in forms(text):
        operations = [each for each in rest if isinstance(each, str)]
        filters = [each for each in rest if isinstance(each, list)]
        if action == "deny" and not filters:
            assert not allowed, "a blanket denial must come before what is allowed back"
            denied.update(operations)
        elif action == "allow":
            allowed += [(operation, filters) for operation in operations]
    assert denied >= {"process-info*", "nvram*", "iokit-get-properties", "file-map-executable"}
    assert ("process-info-pidinfo", [["target", "self"], ["target", "same-sandbox"]]) in allowed
    for operation, filters in allowed:
        assert not operation.startswith(("nvram", "iokit"))
        assert filters or operation in ("process-exec", "process-fork")
        if operation.startswith("process-info"):
            assert all(each in (["target", "self"], ["target", "same-sandbox"]) for each in filters)
        if operation.startswith("sysctl"):  # either this or process-info is enough to read an environment
            for kind, *names in filters:
                assert kind in ("sysctl-name", "sysctl-name-prefix")
                assert not any("kern.proc".startswith(each) or "kern.proc" in each for each in names)


READ_ENVIRONMENT = """
import ctypes, os, sys
for pid in (os.getpid(), int(sys.argv[1])):
    name = (ctypes.c_int * 3)(1, 49, pid)  # CTL_KERN, KERN_PROCARGS2
    found, size = ctypes.create_string_buffer(1 << 18), ctypes.c_size_t(1 << 18)
    failed = ctypes.CDLL(None).sysctl(name, 3, found, ctypes.byref(size), None, 0)
    print("denied" if failed else b"CANARY" + b"=1" in found.raw)
"""


@pytest.mark.skipif(sys.platform != "darwin", reason="needs Seatbelt itself")
@pytest.mark.parametrize("policy", ["strict", "data"])
def test_on_a_mac_another_process_keeps_its_environment(py, policy):
    waiting = [sys.executable, "-c", "print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(waiting, env={**os.environ, "CANARY": "1"}, **pipes) as other:
        other.stdout.readline()
        outside = subprocess.check_output([sys.executable, "-c", READ_ENVIRONMENT, str(other.pid)])
        inside = py("sandbox-exec", READ_ENVIRONMENT, str(other.pid), policy=policy).stdout
        other.communicate(b"\n")
    assert (outside.split(), inside.split()) == ([b"False", b"True"], [b"False", b"denied"])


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
    with pytest.raises(sandbox.SandboxUnavailable, match=r"did not deny reading.*environment"):
        trial.proven(idle, sandbox.Plan.of(sandbox.Policy()))


def test_there_is_no_fork_server(tmp_path):
    assert not sandbox.can_fork(stand_in(tmp_path, ""), sandbox.Policy())


def test_process_pools_and_a_sandboxs_own_sockets_are_allowed_only_with_processes(launch):
    rules, text, _ = launch("data")
    assert "kern.sysv.semmns" in text
    [reach] = [rule for rule in rules if rule.startswith("(allow network-outbound")]
    assert re.fullmatch(
        r"\(allow network-outbound \(remote unix-socket \(subpath /\S+/sandbox_\w+\)\)\)", reach
    )
    assert not re.search("semmns|socket", launch("strict")[1])


def test_apples_tools_keep_their_caches_in_scratch_space(tmp_path, project):
    backend = stand_in(tmp_path, "print(json.dumps(dict(os.environ)))")
    found = json.loads(sandbox.run_sync(["true"], policy="data", backend=backend, cwd=project).stdout)
    assert os.path.dirname(found["xcrun_db"]) == found["TMPDIR"]
    assert found["GIT_CONFIG_NOSYSTEM"] == "1"


# The host takes itself for a Mac, and loses what only Linux has. Its sandbox-exec confines nothing.
ON_A_MAC = """
import fcntl, os, select, socket, sys, sysconfig
import psutil, sandbox
from codemode import CodeMode
from codemode.judge import Judge
from sandbox.backends.seatbelt import Seatbelt
from sandbox.supervisor import libproc

def hide_proc(event, arguments):
    if event in ("open", "os.listdir") and str(arguments[0]).startswith("/proc") and not asking_libproc():
        raise FileNotFoundError(2, "no /proc")
def asking_libproc():
    frame = sys._getframe()
    while frame and "psutil" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame
sysconfig.get_config_vars()
sys.platform = "darwin"
sys.addaudithook(hide_proc)
for module, names in {
    os: "memfd_create pidfd_open O_PATH O_TMPFILE pipe2 eventfd splice sched_getaffinity copy_file_range",
    socket: "MSG_CMSG_CLOEXEC SO_PEERCRED", select: "epoll", fcntl: "F_SETPIPE_SZ F_GETPIPE_SZ F_ADD_SEALS",
}.items():
    for name in names.split():
        delattr(module, name)
libproc.children = lambda pid: [each.pid for each in psutil.Process(pid).children()]
libproc.usage = lambda pid: (0.0, 0.0, 1 << 20, 1)
mac = Seatbelt(executable=sys.argv[1])

with CodeMode(policy="data", backend=mac) as mode:
    result = mode.run_sync("open('b', 'w').write(open('a').read() + input())", files={"a": b"1"}, stdin="2")
    print(result.files, mode.run_sync("raise SystemExit(3)", plain=True).exit_code)
with Judge(backend=mac) as judge:
    print(judge.grade_sync(solution="def f(): return 1", tests="assert f() == 1").verdict)
    print(judge.grade_sync(solution="print(input())", cases=[{"stdin": "a", "stdout": "b"}]).verdict)
listed = sandbox.Policy.load("data").grant(network=["a.test"])
for options in {"policy": listed}, {"stdout": sandbox.TERMINAL}:
    try:
        sandbox.spawn(["true"], backend=mac, **options)
    except sandbox.SandboxUnavailable as error:
        print(str(error).splitlines()[-1].partition(" needs ")[0].rpartition(": ")[2])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="imitates a Mac")
def test_each_feature_works_without_what_only_linux_has_or_is_refused(tmp_path, project):
    idle = stand_in(tmp_path, "command = sys.argv[sys.argv.index('--') + 1 :]; os.execv(command[0], command)")
    command = [sys.executable, "-c", ON_A_MAC, idle.executable]
    done = subprocess.run(command, capture_output=True, text=True, cwd=project)
    expected = ["{'b': b'12'} 3", "passed", "wrong", "an allow list of hosts", "a terminal"]
    assert done.stdout.splitlines() == expected, done.stderr
