"""Compiles a script so that top-level `await` and `return` work, and its value can be read afterwards."""

from __future__ import annotations

import _ast as ast

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType
    from typing import Any

# Globals that no script can spell.
VALUE, SETTLE, _TAIL = "<value>", "<settle>", "<module>"
CO_COROUTINE, CO_ASYNC_GENERATOR = 0x80, 0x200
HELPERS = ("text", "image", "store", "load", "ALL_TOOLS", "describe_tool", "search_tools", "last_output")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
# How a line begins that starts no statement.
_GOES_ON = (*" \t\f\n\\#)]}", "else:", "elif ", "except ", "except:", "finally:")
_TOP_LEVEL_AWAIT = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
_LOAD, _STORE = ast.Load(), ast.Store()


class Script:
    """Its `parts` are to be evaluated in turn. The last gives the script's value, or leaves it in VALUE."""

    def __init__(self, source: str, filename: str, needs_tree: bool) -> None:
        self.source, self.filename = source, filename
        self.statements: list[Any] = []  # all of them, if it `needs_tree`
        self.assigned: list[str] = []  # the names that a final assignment binds
        self._awaits_helpers = "await" in source and any(f"await {helper}" in source for helper in HELPERS)
        needs_tree = needs_tree or self._awaits_helpers or "__future__" in source
        self.parts = (not needs_tree and self._in_two()) or [self._through_tree(source)]
        self.awaits = bool((self.parts[0].co_flags | self.parts[-1].co_flags) & CO_COROUTINE)
        self.is_async = self.awaits or ("async" in source and any(map(_uses_async, self.parts)))

    def _compile(self, source: Any, mode: str = "exec", flags: int = 0) -> Any:
        return compile(source, self.filename, mode, _TOP_LEVEL_AWAIT | flags, True)

    def _in_two(self) -> list[CodeType] | None:
        """A syntax tree is slow to make, and usually at most the last statement needs one.

        Where that starts is a guess from the text, which is right if both halves compile.
        """
        source = self.source
        start = len(source)
        while start and (start == len(source) or source.startswith(_GOES_ON, start)):
            start = source.rfind("\n", 0, start - 1) + 1
        head, last = source[:start], source[start:]
        if "return" in head and "def " not in head:
            return None
        blank_lines = "\n" * head.count("\n")
        try:
            parts = [self._compile(head)] if head else []
            first_line = last.partition("\n")[0]
            if " = " not in first_line and first_line[-1:] != ":":
                try:
                    return [*parts, self._compile(blank_lines + last.removeprefix("return "), "eval")]
                except SyntaxError:
                    pass
            return [*parts, self._through_tree(blank_lines + last)]
        except SyntaxError:
            return None

    def _through_tree(self, source: str) -> CodeType:
        tree = self._compile(source, flags=ast.PyCF_ONLY_AST)
        body = tree.body
        self.statements = body[:]
        if self._awaits_helpers:
            _allow_awaiting_helpers(tree)
        last = body[-1] if body else None
        if type(last) in (ast.Assign, ast.AnnAssign, ast.AugAssign):
            self.assigned = _assigned_names(last)

        early = (
            next((i for i, node in enumerate(body) if _returns(node)), None) if "return" in source else None
        )
        if early is not None and not (early == len(body) - 1 and type(last) is ast.Return):
            body[early:] = self._as_function(body[early:])
        elif isinstance(last, (ast.Expr, ast.Return)):
            body[-1] = _keep(last.value or ast.Constant(None, **_at(last)), last)
        return self._compile(tree)  # type: ignore[no-any-return]

    def _as_function(self, tail: list[Any]) -> list[Any]:
        """The statements from the first `return` on, as a function whose every variable is global.

        An exception would be simpler, but `except`, `finally` and `with` could tell it from a return.
        """
        if type(tail[-1]) is ast.Expr:
            tail[-1] = ast.Return(tail[-1].value, **_at(tail[-1]))
        awaits = False
        for node in (node for statement in tail for node in walk(statement, skip=_SCOPES)):
            if isinstance(node, (ast.Yield, ast.YieldFrom)):
                raise SyntaxError("'yield' outside function", (self.filename, node.lineno, 1, None))
            if type(node) is ast.AnnAssign:
                node.simple = 0  # or its name could not be declared global
            awaits = awaits or isinstance(node, (ast.Await, ast.AsyncFor, ast.AsyncWith))
            awaits = awaits or (type(node) is ast.comprehension and bool(node.is_async))
            for field in ("body", "orelse", "finalbody"):
                if type(getattr(node, field, None)) is list and not isinstance(node, _SCOPES):
                    setattr(node, field, self._without_star_imports(getattr(node, field)))

        template = "async def f(): pass\nawait f()" if awaits else "def f(): pass\nf()"
        function, call = self._snippet(template, tail[0])
        function.name = (call.value.value if awaits else call.value).func.id = _TAIL
        function.body = self._without_star_imports(tail)
        draft = self._compile(ast.Module([function], []))
        [inner] = [constant for constant in draft.co_consts if type(constant) is type(draft)]
        if names := [*inner.co_varnames, *inner.co_cellvars]:
            function.body.insert(0, ast.Global(names, **_at(tail[0])))
        return [function, _keep(call.value, call)]

    def _without_star_imports(self, statements: list[Any]) -> list[Any]:
        return [
            self._snippet(f"exec('from {node.module} import *', globals())", node)[0]
            if type(node) is ast.ImportFrom and node.names[0].name == "*"
            else node
            for node in statements
        ]

    def _snippet(self, source: str, place: Any) -> Any:
        return self._compile("\n" * (place.lineno - 1) + source, flags=ast.PyCF_ONLY_AST).body


