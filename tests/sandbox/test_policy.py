from dataclasses import replace
from pathlib import Path

import pytest

from sandbox import Needs, Policy, PolicyError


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
        ('read = "/usr"', r"read: must be a list, even of one; write \['/usr'\]"),
        ('system = "/usr"', "system: must be a list"),
        ('system = ["usr"]', "system: 'usr' is not an absolute path"),
        ("[write]", "write: must be a list"),
        ('read = ["a\\u0000"]', "read: .* holds a NUL"),
        ('name = "mine"', "unknown key 'name'"),
        ('extends = ["data"]', "extends: must be a string"),
        ("scratch = true", "scratch: True is not a size"),
        ('scratch = "lots"', "scratch: 'lots' is not a size"),
        ('read = [""]', "read: '' is not a path"),
        ('write = ["missing"]', "write: .* does not exist"),
        ('network = "yes"', "network: .*'deny' or 'allow'"),
        ("processes = 1", "processes: must be a boolean"),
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


BAD_PATHS = [
    ("/x/opt", r"must be a list, even of one; write \['/x/opt'\]"),
    (Path("/x/opt"), "must be a list, even of one"),
    (b"/x", "must be a list"),
    (None, "must be a list"),
    ({"/x": False}, "must be a list"),
    ([b"/x"], "is not a path"),
    ([["/x"]], "is not a path"),
    ([""], "is not a path"),
    (["x"], "is not an absolute path"),
    (["~/x"], "is not an absolute path"),
    (["/x\0--bind"], "holds a NUL"),
    (["/\ud800"], "cannot be encoded"),
]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        *((field, *bad) for field in ("read", "write", "system") for bad in BAD_PATHS),
        *((field, bad, "boolean") for field in ("processes", "packages", "locks") for bad in ("no", 0, None)),
        *(("scratch", bad, "number of bytes") for bad in (-1, True, 1.5, "1 GiB", None, 1 << 63)),
        *(("network", bad, "'deny' or 'allow'") for bad in ("proxy", "Deny", "", False, None)),
        *(("working_directory", bad, "'none' or 'read' or 'write'") for bad in ("/srv", True, None)),
        ("name", None, "must be a string"),
    ],
    ids=ascii,
)
def test_a_malformed_policy_cannot_be_made(field, value, message):
    with pytest.raises(PolicyError, match=f"^{field}: .*{message}"):
        Policy(**{field: value})
    with pytest.raises(PolicyError, match=f"^{field}: .*{message}"):
        replace(Policy.load("strict"), **{field: value})


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        *((field, *bad) for field in ("read", "hide", "listed", "code") for bad in BAD_PATHS),
        ("env", {"A": "b"}, "must be a list"),
        ("env", ("AB", "cd"), "is not a pair"),
        ("env", [("A=", "b")], "without '='"),
        ("env", [("A", "b\0--bind")], "holds a NUL"),
        ("env", [("A", 1)], "must be a string"),
    ],
    ids=ascii,
)
def test_malformed_needs_cannot_be_made(field, value, message):
    with pytest.raises(PolicyError, match=f"^{field}: .*{message}"):
        Needs(**{field: value})


@pytest.mark.parametrize("grant", [{"read": None}, {"write": b"/"}, {"read": "/\0"}, {"network": ""}])
def test_a_malformed_grant_names_its_keyword(grant):
    with pytest.raises(PolicyError, match=f"^{next(iter(grant))}: "):
        Policy().grant(**grant)


def test_lists_and_paths_become_tuples_of_strings():
    paths = [Path("/a"), "/b"]
    policy, needs = Policy(read=paths, system=iter(paths)), Needs(read=paths, env=[["A", "b"]])
    paths.append("/")
    assert {policy} == {Policy(read=("/a", "/b"), system=("/a", "/b"))}
    assert {needs} == {Needs(read=("/a", "/b"), env=(("A", "b"),))}


def test_a_mistake_in_a_parent_names_both_files(tmp_path):
    (tmp_path / "base.toml").write_text("locks = 1")
    (tmp_path / "mine.toml").write_text('extends = "base.toml"\nlocks = true')
    with pytest.raises(PolicyError, match=r"mine\.toml: .*base\.toml: locks: must be a boolean"):
        Policy.load(tmp_path / "mine.toml")
