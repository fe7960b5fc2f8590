"""The five reference servers, two of them confined. Nothing here calls a tool that reaches the network."""

import json
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from codemode import CodeMode
from codemode.cli import config
from tests.conftest import require

INSTALLED = Path(__file__).parents[3] / ".venv/mcp-servers"
NODE = INSTALLED / "node_modules/.bin"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("reference").resolve()
    for name in "granted", "outside":
        subprocess.run(["git", "init", "--quiet", root / name], check=True)
        (root / name / "note.txt").write_text(f"the {name} note")
    return root


@pytest.fixture(scope="module")
def gateway(root):
    require((NODE / "mcp-server-everything").exists(), "the servers from .ci/mcp-servers")
    # Both are told that they may use all of `root`, so only the sandbox keeps them from `outside`.
    servers = {
        "filesystem": {
            "command": str(NODE / "mcp-server-filesystem"),
            "args": [str(root)],
            "policy": {"write": ["granted"]},
        },
        "git": {
            "command": str(INSTALLED / "bin/mcp-server-git"),
            "policy": {"write": ["granted", "granted/.git"]},
        },
        "memory": {
            "command": str(NODE / "mcp-server-memory"),
            "env": {"MEMORY_FILE_PATH": str(root / "graph")},
        },
        "time": {"command": str(INSTALLED / "bin/mcp-server-time")},
        "everything": {"command": str(NODE / "mcp-server-everything")},
    }
    entries = {name: {**entry, "required": True} for name, entry in servers.items()}
    (root / "servers.json").write_text(json.dumps({"mcpServers": entries}))
    with CodeMode(**config.load(root / "servers.json")) as cm:
        yield cm


def test_every_tools_signature_is_in_the_default_description(gateway):
    tool = gateway.session().tool()
    first, schema = tool.split_definition(2048)
    assert len(gateway.catalogue) >= 50 and not gateway.catalogue.absent and len(first) <= 2048
    for one in gateway.catalogue:
        name = gateway.catalogue.spelling(one).rpartition(".")[2]
        assert name in first
        for text in tool.description, schema["properties"]["script"]["description"]:
            line = next(line for line in text.splitlines() if line.startswith(f"{name}("))
            assert all(f"{parameter}: " in line for parameter in one.parameters.names) and ") -> " in line


def test_confined_servers_do_their_jobs_and_cannot_read_outside_their_grant(gateway, root):
    def run(script, folder):
        return gateway.run_sync(script, inputs={"repo": str(root / folder)})

    job = """
await tools.filesystem.write_file(f"{repo}/new.txt", "new")
await tools.git.git_add(repo, ["new.txt"])
await tools.git.git_commit(repo, "Add a file")
return await tools.git.git_log(repo)"""
    result = run(job, "granted")
    assert result.ok and "Add a file" in result.value, result.text
    assert (root / "granted/new.txt").read_text() == "new"
    for script in (
        "await tools.filesystem.read_text_file(f'{repo}/note.txt')",
        "await tools.git.git_status(repo)",
    ):
        assert "note" in run(script, "granted").text
        refused = run(script, "outside")
        assert [call.status for call in refused.calls] == ["error"] and "outside note" not in refused.text


def test_a_script_reads_the_resources_that_links_and_the_list_lead_to(gateway):
    script = """
links = [block for block in await tools.everything.get_resource_links(count=2) if isinstance(block, dict)]
listed = await tools.everything.list_resources()
return [await tools.everything.read_resource(one["uri"]) for one in (*links, listed[0])], listed"""
    result = gateway.run_sync(script)
    assert result.ok, result.text
    contents, listed = result.value
    assert {type(content) for content in contents} == {str, bytes} and all(contents)
    assert any("uriTemplate" in one for one in listed)


def test_a_tool_that_runs_only_as_a_task_gives_its_result(gateway):
    result = gateway.run_sync("await tools.everything.simulate_research_query(topic='tides')")
    assert result.ok and "tides" in result.value, result.text


def test_guarding_a_tool_closes_its_servers_resources_unless_they_are_asked_for():
    require((NODE / "mcp-server-everything").exists(), "the servers from .ci/mcp-servers")
    entries = {
        "closed": {"resources": False},
        "denied": {},
        "asked": {},
        "disabled": {"disabledTools": ["echo"]},
        "opened": {"resources": True},
        "all_asked": {},
    }
    common = {"command": str(NODE / "mcp-server-everything"), "required": True}
    servers = {name: common | entry for name, entry in entries.items()}
    rules = {"deny": ["denied.echo", "opened.echo"], "ask": ["asked.echo", "all_asked.*"]}
    with closing(CodeMode(mcp_servers=servers, approve=lambda call: True, **rules)) as cm:
        are_open = [name for name in servers if cm.run_sync(f"await tools.{name}.list_resources()").ok]
    assert are_open == ["opened", "all_asked"]


def test_a_confined_server_starts_in_the_files_folder_with_its_own_program(root):
    require((INSTALLED / "bin/mcp-server-time").exists(), "the servers from .ci/mcp-servers")
    (root / "mine.py").write_text("from mcp_server_git import main; main()")
    servers = {
        "time": {"command": str(INSTALLED / "bin/mcp-server-time"), "policy": "strict"},
        "git": {
            "command": str(INSTALLED / "bin/python"),
            "args": ["-u", "mine.py"],
            "policy": {"read": ["granted"]},
        },
    }
    (root / "relative.json").write_text(json.dumps({"mcpServers": servers}))
    with closing(CodeMode(**config.load(root / "relative.json"))) as cm:
        for script in "await tools.time.get_current_time('UTC')", "await tools.git.git_status('granted')":
            result = cm.run_sync(script)
            assert result.ok, result.text
        assert [call.status for call in cm.run_sync("await tools.git.git_status('outside')").calls] == [
            "error"
        ]
