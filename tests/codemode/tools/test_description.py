import pytest

from codemode.tools.catalogue import Catalogue
from codemode.tools.description import BUDGET, Setting, count_tokens, describe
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
    assert count_tokens(text) <= BUDGET and text.endswith("tools: get")


def test_tools_that_are_also_offered_directly_are_only_named():
    text = describe(catalogue(["git.log", "read-file", "read_file"]), Setting(mode="on"))
    assert text.endswith('\ntools.git: log\ntools: ["read-file"], read_file')


def test_it_says_how_long_state_lasts():
    assert "for one run only" in describe(catalogue([]), Setting())
    assert "`resume` id" in describe(catalogue([]), Setting(persistent=True))
