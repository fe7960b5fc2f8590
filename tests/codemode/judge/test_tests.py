"""Unchanged tests in one sandbox, against a solution in another."""

import pytest

from codemode.judge import BadTask

ADD = "def add(a, b): return a + b"
SAME = "def same(x): return x"
LIKE_PLAIN_PYTHON = {
    "exact types": (
        SAME,
        """
import collections as c, datetime as d, decimal, fractions
for x in [(1,), [1], {1}, frozenset([1]), {(1, 2): b"\\xff"}, bytearray(b"a"), 1j, True, -0.0, 7**2000, None,
          "\\ud83d\\ude00", range(1, 9, 2), int, c.Counter("aab"), c.OrderedDict(b=1, a=2), c.deque([1], 3),
          c.defaultdict(list, a=[1]), decimal.Decimal("1.10"), fractions.Fraction(1, 3), float("inf"), ...,
          d.datetime(2020, 1, 2, tzinfo=d.UTC), d.timedelta(1), {1: 2}.keys(), [1, 2**3000, "a"]]:
    assert type(same(x)) is type(x) and repr(same(x)) == repr(x), x
""",
    ),
    "made by the solution": (
        "import collections as c\ndef make(): return [c.Counter('aab'), c.OrderedDict(a=1), {'k': (1, {2})}]",
        "a, b, c = make()\nassert a.most_common(1) == [('a', 2)] and b.popitem() and c == {'k': (1, {2})}",
    ),
    "changes in place": (
        "def change(a, d): a[0].append(2); a.reverse(); d['k'] = a; return a",
        "inner = [1]; a, d = [inner, 0], {}\nassert change(a, d) is a is d['k'] and a[1] is inner == [1, 2]",
    ),
    "changes before an error": (
        "def change(a): a.add(1); raise KeyError('k')",
        "a = set()\ntry: change(a)\nexcept KeyError as e: assert e.args == ('k',)\nassert a == {1}",
    ),
    "deep values": (SAME, "a = None\nfor n in range(700): a = (n, a)\nassert same(a) == a"),
    "an array for a solution that imports nothing": (
        "def double(a): return a * 2",
        "import numpy\nassert double(numpy.ones(1)).tolist() == [2]",
    ),
    "an array for tests that import nothing": ("from numpy import ones", "assert ones(1).tolist() == [1]"),
    "cycles": ("def loop(): a = []; a.append(a); return a", "a = loop(); assert a[0] is a"),
    "objects": (
        "class Stack:\n def __init__(s): s.items = []\n def push(s, x): s.items.append(x); return s\n"
        " def __len__(s): return len(s.items)",
        "s = Stack(); assert not s and s.push(1) is s and len(s) == 1 and isinstance(s, Stack)\n"
        "s.items = [5]; assert s.items == [5] and s != Stack() and not hasattr(s, 'pop')",
    ),
    "generators": ("def count(n): yield from range(n)", "assert list(count(3)) == [0, 1, 2]"),
    "callbacks": ("def apply(f, xs): return [f(x) for x in xs]", "assert apply(lambda x: x + 1, [1]) == [2]"),
    "built-ins as arguments": ("def apply(f, x): return f(x)", "assert apply(len, 'ab') == apply(int, '2')"),
    "the tests' objects": (
        "def cut(node): node.next = None; return node.value",
        "class Node: value, next = 4, 1\nnode = Node(); assert cut(node) == 4 and node.next is None",
    ),
    "own exceptions": (
        "class Odd(ValueError):\n code = 0\ndef f(): e = Odd('no'); e.code = 3; raise e",
        "try: f()\nexcept Odd as e: assert isinstance(e, ValueError) and str(e) == 'no' and e.code == 3\n"
        "else: assert False",
    ),
    "library exceptions": (
        "import json\nparse = json.loads",
        "try: parse('{')\nexcept json.JSONDecodeError as e: assert e.pos == 1\nelse: assert False",
    ),
    "keywords and globals": ("n = 0\ndef f(*, self): global n; n += self", "f(self=2); assert n == 2"),
    "coroutines": ("async def f(): return 1", "import asyncio; assert asyncio.run(f()) == 1"),
    "printing": (
        "def greet(): print('hi')",
        "import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as out: greet()\n"
        "assert out.getvalue() == 'hi\\n'",
    ),
    "arrays": (
        "import numpy as np\ndef f(a): a *= 2; return a.sum(), a.T > 2",
        "import numpy as np\na = np.array([[1, 2]]); total, big = f(a)\n"
        "assert total == 6 and big.tolist() == [[False], [True]] and a[0, 1] == 4",
    ),
    "a name that is also a module's": (
        "def bisect(x): return x\nclass Q: push = 1\nqueue = Q()",
        "assert bisect(1) == queue.push",
    ),
    "files and processes": (
        "import subprocess, tempfile\ndef f():\n with tempfile.TemporaryFile() as file: file.write(b'x')\n"
        " return subprocess.check_output(['echo', 'a'])",
        "assert f() == b'a\\n'",
    ),
    "membership of what was put in": (
        "class S:\n def __init__(s): s.x = []\n def push(s, v): s.x.append(v)\n def pop(s): s.x.pop()\n"
        " def __contains__(s, v): return v in s.x",
        "s = S(); assert 1 not in s; s.push(1); assert 1 in s and 2 not in s; s.pop(); assert 1 not in s",
    ),
    "membership of what is yielded": (
        "class S:\n __iter__ = lambda _: iter([1, 2])\n __contains__ = lambda _, v: v == 1",
        "assert 1 in S() and 2 not in S() and 3 not in S()",
    ),
    "membership in the tests' object": (
        "def has(box): return 1 in box",
        "class Box: __contains__ = lambda _, v: v == 1\nassert has(Box())",
    ),
    "suppressed errors": (
        "class C: __enter__, __exit__ = lambda _: 1, lambda _, kind, *rest: kind is not ValueError",
        "with C(): raise KeyError\nwith C() as v:\n assert v == 1\n x = 1 / 0\n"
        "try:\n with C(): int('x')\nexcept ValueError: pass\nelse: assert False",
    ),
    "warnings": (
        "import warnings\ndef f(x): x and warnings.warn('old', DeprecationWarning)",
        "import unittest, warnings\nfor _ in 'ab':\n"
        " with unittest.TestCase().assertWarnsRegex(DeprecationWarning, 'old'): f(1)\n"
        "with warnings.catch_warnings(record=True) as seen: f(0)\nassert not seen",
    ),
    "the type of a generator": (
        "def g(): yield 1\ndef h(): return iter([1])",
        "import inspect, types\nassert isinstance(g(), types.GeneratorType) and not inspect.isgenerator(h())",
    ),
    "pandas": (
        f"{SAME}\ndef grow(d): d['b'] = d.a * 2; d.drop(0, inplace=True); return d.b.sum()",
        """
import pandas as pd
days = pd.date_range("2020", periods=2, name="day")
mixed = pd.DataFrame({"s": ["a", None], "t": [days[0], None], 3: [[1], 2], "f": [0.5, None]}, index=days)
for d in mixed, mixed[[]], mixed[:0], mixed[["f", "f"]], pd.DataFrame(), pd.DataFrame([[1, True]], ["r"]):
    kept = d.copy()
    pd.testing.assert_frame_equal(same([d.copy()])[0].copy(), kept, check_index_type=True)
    assert same(d) is d and d.equals(kept)
kept = mixed.s.copy()
pd.testing.assert_series_equal(same(mixed.s), kept)
d = pd.DataFrame({"a": [1, 2]})
assert grow(d) == 4 and d.to_dict() == {"a": {1: 2}, "b": {1: 4}}
""",
    ),
    "the order of a set": (
        "def f(xs): return list(set(xs))",
        "assert f('abcdefgh') == list(set('abcdefgh'))",
    ),
}


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("name", LIKE_PLAIN_PYTHON)
def test_what_passes_in_one_process_passes(judge, name, together):
    solution, tests = LIKE_PLAIN_PYTHON[name]
    grade = judge.grade_sync(solution=solution, tests=tests, together=together)
    assert (grade.verdict, grade.message, grade.together, grade.score) == ("passed", "", together, 1)