def children(node: Any) -> Iterator[Any]:
    for field in node._fields:
        value = getattr(node, field, None)
        if type(value) is list:
            yield from (item for item in value if isinstance(item, ast.AST))
        elif isinstance(value, ast.AST):
            yield value


def walk(node: Any, skip: tuple[type, ...] = ()) -> Iterator[Any]:
    """`node` and all below it, but nothing inside a node of the types in `skip`."""
    stack = [node]
    while stack:
        yield (node := stack.pop())
        if not isinstance(node, skip):
            stack += children(node)


def _returns(statement: Any) -> bool:
    if type(statement) is ast.Return:
        return True
    if isinstance(statement, _SCOPES):
        return False
    fields = ("body", "orelse", "finalbody", "handlers", "cases")
    return any(_returns(inner) for field in fields for inner in getattr(statement, field, ()))


def _at(node: Any) -> Any:
    return {"lineno": node.lineno, "col_offset": 0, "end_lineno": node.lineno, "end_col_offset": 0}


def _keep(value: Any, place: Any) -> Any:
    position = _at(place)
    return ast.Assign([ast.Name(VALUE, _STORE, **position)], value, **position)


def _assigned_names(statement: Any) -> list[str]:
    target = statement.targets[0] if type(statement) is ast.Assign else statement.target
    return [node.id for node in getattr(target, "elts", [target]) if type(node) is ast.Name]


def _allow_awaiting_helpers(tree: Any) -> None:
    for node in walk(tree):
        if type(node) is ast.Await:
            named = node.value.func if type(node.value) is ast.Call else node.value
            if type(named) is ast.Name and named.id in HELPERS:
                node.value = ast.Call(ast.Name(SETTLE, _LOAD, **_at(node)), [node.value], [], **_at(node))


def _uses_async(code: CodeType) -> bool:
    return (
        bool(code.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR))
        or any(name.partition(".")[0] == "asyncio" for name in code.co_names)
        or any(_uses_async(constant) for constant in code.co_consts if type(constant) is type(code))
    )
