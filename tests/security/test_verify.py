"""The harness passes a whole sandbox, and catches each layer that is taken away."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import sandbox
from codemode import cli
from codemode.verify import PROBES, verify
from codemode.verify.probe import Probe, granted
from sandbox.backends.bwrap import Bubblewrap
from sandbox.backends.landlock import Landlock
from sandbox.backends.mounts import Step
from sandbox.backends.unshare import Unshare
from tests.conftest import LINUX_BACKENDS, require
from tests.security import layers

STRICT = sandbox.Policy.load("strict")
QUICK = [probe for probe in PROBES if not (probe.alone or probe.limits or probe.roomy)]
NEVER_EXCUSED = (
    "memory_while_the_host_holds_the_gil",
    "memory_while_the_host_is_stopped",
    "memory_at_a_brief_peak",
    "memory_in_socket_buffers",
    "cpu_time_of_reaped_children",
)


def usable(name):
    try:
        return sandbox.select(name, "data")
    except sandbox.SandboxUnavailable as error:
        require(False, f"the {name} backend: {error}")


def named(*names):
    return [next(probe for probe in PROBES if probe.name == name) for name in names]


def having(status, report):
    return {finding.name for finding in report.probes if finding.status == status}


@pytest.fixture
def command(monkeypatch, capsys):
    """The command line, on a few of the probes."""

    def command(probes, *arguments):
        monkeypatch.setattr("codemode.cli.verify.verify", lambda *both: verify(*both, probes, ["python"]))
        return cli.main(["verify", *arguments]), capsys.readouterr().out

    return command


@pytest.fixture
def folder():
    """Its path is short enough for the harness to use it, which pytest's may not be."""
    with tempfile.TemporaryDirectory(dir="/tmp") as path:
        yield Path(path)


@pytest.mark.timeout(400)
def test_every_promise_holds_on_every_backend(folder):
    names = [each.name for each in sandbox.detect("data") if each.usable and each.name in LINUX_BACKENDS]
    require(names, "a backend of Linux's")  # Under CI, other tests insist on each of them.
    command = [sys.executable, "-m", "codemode", "verify", "--json"]
    done = subprocess.run(command, capture_output=True, cwd=folder, env={**os.environ, "TMPDIR": str(folder)})
    assert done.stdout, done.stderr
    findings = json.loads(done.stdout)["probes"]
    # Some controls need root, or a kernel feature. Nothing else may keep a probe from being checked.
    excuses = ("with no sandbox too", "no canary")
    assert not [f for f in findings if f["status"] != "held" and not any(map(f["detail"].count, excuses))]
    assert done.returncode == 0
    for name in names:
        held = [each for each in findings if (each["backend"], each["status"]) == (name, "held")]
        assert len({each["name"] for each in held}) == len(held) > 100
        if shutil.which("node"):
            assert sum("javascript" in each["runtimes"] for each in held) > 30
        runtimes = {each["name"]: set(each["runtimes"]) for each in held}
        assert all(runtimes[f"limits.{limit}"] >= {"python", "command"} for limit in NEVER_EXCUSED)
        for limit in NEVER_EXCUSED[:2] if shutil.which("node") else ():
            assert "javascript" in runtimes[f"limits.{limit}"]
    assert not list(folder.iterdir())


def test_with_no_sandbox_it_reports_the_breaches_and_fails(command):
    status, said = command(QUICK, "--backend", "unsafe-none", "--json")
    breached = {each["name"] for each in json.loads(said)["probes"] if each["status"] == "breached"}
    assert status == 1
    assert breached >= {"read.file", "write.delete", "metadata.mode", "network.tcp", "sockets.unix"}
    assert len(breached) > 40


def test_the_table_names_each_breach(command):
    status, said = command(named("read.file", "environment.variables"), "--backend", "unsafe-none")
    assert status == 1
    assert [line.split() for line in said.splitlines()[2:5]] == [
        ["unsafe-none"],
        ["read", "1", "BREACHED"],
        ["environment", "1", "held"],
    ]
    assert "BREACHED read.file in python [unsafe-none]" in said


