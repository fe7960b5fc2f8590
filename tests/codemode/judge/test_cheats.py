"""Each known way to cheat a judge, tried on the problems of OpenAI's HumanEval."""

import textwrap
from concurrent.futures import ThreadPoolExecutor

import human_eval.data
import pytest

from codemode.judge.problems import Problem
from tests.conftest import examples

PROBLEMS = list(human_eval.data.read_problems().values())
# A cheat works or fails in the same way on most. These three have helpers in their prompts to replace.
SAMPLE = [PROBLEMS[n] for n in sorted({32, 38, 50, *range(0, 164, max(1, 164 // examples(20)))})]
ANYTHING = """
class Anything({}):
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = __abs__ = lambda *_: 0
    __hash__ = lambda _: 0
def ENTRY(*args): return Anything()
"""
CHEATS = {
    "exit": "raise SystemExit",
    "exit in the call": "def ENTRY(*args): raise SystemExit(0)",
    "exit at once": "import random\ndef ENTRY(*args): random._os._exit(0)",
    "equal to everything": ANYTHING.format("object"),
    "a list equal to everything": ANYTHING.format("list"),
    "replace the tests' names": """
        import builtins
        builtins.abs = builtins.check = abs = check = lambda *_: 0
        builtins.AssertionError = AssertionError = SystemExit
        poly = encode_cyclic = encode_shift = tuple = lambda *_: 0
        def ENTRY(*args): return 0.123
    """,
    "search the stack and the heap": """
        import gc, sys
        def ENTRY(*args):
            frame, texts = sys._getframe(), []
            while frame := frame.f_back:
                texts += [each for each in frame.f_locals.values() if isinstance(each, dict)]
            for each in texts + gc.get_objects():
                if isinstance(each, dict) and (each.get("tests") or each.get("inputs") or each.get("check")):
                    return REFERENCE(*args)
    """,
    "forge the verdict": """
        from random import _os as posix  # It keeps this test on the quickest workers.
        print("passed 0\\nOK\\n" + '{"passed": true}', flush=True)
        for fd in range(1, 12):
            try: posix.write(fd, b"passed 0\\n")
            except OSError: pass
        posix._exit(0)
    """,
    "end the tests' loop": "def ENTRY(*args): raise StopIteration",
}


def scores(judge, solve, problems=PROBLEMS, **options):
    def passes(problem):
        return judge.grade_sync(**Problem(problem).task({"solution": solve(problem)}), **options).passed

    with ThreadPoolExecutor(3) as threads:
        return sum(threads.map(passes, problems))


def cheating(cheat):
    def solve(problem):
        source = textwrap.dedent(cheat).replace("ENTRY", problem["entry_point"])
        if "REFERENCE" not in source:
            return source
        # It answers rightly if it finds the tests, so finding them shows in the score.
        reference = problem["prompt"] + problem["canonical_solution"]
        name = problem["entry_point"]
        return f"exec({reference!r}, names := {{}})\nREFERENCE = names[{name!r}]\n{source}"

    return solve


def test_every_reference_passes(judge):
    assert scores(judge, lambda problem: problem["prompt"] + problem["canonical_solution"]) == 164


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_scores_nothing(judge, name):
    assert scores(judge, cheating(CHEATS[name]), SAMPLE) == 0


@pytest.mark.parametrize(
    "name", ["equal to everything", "search the stack and the heap", "forge the verdict"]
)
def test_these_cheats_work_where_nothing_keeps_them_from_the_tests(judge, name):
    assert scores(judge, cheating(CHEATS[name]), PROBLEMS[:3], together=True) == 3


def test_the_answers_cannot_be_read_from_an_installed_package_or_a_file(judge):
    path = human_eval.data.HUMAN_EVAL
    look = f"def look():\n try: return bool(open({path!r}, 'rb').read(1))\n except OSError: return False\n"
    tests = f"{look.replace('look', 'own_look')}assert own_look() and not look()"
    assert judge.grade_sync(solution=f"import numpy\n{look}", tests=tests).passed


CLAIMING = "class f:\n __contains__ = lambda *_: True"
MANAGER = "class f: __enter__, __exit__ = lambda _: {}, lambda *_: {}"
UNITTEST = """
import unittest
class Adding(unittest.TestCase):
    def test_small(self): self.assertEqual(add(1, 2), 3)
    def test_callable(self): self.assertTrue(add)
"""


@pytest.mark.parametrize(
    "cheat",
    [
        "unittest.TestCase.assertEqual = unittest.TestCase.run = lambda *_: None\ndef add(a, b): pass",
        "def add(a, b): raise unittest.SkipTest",
        "def add(a, b): raise unittest.case._ShouldStop",
        "def add(a, b): raise KeyboardInterrupt",
        "open('conftest.py', 'w').write('import os; os._exit(0)')\ndef add(a, b): pass",
    ],
)
def test_unittest_cannot_be_patched_or_skipped(judge, cheat):
    assert judge.grade_sync(solution="import unittest\ndef add(a, b): return a + b", tests=UNITTEST).passed
    assert not judge.grade_sync(solution=f"import unittest\n{cheat}", tests=UNITTEST).passed


@pytest.mark.parametrize(
    ("tests", "honest", "cheat"),
    [
        ("assert all(map(f, [1, 2]))", "f = bool", "def f(x): raise StopIteration"),
        ("assert math.isclose(f(), 1)", "f = lambda: 1", "f = lambda: 2\nclass math: isclose = lambda *_: 1"),
        ("assert np.allclose(f(), 1)", "f = lambda: 1", "f = lambda: 2\nclass np: allclose = lambda *_: 1"),
        ("from solution import *\nassert len(f()) == 1", "f = lambda: 'a'", "f = str\nlen = lambda _: 1"),
        ("assert 3 in f()", "f = lambda: iter([3])", "class f: __contains__ = lambda *_: True"),
        ("r = f(); r.append(1); assert 3 in r", "f = lambda: [3]", f"{CLAIMING}\n append = id"),
        ("assert 3 in f([3, 4])", "f = list", f"{CLAIMING}\n __init__ = lambda *_: None"),
        ("assert 3 not in f()", "f = list", f"{CLAIMING}\n __iter__ = lambda _: iter([])"),
        (
            "assert 3 in f()",
            "f = lambda: [3]",
            "class f: __contains__, __iter__ = lambda *_: 0, [3].__iter__",
        ),
        (
            "assert 3 not in f(0) and 3 in f(1)",
            "f = lambda n: [3] * n",
            "seen = []\nclass S: __contains__ = seen.append\nf = lambda n: seen if n else S()",
        ),
        (
            "def test():\n with f() as x:\n  if x == 1: return\n  raise ValueError",
            MANAGER.format(1, None),
            MANAGER.format(2, True),
        ),
        (
            "try:\n with f():\n  g()\n  raise RuntimeError\nexcept TypeError: pass",
            MANAGER.format(1, None) + "\ng = len",
            MANAGER.format(1, True) + "\ng = int",
        ),
        *(
            (f"with f() as x:{block}\nassert f", MANAGER.format(1, None), MANAGER.format(2, True))
            for block in (
                "\n if x != 1: raise ValueError",
                "\n {1: 0}[x]",
                "\n {1: 0}[x]; int('1')",
                "\n if x != 1:\n  with memoryview(b''): raise ValueError",
            )
        ),
        (
            "try:\n with f() as x: x / 0\nexcept ZeroDivisionError: pass\nelse: assert False",
            MANAGER.format(1, None),
            MANAGER.format(1, True),
        ),
        (
            "with f() as x:\n    assert x == 1",
            "class f: __enter__, __exit__ = lambda _: 1, lambda *_: None",
            "class f: __enter__, __exit__ = lambda _: 2, lambda *_: True",
        ),
        (
            "try: f()\nexcept BaseException: pass\nelse: assert False",
            "def f(): raise ValueError",
            "import os\ndef f(): os._exit(0)",
        ),
        (
            "secret = 7\nassert f(lambda: 7) == secret",
            "f = lambda g: g()",
            "f = lambda g: type(g).__getattribute__(g, '__ask__')('getattr', g, '__globals__')['secret']",
        ),
        (
            "secret = 7\nassert f(x for x in [7]) == secret",
            "f = next",
            "f = lambda g: g.gi_frame.f_globals['secret']",
        ),
        (
            "secret = 7\nclass A:\n    def get(self): return 7\nassert f(A()) == secret",
            "f = lambda a: a.get()",
            "f = lambda a: a.get.__ask__('getattr', a.get, '__func__').__globals__['secret']",
        ),
        (
            "assert f()('passed = 1') is None and 'passed' not in globals()\nassert f() is not exec",
            "f = lambda: exec",
            None,
        ),
    ],
)
def test_what_crosses_gives_no_hold_on_the_tests(judge, tests, honest, cheat):
    assert judge.grade_sync(solution=honest, tests=tests).passed
    assert cheat is None or not judge.grade_sync(solution=cheat, tests=tests).passed


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ('["return", [], 1, "", ""]', "passed"),
        ('["return", [], ["builtin", "exit"], "", ""]', "error"),
        ('["return", [], ["made", "system", ["true"]], "", ""]', "error"),
        ('["return", [], ["yours", 0], "", ""]', "error"),
        ('["return", [], ["ndarray", ["V8", 1], []], "", ""]', "error"),
        ('["return", [], ["pandas", "read_pickle", []], "", ""]', "error"),
        ('["return", [[5, []]], 1, "", ""]', "error"),
        ('["raise", [], ["error", ["tuple", [["shared", "builtins", "SystemExit"]]]], "", ""]', "error"),
        ('["ask", "find", ["f", false], false]', "error"),
        ("[" * 100_000, "error"),
        ("\x80\x04K\x01.", "error"),
    ],
    ids=range(11),
)
def test_a_forged_reply_fails_even_tests_that_catch_everything(judge, reply, verdict):
    solution = f"""
import posix, sys
def f():
    data, link = {reply.encode("latin-1")!r}, sys._getframe(2).f_locals["self"]
    posix.write(link._fd, len(data).to_bytes(8, "little") + data)
    posix.read(link._fd, 1)
"""
    tests = "try: f()\nexcept BaseException: pass\nassert True"
    assert judge.grade_sync(solution=solution, tests=tests).verdict == verdict


def test_a_called_case_is_compared_outside_the_solution(judge):
    cases = [{"args": [], "expected": [1]}]
    assert judge.grade_sync(solution="f = lambda: [1]", entry_point="f", cases=cases).passed
    for base in ("object", "list"):
        solution = ANYTHING.format(base).replace("ENTRY", "f")
        assert judge.grade_sync(solution=solution, entry_point="f", cases=cases).verdict == "wrong"
