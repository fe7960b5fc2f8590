import json

import pytest

from codemode import Limits
from codemode.cli.config import load

TOML = """
policy = "policies/mine.toml"
packages = ["numpy"]
backend = "bwrap"
language = "python"
interpreter = "python3"
workers = 2
ask = ["git.*"]
deny = ["git.git_reset"]
mode = "on"

[limits]
timeout = 1.5
tool_calls = "none"

[mcp_servers.git]
command = "./serve"
cwd = "servers"
"""
JSON = json.dumps({"globalShortcut": "", "mcpServers": {"git": {"command": "uvx", "args": ["a"]}}}, indent=2)


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def test_toml_gives_every_setting_with_paths_from_its_own_folder(saved, tmp_path):
    options = load(saved("codemode.toml", TOML))
    assert options.pop("mcp_servers")["git"]["cwd"] == str(tmp_path / "servers")
    assert options == {
        "policy": str(tmp_path / "policies/mine.toml"),
        "packages": ["numpy"],
        "backend": "bwrap",
        "language": "python",
        "interpreter": "python3",
        "workers": 2,
        "ask": ["git.*"],
        "deny": ["git.git_reset"],
        "mode": "on",
        "limits": Limits(timeout=1.5, tool_calls=None),
    }


def test_a_clients_json_gives_its_servers_and_its_other_settings_are_passed_over(saved):
    options = load(saved("claude_desktop_config.json", JSON))
    assert list(options) == ["mcp_servers"] and options["mcp_servers"]["git"]["args"] == ["a"]


@pytest.mark.parametrize(
    ("name", "text"), [("c.toml", TOML), ("c.json", JSON), ("config", JSON)], ids=lambda x: x[:6]
)
def test_a_bom_and_crlf_change_nothing(saved, name, text):
    assert load(saved(name, text)) == load(saved(name, "\ufeff\r\n" + text.replace("\n", "\r\n")))


@pytest.mark.parametrize("name", ["mcp.json", "mcp.jsonc"])
def test_an_editors_comments_and_trailing_commas_change_nothing(saved, name):
    edited = "// my servers\n" + JSON.replace('"a"', '"a", // "b",\n')
    assert load(saved(name, JSON)) == load(saved(name, edited))


def test_an_editors_file_means_paths_from_its_project(saved, tmp_path):
    entry = {"type": "stdio", "command": "serve", "args": ["${workspaceFolder}/src"]}
    server = load(saved(".vscode/mcp.json", json.dumps({"servers": {"a": entry}})))["mcp_servers"]["a"]
    assert (server["cwd"], server["args"]) == (str(tmp_path), [f"{tmp_path}/src"])


