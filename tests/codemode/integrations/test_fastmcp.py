import asyncio
import json

import pytest
from fastmcp import Client, Context, FastMCP
from fastmcp.experimental.transforms.code_mode import CodeMode

import codemode
from codemode import Result
from codemode.integrations.fastmcp import CodeModeSandbox
from tests.corpus import shop_tools


def server_with(mode, tools, max_tool_calls=None, **options):
    transform = CodeMode(sandbox_provider=CodeModeSandbox(mode), max_tool_calls=max_tool_calls)
    return FastMCP(tools=tools, transforms=[transform], **options)


def execute(server, code):
    async def call():
        async with Client(server) as client:
            return await client.call_tool("execute", {"code": code}, raise_on_error=False)

    return asyncio.run(call())


def text(server, code):
    return execute(server, code).content[0].text


def test_the_corpus_gives_its_results(data_mode, corpus):
    server = server_with(data_mode, shop_tools.TOOLS)
    for script, stdout, value in corpus:
        shown = text(server, script)
        if "\n\nTool calls:\n" in shown:  # The value alone would hide a call that failed.
            assert shown.startswith(Result("ok", None, value, stdout).text + "\n\nTool calls:\n")
            assert ("may or may not have taken effect" in shown) == ("flaky_lookup" in script)
        elif value is None:
            assert shown == stdout.rstrip("\n")
        else:
            assert (shown if isinstance(value, str) else json.loads(shown)) == value


def test_scripts_written_for_monty_see_the_same_functions(mode):
    def add(a: int, b: int, ctx: Context) -> int:
        return a + b if ctx.fastmcp is server else 0

    server = server_with(mode, [add])
    server.resource("data://name")(lambda: "shop")
    code = (
        "return {'sum': await call_tool('add', {'a': 1, 'b': 2}), 'name': await read_resource('data://name')}"
    )
    assert execute(server, code).structured_content == {"sum": {"result": 3}, "name": "shop"}


def test_a_failure_names_its_own_line_and_nothing_lasts_to_the_next_script(mode):
    server = server_with(mode, [])
    result = execute(server, "x = 1\nopen('/etc/passwd')")
    assert result.is_error and "line 2" in result.content[0].text
    assert "NameError" in text(server, "x")


def test_the_servers_own_guards_hold(mode):
    calls = []

    def send() -> None:
        calls.append(1)
        raise ValueError("a private detail")

    def hidden() -> None:
        calls.append(2)

    server = server_with(mode, [send, hidden], max_tool_calls=2, mask_error_details=True)
    server.disable(names={"hidden"})
    assert "Unknown tool" in text(server, "await tools.hidden()")
    shown = text(
        server, "for _ in range(5):\n  try: await tools.send()\n  except Exception as e: print(repr(e))"
    )
    assert calls == [1, 1] and "private" not in shown and "ValueError" not in shown


@pytest.mark.parametrize("option", ["deny", "ask"])
def test_patterns_that_could_not_see_the_servers_tools_are_refused(option):
    with pytest.raises(ValueError, match="server's own visibility rules"):
        CodeModeSandbox(codemode.CodeMode(shop_tools.TOOLS, **{option: ["*"]}))


def test_a_value_does_not_hide_work_that_was_dropped(mode):
    script = "import asyncio\ntask = asyncio.create_task(asyncio.sleep(30))\nawait asyncio.sleep(0)\n'done'"
    shown = text(server_with(mode, []), script)
    assert shown.startswith("done") and "was cancelled" in shown