def test_a_subclass_loses_its_methods_and_a_handle_equals_only_itself(judge):
    solution = "class A(tuple): extra = 1\nclass B: __eq__ = lambda *_: True\nb = B()"
    tests = "assert type(A([1])) is tuple and A([1]) != [1] and b == b and b != B() and b != 1"
    assert judge.grade_sync(solution=solution, tests=tests).passed


UNITTEST = "import unittest\nclass T(unittest.TestCase):\n"


@pytest.mark.parametrize(
    "tests",
    [
        "assert add(1, 2) == N",
        "from solution import add\nassert add(1, 2) == N",
        "def check(candidate):\n    assert candidate(1, 2) == N",
        "def test_add():\n    assert add(1, 2) == N",
        "async def test_add():\n    assert add(1, 2) == N",
        "class TestAdd:\n    def test_it(self): assert add(1, 2) == N",
        "def main(): return add(1, 2) != N\nif __name__ == '__main__':\n    exit(main())",
        UNITTEST + " def test_a(self): self.assertEqual(add(1, 2), N)",
        UNITTEST + " def test_a(self): self.assertEqual(add(1, 2), N)\nunittest.main()",
        UNITTEST + " def test_a(self):\n  with self.subTest(): self.assertEqual(add(1, 2), N)",
    ],
)
def test_each_style_of_test_is_run(judge, tests):
    grades = [judge.grade_sync(solution=ADD, tests=tests.replace("N", n), entry_point="add") for n in "34"]
    assert [grade.verdict for grade in grades] == ["passed", "wrong"]


