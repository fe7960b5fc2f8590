"""A failure teaches what the next script needs."""

from contextlib import closing

import pytest

from codemode import CodeMode, Limits, Tool


def read(path: str, lines: int = 10):
    """Reads a file."""
    if path == "gone":
        raise ValueError("no such file")
    return {"content": '{"rows": [1]}' if path.endswith(".json") else "name,age\nAda,36"}


def orders():
    return [{"id": 1, "note": "private"}, {"id": 2, "note": None, "rush": True}]


@pytest.fixture(scope="module")
def shop():
    with CodeMode(
        [read, orders, Tool("secret", "Hidden.", {"properties": {"a": {}}}, dict)], deny=["secret"]
    ) as cm:
        yield cm


@pytest.mark.parametrize("call", ["read(pth='a')", "read(path=1)", "read()", "read('gone')", "raed('a')"])
def test_a_misused_tool_is_declared(shop, call):
    assert "async def read(path: str, lines: int = 10)" in shop.run_sync(f"await tools.{call}").text


@pytest.mark.parametrize(
    "script",
    ["await tools.secret(b=1)", "try:\n    await tools.read('gone')\nexcept ValueError:\n    pass\n1/0"],
)
def test_no_other_tool_is_declared(shop, script):
    result = shop.run_sync(script)
    assert not result.ok and "async def" not in result.text


def test_the_shape_of_the_result_that_the_line_touched_is_shown_and_no_other(shop):
    start = "import json\nr = await tools.read(\n  'a.json')\nrows = await tools.orders()\n"
    text = shop.run_sync(f"{start}json.loads(r)").text
    assert 'gave {"content": str}. Its "content" is JSON text for {"rows": list[int]}' in text
    assert "orders() gave" not in text and "without json.loads" not in text

    text = shop.run_sync(f"{start}for row in rows:\n    row['rush']").text
    assert 'orders() gave list[{"id": int, "note": str | None, "rush": NotRequired[bool]}]' in text
    assert "content" not in text and "private" not in text

    assert " gave " not in shop.run_sync(f"{start}1/0").text


def test_a_result_from_a_sessions_earlier_script_is_shown_too(shop):
    with shop.session() as session:
        session.run_sync("file = await tools.read('a.csv')\nrows = await tools.orders()")
        text = session.run_sync("file['text']").text
        assert 'gave {"content": str}' in text and "orders()" not in text
        assert " gave " not in session.run_sync("{}['text']").text


def test_text_shows_its_form_even_through_a_parameter(shop):
    script = "import json\ndef f(x):\n    return json.loads(x['content'])\nf(await tools.read('a.csv'))"
    assert 'Its "content" is "name,age\\nAda,36"' in shop.run_sync(script).text


def test_lessons_stay_within_the_limit_on_text(shop):
    def wide():
        return {f"key {n} " * 20: n for n in range(1000)}

    script = "print('x' * 5000)\ntools.wide()['a']"
    text = shop.run_sync(script, tools=[wide], limits=Limits(output_tokens=300)).text
    assert "wide() gave" in text and len(text) <= 300 * 4 + 20


def test_javascript_is_taught_in_its_own_terms():
    with closing(CodeMode([read, orders], language="javascript")) as cm:
        assert "declare function read(" in cm.run_sync("await tools.read({pth: 'a'})").text
        text = cm.run_sync("const r = await tools.read({path: 'a.json'});\nJSON.parse(r)").text
        assert "gave {content: string}" in text
