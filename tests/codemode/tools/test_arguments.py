"""What reaches a tool, for types and schemas of each kind."""

import dataclasses
import datetime
import functools
import math
from collections.abc import Callable
from typing import Annotated, Optional

import pydantic
import pytest

from codemode import Tool

PNG = b"\x89PNG"
DAY = datetime.date(2024, 1, 1)


@dataclasses.dataclass
class Upload:
    id: int
    data: bytes = b""


class Photo(pydantic.BaseModel):
    taken: datetime.date
    data: Annotated[bytes, pydantic.Field(max_length=4)]

    @pydantic.field_validator("data")
    @classmethod
    def is_png(cls, data):
        assert data == PNG
        return data


def received(annotation, value):
    def take(v): ...

    take.__annotations__ = {"v": annotation}
    return Tool.from_function(take).parameters.check({"v": value})["v"]


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        (int, 5.0, 5),
        (list[int], [4, 5.0], [4, 5]),
        (tuple[int, float], [5.0, 5.0], (5, 5.0)),
        (tuple[float, ...], [math.inf, 1], (math.inf, 1.0)),
        (dict[int, datetime.date], {1: "2024-01-01"}, {1: DAY}),
        (tuple[object, int], ["\ud800", 5], ("\ud800", 5)),
        (set[int], [10**30], {10**30}),
        (Upload, {"id": 5, "data": PNG}, Upload(5, PNG)),
        (Photo, {"taken": "2024-01-01", "data": PNG}, Photo(taken=DAY, data=PNG)),
        (list["Upload"], [{"id": 5}], [Upload(5)]),
        (Optional["Upload"], {"id": 5}, Upload(5)),
        ("list[Upload]", [{"id": 5}], [Upload(5)]),
        (Annotated[list[int], pydantic.Field(max_length=1)], [5], [5]),
    ],
)
def test_a_value_arrives_as_its_type(annotation, given, expected):
    assert repr(received(annotation, given)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "given"),
    [
        (int, "5"),
        (int, 5.5),
        (str, b"a"),
        (datetime.date, b"2024-01-01"),
        (list[int], [5.0, "5"]),
        (list[str], [b"a"]),
        (list[float], [math.nan, "5"]),
        (list[float], [math.nan, True]),
        (dict[int, int], {1: "5"}),
        (Upload, {"id": "5", "data": PNG}),
        (Photo, {"taken": "2024-01-01", "data": b"\x89GIF"}),
        (Annotated[list[int], pydantic.Field(max_length=1)], [5, 6]),
    ],
)
def test_a_mistyped_part_is_refused_whatever_stands_beside_it(annotation, given):
    with pytest.raises(TypeError, match="got a bad argument 'v"):
        received(annotation, given)


@pytest.mark.parametrize("annotation", [Callable[[], int], type(pytest), "Missing", list["Missing"]])  # noqa: F821
def test_a_type_that_no_script_could_supply_is_refused_with_a_remedy(annotation):
    with pytest.raises(TypeError, match=r"(?s)take\(\) cannot be a tool.*(Give it|Define or import)"):
        received(annotation, None)


def test_a_keyword_stays_fixed_beneath_decorators_and_other_partials():
    def query(sql: str, tenant: str, limit: int = 1):
        return tenant

    ours = functools.partial(query, tenant="ours")
    ours.__name__ = "query"  # with attributes, a partial is not merged into one around it
    decorated = functools.wraps(ours)(lambda **arguments: ours(**arguments))
    for tool in map(Tool.from_function, (decorated, functools.partial(ours, limit=2))):
        assert tool.handler(tool.parameters.check({"sql": ""})) == "ours"
        assert "tenant" not in tool.input_schema["properties"]
        with pytest.raises(TypeError, match=r"query\(\) has no parameter 'tenant'"):
            tool.parameters.check({"sql": "", "tenant": "theirs"})


def test_other_keywords_do_not_stand_in_for_a_required_one():
    def find(name: str, **filters: int): ...

    check = Tool.from_function(find).parameters.check
    assert check({"name": "a", "age": 1}) == {"name": "a", "age": 1}
    with pytest.raises(TypeError, match="missing its required argument 'name'"):
        check({"age": 1})


def test_a_misspelt_key_is_refused_behind_an_escaped_reference():
    schema = {"$ref": "#/$defs/an%20edit", "$defs": {"an edit": {"properties": {"dryRun": {}}}}}
    check = Tool("edit", input_schema=schema, handler=dict).parameters.check
    assert check({"dryRun": True}) == {"dryRun": True}
    with pytest.raises(TypeError, match="Did you mean 'dryRun'"):
        check({"dry_run": True})


def test_leaving_out_a_none_hides_no_other_mistake():
    schema = {"properties": {"head": {"type": "integer"}, "path": {"type": "string"}}}
    check = Tool("read", input_schema=schema, handler=dict).parameters.check
    assert check({"head": None, "path": "a"}) == {"path": "a"}
    with pytest.raises(TypeError, match="bad argument 'path'"):
        check({"head": None, "path": 1})
    with pytest.raises(TypeError, match="JSON data only"):
        check({"path": b"a"})
