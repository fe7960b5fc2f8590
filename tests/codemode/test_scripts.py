"""What a script sees of the language: its value, its lines, its output."""

import math

import pytest

from codemode import Limits
from tests.conftest import on_each_backend


@pytest.mark.parametrize(
    ("script", "value"),
    [
        ("1 + 1", 2),
        ("", None),
        ("__name__", "__main__"),
        ("x = 2\nx * 3", 6),
        ("x = 2\n\n# twice\nx * 2\n\n", 4),
        ('x = """\n1\n"""\nlen(x)', 3),
        ("x = [\n1,\n2]", None),
        ("x = 1 + \\\n2", None),
        ("for i in range(2):\n    i", None),
        ("len('''\n1\n  ''')", 5),
        ("x = 1\nx + \\\n2", 3),
        ("x = 1\nreturn {\n    'a': x,\n}", {"a": 1}),
        ("x = 1\nmax(\nx,\n2\n)", 2),
        ("x = 1\nreturn x, *[2]", [1, 2]),
        ("def f(): return 1\nif f():\n    return 2\n3", 2),
        ("x = 1\nif x == 2:\n    return 2\nelse:\n    return 3", 3),
        ("x = 1\nx; x + 1", 2),
        (
            "import asyncio, decimal as d\nawait tools.get()\nd.getcontext().prec = 2\n1 / d.Decimal(3)",
            "0.33",
        ),
        (
            "from asyncio import current_task as t\nfirst = t()\nawait tools.echo(v=first is t())",
            True,
        ),
        pytest.param("x = 1\n" + "x + " * 1200 + "x", 1201, id="a long sum"),
        ("class M(type):\n    __eq__ = __getattr__ = None\nclass C(metaclass=M): pass\nc = C()\n1", 1),
        ("return 5", 5),
        ("return", None),
        ("for i in range(9):\n    if i == 3:\n        return i\n99", 3),
        ("if False:\n    return 1\nx: int = 4\ndef f():\n    return x\nf()", 4),
        ("if False:\n    return 1\nfrom math import *\nfloor(2.5)", 2),
        ("if False:\n    return\nn = 0\ndef f():\n    global n\n    n += 1\nf()\nn", 1),
        ("try:\n    return 1\nexcept:\n    return 2", 1),
        ("try:\n    return 1\nfinally:\n    print('x')", 1),
        ("if True:\n    return [await tools.echo(v=i) for i in range(2)]", [0, 1]),
        ("import asyncio\nasync def main():\n    return await tools.get()\nasyncio.run(main())", {"a": 1}),
        ("import pickle\nclass A:\n    n = 1\npickle.loads(pickle.dumps(A())).n", 1),
        ("import inspect\ndef f(): pass\ninspect.getsource(f)", "def f(): pass\n"),
        ("from __future__ import annotations\ndef f(x: Nope): return 1\nf(0)", 1),
        ("exit(0)\n1 / 0", None),
        ("import sys\nsys.exit()", None),
        ("(1, {2}, {'k': (3,)})", [1, [2], {"k": [3]}]),
        ("type(1)", "<class 'int'>"),
        ("x = [1]\nx.append(x)\nx", [1, "[1, [...]]"]),
        (
            "from datetime import *\nfrom decimal import *\n[date(2024, 1, 2), Decimal('1.10')]",
            ["2024-01-02", "1.10"],
        ),
        ("import dataclasses\n@dataclasses.dataclass\nclass P:\n    x: int\nP(1)", {"x": 1}),
        ("import collections\ncollections.Counter('aab')", {"a": 2, "b": 1}),
        ("import mimetypes\nmimetypes.guess_type('a.json')[0]", "application/json"),
    ],
)
def test_the_value_is_that_of_return_or_the_last_expression(cm, script, value):
    result = cm.run_sync(script)
    assert (result.status, result.value) == ("ok", value), result.text


def test_a_return_is_no_exception_to_a_with_block(cm):
    script = (
        "class C:\n  def __enter__(s): pass\n  def __exit__(s, kind, *_): print(kind)\nwith C():\n  return 1"
    )
    assert cm.run_sync(script).stdout == "None\n"


def test_a_leaf_with_no_json_form_becomes_its_repr(cm):
    assert cm.run_sync("{'a': object()}").value["a"].startswith("<object object at")


