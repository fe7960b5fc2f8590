"""Compiling a script in two halves must mean what compiling its whole tree does."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from codemode.guest.compiler import VALUE, Script

LINES = [
    "", "# note", "x", "x + 1", "x = 2", "x += 1", "x, y = 3, 4", "x; 5", "return", "return x", "return x, 1",
    "return (", "(", ")", "[x,", "]", "x = (", "x + \\", '"""', 'x = """', "if x:", "else:", "elif 0:",
    "for y in 1, 2:", "try:", "except NameError:", "finally:", "def f():", "f()", "@staticmethod",
    "    x = 7", "    return 8", "    9", "    pass", "\f", "\\", "elsewhere",
    "(y := 6)", "lambda: 1 == 1", "x if x else 0",
]  # fmt: skip


def outcome(source, needs_tree):
    try:
        script = Script(source, "<script>", needs_tree)
    except SyntaxError as error:
        return error.msg, error.lineno
    namespace = {"x": 1}
    try:
        value = [eval(code, namespace) for code in script.parts][-1]
    except Exception as error:
        entry = error.__traceback__
        while entry.tb_next:
            entry = entry.tb_next
        return type(error), entry.tb_lineno
    shown = repr(namespace.pop(VALUE, value)).partition(" at 0x")[0]
    return shown, script.assigned, repr(namespace["x"]).partition(" at 0x")[0]


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@settings(max_examples=3000, deadline=None)
@example(["x", "\\", "", ""])
@given(st.lists(st.sampled_from(LINES), max_size=6))
def test_both_ways_give_the_same_value_or_error(lines):
    source = "\n".join(lines)
    assert outcome(source, needs_tree=False) == outcome(source, needs_tree=True)


def test_a_usual_script_is_compiled_in_two_halves_with_no_tree():
    script = Script("x = 1\nreturn {\n    'x': x,\n}\n", "<script>", needs_tree=False)
    assert (len(script.parts), script.statements) == (2, [])
