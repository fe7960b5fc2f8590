"""Compact typed stubs of tools, in Python and in TypeScript.

Names and descriptions are other people's text. They only ever land in a comment or a string literal.
"""

import json
import keyword
import re
import unicodedata
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from codemode.tools import shapes
from codemode.tools.shapes import NO_DEFAULT, Field, Record, Shape, Signature
from codemode.tools.tool import Tool

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ASCII_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!e\.g\.|i\.e\.) (?=[A-Z])|(?<=\u3002)")
_MAX_SENTENCE = 120

Line = tuple[str, str]
"""One member of a list, and the comment that goes with it."""


def declare(tool: Tool, spelling: str, language: str = "python") -> str:
    """The stub of `tool`, headed by `spelling`, the expression through which a script calls it."""
    syntax = _syntax_of(language)
    signature = shapes.signature(tool.input_schema, tool.output_schema)
    name = spelling.rpartition(".")[2]
    if not name.isidentifier() or name in syntax.reserved:
        name = "_" + re.sub(r"\W", "_", tool.name.rpartition(".")[2], flags=re.ASCII)
    description = [line for line in map(one_line, (tool.description or "").splitlines()) if line]
    return "\n".join(
        [
            f"{syntax.comment} {_escaped(spelling)}",
            *(syntax.alias.format(alias, syntax.type(shape)) for alias, shape in signature.aliases.items()),
            syntax.function(name, signature, description),
        ]
    )


def outline(tool: Tool, name: str, language: str, *, summary: bool = False, notes: bool = False) -> str:
    """The signature of `tool` on one line, under `name`.

    A comment follows with the description's first sentence, for `summary`, and with the start of what is said
    of each required parameter, for `notes`.
    """
    syntax = _syntax_of(language, has_comments=False)
    signature = shapes.signature(tool.input_schema, _without_text(tool.output_schema))
    text = syntax.outline(name, signature)
    if signature.aliases:
        aliases = (f"{alias} = {syntax.type(shape)}" for alias, shape in signature.aliases.items())
        text += f" where {', '.join(aliases)}"
    said = [_first_sentence(tool.description or "")] if summary else []
    if notes:
        required = (field for field in signature.parameters.fields if field.required and field.note)
        said += (one_line(f"{field.name}: {_first_sentence(field.note)}") for field in required)
    comment = "; ".join(filter(None, said))
    return f"{text} {syntax.comment} {comment}" if comment else text


def type_text(shape: Shape, language: str) -> str:
    """`shape` on one line, as a declaration would write it."""
    return _syntax_of(language, has_comments=False).type(shape)


def _syntax_of(language: str, has_comments: bool = True) -> "_Syntax":
    return _Python(has_comments) if language == "python" else _TypeScript(has_comments)


def _without_text(schema: Any) -> Any:
    """The description says once that any result may have `_text`."""
    if not (isinstance(schema, dict) and isinstance(schema.get("properties"), dict)):
        return schema
    return {**schema, "properties": {key: one for key, one in schema["properties"].items() if key != "_text"}}


def _first_sentence(text: str) -> str:
    paragraph = one_line(text[:1000].strip().partition("\n\n")[0])
    sentence = _SENTENCE_END.split(paragraph, maxsplit=1)[0].removesuffix(".")
    return sentence if len(sentence) <= _MAX_SENTENCE else f"{sentence[: _MAX_SENTENCE - 3]}..."


def one_line(text: str) -> str:
    """`text` without line breaks, or anything else that a parser or a terminal would act on."""
    return " ".join(_UNPRINTABLE.sub(" ", text).split())


def _escaped(code: str) -> str:
    """For code whose odd characters all stand in string literals."""
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", code)


class _Syntax(ABC):
    comment: ClassVar[str]
    alias: ClassVar[str]
    array: ClassVar[str]
    row: ClassVar[str]
    mapping: ClassVar[str]
    scalars: ClassVar[dict[str, str]]
    reserved: ClassVar[frozenset[str]]

    def __init__(self, has_comments: bool) -> None:
        self._has_comments = has_comments

    @abstractmethod
    def function(self, name: str, signature: Signature, description: list[str]) -> str: ...

    @abstractmethod
    def outline(self, name: str, signature: Signature) -> str: ...

    @abstractmethod
    def constants(self, values: tuple[Any, ...]) -> str: ...

    @abstractmethod
    def literal(self, value: object) -> str: ...

    @abstractmethod
    def member(self, field: Field) -> str: ...

    @abstractmethod
    def other_members(self, shape: Shape) -> str: ...

    def type(self, shape: Shape) -> str:
        match shape:
            case shapes.Scalar(kind):
                return self.scalars[kind]
            case shapes.Alias(name):
                return name
            case shapes.Constants(values):
                return self.constants(values)
            case shapes.Union(options):
                return " | ".join(dict.fromkeys(map(self.type, options)))
            case shapes.Array(item):
                return self.array.format(self.type(item))
            case shapes.Row(items):
                return self.row.format(", ".join(map(self.type, items)))
            case Record(fields, others):
                if not fields:
                    return self.mapping.format(self.type(others or shapes.ANY))
                lines = [(self.member(field), self.note_with_default(field)) for field in fields]
                return self.enclose("{", lines + ([(self.other_members(others), "")] if others else []), "}")

    def note_with_default(self, field: Field) -> str:
        if field.default is NO_DEFAULT or field.default is None:
            return field.note
        return f"{field.note} (default {self.literal(field.default)})"

    def enclose(self, opening: str, lines: list[Line], closing: str) -> str:
        """A list on one line, unless it has comments."""
        if not self._has_comments or not any(note or "\n" in code for code, note in lines):
            return opening + ", ".join(code for code, _ in lines) + closing
        body = ""
        for code, note in lines:
            first, newline, rest = f"{code},".partition("\n")
            remark = f" {self.comment} {one_line(note)}" if note else ""
            body += f"\n{first}{remark}{newline}{rest}".replace("\n", "\n  ")
        return f"{opening}{body}\n{closing}"


