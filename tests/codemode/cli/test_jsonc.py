import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codemode.cli import jsonc

AWKWARD = st.text('/*",]}\\\n a')
DATA = st.recursive(AWKWARD, lambda inner: st.lists(inner) | st.dictionaries(AWKWARD, inner), max_leaves=8)


@given(DATA)
def test_what_looks_like_a_comment_inside_a_string_stays(data):
    assert jsonc.loads(json.dumps(data)) == data


def test_comments_and_trailing_commas_are_passed_over():
    text = '// it\'s "odd\n{"a": /* 1, */ [2, // ]\n], /* "b": 3,\n */ "c": "http://d", /**/ } // end'
    assert jsonc.loads(text) == {"a": [2], "c": "http://d"}


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ('/* one\ntwo */ {"a": nope}', (2, 14)),
        ('{"a": 1} /* "deny": []', (1, 10)),
        ("[1/**/2]", (1, 7)),
        ("[1,,2]", (1, 4)),
        ("/* " * 10**6, (1, 1)),
        ('"' + '\\"' * 10**6, (1, 1)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_keeps_its_line_and_column(text, place):
    with pytest.raises(json.JSONDecodeError) as caught:
        jsonc.loads(text)
    assert (caught.value.lineno, caught.value.colno) == place
