"""Compiles a script so that top-level `await` and `return` work, and its value can be read afterwards.

The text is parsed into a tree, and all else is decided from that tree or from the code compiled from it.
Walking a whole tree costs more than compiling it, so the code's names are asked first where they can tell.
"""

from __future__ import annotations

import _ast as ast
import _warnings
from sys import getrecursionlimit, modules, setrecursionlimit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType
    from typing import Any

VALUE, _TAIL = "<value>", "<module>"  # globals that no script can spell
CO_COROUTINE, CO_ASYNC_GENERATOR = 0x80, 0x200
HELPERS = frozenset(
    ("text", "image", "store", "load", "ALL_TOOLS", "describe_tool", "search_tools", "last_output")
)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCOPES = (*DEFINITIONS, ast.Lambda)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign)
_BLOCKS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((ast.If, ast.For, ast.AsyncFor, ast.While), ("body", "orelse")),
    **dict.fromkeys((ast.With, ast.AsyncWith, ast.ExceptHandler, ast.match_case), ("body",)),
    **dict.fromkeys((ast.Try, ast.TryStar), ("body", "handlers", "orelse", "finalbody")),
    ast.Match: ("cases",),
}
_TO_CODE = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
_TO_TREE = _TO_CODE | ast.PyCF_ONLY_AST
_STORE = ast.Store()


def compile_script(source: str, filename: str) -> Script:
    try:
        return Script(source, filename)
    except RecursionError:  # CPython lets text nest three times as deep as a tree, as in a long sum
        limit = getrecursionlimit()
    setrecursionlimit(3 * limit)
    try:
        return Script(source, filename)
    finally:
        setrecursionlimit(limit)


class Script:
    """Evaluating its `code` leaves the script's value, if it has one, in the global VALUE."""

    def __init__(self, source: str, filename: str) -> None:
        self.source, self.filename = source, filename
        try:
            tree = compile(source, filename, "exec", _TO_TREE, True)
        except IndentationError:
            if not (indent := _first_indent(source)):
                raise
            tree = None
        if tree is None:
            tree = self._parse_without(indent)
        self.statements: list[Any] = tree.body
        """The script's own, before any was changed to keep its value."""
        tree.body = self._keeping_the_value(tree.body)
        self.code: CodeType = compile(tree, filename, "exec", _TO_CODE, True)
        self.names: set[str] = set()
        """Every global, attribute and module that it names, at any depth."""
        flags = _gather_names(self.code, self.names)
        self.awaits = bool(self.code.co_flags & CO_COROUTINE)
        self.has_async = bool(flags & (CO_COROUTINE | CO_ASYNC_GENERATOR))
        if self.has_async and not HELPERS.isdisjoint(self.names) and self._allow_awaiting_helpers(tree):
            self.code = self._compile_again(tree, _TO_CODE)

    def names_asyncio(self) -> bool:
        for name in self.names:  # noqa: SIM110, since a generator costs more, and every run comes here
            if name[:8] in ("asyncio", "asyncio."):
                return True
        return False

    def assigned(self) -> list[str]:
        """The names that a final assignment binds."""
        if not self.statements or type(last := self.statements[-1]) not in _ASSIGNMENTS:
            return []
        target = last.targets[0] if type(last) is ast.Assign else last.target
        return [node.id for node in getattr(target, "elts", [target]) if type(node) is ast.Name]

    def _compile_again(self, source: Any, flags: int) -> Any:
        """Compiles without repeating the warnings that the first time gave."""
        filters: Any = modules.get("warnings", _warnings).filters
        filters.insert(0, ("ignore", None, Warning, None, 0))
        try:
            return compile(source, self.filename, "exec", flags, True)
        finally:
            del filters[0]

    def _parse_without(self, indent: str) -> Any:
        """Parses a script that is indented as a whole. Lines that begin inside a string keep their indent."""
        written = self.source.split("\n")
        lines = [line.removeprefix(indent) for line in written]
        self.source = "\n".join(lines)
        tree = compile(self.source, self.filename, "exec", _TO_TREE, True)
        for node in walk(tree, _outside_strings):
            if _is_literal(node):
                lines[node.lineno : node.end_lineno] = written[node.lineno : node.end_lineno]
        if (restored := "\n".join(lines)) == self.source:
            return tree
        self.source = restored
        return self._compile_again(restored, _TO_TREE)

    def _keeping_the_value(self, body: list[Any]) -> list[Any]:
        if not body:
            return body
        last = body[-1]
        for index, statement in enumerate(body):
            kind = type(statement)
            if (kind in _BLOCKS and _returns(statement)) or (kind is ast.Return and statement is not last):
                return body[:index] + self._as_function(body[index:])
        if (kind is ast.Expr or kind is ast.Return) and last.value:
            return [*body[:-1], _keep(last.value)]
        return body[:-1] if kind is ast.Return else body

    def _as_function(self, tail: list[Any]) -> list[Any]:
        """The statements from the first `return` on, as a function whose every variable is global.

        An exception would be simpler, but `except`, `finally` and `with` could tell it from a return.
        """
        if type(tail[-1]) is ast.Expr:
            tail[-1] = ast.Return(tail[-1].value, **_at(tail[-1]))
        awaits, bound = False, {_TAIL}
        for node in walk(tail, in_this_scope):
            kind = type(node)
            if kind is ast.Yield or kind is ast.YieldFrom:
                raise SyntaxError("'yield' outside function", (self.filename, node.lineno, 1, None))
            if kind is ast.AnnAssign:
                node.simple = 0  # or its name could not be declared global
            elif kind in (ast.Await, ast.AsyncFor, ast.AsyncWith):
                awaits = True
            elif kind is ast.comprehension:
                awaits = awaits or bool(node.is_async)
            elif kind is ast.Call and type(node.func) is ast.Name:
                self._redirect_to_globals(node)
            elif name := name_bound_by(node):
                bound.add(name)
            for field in _BLOCKS.get(kind, ()):
                setattr(node, field, self._without_star_imports(getattr(node, field)))

        template = "async def f(): global f; del f\nawait f()" if awaits else "def f(): global f; del f\nf()"
        function, call = self._snippet(template, tail[0])
        declaration, deletion = function.body
        declaration.names = sorted(bound)
        function.name = deletion.targets[0].id = (call.value.value if awaits else call.value).func.id = _TAIL
        function.body += self._without_star_imports(tail)
        return [function, _keep(call.value)]

    def _redirect_to_globals(self, call: Any) -> None:
        """Has a call that would use the function's locals use the globals, as it does in a module."""
        name = call.func.id
        if call.keywords or (name, len(call.args)) not in (("locals", 0), ("vars", 0), ("exec", 1)):
            return
        if any(type(argument) is ast.Starred for argument in call.args):
            return
        if any(name_bound_by(node) == name for node in walk(self.statements)):
            return
        if name == "exec":
            call.args.append(self._snippet("globals()", call)[0].value)
        else:
            call.func.id = "globals"

    def _without_star_imports(self, statements: list[Any]) -> list[Any]:
        return [
            self._snippet(f"exec('from {node.module} import *', globals())", node)[0]
            if type(node) is ast.ImportFrom and node.names[0].name == "*"
            else node
            for node in statements
        ]

    def _allow_awaiting_helpers(self, tree: Any) -> bool:
        """Whether there was any `await` of a helper's name to change."""
        found = [
            (node, named)
            for node in walk(tree)
            if type(node) is ast.Await
            and type(named := node.value.func if type(node.value) is ast.Call else node.value) is ast.Name
            and named.id in HELPERS
        ]
        for node, named in found:
            adapter = f"__import__('{__package__}.helpers', fromlist=['awaitable']).awaitable('{named.id}')"
            call = self._snippet(adapter, node)[0].value
            call.args += named, node.value
            node.value = call
        return bool(found)

    def _snippet(self, source: str, place: Any) -> Any:
        tree: Any = compile("\n" * (place.lineno - 1) + source, self.filename, "exec", _TO_TREE, True)
        return tree.body


