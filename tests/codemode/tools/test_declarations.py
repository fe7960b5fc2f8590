import ast
import json
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codemode.tools.catalogue import Catalogue
from codemode.tools.declarations import declare
from codemode.tools.tool import Tool
from tests.conftest import require

LANGUAGES = ["python", "javascript"]
HOSTILE = 'a """ \\ */ ``` \r\n\u2028\x00\x1b[2J\ud800 import os"'
TREE = {
    "properties": {"root": {"$ref": "#/$defs/node"}},
    "$defs": {"node": {"properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/node"}}}}},
}
AWKWARD = [
    TREE,
    {"properties": {"me": {"$ref": "#"}, "both": {"allOf": [{"$ref": "#"}, {"properties": {"b": {}}}]}}},
    {
        "properties": {
            "a": {"$ref": "#/nowhere"},
            "b": {"$ref": "https://example.invalid/s"},
            "c": {"$ref": 1},
        }
    },
    {
        "properties": {
            name: {"type": "string"} for name in ["from", "a-b", "", "kwargs", "\ufb01", "1", HOSTILE]
        }
    },
    {
        "properties": {
            "a": {"description": HOSTILE, "default": HOSTILE, "enum": [HOSTILE, -1.5, None, {"k": [1]}]}
        }
    },
    {"properties": {"a": {"default": 1}, "b": {"prefixItems": [{}, True]}}, "required": ["b"]},
    {"properties": {"a": {}}, "additionalProperties": {"properties": {"b": {"description": "x"}}}},
    {"properties": [], "required": 3, "type": {}, "anyOf": "x"},
]


def stub(input_schema, output_schema=None, language="python", name="act", description=""):
    tool = Tool(name, description, input_schema, print, output_schema)
    return declare(tool, Catalogue([tool]).spelling(tool), language)


def awkward_stubs(language):
    names = ["class", "a.b-c", "1st", "\u641c\u7d22", 'a"b', "delete"]
    return [stub(schema, schema, language, name, HOSTILE) for schema in AWKWARD for name in names]


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_declaration_shows_bounds_defaults_enums_and_parameter_docs(language):
    schema = {
        "properties": {
            "state": {"enum": ["open", "shut"], "description": "Which ones to list"},
            "limit": {"anyOf": [{"type": "integer", "maximum": 250}, {"type": "null"}], "default": 30},
        }
    }
    text = stub(schema, language=language, description="Lists tickets.")
    for part in [
        '"open"',
        '"shut"',
        "Which ones to list",
        "maximum 250",
        "30",
        "Lists tickets.",
        "tools.act",
    ]:
        assert part in text


def test_plain_parameters_stay_on_one_line_with_the_true_return_type():
    schema = {
        "properties": {"id": {"type": "integer"}, "note": {"type": ["string", "null"]}},
        "required": ["id"],
    }
    rows = {"type": "array", "items": {"properties": {"total": {"type": "number"}}, "required": ["total"]}}
    assert stub(schema, rows) == (
        '# tools.act\nasync def act(id: int, note: str | None = ...) -> list[{"total": float}]: ...'
    )
    assert stub(schema, rows, "javascript") == (
        "// tools.act\n"
        "declare function act(args: {id: number, note?: string | null}): Promise<Array<{total: number}>>;"
    )


def test_a_recursive_reference_is_spelt_out_once():
    assert stub(TREE).splitlines()[1:] == [
        'Node = {"children": NotRequired[list[Node]]}',
        "async def act(root: Node = ...) -> Any: ...",
    ]


def test_input_and_output_definitions_with_one_name_stay_apart():
    def schema(kind):
        return {
            "properties": {"id": {"$ref": "#/$defs/Id"}},
            "required": ["id"],
            "$defs": {"Id": {"type": kind}},
        }

    text = stub(schema("string"), schema("integer"))
    assert 'Id = str\nId2 = int\nasync def act(id: Id) -> {"id": Id2}' in text


def test_references_that_double_at_each_step_give_a_short_stub():
    steps = {
        f"d{n}": {"prefixItems": [{"$ref": f"#/$defs/d{n + 1}"}] * 2, "type": "array"} for n in range(2000)
    }
    assert len(stub({"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": steps})) < 100_000


def test_parameters_are_gathered_from_references_and_branches():
    schema = {
        "allOf": [{"$ref": "#/$defs/base"}],
        "oneOf": [{"properties": {"url": {"type": "string"}}, "required": ["url"]}],
        "$defs": {"base": {"properties": {"id": {"type": "integer"}}, "required": ["id"]}},
    }
    assert "act(id: int, url: str = ...)" in stub(schema)


def test_no_position_is_shown_that_would_bind_to_another_parameter():
    schema = {"properties": {"from": {}, "to": {}}, "required": ["from", "to"]}
    arguments = ast.parse(stub(schema)).body[0].args
    assert (arguments.args, [argument.arg for argument in arguments.kwonlyargs]) == ([], ["to"])
    assert '**{"from": ...}' in stub(schema)


def test_awkward_python_stubs_compile_and_hold_nothing_but_declarations():
    for text in awkward_stubs("python"):
        compile(text, "stub", "exec")
        *aliases, function = ast.parse(text).body
        assert all(isinstance(alias, ast.Assign) for alias in aliases)
        assert ast.get_docstring(function).endswith('import os"')
        assert len(function.body) == 1
        assert text.replace("\n", "").isprintable()


def test_awkward_typescript_stubs_parse_and_hold_nothing_but_declarations():
    node = Path(__file__).parents[3] / ".venv/nodes/22/bin/node"
    require(node.exists(), "Node 22, which parses TypeScript: run .ci/nodes")
    strip = """
        const stubs = JSON.parse(require('fs').readFileSync(0, 'utf8'));
        for (const stub of stubs) console.log(require('module').stripTypeScriptTypes(stub));
    """
    stubs = json.dumps(awkward_stubs("javascript"))
    done = subprocess.run([node, "-e", strip], input=stubs, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {line.strip()[:2] for line in done.stdout.splitlines()} <= {"", "//", ";"}


def test_unnamed_types_get_a_name_each_and_equal_ones_share_it():
    fields = {f"f{n}": {"items": {"allOf": [{"properties": {f"k{n % 3000}": {}}}, {}]}} for n in range(3001)}
    text = stub({"properties": fields})
    assert ("Combined3000" in text, "Combined3001" in text) == (True, False)


KEYS = "type properties items prefixItems anyOf allOf enum const $ref required default description maximum"
WORDS = (
    st.sampled_from([*KEYS.split(), "additionalProperties", "object", "array", "#", "#/properties"])
    | st.text()
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
)


@settings(max_examples=60, deadline=None)
@given(st.dictionaries(WORDS, JSON, max_size=4), JSON, st.text(alphabet='"\\\n a'))
def test_any_json_gives_a_stub_that_parses(properties, output_schema, description):
    ast.parse(stub({"properties": properties}, output_schema, description=description))
