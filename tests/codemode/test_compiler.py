"""A script must mean what its text does as a module, or with `return`, as a function."""

import textwrap
import warnings

from hypothesis import example, given, settings
from hypothesis import strategies as st

from codemode.guest.compiler import VALUE, Script

LINES = [
    "", "# note", "x", "x + 1", "x = 2", "x += 1", "x, y = 3, 4", "x; 5", "(", ")", "[x,", "]", "x = (",
    "x + \\", '"""', 'x = """', "if x:", "else:", "elif 0:", "for y in 1, 2:", "try:", "except NameError:",
    "finally:", "def f():", "f()", "@staticmethod", "    x = 7", "    9", "    pass", "\f", "elsewhere",
    "(y := 6)", "x if x else 0", "global x", "x is 1", "del x", "import os.path", "x: int = 3",
]  # fmt: skip
STATEMENTS = [
    "x = 2", "x += 1", "del x", "y: int = x", "import os.path", "from math import *",
    "from math import e as y",
    "def f(a=(y := 4)): return x", "class C: z = x", "[y := n for n in (1, 2)]", "[x for x in (5,)]",
    "try: 1 / 0\nexcept Exception as x: y = 1", "match {1: [2]}:\n case {1: [*y], **x}: pass", "x is 1",
    "y = 'x' in locals()", "exec('y = 8')",
    "for y in 1, 2: pass", "def g():\n global x\n x = 9\ng()",
]  # fmt: skip


def outcome(make_code):
    namespace = {"x": 1}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            eval(make_code(), namespace)
        except SyntaxError as error:
            return error.msg, error.lineno
        except Exception as error:
            namespace["error"] = type(error)
    for name in VALUE, "__builtins__", "__annotations__", "__doc__":
        namespace.pop(name, None)
    shown = {name: repr(value).partition(" at 0x")[0] for name, value in namespace.items()}
    return shown, [(warning.category, warning.lineno) for warning in caught]


def as_module(source):
    return outcome(lambda: compile(source, "<script>", "exec"))


def as_script(source):
    return outcome(lambda: Script(source, "<script>").code)


@settings(max_examples=1000, deadline=None, derandomize=True)
@example(["x = 2", "global x"])
@given(st.lists(st.sampled_from(LINES), max_size=6))
def test_a_script_has_the_variables_errors_and_warnings_of_a_module(lines):
    source = "\n".join(["pass", *lines])
    assert as_script(source) == as_module(source)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(STATEMENTS), max_size=5))
def test_neither_a_return_that_is_not_taken_nor_an_indent_changes_them(statements):
    source = "\n".join(["if not x: return", *statements])
    expected = as_module(source.replace("return", "pass", 1))
    assert as_script(source) == expected
    assert as_script(textwrap.indent(source, "\t")) == expected
