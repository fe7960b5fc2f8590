import pytest

from codemode.tools.catalogue import Catalogue
from codemode.tools.description import BUDGET, Setting, count_tokens, describe, describe_in_two
from codemode.tools.tool import Tool

SCHEMA = {"properties": {"order_id": {"type": "integer", "description": "The order to look at"}}}


def catalogue(names, description="Looks an order up."):
    return Catalogue(Tool(name, description, SCHEMA, print) for name in names)


def many(count, groups):
    return [f"server{n % groups}.look_up_order_{n}" for n in range(count)]


@pytest.mark.parametrize(
    ("language", "stub"), [("python", "async def get("), ("javascript", "function get(")]
)
def test_a_few_tools_are_declared_in_full_in_the_scripts_language(language, stub):
    text = describe(catalogue(["get"]), Setting(language=language))
    assert stub in text and "The order to look at" in text
    assert ("searchTools" in text, "search_tools" in text) == (language != "python", language == "python")


def test_the_order_of_tools_and_packages_does_not_change_the_bytes():
    assert describe(catalogue("ab"), Setting(packages=("numpy", "pandas"))) == describe(
        catalogue("ba"), Setting(packages=("pandas", "numpy"))
    )


def test_past_the_budget_every_name_is_listed_instead():
    text = describe(catalogue(many(167, 6)), Setting())
    assert "async def" not in text and count_tokens(text) <= BUDGET
    assert all(name.partition(".")[2] in text for name in many(167, 6))


@pytest.mark.parametrize("mode", ["on", "only"])
@pytest.mark.parametrize("groups", [1, 12, 2000])
def test_two_thousand_tools_stay_within_the_budget_and_say_what_is_left_out(groups, mode):
    text = describe(catalogue(many(2000, groups)), Setting(mode=mode))
    assert count_tokens(text) <= BUDGET and " more" in text.splitlines()[-1]
    assert all(f"tools.server{n}: " in text for n in range(min(groups, 12)) if groups < 2000)


def test_one_huge_description_cannot_break_the_budget():
    text = describe(catalogue(["get"], "\u957f" * 50_000), Setting())
    assert count_tokens(text) <= BUDGET and "\nget(order_id: int = ...) -> Any # \u957f" in text


def test_tools_that_are_also_offered_directly_are_only_named():
    text = describe(catalogue(["git.log", "read-file", "read_file"]), Setting(mode="on"))
    assert text.endswith('\ntools.git: log\ntools: ["read-file"], read_file')


def test_it_says_how_long_state_lasts():
    assert "for one run only" in describe(catalogue([]), Setting())
    assert "`resume` id" in describe(catalogue([]), Setting(persistent=True))


@pytest.mark.parametrize(
    ("language", "signature"),
    [("python", "(order_id: int = ...) -> Any"), ("javascript", "({order_id?: number}): any")],
)
def test_detail_shrinks_by_steps_and_never_passes_the_budget(language, signature):
    tools = catalogue(many(40, 4), "Looks an order up. " + "It is thorough about it. " * 8)
    counts = []
    for budget in (6000, 3000, 1000, 650, 200):
        text = describe(tools, Setting(language=language), budget)
        assert count_tokens(text) <= budget
        counts.append([text.count(words) for words in ("thorough about it. It", "Looks an", signature)])
    whole, summaries, some_summaries, some_signatures, least = counts
    assert whole[0] >= 40 and summaries == [0, 40, 40] and least == [0, 0, 0]
    assert 0 < some_summaries[1] < 40 == some_summaries[2]
    assert 0 < some_signatures[2] < 40


def test_for_a_client_that_cuts_descriptions_the_names_come_first_and_the_signatures_apart():
    first, rest = describe_in_two(catalogue(many(50, 5)), Setting(persistent=True), BUDGET, 2048)
    assert len(first) <= 2048 and count_tokens(first + rest) <= BUDGET
    assert (
        "await tools.server.name(" in first and "tools.name(" not in first and "`resume` id" in first + rest
    )
    for name in many(50, 5):
        assert name.partition(".")[2] in first and f"{name.partition('.')[2]}(" in rest
    assert describe_in_two(catalogue("a"), Setting(), BUDGET, 2048) == (
        describe(catalogue("a"), Setting()),
        "",
    )


def test_it_names_the_interpreter_and_what_that_version_lacks():
    def text(language, *version):
        return describe(catalogue([]), Setting(language=language, version=version))

    assert "CPython 3.12" in text("python", 3, 12) and "`import asyncio`" in text("python", 3, 12)
    assert "Node 20" in text("javascript", 20) and "lacks Object.groupBy" in text("javascript", 20)
    assert "lacks" not in text("javascript", 22)


@pytest.mark.parametrize("count", [1, 500])
def test_what_is_missing_is_told_within_the_budget(count):
    absent = {f"s{n}": f"MCP server 's{n}' answered HTTP 503" for n in range(count)}
    text = describe(Catalogue([], absent=absent), Setting())
    assert count_tokens(text) <= BUDGET and "s0" in text and ("HTTP 503" in text) == (count == 1)