def _every_field(node: Any) -> Any:
    return node._fields


def in_this_scope(node: Any) -> Any:
    """The fields of `node` but the body of a function or class."""
    return [field for field in node._fields if field != "body"] if type(node) in _SCOPES else node._fields


def _outside_strings(node: Any) -> Any:
    return () if _is_literal(node) else node._fields


def _is_literal(node: Any) -> bool:
    return type(node).__name__ in ("Constant", "JoinedStr", "TemplateStr")  # the last is new in Python 3.14


def walk(start: Any, fields_of: Any = _every_field) -> Iterator[Any]:
    """The nodes at and below `start`, which is a node or a list of them."""
    stack = [start]
    while stack:
        node = stack.pop()
        if type(node) is list:
            stack += node
        elif isinstance(node, ast.AST):
            yield node
            for field in fields_of(node):
                stack.append(getattr(node, field, None))


def name_bound_by(node: Any) -> Any:
    if type(node) is ast.Name:
        return None if type(node.ctx) is ast.Load else node.id
    if type(node) is ast.alias:
        return node.asname or node.name.partition(".")[0]
    if type(node) is ast.MatchMapping:
        return node.rest
    return (
        node.name if isinstance(node, (*DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) else None
    )


def _first_indent(source: str) -> str:
    line = next((line for line in source.split("\n") if line.strip()[:1] not in ("", "#")), "")
    return line[: len(line) - len(line.lstrip(" \t"))]


def _returns(block: Any) -> bool:
    for field in _BLOCKS[type(block)]:
        for inner in getattr(block, field):
            if type(inner) is ast.Return or (type(inner) in _BLOCKS and _returns(inner)):
                return True
    return False


def _at(node: Any) -> Any:
    return {"lineno": node.lineno, "col_offset": 0, "end_lineno": node.lineno, "end_col_offset": 0}


def _keep(value: Any) -> Any:
    line = value.lineno
    target = ast.Name(VALUE, _STORE, lineno=line, col_offset=0, end_lineno=line, end_col_offset=0)
    return ast.Assign([target], value, lineno=line, col_offset=0, end_lineno=line, end_col_offset=0)


def _gather_names(code: CodeType, names: set[str]) -> int:
    """Adds the names of `code` and of all the code inside it, and gives the union of their flags."""
    names.update(code.co_names)
    flags, kind = code.co_flags, type(code)
    for constant in code.co_consts:
        if type(constant) is kind:
            flags |= _gather_names(constant, names)
    return flags
