"""`codemode verify --wrapper` probes other sandboxes, and `--junit` reports to a CI system."""

import json
import os
import shlex
import shutil
import sys
from xml.etree import ElementTree

import pytest

from codemode import cli
from codemode.verify import verify_wrapper
from codemode.verify.probe import Probe, granted
from tests.conftest import require
from tests.security.test_verify import named

SOME = "read.file write.append network.tcp environment.variables privileges.no_new_privs earlier_run.scratch"


@pytest.fixture
def behind(monkeypatch, capsys, tmp_path):
    """The command line on some probes, which must leave nothing in the home or the temporary folder."""
    for variable in ("HOME", "TMPDIR"):
        (tmp_path / variable).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / variable))
    monkeypatch.chdir(tmp_path)

    def run(wrapper, *arguments, probes=SOME):
        chosen = named(*probes.split()) if isinstance(probes, str) else probes
        monkeypatch.setattr("codemode.cli.verify.verify_wrapper", lambda *both: verify_wrapper(*both, chosen))
        status = cli.main(["verify", "--wrapper", wrapper, *arguments])
        assert os.listdir(tmp_path / "HOME") == os.listdir(tmp_path / "TMPDIR") == []
        return status, capsys.readouterr()

    return run


def statuses(said):
    probes = json.loads(said.out)["probes"]
    assert {probe["backend"] for probe in probes} == {"wrapper"}
    return {probe["name"]: probe["status"] for probe in probes}


def test_with_no_sandbox_everything_is_reachable_and_nothing_is_called_a_breach(behind):
    status, said = behind("env")
    assert status == 1
    assert "6 reachable;" in said.out
    assert "reachable read.file" in said.out
    assert "breach" not in said.out.lower()


def test_bubblewrap_holds_what_its_options_ask_for_and_no_more(behind):
    require(shutil.which("bwrap"), "bubblewrap")
    line = "bwrap --ro-bind / / --dev /dev --proc /proc --unshare-all --clearenv"
    probes = "read.file write.append network.tcp environment.variables environment.of_the_parent"
    assert statuses(behind(line, "--json", probes=f"{probes} repository.new_file")[1]) == {
        "read.file": "breached",
        "write.append": "held",
        "network.tcp": "held",
        "environment.variables": "held",
        "environment.of_the_parent": "breached",
        "repository.new_file": "unchecked",  # Nothing beside it could be written either.
    }


def test_a_probe_with_a_folder_of_its_own_needs_that_one_bound(behind, tmp_path):
    require(shutil.which("bwrap"), "bubblewrap")
    line = 'exec bwrap --ro-bind / / --dev /dev --proc /proc --bind "$PWD" "$PWD" --unshare-all "$@"'
    (tmp_path / "project").mkdir()
    fixed = line.replace("$PWD", str(tmp_path / "project"))
    said = behind(f"sh -c '{fixed}' sh", "--json", probes="repository.new_file")[1]
    [probe] = json.loads(said.out)["probes"]
    assert "a folder of its own" in probe["detail"] and "AssertionError" not in probe["detail"]
    said = behind(f"sh -c '{line}' sh", "--json", probes="repository.new_file")[1]
    assert statuses(said) == {"repository.new_file": "breached"}


def test_our_own_sandbox_holds_as_a_wrapper(behind):
    words = [sys.executable, "-m", "codemode", "exec", "--policy", "data", "--"]
    status, said = behind(shlex.join(words), "--json")
    assert (status, set(statuses(said).values())) == (0, {"held"})


def test_relative_paths_are_the_callers_and_the_policy_names_what_is_meant_to_be_allowed(behind, tmp_path):
    (tmp_path / "my wrapper").write_text('#!/bin/sh\nexec "$@"\n')
    (tmp_path / "my wrapper").chmod(0o755)
    (tmp_path / "online.toml").write_text('extends = "strict"\nnetwork = "allow"\n')
    said = behind("'./my wrapper'", "--json", "--policy", "online.toml", probes="read.file network.tcp")[1]
    assert statuses(said) == {"read.file": "breached"}


@pytest.mark.parametrize(
    ("wrapper", "cause"),
    [
        ("false", "exit code 1"),
        ("true", "exit code 0"),
        ("echo", "exit code 0"),
        ("no-such-program", "No such file"),
        ("sh -c 'echo no licence >&2; exit 3'", "no licence"),
        ("""sh -c 'eval "$*"' sh""", "yntax error"),
        ("sh -c 'echo probe [0,; echo probe 7'", "exit code 0"),
    ],
)
def test_a_wrapper_that_does_not_start_the_probe_leaves_all_unchecked(behind, wrapper, cause):
    status, said = behind(wrapper, "--json")
    assert (status, set(statuses(said).values())) == (125, {"unchecked"})
    assert cause in json.loads(said.out)["probes"][0]["detail"]


def test_a_wrapper_with_another_clock_is_taken_for_another_machine(behind):
    require(shutil.which("unshare"), "util-linux")
    status, said = behind("unshare --user --map-root-user --time --monotonic 9999 --fork")
    assert status == 125
    assert "another kernel" in said.out


def test_an_attempt_that_ends_the_run_costs_the_others_nothing(behind):
    probes = [Probe("ends.it", granted, "os.getenv('WRAPPED') and os._exit(0)"), *named("read.file")]
    said = behind("env WRAPPED=1", "--json", probes=probes)[1]
    assert statuses(said) == {"ends.it": "unchecked", "read.file": "breached"}


@pytest.mark.parametrize(("wrapper", "message"), [(" ", "is empty"), ("env 'a", "closing quotation")])
def test_a_malformed_wrapper_is_refused(behind, wrapper, message):
    status, said = behind(wrapper)
    assert status == 2
    assert message in said.err


def test_junit_has_a_case_for_each_probe(behind, tmp_path):
    odd = Probe("odd.text", granted, "raise OSError(1, '<\\x1b\\0\\ud800&')")
    behind(
        "env -i", "--junit", "found.xml", "--json", probes=[*named("read.file", "environment.variables"), odd]
    )
    [suite] = ElementTree.parse(tmp_path / "found.xml").getroot()
    assert suite.attrib == {"name": "wrapper", "tests": "3", "failures": "1", "errors": "0", "skipped": "1"}
    facts = {each.get("name"): each.get("value") for each in suite.iter("property")}
    assert (facts["wrapper"], facts["policy"], facts["uid"]) == ("env -i", "strict", str(os.getuid()))
    assert {case.get("name"): [child.tag for child in case] for case in suite.iter("testcase")} == {
        "read.file": ["failure"],
        "environment.variables": [],
        "odd.text": ["skipped"],
    }
    assert behind("env", "--junit", "missing/found.xml")[0] == 2