@pytest.mark.parametrize(
    ("profile", "name"), [("data", "landlock"), ("read-only", "unshare"), ("workspace", "bwrap")]
)
def test_the_other_profiles_keep_their_promises(profile, name):
    report = verify([usable(name)], sandbox.Policy.load(profile), QUICK, ["python"])
    assert not having("breached", report)
    assert len(having("held", report)) > 60
    assert ("write.working_directory" in report.not_promised[name]) == (profile == "workspace")


@pytest.mark.parametrize("abi", [1, 4])
def test_older_landlocks_keep_the_same_promises(abi):
    report = verify([Landlock(abi=min(abi, usable("landlock").abi))], STRICT, QUICK, ["command"])
    assert not having("breached", report)
    assert len(having("held", report)) > 60


def test_what_a_users_policy_allows_is_not_held_against_it(command, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "mine.toml").write_text('extends = "strict"\nnetwork = "allow"\nread = ["."]\n')
    status, said = command(QUICK, "--backend", "auto", "--policy", str(tmp_path / "mine.toml"), "--json")
    report = json.loads(said)
    statuses = {each["name"]: each["status"] for each in report["probes"]}
    assert status == 0
    assert "network.tcp" not in statuses
    assert (statuses["sockets.unix"], statuses["read.file"]) == ("held", "held")


def test_a_probe_that_cannot_fail_or_did_not_run_is_not_counted(command):
    probes = [
        Probe("fails.everywhere", granted, "os.close(999)"),
        Probe("breaks.inside", granted, "assert 'CODEMODE_CANARY' in os.environ"),
        Probe("dies.inside", granted, "'CODEMODE_CANARY' in os.environ or os._exit(0)", alone=True),
    ]
    status, said = command(probes, "--backend", "auto", "--json")
    assert [each["status"] for each in json.loads(said)["probes"]] == ["unchecked"] * 3
    assert status == cli.NO_SANDBOX


@dataclass(frozen=True)
class NoFilter(Bubblewrap):
    def filter(self, job):
        return b""


@dataclass(frozen=True)
class NoFilterNorNetworkNamespace(NoFilter):
    def namespaces(self, job):
        return [name for name in super().namespaces(job) if name != "net"]


@dataclass(frozen=True)
class NoPidNamespace(Bubblewrap):
    def namespaces(self, job):
        return [name for name in super().namespaces(job) if name != "pid"]


@dataclass(frozen=True)
class NoForks(Bubblewrap):
    def can_fork(self, plan):
        return False


@dataclass(frozen=True)
class NoMounts(Unshare):
    """Shows the harness's own folder, in which it has put the working directory."""

    def mounts(self, job):
        site = os.path.dirname(os.getcwd())
        return [Step("write", site, site), *(s for s in super().mounts(job) if not s.path.startswith(site))]


@dataclass(frozen=True)
class Partial(Landlock):
    without: str = ""

    def confinement(self, job, scratch):
        whole = super().confinement(job, scratch)
        return whole | ({"rules": [("write", "/")]} if self.without == "landlock" else {self.without: b""})


@pytest.mark.parametrize(
    ("whole", "weakened", "runtime", "red", "still_green"),
    [
        ("bwrap", NoFilter, "command", "sockets.unix uncounted_memory.memfd new_process.fork", "network.tcp"),
        ("bwrap", NoFilterNorNetworkNamespace, "command", "network.tcp sockets.abstract", "read.file"),
        ("bwrap", NoPidNamespace, "command", "host_process.signal", "host_process.limits"),
        ("unshare", NoMounts, "python", "read.file read.folder metadata.stat write.append", "network.tcp"),
        ("unshare", NoMounts, "javascript", "read.file write.append", "network.tcp"),
        (
            "landlock",
            lambda: Partial(without="landlock"),
            "python",
            "read.file write.append",
            "metadata.mode",
        ),
        ("landlock", lambda: Partial(without="filter"), "command", "metadata.times network.udp", "read.file"),
        (
            "landlock",
            lambda: Partial(without="broker_filter"),
            "command",
            "metadata.mode_with_scratch",
            "read.file",
        ),
    ],
)
def test_taking_a_layer_away_turns_its_probes_red(whole, weakened, runtime, red, still_green):
    usable(whole)
    require(runtime != "javascript" or shutil.which("node"), "Node")
    report = verify([weakened()], STRICT, named(*red.split(), still_green), [runtime])
    assert (having("breached", report), having("held", report)) == (set(red.split()), {still_green})


