import pytest

from codemode.tools.search import Index
from codemode.tools.tool import Tool

DESCRIPTIONS = {
    "forge.list_issues": "List the issues in a repository",
    "forge.create_issue": "Open a new issue in a repository",
    "forge.mergePullRequest": "Merge it into the base branch",
    "forge.search": "Find code, commits, issues or people. Create a query first, then list what it matches.",
    "mail.send": "Send an email",
    "zh.weather": "查询城市的天气预报",
    "zh.orders": "查询客户的订单",
    "ja.calendar": "カレンダーに予定を追加します",
    "ko.files": "파일을 삭제합니다",
    "ru.invoices": "Показать список неоплаченных счетов клиента",
    "fr.events": "Créer un événement",
    "hi.books": "किताब खोजें",
    "th.rooms": "จองห้องประชุม",
}
PARAMETERS = {"mail.send": {"properties": {"attachment": {"description": "A spreadsheet to enclose"}}}}
INDEX = Index(Tool(name, text, PARAMETERS.get(name), print) for name, text in DESCRIPTIONS.items())


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("list issues", "forge.list_issues"),
        ("creating issues", "forge.create_issue"),
        ("pull requests", "forge.mergePullRequest"),
        ("new repo", "forge.create_issue"),
        ("spreadsheets", "mail.send"),
        ("tools.forge.search", "forge.search"),
        ("天气", "zh.weather"),
        ("帮我查一下订单", "zh.orders"),
        ("予定を追加", "ja.calendar"),
        ("파일 삭제", "ko.files"),
        ("неоплаченные счета", "ru.invoices"),
        ("EVENEMENTS", "fr.events"),
        ("किताब", "hi.books"),
        ("ห้องประชุม", "th.rooms"),
    ],
)
def test_the_best_match_comes_first_in_any_language(query, best):
    assert INDEX.search(query)[0].name == best


def test_a_query_that_matches_nothing_finds_nothing():
    assert INDEX.search("zebra") == INDEX.search("(*") == Index([]).search("issue") == []


def test_the_limit_bounds_the_matches_and_an_empty_query_lists_tools():
    assert len(INDEX.search("issue")) == 3
    assert len(INDEX.search("issue", limit=2)) == 2
    assert [tool.name for tool in INDEX.search(" ", limit=2)] == list(DESCRIPTIONS)[:2]


def test_a_word_of_the_result_finds_the_tool():
    result = {"properties": {"days": {"items": {"properties": {"temperature": {"type": "number"}}}}}}
    tools = [Tool("forecast", handler=dict, output_schema=result), Tool("other", handler=dict)]
    assert Index(tools).search("temperature") == tools[:1]
