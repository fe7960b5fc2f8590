"""Checks the calls that a script is sure to reach, so that a slip in one is found before any is made."""

from __future__ import annotations

import _ast as ast

from .compiler import DEFINITIONS, in_this_scope, name_bound_by, walk
from .failures import Slip

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .calls import Caller
    from .compiler import Script

    Use = tuple[str, list[str], int]
    """A call's path, its keywords and its line."""

# The parts of each kind of node that run whenever the node does. Kinds that are not here have none.
_CERTAIN: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((ast.Expr, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return), ("value",)),
    **dict.fromkeys((ast.Await, ast.Attribute, ast.Starred, ast.NamedExpr, ast.keyword), ("value",)),
    **dict.fromkeys((ast.If, ast.While, ast.IfExp), ("test",)),
    **dict.fromkeys((ast.For, ast.AsyncFor, ast.comprehension), ("iter",)),
    **dict.fromkeys((ast.List, ast.Tuple, ast.Set), ("elts",)),
    ast.Call: ("func", "args", "keywords"),
    ast.Dict: ("keys", "values"),
    ast.Subscript: ("value", "slice"),
    ast.Slice: ("lower", "upper", "step"),
    ast.BinOp: ("left", "right"),
    ast.UnaryOp: ("operand",),
    ast.JoinedStr: ("values",),
    ast.FormattedValue: ("value", "format_spec"),
    ast.Compare: ("left",),
    ast.Match: ("subject",),
}
# Here only the first of a list is certain.
_FIRST: dict[type, str] = {
    **dict.fromkeys((ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp), "generators"),
    ast.BoolOp: "values",
    ast.Compare: "comparators",
}
_EXITS = frozenset(("exit", "quit", "_exit", "SystemExit"))


def check(script: Script, caller: Caller, parameters: dict[str, list[str] | None]) -> None:
    """`parameters` is what the host has already said of some tools. It is asked about anything else."""
    for path, keywords, _ in _certain_uses(script.statements):
        if path not in parameters or not ((names := parameters[path]) is None or {*keywords} <= {*names}):
            break
    else:
        return
    uses = _certain_uses(_up_to_a_guard(script.statements))
    if not (problem := uses and caller.bridge.ask("check", uses)):
        caller.known.update([path for path, _, _ in uses])
    elif not any(name_bound_by(node) == "tools" for node in walk(script.statements)):
        raise Slip(problem["type"], problem["message"], script.filename, problem["line"])


def _certain_uses(statements: list[Any]) -> list[Use]:
    uses: list[Use] = []
    nodes = statements.copy()
    for node in nodes:  # which grows as we go
        kind = type(node)
        if kind is ast.Call and (path := _path(node.func)):
            uses.append((path, [keyword.arg for keyword in node.keywords if keyword.arg], node.func.lineno))
            nodes += node.args
            nodes += node.keywords
            continue
        if kind in _CERTAIN:
            for field in _CERTAIN[kind]:
                if type(part := getattr(node, field)) is list:
                    nodes += part
                else:
                    nodes.append(part)
        if kind in _FIRST:
            nodes.append(getattr(node, _FIRST[kind])[0])
    return sorted(uses, key=lambda use: use[2]) if len(uses) > 1 else uses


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


def _up_to_a_guard(statements: list[Any]) -> list[Any]:
    """The statements as far as the first that may end the script, and so keep the rest from running."""
    exits = set(_EXITS)
    for index, statement in enumerate(statements):
        if isinstance(statement, DEFINITIONS):
            if any(_names_one_of(exits, node) for node in walk(statement)):
                exits.add(statement.name)
        elif type(statement) is ast.ImportFrom:
            exits.update(alias.asname for alias in statement.names if alias.asname and alias.name in exits)
        elif any(
            type(node) in (ast.Return, ast.Raise) or _names_one_of(exits, node)
            for node in walk(statement, in_this_scope)
        ):
            return statements[: index + 1]
    return statements


def _names_one_of(names: set[str], node: Any) -> bool:
    if type(node) is ast.Attribute:
        return node.attr in names and _path(node) is None  # a tool may be called `exit`
    return type(node) is ast.Name and node.id in names