@pytest.mark.parametrize(
    "tests",
    [
        "",
        "# assert add(1, 2) == 3",
        "print(add(1, 2))",
        "def verify(f):\n    assert f(1, 2) == 3",
        "def assertion(got): assert got == 3\nfailures = add(1, 2) != 3",
        "assert add\ndef check(candidate):\n    assert candidate(1, 2) == 4",
        "import sys\nsys.exit(0)\nassert add(1, 2) == 3",
        UNITTEST + " pass",
        UNITTEST + " @unittest.skip('')\n def test_a(self): self.assertTrue(add)",
        UNITTEST + " def test_a(self): self.skipTest('')",
    ],
)
def test_a_grade_with_no_test_is_not_a_pass(judge, tests):
    grade = judge.grade_sync(solution=ADD, tests=tests)
    assert not grade.passed and not grade and grade.message


@pytest.mark.parametrize(
    ("task", "said"),
    [
        ({"tests": "assert add(1, 2) =="}, "tests cannot be compiled"),
        ({"setup": "def helper(", "together": True}, "setup cannot be compiled"),
        ({"setup": "1 / 0", "entry_point": "add"}, "line 1 of the setup"),
        ({"setup": "assert False", "together": True}, "line 1 of the setup"),
        ({"tests": "import no_such\nassert add(1, 2) == 3", "together": True}, "no_such"),
        ({"tests": "def check(f):\n import no_such\n assert f(1, 2)", "entry_point": "add"}, "no_such"),
        (
            {"tests": "three = int('x')\nassert add(1, 2) == three", "entry_point": "add"},
            "line 1 of the tests",
        ),
        ({"tests": "def test_add(fixture):\n assert add(1, 2) == 3"}, "fixture"),
    ],
)
def test_a_task_that_fails_by_itself_gets_no_grade(judge, task, said):
    with pytest.raises(BadTask, match=said):
        judge.grade_sync(**{"solution": ADD, "tests": "assert add(1, 2) == 3"} | task)


@pytest.mark.parametrize("options", [{}, {"entry_point": "add"}])
@pytest.mark.parametrize("tests", ["assert add(1, 2) == 3", "def test_it(): assert 1 / add(1, 2)"])
@pytest.mark.parametrize(
    "solution", ["", "add = 5", "import no_such", "def add(a, b): import no_such", "add = int"]
)
def test_a_solution_cannot_pass_its_fault_off_as_the_tasks(judge, solution, tests, options):
    assert judge.grade_sync(solution=solution, tests=tests, **options).verdict == "error"


@pytest.mark.parametrize(
    ("solution", "options"),
    [
        ("def pow(a, b): return 0", {}),
        ("", {}),
        ("", {"together": True}),
        (ADD, {"entry_point": "add"}),
        (ADD, {"setup": "import warnings"}),
    ],
)
def test_tests_that_never_use_the_solution_do_not_pass(judge, solution, options):
    grade = judge.grade_sync(solution=solution, tests="assert pow(2, 3) == 8", **options)
    assert grade.verdict == "error" and "entry_point" in grade.message


