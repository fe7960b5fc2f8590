"""Makes a step that ends in an `if` or a `for` give the last value in that block, as smolagents does.

Text is only inserted, and within lines, so that a traceback's line numbers stay true.
"""

import ast
import re
from collections.abc import Iterator

from codemode.runtime.script import is_too_long

SET_UP = """
class __last__:
    def __setattr__(self, kind, value):
        if value is not None:
            vars(self).clear()
            vars(self)[kind] = value

    def __call__(self, kind):
        return vars(self).pop(kind, None)

__last__ = __last__()
"""
SHOW_ASSIGNED = '__last__("value"); __assigned__ = __last__("assigned")'
"""A run of its own, as a final assignment sends only the start of what may be a very large value."""
_INSERTED = re.compile(r"; __last__\.assigned = \( .*? \)|__last__\.(value|assigned) = ")


def keeping_its_value(source: str) -> str | None:
    """The step, rewritten. None if it does not end in such a block."""
    if is_too_long(source):
        return None
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # The sandbox will say what is wrong.
        return None
    if not body or not isinstance(body[-1], ast.If | ast.For):
        return None
    lines = source.encode().splitlines(keepends=True)  # A tree's columns count bytes.
    for line, column, text in sorted(_insertions(body[-1]), reverse=True):
        lines[line - 1] = lines[line - 1][:column] + text.encode() + lines[line - 1][column:]
    return f'{b"".join(lines).decode()}\n__last__("value")'


def as_written(report: str) -> str:
    """An error's report, with the lines that it quotes as the model wrote them."""
    return _INSERTED.sub("", report)


def _insertions(block: ast.stmt) -> Iterator[tuple[int, int, str]]:
    statements = [block]
    for node in statements:  # The list grows as it is read.
        if isinstance(node, ast.If | ast.For):
            statements += (*node.body, *node.orelse)
        elif isinstance(node, ast.Expr | ast.Assign):
            kind = "value" if isinstance(node, ast.Expr) else "assigned"
            yield node.lineno, node.col_offset, f"__last__.{kind} = "
        elif isinstance(node, ast.AugAssign | ast.AnnAssign) and node.value and _is_plain(node.target):
            assert node.end_lineno and node.end_col_offset
            yield (
                node.end_lineno,
                node.end_col_offset,
                f"; __last__.assigned = ( {ast.unparse(node.target)} )",
            )


def _is_plain(target: ast.expr) -> bool:
    """Whether it can be read a second time with no effect."""
    return not any(isinstance(node, ast.Call | ast.Await | ast.NamedExpr) for node in ast.walk(target))
