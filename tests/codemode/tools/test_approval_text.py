import json

import pytest
from markdown_it import MarkdownIt

from codemode import Refused
from codemode.tools.approval_text import approval_text


def shown(value):
    return approval_text("run", {"command": value}).partition("\n")[2]


def test_a_plain_call_is_shown_plainly_and_whole():
    arguments = {"to": "Zoë 日本", "dry_run": False, "body": "a" * 10_000 + " end"}
    assert approval_text("mail.send_it", arguments).splitlines() == [
        "A script wants to call mail.send_it",
        *(f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in arguments.items()),
    ]


@pytest.mark.parametrize("gap", [4000, 1_000_000])
def test_a_long_gap_is_counted_so_that_what_follows_is_in_sight(gap):
    assert (
        shown("echo hi" + " " * gap + "; echo more") == f'command: "echo hi" + {gap:,} spaces + "; echo more"'
    )


@pytest.mark.parametrize(
    "char", "\n\r\t\x1b\x7f\x85\xa0\xad\u200b\u202e\u2066\u2028\u2800\u3164\ufe0f\ud800\U000e0041"
)
def test_what_cannot_be_seen_is_spelt_out_wherever_it_stands(char):
    text = approval_text("run", {f"a{char}": [{char: f"b{char}"}]})
    assert text.isascii() and text.count(json.dumps(char)[1:-1]) == 3 and len(text.splitlines()) == 2


@pytest.mark.parametrize(
    "value",
    [
        "[safe](http://127.0.0.1/other)",
        "![](a.png)",
        "<!-- rm -r a -->",
        "*a* __b__ ~~c~~",
        "a `b` ``` c",
        "&#x202e;",
        'a\\*"b',
        "a  b",
    ],
)
def test_markdown_shows_the_very_characters(value):
    [_, inline, _] = MarkdownIt("commonmark").enable("strikethrough").parse(shown(value))
    [span] = inline.children
    assert (span.type, span.content) == ("code_inline", f"command: {json.dumps(value)}")


def test_values_that_json_would_confuse_are_told_apart():
    assert shown({1: b"a", "1": "b'a'"}) == """command: {1: b'a', "1": "b'a'"}"""


@pytest.mark.parametrize(
    "value",
    ["a" * 30_000, "\u200b" * 5000, b"a" * 30_000, [0] * 500_000],
    ids=["text", "spelt out", "bytes", "list"],
)
def test_what_cannot_be_shown_whole_is_refused(value):
    with pytest.raises(Refused, match=r"must see all.*Make smaller calls"):
        shown(value)