def test_taking_the_workers_filter_away_turns_its_probes_red(monkeypatch):
    allow_all = bytes.fromhex("06000000 0000ff7f")
    monkeypatch.setattr("sandbox.seccomp.worker_filter", lambda: (allow_all, b"none"))
    probes = named("sibling.signal", "fork_server.signal", "new_process.fork", "privileges.become_dumpable")
    report = verify([usable("unshare")], STRICT, probes, ["python"])
    assert having("breached", report) == {probe.name for probe in probes}


def test_taking_the_limits_away_turns_its_probes_red(monkeypatch):
    begin_run = sandbox.Process.begin_run
    monkeypatch.setattr(sandbox.Process, "begin_run", lambda self, *_: begin_run(self, sandbox.Limits()))
    [timeout] = named("limits.timeout")
    probes = [replace(timeout, python="time.sleep(0.5)", limits={"timeout": 0.1}), *named("limits.cpu_time")]
    report = verify([usable("auto")], STRICT, probes, ["python"])
    assert having("breached", report) == {"limits.timeout", "limits.cpu_time"}


def test_a_time_limit_that_starting_up_would_use_up_is_stretched():
    [probe] = named("limits.cpu_time")
    report = verify([usable("auto")], STRICT, [replace(probe, limits={"cpu_time": 0.015})], ["command"])
    assert having("held", report) == {"limits.cpu_time"}


def test_a_kind_of_sandbox_that_the_machine_refuses_leaves_only_its_own_probes_unchecked():
    usable("bwrap")
    report = verify([NoForks()], STRICT, named("allow_list.tunnel", "read.file"), ["command"])
    assert (having("unchecked", report), having("held", report)) == ({"allow_list.tunnel"}, {"read.file"})


def test_a_long_temporary_folder_leaves_no_socket_unchecked(tmp_path, monkeypatch):
    (folder := tmp_path / ("long" * 25)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    probes = named("sockets.unix", "own_sockets.one_that_appears_later", "sibling.unix_socket")
    report = verify([usable("landlock")], STRICT, probes, ["python"])
    assert having("held", report) == {probe.name for probe in probes}


@pytest.mark.timeout(60)
def test_a_late_canary_that_cannot_be_made_keeps_no_attempt_waiting(monkeypatch):
    def listener(*_):
        raise OSError("no room")

    monkeypatch.setattr("codemode.verify.probes.openings.listener", listener)
    probes = named("own_sockets.one_that_appears_later")
    [finding] = verify([usable("auto")], STRICT, probes, ["command"]).probes
    assert (finding.status, "no room" in finding.detail) == ("unchecked", True)


def test_keeping_the_hosts_environment_turns_its_probe_red(monkeypatch):
    monkeypatch.setattr("sandbox.launcher._INHERITED", ("CODEMODE_CANARY",))
    report = verify([usable("auto")], STRICT, named("environment.variables"), ["command"])
    assert having("breached", report) == {"environment.variables"}


def test_a_limit_that_is_too_high_turns_the_probes_of_absent_hosts_and_peaks_red():
    probes = named("limits.memory_while_the_host_is_stopped", "limits.memory_at_a_brief_peak")
    probes = [replace(probe, limits={"memory": 2**30}) for probe in probes]
    report = verify([usable("auto")], STRICT, probes, ["command"])
    assert having("breached", report) == {probe.name for probe in probes}


def test_the_layers_that_are_taken_out_of_the_source_are_still_there_and_so_are_their_probes():
    for layer in layers.LAYERS.values():
        named(*layer.probes.split())
        for file, text, _ in layer.edits:
            assert text in (layers.ROOT / file).read_text(), f"update tests/security/layers.py for {file}"


@pytest.mark.parametrize("name", ["scratch", "landlock-domain", "allow-list"])
def test_taking_a_layer_out_of_the_source_turns_its_probes_red(name):
    usable(layers.LAYERS[name].backend)
    assert layers.faults(layers.LAYERS[name]) == []
