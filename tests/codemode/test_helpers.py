"""The helpers that every script has."""

import base64

import pytest

from codemode import Image, Limits, Tool

GIF = b"GIF89a\x01\x00\x01\x00\x00\x00\x00;"


def test_helpers_work_with_or_without_await(cm):
    script = "await store('k', [1])\ntext(await load('k'))\nawait text('a')\nload('k'), await load('none', 5)"
    result = cm.run_sync(script)
    assert (result.stdout, result.value) == ("[1]\na\n", [[1], 5])
    assert cm.run_sync("await  text('a')\nawait(text)('b')\nlen(await\tALL_TOOLS) > 0").stdout == "a\nb\n"
    assert cm.run_sync("async def load(): return 7\nawait load()").value == 7


def test_tools_can_be_listed_found_and_described(cm):
    names, found, described = cm.run_sync(
        "[t['name'] for t in ALL_TOOLS], search_tools('send'), describe_tool('send')"
    ).value
    assert "echo" in names
    assert found[0] == {"name": "send", "declaration": described}
    assert "to: str" in described
    assert cm.run_sync("help(tools.send)").stdout == f"{described}\n"
    assert "Return the number of items" in cm.run_sync("help(len)").stdout


def test_a_whole_group_is_described_at_once(cm):
    tools = [Tool(name, handler=dict) for name in ("my-shop.buy", "my-shop.sell", "my-shopping.list")]
    for script in "describe_tool('my-shop')", "describe_tool(tools.my_shop)":
        described = cm.run_sync(script, tools=tools).value
        assert described.count("async def") == 2 and "tools.my_shop.sell" in described


def test_the_store_is_kept_only_by_a_sessions_successful_runs(cm):
    cm.run_sync("store('k', 1)")
    assert cm.run_sync("load('k')").value is None
    with cm.session() as session, cm.session() as other:
        session.run_sync("store('k', b'1')")
        session.run_sync("store('k', 2); 1 / 0")
        assert (session.run_sync("load('k')").value, other.run_sync("load('k')").value) == (b"1", None)


def test_the_store_is_bounded(cm):
    assert "256 KiB" in cm.run_sync("store('k', 'x' * 300_000)").error.message
    assert "1 MiB" in cm.run_sync("for k in 'abcdef': store(k, 'x' * 200_000)").error.message
    assert cm.run_sync("for k in 'abcdef': store(k, 'x' * 200_000); store(k, None)").ok


@pytest.mark.parametrize(
    "source", [GIF, base64.b64encode(GIF).decode(), f"data:image/gif;base64,{Image(GIF).base64}"]
)
def test_an_image_reaches_the_result(cm, source):
    [image] = cm.run_sync("image(source)", inputs={"source": source}).images
    assert (image.data, image.mime_type) == (GIF, "image/gif")


@pytest.mark.parametrize("source", ["b'words'", "'words'", "5"])
def test_what_is_no_image_raises_in_the_script(cm, source):
    result = cm.run_sync(f"try:\n    image({source})\nexcept (TypeError, ValueError):\n    return 1")
    assert (result.value, result.images) == (1, [])


def test_a_tools_image_is_attached_once(cm):
    def shot():
        return {"picture": Image(GIF)}

    assert len(cm.run_sync("tools.shot()", tools=[shot]).images) == 1
    assert len(cm.run_sync("image(tools.shot()['picture'])", tools=[shot]).images) == 1


def test_the_next_script_can_read_what_was_cut(cm):
    limits = Limits(output_tokens=100)
    with cm.session() as session:
        text = session.run_sync("for n in range(2000): print(n)", limits=limits).text
        assert "last_output()" in text
        assert "\n1000\n" not in text
        for line in (1000, 1001):
            assert session.run_sync(f"last_output().split()[{line}]", limits=limits).value == str(line)