def test_a_file_never_starts_codemode_on_itself(saved, monkeypatch):
    servers = {
        "plainly": {"command": "codemode", "args": ["mcp", "--config", "c.json"]},
        "wrapped": {"command": "./start-codemode"},
    }
    path = saved("c.json", json.dumps({"mcpServers": servers}))
    [(name, entry)] = load(path)["mcp_servers"].items()
    assert name == "wrapped"
    for variable, value in entry["env"].items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match="this same file"):
        load(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.toml", "denny = []", "'denny'; did you mean 'deny'"),
        ("c.toml", 'deny = "send"', "deny: Expected `array`"),
        ("c.toml", "workers = 0", "workers: "),
        ("c.toml", "[limits]\ntimout = 1", "'limits.timout'; did you mean 'timeout'"),
        ("c.toml", "[limits]\nmemory = -1", "limits: the memory limit"),
        ("c.toml", "[limits]\nmemory = '1 GB'", "limits: the memory limit"),
        ("c.toml", "[mcp_servers.git]\nargs = []", "MCP server 'git'"),
        ("c.toml", "[mcp_servers.git]\ncommand = 'a'\ndeny = ['x']", "MCP server 'git'.*top of the file"),
        ("c.toml", "policy = ", "not valid TOML.*(line 1|end of document)"),
        ("c.json", '{"mcpServers": {}\n"deny": []}', "not valid JSON.*line 2"),
        ("c.json", '{"mcpServers": {"a": {}, "a": {}}}', "'a' is given twice"),
        ("c.json", '{"mcpServers": {}, "Deny": ["a"]}', "did you mean 'deny'"),
        ("c.json", '{"git": {"command": "a"}}', "mcpServers"),
        ("c.toml", "workers = 1\npolicy =\xa0'data'", "line 2.*no-break space"),
        ("c.json", "{ // \xe9\n\u201cdeny\u201d: []}", "line 2.*left double quotation mark"),
        ("c.json", "[]", "mcpServers"),
        ("c.json", "{}".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_file(saved, name, content, message):
    with pytest.raises(ValueError, match=f"{name}: .*({message})"):
        load(saved(name, content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"cannot read .*absent\.toml"):
        load(tmp_path / "absent.toml")


@pytest.mark.parametrize(
    ("key", "value", "remedy"),
    [
        *(
            (key, ["git.*"], "did you mean 'deny'")
            for key in (
                "denied",
                "denyList",
                "deny_tools",
                "deniedTools",
                "dney",
                "blocklist",
                "disabledTools",
            )
        ),
        *(
            (key, ["git.*"], "did you mean 'ask'")
            for key in ("askList", "aks", "askBefore", "requireApproval")
        ),
        ("denied", "git.*", "did you mean 'deny'"),
        ("allowedTools", ["git.status"], "list the tools to leave out in 'deny'"),
        ("profile", "strict", "did you mean 'policy'"),
        ("policyFile", "mine.toml", "did you mean 'policy'"),
        ("resourceLimits", {"timeout": 5}, "did you mean 'limits'"),
        ("toolCalls", 5, "put 'tool_calls' under 'limits'"),
    ],
)
def test_a_restriction_under_a_wrong_name_is_refused(saved, key, value, remedy):
    with pytest.raises(ValueError, match=f"unknown key '{key}'; {remedy}"):
        load(saved("c.json", json.dumps({"mcpServers": {}, key: value})))


def test_other_programs_keys_are_passed_over(saved):
    entry = {
        "command": "serve",
        "autoApprove": ["read"],
        "alwaysAllow": ["read"],
        "description": "Mine",
        "dev": {"watch": "*.py"},
        "gallery": True,
        "sandboxEnabled": False,
        "startup_timeout_sec": 20,
        "timeout": 60,
        "tools": ["*"],
        "transportType": "stdio",
        "version": "1",
    }
    document = {
        "$schema": "mcp.schema.json",
        "allowedTools": [],
        "globalShortcut": "Alt+Space",
        "inputs": [{"id": "key", "type": "promptString"}],
        "isUsingBuiltInNodeForMcp": True,
        "locale": "en-US",
        "preferences": {"menuBarEnabled": False},
        "tasks": ["build"],
        "theme": "dark",
        "mcpServers": {"mine": entry},
    }
    assert list(load(saved("c.json", json.dumps(document)))["mcp_servers"]) == ["mine"]


def test_a_servers_policy_has_its_paths_from_the_files_folder(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "own.toml").write_text('extends = "data"\nread = ["data"]')
    entries = {"a": {"command": "a", "policy": {"read": "data"}}, "b": {"command": "b", "policy": "own.toml"}}
    (file := tmp_path / "servers.json").write_text(json.dumps({"mcpServers": entries}))
    assert [entry["policy"].read for entry in load(file)["mcp_servers"].values()] == [
        (str(tmp_path / "data"),)
    ] * 2


def test_a_clients_rules_on_mcp_tools_are_refused_and_its_others_are_passed_over(tmp_path):
    def read(rule):
        (file := tmp_path / "settings.json").write_text(
            json.dumps({"mcpServers": {}, "permissions": {"deny": [rule]}})
        )
        return load(file)

    assert read("Bash(rm:*)") == {"mcp_servers": {}}
    with pytest.raises(ValueError, match=r"'permissions'.*in 'deny'"):
        read("mcp__git__git_reset")
