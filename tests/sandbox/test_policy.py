from dataclasses import replace
from pathlib import Path

import pytest

import sandbox
from sandbox import Policy, PolicyError


def test_the_profiles_widen_in_order_and_none_has_the_network():
    profiles = [Policy.load(name) for name in ("strict", "data", "read-only", "workspace")]
    assert [(each.processes, each.writable, each.working_directory, each.network) for each in profiles] == [
        (False, False, "none", "deny"),
        (True, True, "none", "deny"),
        (True, True, "read", "deny"),
        (True, True, "write", "deny"),
    ]


def test_a_grant_makes_an_equal_hashable_copy(tmp_path):
    strict = Policy.load("strict")
    assert len({strict, strict.grant(write=[tmp_path]), strict.grant(write=str(tmp_path))}) == 2
    assert strict.grant(write=[tmp_path]).writable
    with pytest.raises(PolicyError, match="does not exist"):
        strict.grant(read=[tmp_path / "missing"])


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_file_extends_another_with_paths_relative_to_itself(tmp_path, start, newline):
    (tmp_path / "in").mkdir()
    (tmp_path / "base.toml").write_text('extends = "data"\nread = ["in"]')
    lines = ['extends = "base.toml"', 'write = ["."]', 'scratch = "1.5 GiB"', 'network = "allow"']
    (tmp_path / "mine.toml").write_bytes((start + newline.join(lines)).encode())
    policy = Policy.load(tmp_path / "mine.toml")
    assert (policy.read, policy.write) == ((f"{tmp_path}/in",), (str(tmp_path),))
    assert (policy.scratch, policy.network, policy.processes) == (3 << 29, "allow", True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("raed = []", "unknown key 'raed'"),
        ('read = "/usr"', "read: Expected `array`"),
        ('read = [""]', "read: '' is not a path"),
        ('write = ["missing"]', "write: .* does not exist"),
        ('network = "yes"', "network: .*'deny' or 'allow'"),
        ("processes = 1", "processes: Expected `bool`"),
        ("scratch = -1", "scratch: .* not a size"),
        ('extends = "dta"', "extends: .* neither a file"),
        ('extends = "mine.toml"', "extends: .* leads back"),
        ("read = [", "not valid TOML"),
        ("read = []\nextends = \u201cdata\u201d", "not valid TOML.*left double quotation mark"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(PolicyError, match=f"mine.toml: {message}"):
        Policy.load(tmp_path / "mine.toml")


def test_a_file_in_the_working_directory_cannot_stand_in_for_a_profile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("workspace", "workspace.toml"):
        (tmp_path / name).write_text('network = "allow"')
    assert Policy.load("workspace").network == "deny"
    assert Policy.load("./workspace").network == "allow"


@pytest.mark.parametrize("name", sandbox.PROFILES)
def test_a_built_in_profile_passes_the_checks_on_a_users_file(name):
    from_file = sandbox.Policy.load(Path(sandbox.__file__).parent / "profiles" / f"{name}.toml")
    assert replace(from_file, name=name) == sandbox.Policy.load(name)