POINT = "import dataclasses\n@dataclasses.dataclass\nclass P: x: int"


@pytest.mark.parametrize(
    ("solution", "tests", "said"),
    [
        (POINT, "assert P(1) == P(1)", "handle"),
        (POINT, "assert dataclasses.asdict(P(1)) == {'x': 1}", "handle"),
        ("import collections\nP = collections.namedtuple('P', 'x')", "assert P(1).x == 1", "'P' crossed"),
        ("f = lambda p: p.x", "assert f(collections.namedtuple('P', 'x')(1)) == 1", "'P' crossed"),
        ("class S: __contains__ = lambda *_: True", "assert 1 in S()", "cannot be told apart"),
        (
            "from contextlib import suppress\nf = lambda: 1 / 0",
            "with suppress(ZeroDivisionError): f()\nassert f",
            "cannot be told apart",
        ),
    ],
)
def test_a_failure_that_crossing_may_have_caused_says_so(judge, solution, tests, said):
    grade = judge.grade_sync(solution=solution, tests=tests)
    assert not grade.passed and said in grade.message and "together=True" in grade.message
    assert judge.grade_sync(solution=solution, tests=tests, together=True).passed


def test_a_failure_on_plain_data_does_not_suggest_running_together(judge):
    assert "together" not in judge.grade_sync(solution=ADD, tests="assert add(1, 2) == 4").message


def test_the_entry_point_outranks_the_setup_and_the_built_ins(judge):
    task = {"solution": "def sum(a, b): return a + b\ndef helper(): return 0", "setup": "helper = lambda: 3"}
    assert judge.grade_sync(**task, tests="assert sum(1, 2) == helper()", entry_point="sum").passed
    with pytest.raises(BadTask, match="TypeError"):  # That is the built-in.
        judge.grade_sync(**task, tests="assert sum(1, 2) == helper()")
    assert judge.grade_sync(**task, tests="assert helper() == 0", entry_point="helper").passed
    assert not judge.grade_sync(**task, tests="def sum(): return 1\nassert sum()", entry_point="sum").passed


@pytest.mark.parametrize(
    ("body", "verdict", "said"),
    [
        ("return 4", "wrong", "line 1 of the tests: assert add(1, 2) == 3"),
        ("assert False", "error", "AssertionError (line 2 of the solution)"),
        ("return 1 / 0", "error", "ZeroDivisionError"),
        ("return (", "compile_error", "SyntaxError"),
        ("import ctypes; ctypes.string_at(0)", "error", "signal 11"),
        ("while True: pass", "time_limit", "computed for more than 0.2 s"),
        ("import time; time.sleep(30)", "time_limit", "slept for more than 0.5 s"),
        ("b'x' * (100 << 20); return 3", "memory_limit", "50 MiB"),
        ("while True: print('x' * 9999)", "output_limit", "1 MiB"),
    ],
)
def test_verdicts(judge, body, verdict, said):
    limits = {"cpu_time": 0.2, "timeout": 0.5, "memory": "50 MiB", "output": 2**20}
    grade = judge.grade_sync(
        solution=f"def add(a, b):\n {body}", tests="assert add(1, 2) == 3", limits=limits
    )
    assert grade.verdict == verdict and said in grade.message


def test_the_time_that_tests_take_is_not_the_solutions(judge):
    tests = "import time\nwhile time.process_time() < 0.5: pass\nassert add(1, 2) == 3"
    assert judge.grade_sync(solution=ADD, tests=tests, limits={"timeout": 0.3}).passed


def test_together_lets_tests_mock_the_solution(judge):
    solution = "import os\ndef where(): return os.getcwd()"
    tests = "from unittest.mock import patch\nwith patch('os.getcwd', lambda: 'x'): assert where() == 'x'"
    assert judge.grade_sync(solution=solution, tests=tests, together=True).passed
    assert judge.grade_sync(solution=solution, tests=tests).verdict == "wrong"
    assert judge.grade_sync(solution="raise SystemExit(0)", tests=tests, together=True).verdict == "error"