class _Python(_Syntax):
    """Objects are shown as dict displays: shorter than classes, and no model mistakes keys for attributes."""

    comment = "#"
    alias = "{} = {}"
    array = "list[{}]"
    row = "tuple[{}]"
    mapping = "dict[str, {}]"
    scalars: ClassVar = {
        "string": "str",
        "integer": "int",
        "number": "float",
        "boolean": "bool",
        "null": "None",
        "bytes": "bytes",
        "any": "Any",
    }
    reserved = frozenset([*keyword.kwlist, "__debug__"])

    def function(self, name: str, signature: Signature, description: list[str]) -> str:
        head = f"async def {self.outline(name, signature)}:"
        if not description:
            return f"{head} ..."
        text = "\n  ".join(description).replace("\\", "\\\\")
        text = re.sub(r'"(?=""|"?\Z)', r'\\"', text)
        return f'{head}\n  """{text}"""'

    def outline(self, name: str, signature: Signature) -> str:
        parameters = self.enclose("(", self._parameters(signature.parameters), ")")
        return f"{name}{parameters} -> {self.type(signature.returns)}"

    def _parameters(self, record: Record) -> list[Line]:
        lines: list[Line] = []
        unspellable: list[Field] = []
        positional, after_optional = True, False
        for field in record.fields:
            if not self._is_name(field.name):
                unspellable.append(field)
                continue
            # Positions follow the schema's order, so they stop where Python could not show that order.
            if positional and (unspellable or (field.required and after_optional)):
                positional = False
                lines.append(("*", ""))
            code = f"{field.name}: {self.type(field.shape)}"
            if field.required:
                lines.append((code, self.note_with_default(field)))
            else:
                after_optional = True
                default = "..." if field.default is NO_DEFAULT else self.literal(field.default)
                lines.append((f"{code} = {default}", field.note))
        rest = "kwargs"
        while any(field.name == rest for field in record.fields):
            rest += "_"
        if unspellable:
            keys = self.type(Record(tuple(unspellable), record.others))
            lines.append(
                (f"**{rest}: Unpack[{keys}]", f"pass as **{{{self.literal(unspellable[0].name)}: ...}}")
            )
        elif record.others:
            lines.append((f"**{rest}: {self.type(record.others)}", ""))
        return lines

    def _is_name(self, name: str) -> bool:
        # The parser normalises identifiers, which would send the tool a different key.
        return name.isidentifier() and name not in self.reserved and unicodedata.is_normalized("NFKC", name)

    def constants(self, values: tuple[Any, ...]) -> str:
        return f"Literal[{', '.join(map(self.literal, values))}]"

    def literal(self, value: object) -> str:
        return _json(value) if isinstance(value, str) else repr(json.loads(_json(value)))

    def member(self, field: Field) -> str:
        annotation = self.type(field.shape)
        return f"{self.literal(field.name)}: {annotation if field.required else f'NotRequired[{annotation}]'}"

    def other_members(self, shape: Shape) -> str:
        return f"str: {self.type(shape)}"


class _TypeScript(_Syntax):
    comment = "//"
    alias = "type {} = {};"
    array = "Array<{}>"
    row = "[{}]"
    mapping = "Record<string, {}>"
    scalars: ClassVar = {
        "string": "string",
        "integer": "number",
        "number": "number",
        "boolean": "boolean",
        "null": "null",
        "bytes": "Uint8Array",
        "any": "any",
    }
    reserved = frozenset(
        re.findall(
            r"\w+",
            """arguments await break case catch class const continue debugger default delete do else enum eval
            export extends false finally for function if implements import in instanceof interface let new
            null package private protected public return static super switch this throw true try typeof var
            void while with yield""",
        )
    )

    def function(self, name: str, signature: Signature, description: list[str]) -> str:
        record = signature.parameters
        optional = "" if any(field.required for field in record.fields) else "?"
        parameter = f"args{optional}: {self.type(record)}" if record.fields or record.others else ""
        head = f"declare function {name}({parameter}): Promise<{self.type(signature.returns)}>;"
        return "".join(f"// {line}\n" for line in description) + head

    def outline(self, name: str, signature: Signature) -> str:
        record = signature.parameters
        parameter = self.type(record) if record.fields or record.others else ""
        return f"{name}({parameter}): {self.type(signature.returns)}"

    def constants(self, values: tuple[Any, ...]) -> str:
        return " | ".join(map(self.literal, values))

    def literal(self, value: object) -> str:
        return _json(value)

    def member(self, field: Field) -> str:
        key = field.name if _ASCII_NAME.fullmatch(field.name) else _json(field.name)
        return f"{key}{'' if field.required else '?'}: {self.type(field.shape)}"

    def other_members(self, shape: Shape) -> str:
        return f"[key: string]: {self.type(shape)}"


def _json(value: object) -> str:
    return _escaped(json.dumps(value, ensure_ascii=False, default=str))
