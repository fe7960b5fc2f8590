"""What an MCP client gets of the servers behind codemode."""

from contextlib import closing

import pytest
import trio
from mcp import Client, types

from codemode import CodeMode, Tool
from codemode.service.mcp import build_server
from tests.codemode.tools.test_mcp_gateway import peer


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_each_client_gets_the_signatures_where_it_keeps_them(mode):
    schema = {"properties": {"order": {"type": "integer"}}}
    with CodeMode([Tool(f"shop.tool_{n}", "Words. " * 50, schema, dict) for n in range(60)]) as cm:
        for name in "claude-code", "codex-mcp-client":
            hello = types.Implementation(name=name, version="1")
            async with Client(build_server(cm), mode=mode, client_info=hello) as client:
                [tool] = (await client.list_tools()).tools
                assert "tool_59" in client.instructions and len(client.instructions) <= 1000
            script = tool.input_schema["properties"]["script"]["description"]
            if name == "claude-code":
                assert len(tool.description) <= 2048 and "tool_59" in tool.description
            assert "tool_59(order: int" in (script if name == "claude-code" else tool.description)


async def test_a_servers_progress_reaches_the_client_during_the_call(tmp_path):
    async def on_progress(progress, total, message):
        if message == "Calling slow.work: 1 of 2 half way":
            (tmp_path / "heard").touch()

    with closing(CodeMode(mcp_servers={"slow": peer("work")})) as cm:
        async with Client(build_server(cm), mode="legacy") as client:
            script = f"await tools.slow.work(until={str(tmp_path / 'heard')!r})"
            with trio.fail_after(30):
                result = await client.call_tool("codemode", {"script": script}, progress_callback=on_progress)
    assert not result.is_error


async def test_a_client_hears_of_a_late_server_without_making_a_call(tmp_path):
    changed = trio.Event()

    async def hear(message):
        if isinstance(message, types.ToolListChangedNotification):
            changed.set()

    with closing(CodeMode(mcp_servers={"late": peer("work", NEEDS=tmp_path / "up")})) as cm:
        async with Client(build_server(cm), mode="legacy", message_handler=hear) as client:
            assert "'late' exited" in (await client.list_tools()).tools[0].description
            (tmp_path / "up").touch()
            with trio.fail_after(30):
                await changed.wait()
            assert "tools.late.work" in (await client.list_tools()).tools[0].description