@on_each_backend
@pytest.mark.parametrize(
    "save",
    [
        lambda s: "\ufeff" + s,
        lambda s: s.replace("\n", "\r\n"),
        lambda s: "    " + s.replace("\nprint", "\n    print").replace("\n1", "\n    1"),
        lambda s: " " + s,
        lambda s: "  ```\n  " + s.replace("\nprint", "\n  print").replace("\n1", "\n  1") + "\n  ```",
        lambda s: f"```python\n{s}\n```",
        lambda s: f"\ufeff\n```\r\n{s}\r\n```\r\n",
    ],
)
def test_a_script_as_people_save_it_gives_the_same_result(cm, save):
    result = cm.run_sync(save('text = """a\n  b"""\nprint(repr(text))\n1 / 0'))
    assert (result.stdout, result.error.line) == ("'a\\n  b'\n", 4)


@on_each_backend
@pytest.mark.parametrize(
    "literal", ['"""a\n  b\n   c"""', "'a\\\n  b'", 'f"""{1}\n  {2}\n  """', '(b"""\n  a"""\n  b"""\n  b""")']
)
def test_dropping_an_indent_changes_no_literal(cm, literal):
    assert cm.run_sync(f"\n  # note\n  if 1:\n      x = {literal}\n  x").value == eval(literal)


@on_each_backend
def test_a_stray_space_before_the_first_line_changes_no_literal(bilingual):
    script = {"python": '  y = """a:\n  b: 1"""\ny', "javascript": "  const y = `a:\n  b: 1`;\ny"}
    assert bilingual.run_sync(script[bilingual.language]).value == "a:\n  b: 1"


def test_a_wrong_indent_is_still_an_error_on_its_line(cm):
    for script in "x = 1\n  y = 2", "  x = 1\n    y = 2":
        error = cm.run_sync(script).error
        assert (error.type, error.line) == ("IndentationError", 2)


@pytest.mark.parametrize(
    "script", ["1 is 1\nx = 2", "if 0: return\n1 is 1", "await  text(1 is 1)", ' 1 is 1\n """\n """']
)
def test_a_warning_is_printed_once(cm, script):
    result = cm.run_sync(script)
    assert (result.status, result.stderr.count("SyntaxWarning")) == ("ok", 1)


def test_every_name_in_sight_is_one_that_a_script_could_spell(cm):
    script = "import builtins\nawait text('')\nif 0: return\n[*dir(builtins), *globals()]"
    assert all(map(str.isidentifier, cm.run_sync(script).value))


@pytest.mark.parametrize("imports", ["", "import json", "import csv"])
def test_asyncio_works_however_it_is_imported_and_whatever_was_preloaded(cm, imports):
    script = f"""{imports}
first = await tools.echo(v=1)
aio = __import__("asyn" + "cio")
me = aio.current_task()
task = aio.create_task(tools.echo(v=2))
async with aio.timeout(60):
    await aio.sleep(0.001)
[first, await task, me is aio.current_task()]
"""
    assert cm.run_sync(script).value == [1, 2, True]
    late = f"{imports}\nawait tools.get()\n__import__('asyn' + 'cio').create_task(tools.send('a'))\n"
    for last, status in ("1", "ok"), ("exit()", "ok"), ("1 / 0", "error"):
        result = cm.run_sync(late + last)
        assert (result.status, len(result.calls), result.stderr) == (status, 2, "")


@on_each_backend
def test_the_standard_streams_can_be_reconfigured(cm):
    script = "import sys\nfor s in sys.stdout, sys.stderr:\n    s.reconfigure(encoding='utf-8')\n"
    script += "    print('é', file=s)"
    result = cm.run_sync(script)
    assert (result.status, result.stdout, result.stderr) == ("ok", "é\n", "é\n")


def test_sqlite_leaves_a_scripts_own_connection_class_alone(cm):
    script = """
import sqlite3
class Sub(sqlite3.Connection):
    def __init__(self, *args, **kwargs): pass
    def execute(self, *args): 1 / 0
type(sqlite3.connect(":memory:", factory=Sub)).__name__
"""
    assert cm.run_sync(script).value == "Sub"


