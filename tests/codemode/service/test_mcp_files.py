from base64 import b64decode
from contextlib import closing

import pytest
from mcp import Client, MCPError

from codemode import CodeMode
from codemode.service.mcp import build_server

SCRIPT = "open('a b#.csv', 'w').write('1'); open('large', 'wb', 0).write(bytes(2**21))"


async def test_files_reach_the_client_as_resources():
    with closing(CodeMode(policy="data")) as cm:
        async with Client(build_server(cm), mode="legacy") as client:
            text, small, large = (await client.call_tool("codemode", {"script": SCRIPT})).content
            assert "a b#.csv" in text.text
            assert (b64decode(small.resource.blob), small.resource.mime_type) == (b"1", "text/csv")
            assert (large.type, large.size) == ("resource_link", 2**21)
            listed = (await client.list_resources()).resources
            assert [resource.uri for resource in listed] == [small.resource.uri, large.uri]
            for resource, data in zip(listed, (b"1", bytes(2**21)), strict=True):
                assert b64decode((await client.read_resource(resource.uri)).contents[0].blob) == data
            with pytest.raises(MCPError, match="cannot name a file"):
                await client.read_resource("codemode://files/..%2F.home")

            # A link would lead nowhere once the session is lost.
            lost = await client.call_tool("codemode", {"script": f"{SCRIPT}; import os; os._exit(1)"})
            assert b64decode(lost.content[-1].resource.blob) == bytes(2**21)
            assert (await client.list_resources()).resources == []


async def test_a_link_names_the_session_that_has_the_file():
    with closing(CodeMode(policy="data")) as cm:
        async with Client(build_server(cm), mode="2026-07-28") as client:
            link = (await client.call_tool("codemode", {"script": SCRIPT, "session": "new"})).content[-1]
            assert b64decode((await client.read_resource(link.uri)).contents[0].blob) == bytes(2**21)
            with pytest.raises(MCPError, match="no resource"):
                await client.read_resource("codemode://files/large")
