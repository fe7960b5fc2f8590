"""`codemode mcp` as a client starts it, in front of the reference servers."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import trio
from mcp import Client, StdioServerParameters, types

from tests.codemode.pictures import PNG
from tests.conftest import require

ROOT = Path(__file__).parents[3]
INSTALLED = ROOT / ".venv/mcp-servers"
OLD_PEER = {"command": sys.executable, "args": [str(ROOT / "tests/codemode/tools/mcp_old_peer.py")]}
REVISIONS = {"2026-07-28": "auto", "2025-11-25": "legacy"}

JOB = """
import asyncio, json

settings = (await tools.files.read_text_file(path=f"{repo}/settings.json"))["content"]
tokyo, _ = await asyncio.gather(
    tools.time.convert_time("UTC", "12:00", target_timezone=json.loads(settings)["zone"]),
    tools.git.git_add(repo_path=repo, files=["settings.json"]),
)
await tools.git.git_commit(repo_path=repo, message="Add the settings")
await tools.memory.create_entities(
    entities=[{"name": "office", "entityType": "place", "observations": [tokyo["time_difference"]]}]
)
[office] = (await tools.memory.read_graph())["entities"]
await tools.files.read_media_file(path=f"{repo}/logo.png")
return [settings, office["observations"], "Add the settings" in await tools.git.git_log(repo_path=repo)]
"""


def codemode(*arguments, **env):
    arguments = ["-m", "codemode", "mcp", *map(str, arguments)]
    return StdioServerParameters(command=sys.executable, args=arguments, env=env)


@pytest.fixture
def project(tmp_path):
    require((INSTALLED / "node_modules/.bin/mcp-server-memory").exists(), "the servers from .ci/mcp-servers")
    repo = tmp_path.resolve() / "repo"
    subprocess.run(["git", "init", "--quiet", repo], check=True)
    (repo / "settings.json").write_text('{"zone": "Asia/Tokyo"}')
    (repo / "logo.png").write_bytes(PNG)
    servers = {
        "git": {"command": str(INSTALLED / "bin/mcp-server-git")},
        "time": {"command": str(INSTALLED / "bin/mcp-server-time")},
        "files": {"command": str(INSTALLED / "node_modules/.bin/mcp-server-filesystem"), "args": ["repo"]},
        "memory": {
            "command": str(INSTALLED / "node_modules/.bin/mcp-server-memory"),
            "env": {"MEMORY_FILE_PATH": str(tmp_path / "memory.jsonl")},
        },
    }
    config = tmp_path / "config.json"
    config.write_text(
        json.dumps({"mcpServers": servers, "ask": ["git.git_commit"], "deny": ["files.write_*"]})
    )
    return config, repo


@pytest.mark.parametrize("revision", REVISIONS)
async def test_one_script_uses_four_real_servers(project, revision):
    config, repo = project
    asked = []

    async def accept(_, params):
        asked.append(params.message)
        return types.ElicitResult(action="accept", content={})

    async def run(script):
        return await client.call_tool("codemode", {"script": f"repo = {str(repo)!r}\n{script}"})

    others = psutil.Process().children(recursive=True)
    async with Client(
        codemode("--config", config, XDG_STATE_HOME=str(config.parent)),
        mode=REVISIONS[revision],
        elicitation_callback=accept,
    ) as client:
        assert client.protocol_version == revision
        [tool] = (await client.list_tools()).tools
        assert "git_commit" in tool.description and "write_file" not in str(tool)
        assert "may take 285 s" in str(tool)

        result = await run(JOB)
        assert not result.is_error, result.content[0].text
        assert json.loads(result.content[0].text.splitlines()[0]) == [
            '{"zone": "Asia/Tokyo"}',
            ["+9.0h"],
            True,
        ]
        assert result.content[1].type == "image"
        assert len(asked) == 1 and "git.git_commit" in asked[0]

        misspelt = await run("await tools.files.edit_file(path='x', edits=[], dry_run=True)")
        assert "dryRun" in misspelt.content[0].text
        assert not (
            await run("await tools.files.read_text_file(f'{repo}/settings.json', head=None)")
        ).is_error
        assert (await run("await tools.files.write_file(path=f'{repo}/new', content='x')")).is_error
        assert not (repo / "new").exists()
        started = [child for child in psutil.Process().children(recursive=True) if child not in others]
    assert len(started) > 4
    with trio.fail_after(20):
        while any(map(is_alive, started)):
            await trio.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_a_tool_may_print_and_a_changed_list_reaches_the_client(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "print('loading')\ndef shout():\n    print('noise', flush=True)\n    return 1"
    )
    (tmp_path / "config.json").write_text(json.dumps({"mcpServers": {"old": OLD_PEER}}))
    heard = []

    async def hear(message):
        heard.append(type(message))

    server = codemode("--tools", tmp_path / "noisy.py", "--config", tmp_path / "config.json")
    async with Client(server, mode="legacy", message_handler=hear) as client:
        assert "tools.old.grown" not in (await client.list_tools()).tools[0].description
        with trio.fail_after(20):
            assert not (
                await client.call_tool("codemode", {"script": "tools.shout(); tools.old.grow()"})
            ).is_error
            while not heard:
                await client.call_tool("codemode", {"script": "1"})
        assert heard == [types.ToolListChangedNotification]
        assert "tools.old.grown" in (await client.list_tools()).tools[0].description


def test_a_required_server_that_fails_to_start_stops_the_command_and_is_named(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(
        json.dumps({"mcpServers": {"fine": OLD_PEER, "broken": {"command": "false", "required": True}}})
    )
    command = [sys.executable, *codemode("--config", config).args]
    done = subprocess.run(command, input="", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "MCP server 'broken'" in done.stderr and "Traceback" not in done.stderr