def test_inputs_are_globals_and_cross_unchanged(cm):
    inputs = {
        "region": "EU",
        "blob": b"\0\xff",
        "big": 10**5000,
        "keys": {1: "a", (2, 3): None},
        "inf": math.inf,
    }
    assert cm.run_sync("[region, blob, big, keys, inf]", inputs=inputs).value == list(inputs.values())


@pytest.mark.parametrize(("inputs", "words"), [({"a b": 1}, "'a b'"), ({"x": object()}, "cannot be sent")])
def test_a_bad_input_is_the_callers_error(cm, inputs, words):
    with pytest.raises((TypeError, ValueError), match=words):
        cm.run_sync("1", inputs=inputs)


def test_output_is_kept_by_stream_however_it_is_written(cm):
    result = cm.run_sync(
        "import os, sys\nprint('a')\nos.write(1, b'b\\n')\nprint('c', end='')\nprint('e', file=sys.stderr)"
    )
    assert (result.stdout, result.stderr) == ("a\nb\nc", "e\n")


def test_printing_a_message_does_not_send_it(cm):
    result = cm.run_sync("""print('{"type":"done","id":1,"value":1}')\n2""")
    assert result.value == 2


def test_threads_finish_before_the_run_does(cm):
    script = (
        "import threading, time\nthreading.Thread(target=lambda: (time.sleep(0.05), print('late'))).start()"
    )
    assert cm.run_sync(script).stdout == "late\n"


def test_a_script_may_shadow_our_names(cm):
    assert cm.run_sync('tools = [1]; text = "a"; print(text); tools.append(2)').text == "a"


def test_runs_share_no_state_and_no_random_numbers(cm):
    script = "import random, json\nseen = hasattr(json, 'mark')\njson.mark = 1\n[seen, random.random()]"
    values = [cm.run_sync(script).value for _ in range(6)]
    assert not any(seen for seen, _ in values)
    assert len({number for _, number in values}) == 6


def test_a_large_sort_in_sqlite_needs_no_files(cm):
    script = """
import sqlite3
db = sqlite3.connect(":memory:")
db.execute("create table t as with c(n) as (select 1 union all select n + 1 from c where n < 60000) "
           "select hex(randomblob(60)) as v from c")
len(db.execute("select v from t order by v").fetchall())
"""
    assert cm.run_sync(script).value == 60000


def test_text_shows_a_final_assignment_or_says_there_was_nothing(cm):
    assert cm.run_sync("r = await tools.get()").text == 'r = {"a": 1}'
    assert "no value and no output" in cm.run_sync("pass").text
    assert "more)" in cm.run_sync("x = list(range(2_000_000))").text


def test_text_breaks_no_character(cm):
    assert cm.run_sync(r'print("\ud800")').stdout == "\\ud800\n"
    assert cm.run_sync(r'"\ud800"').value == "\ud800"
    text = cm.run_sync('print("😀" * 100_000)').text
    assert len(text.encode()) <= 40_000
    assert "characters were cut" in text
    assert "\ufffd" not in text


def test_repeated_lines_fold_before_anything_is_cut(cm):
    text = cm.run_sync(
        "for _ in range(5000): print('again')\nprint('end')", limits=Limits(output_tokens=50)
    ).text
    assert text == "again\n[the line above came 5,000 times]\nend"


def test_the_json_form_has_no_tags(cm):
    result = cm.run_sync("[b'a', float('nan'), {1: 2}, {1: 2, '1': 3}, 10**30, {'$tag': 'x'}]")
    assert result.to_dict()["value"] == ["YQ==", "NaN", {"1": 2}, [[1, 2], ["1", 3]], 10**30, {"$tag": "x"}]


def test_the_options_line_lowers_limits_and_never_raises_them(cm):
    assert cm.run_sync('# @options: {"timeout_ms": 50}\nwhile True: pass').status == "timeout"
    raised = cm.run_sync('# @options: {"timeout_ms": 99000}\nwhile True: pass', limits=Limits(timeout=0.05))
    assert raised.status == "timeout"
    assert "cut" in cm.run_sync('# @options: {"max_output_tokens": 30}\nlist(range(999))').text
    assert "timeout_ms" in cm.run_sync('# @options: {"timeout": 5}\n1').error.message
