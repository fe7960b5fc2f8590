"""Finds the uses of `tools` that are sure to be reached, so that the host can check them before any runs."""

from __future__ import annotations

import _ast as ast

from .compiler import children, walk
from .failures import Slip

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .calls import Caller
    from .compiler import Script

    Use = tuple[str, list[str], int]

# The part of each kind of node that runs whenever the node does. Other statements have none.
_CERTAIN: dict[type, str] = {
    **dict.fromkeys((ast.Expr, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Await), "value"),
    **dict.fromkeys((ast.If, ast.While, ast.IfExp), "test"),
    **dict.fromkeys((ast.For, ast.AsyncFor, ast.comprehension), "iter"),
    **dict.fromkeys((ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp), "generators"),
    ast.BoolOp: "values",
    ast.Compare: "left",
}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def check(script: Script, caller: Caller) -> None:
    if not (uses := _certain_uses(script)):
        return
    if not (problem := caller.bridge.ask("check", uses)):
        caller.known.update([path for path, _, _ in uses])
    elif not _rebinds_tools(script):
        raise Slip(problem["type"], problem["message"], script.filename, problem["line"])


def _certain_uses(script: Script) -> list[Use]:
    """Each as its path, its keywords and its line."""
    uses: list[Use] = []
    lines = script.source.split("\n")
    for statement in script.statements:
        if isinstance(statement, _DEFINITIONS):
            continue
        text = "".join(lines[statement.lineno - 1 : statement.end_lineno])
        if "tools" in text:
            _collect(statement, uses)
        if "return" in text or "raise" in text or "exit(" in text or "quit(" in text:
            break  # it may be a guard for what follows
    return uses


def _collect(node: Any, uses: list[Use]) -> None:
    kind = type(node)
    if kind in _CERTAIN:
        part = getattr(node, _CERTAIN[kind])
        if part:
            _collect(part[0] if type(part) is list else part, uses)
    elif kind is ast.Call and (path := _path(node.func)):
        uses.append((path, [keyword.arg for keyword in node.keywords if keyword.arg], node.func.lineno))
        for argument in (*node.args, *(keyword.value for keyword in node.keywords)):
            _collect(argument, uses)
    elif kind not in (ast.Constant, ast.Name, ast.Lambda) and not isinstance(node, ast.stmt):
        for child in children(node):
            _collect(child, uses)


def _path(node: Any) -> str | None:
    """`server.name` for `tools.server.name`, and the empty string for `tools`."""
    if type(node) is ast.Name:
        return "" if node.id == "tools" else None
    if type(node) is ast.Attribute and node.attr[:2] != "__":
        name = node.attr
    elif type(node) is ast.Subscript and type(node.slice) is ast.Constant and type(node.slice.value) is str:
        name = node.slice.value
    else:
        return None
    parent = _path(node.value)
    return None if parent is None else f"{parent}.{name}" if parent else name


def _rebinds_tools(script: Script) -> bool:
    return any(
        (type(node) is ast.Name and node.id == "tools" and type(node.ctx) is not ast.Load)
        or (getattr(node, "asname", None) or getattr(node, "name", None)) == "tools"
        for statement in script.statements
        for node in walk(statement)
    )
