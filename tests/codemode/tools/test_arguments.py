"""What reaches a tool, for types and schemas of each kind."""

import collections
import dataclasses
import datetime
import enum
import functools
import math
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Optional
from uuid import UUID

import pydantic
import pytest
from typing_extensions import TypedDict

from codemode import Tool
from tests.conftest import on_each_backend

PNG = b"\x89PNG"
TIMES = (datetime.date, datetime.time, datetime.datetime, datetime.timedelta)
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


class Level(enum.IntEnum):
    LOW = 1


@dataclasses.dataclass
class AsDataclass:
    path: str
    dry_run: bool = False


class AsTypedDict(TypedDict, total=False):
    path: str
    dry_run: bool


class AsNamedTuple(NamedTuple):
    path: str
    dry_run: bool = False


class AsModel(pydantic.BaseModel):
    path: str
    dry_run: bool = False


class AsStrictModel(AsModel, strict=True, defer_build=True):
    pass


class AsModelWithInit(AsModel):
    def __init__(self, folder="", **fields):
        super().__init__(**fields)


@pydantic.dataclasses.dataclass
class AsPydanticDataclass:
    path: str
    dry_run: bool = False


class Tree(pydantic.BaseModel):
    size: int = 0
    children: list["Tree"] = []


class Open(pydantic.BaseModel, extra="allow"):
    options: AsDataclass | None = None


class Lenient(pydantic.BaseModel, extra="ignore"):
    options: AsTypedDict | None = None


class Aliased(pydantic.BaseModel):
    dry_run: bool = pydantic.Field(False, alias="dryRun")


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
        (float, 2**53 + 2, 2.0**53 + 2),
        (list[int | float], [5, 5.0], [5, 5.0]),
        (list[float | int], [5, 5.0, 2**53 + 1], [5, 5.0, 2**53 + 1]),
        (datetime.date | str, "2024-01-01", "2024-01-01"),
        (tuple[int, ...] | list[int], [1], [1]),
        (datetime.datetime, "2024-01-01T09:30:00.250000000", datetime.datetime(2024, 1, 1, 9, 30, 0, 250000)),
        (datetime.timedelta, "-P1DT90.5S", -datetime.timedelta(1, 90.5)),
        (datetime.timedelta, "PT5M", datetime.timedelta(minutes=5)),
        (datetime.time, "09:30", datetime.time(9, 30)),
        (list[Decimal], ["0.10", 10**30], [Decimal("0.10"), Decimal(10**30)]),
        (dict[int, str], {1: "a", "2": "b"}, {1: "a", 2: "b"}),
        (dict[Level, bool], {"1": True}, {Level.LOW: True}),
        (dict[datetime.date, int], {"2024-01-01": 1}, {DAY: 1}),
        (collections.defaultdict[str, int], {"a": 1}, collections.defaultdict(int, a=1)),
        (Sequence[Path], ["/a"], [Path("/a")]),
        (tuple[Path, datetime.date, Upload], (Path("/a"), DAY, Upload(5)), (Path("/a"), DAY, Upload(5))),
        (tuple[Level, Literal[1, "a"], bytes], [1, 1, "a"], (Level.LOW, 1, b"a")),
        (tuple[UUID, IPv4Address], [str(UUID(int=1)), "127.0.0.1"], (UUID(int=1), IPv4Address("127.0.0.1"))),
        (pydantic.HttpUrl, "http://127.0.0.1/", pydantic.HttpUrl("http://127.0.0.1/")),
        (pydantic.SecretStr, "a", pydantic.SecretStr("a")),
        (pydantic.RootModel[list[int]], [1], pydantic.RootModel[list[int]]([1])),
        (pydantic.JsonValue, {"a": [1, 2.0, True, None]}, {"a": [1, 2.0, True, None]}),
        (AsNamedTuple, ["/a", True], AsNamedTuple("/a", True)),
        (AsModelWithInit, {"path": "/a", "folder": "b"}, AsModelWithInit(path="/a")),
        (Upload | AsModel, {"path": "/a"}, AsModel(path="/a")),
        (Open, {"other": 1}, Open(other=1)),
        (Lenient, {"other": 1}, Lenient()),
        (Aliased, {"dryRun": True}, Aliased(dryRun=True)),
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
        *((kind, given) for kind in TIMES for given in ("20240131", "1706659200.0", 86400, 86400.0, True)),
        (datetime.datetime, "2024-01-01T09:30:00.123456789"),
        (datetime.timedelta, "P1M"),
        (float, 2**53 + 1),
        (float, 10**400),
        (int, 1e22),
        (int, True),
        (bool, 1),
        (Decimal, 0.1),
        (Fraction, 0.1),
        (dict[int, str], {1: "a", "1": "b"}),
        (dict[int, str], {"01": "a"}),
        (dict[str, str], {1: "a"}),
        (dict[Path, int], {"a": 1, "./a": 2}),
        (set[int], [1, 1]),
        (frozenset[float], [1, 1.0]),
        (Level, "1"),
        (Level, True),
        (Literal[1], True),
        (Literal["a"], b"a"),
        (UUID, bytes(16)),
        (IPv4Address, 1),
        (Iterable[int], [1, "2"]),
        (AsNamedTuple, ["/a", True, 1]),
        (AsModelWithInit, {"path": "/a", "dry_run": "no"}),
        (Tree, {"children": [{"children": [{"size": "1"}]}]}),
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


RECORDS = [
    AsDataclass,
    AsTypedDict,
    AsNamedTuple,
    AsModel,
    AsStrictModel,
    AsModelWithInit,
    AsPydanticDataclass,
]


@pytest.mark.parametrize("record", RECORDS)
def test_an_unknown_key_is_refused_at_any_depth_with_the_right_spelling(record):
    outer = pydantic.create_model("Outer", jobs=(dict[str, list[int | record | None]], ...))
    right, wrong = {"path": "/a", "dry_run": True}, {"path": "/a", "dryrun": True}
    assert received(outer, {"jobs": {"a": [1, right]}}).jobs == {"a": [1, record(**right)]}
    with pytest.raises(TypeError, match=r"'v\.jobs\.a\.1': it has no key 'dryrun'. Did you mean 'dry_run'"):
        received(outer, {"jobs": {"a": [1, wrong]}})
    with pytest.raises(TypeError, match="Did you mean 'dry_run'"):
        received(record, wrong)


@pytest.mark.parametrize(
    ("annotation", "given", "meant"),
    [
        (Tree, {"children": [{"children": [{"sise": 1}]}]}, "size"),
        (Open, {"options": {"path": "/a", "dryrun": True}}, "dry_run"),
        (Lenient, {"options": {"dryrun": True}}, "dry_run"),
        (Upload | AsModel, {"path": "/a", "dryrun": True}, "dry_run"),
        (Aliased, {"dry_run": True}, "dryRun"),
    ],
)
def test_no_recursion_open_parent_or_alias_lets_a_key_be_lost(annotation, given, meant):
    with pytest.raises(TypeError, match=f"Did you mean '{meant}'"):
        received(annotation, given)


def test_the_users_own_model_is_left_as_it_was():
    received(AsModel, {"path": "/a"})
    assert AsModel.model_validate({"path": "/a", "dry_run": "yes", "other": 1}).dry_run is True


@on_each_backend
def test_what_a_script_sends_reaches_the_tool_exactly_or_not_at_all(bilingual):
    taken = []

    def take(
        options: AsDataclass | None = None,
        at: datetime.datetime | None = None,
        amount: float | None = None,
        names: dict[int, str] | None = None,
    ):
        taken.append(options or at or amount or names)

    nullable = {"properties": {"note": {"type": "string", "nullable": True}}}
    tools = [take, Tool("clear", input_schema=nullable, handler=taken.append)]
    options = {"path": "/a", "dry_run": True}
    refusal = {"python": "TypeError", "javascript": "ToolError"}[bilingual.language]
    cases = [
        ("options", {"path": "/a", "dryrun": True}, "Did you mean 'dry_run'", options),
        ("at", "20240131", "'at'", "2024-01-31T00:00:00"),
        ("amount", 2**53 + 1, "'amount'", 2**53 + 2),
        ("names", {1: "a", "1": "b"}, "'names", {1: "a", "2": "b"}),
    ]
    with bilingual.session(tools=tools) as session:
        for name, wrong, words, right in cases:
            error = session.run_sync("await tools.take(given)", inputs={"given": {name: wrong}}).error
            assert (error.type, words in error.message) == (refusal, True), error.message
            assert session.run_sync("await tools.take(given)", inputs={"given": {name: right}}).ok
        assert session.run_sync("await tools.clear(given)", inputs={"given": {"note": None}}).ok
    exact = [AsDataclass(**options), datetime.datetime(2024, 1, 31), 2**53 + 2, {1: "a", 2: "b"}]
    assert taken == [*exact, {"note": None}]


def checked(schema, value):
    whole = {"properties": {"v": schema, "n": {"type": "integer"}}, "$defs": {"edit": EDIT}}
    return Tool("take", input_schema=whole, handler=dict).parameters.check({"v": value, "n": None})


EDIT = {"type": "object", "properties": {"dryRun": {"type": "boolean"}, "then": {"$ref": "#/$defs/edit"}}}


@pytest.mark.parametrize(
    ("schema", "around"),
    [
        (EDIT, lambda edit: edit),
        (EDIT, lambda edit: {"then": {"then": edit}}),
        ({"items": {"anyOf": [{"$ref": "#/$defs/edit"}, {"type": "null"}]}}, lambda edit: [None, edit]),
        ({"prefixItems": [{}, EDIT]}, lambda edit: [{"any": 1}, edit]),
        ({"additionalProperties": EDIT}, lambda edit: {"a": edit}),
        ({"patternProperties": {"^a": {}, "^b": EDIT}}, lambda edit: {"a": {"any": 1}, "b": edit}),
        ({"allOf": [EDIT, {"properties": {"path": {}}}], "nullable": True}, lambda edit: {"path": 1, **edit}),
    ],
)
def test_a_schema_refuses_an_unknown_key_at_any_depth(schema, around):
    assert checked(schema, around({"dryRun": True})) == {"v": around({"dryRun": True})}
    with pytest.raises(TypeError, match=r"no key 'dry_run'\. Did you mean 'dryRun'"):
        checked(schema, around({"dry_run": True}))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"type": "object", "properties": {}},
        {**EDIT, "additionalProperties": True},
        {"anyOf": [EDIT, {"type": "object"}]},
    ],
)
def test_an_object_that_invites_any_key_gets_it(schema):
    assert checked(schema, {"other": 1}) == {"v": {"other": 1}}


@pytest.mark.parametrize(
    "schema", [{"type": "string"}, {"type": "string", "enum": ["a"]}, {"$ref": "#/$defs/edit"}]
)
def test_none_is_sent_where_the_schema_is_nullable(schema):
    nullable = {**schema, "nullable": True}
    assert checked(schema, None) == {}
    assert checked(nullable, None) == {"v": None}
    assert checked({"items": nullable}, [None]) == {"v": [None]}
    with pytest.raises(TypeError, match="bad argument 'v'"):
        checked(nullable, 1)


def test_the_one_wrong_item_of_a_long_list_is_named():
    schema = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/edit"}}]}
    with pytest.raises(TypeError, match=r"'v\.5000\.dryRun': 1 is not of type"):
        checked(schema, [{"dryRun": True}] * 5000 + [{"dryRun": 1}])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_refusing_a_huge_value_takes_little_memory():
    program = """
        import collections, dataclasses, typing, pydantic
        from codemode import Tool

        @dataclasses.dataclass
        class Box:
            ids: typing.Sequence[typing.Annotated[int, pydantic.Field(gt=0)]]

        class Counts(pydantic.BaseModel, extra="allow"):
            __pydantic_extra__: dict[str, int]

        def typed(annotation):
            def take(v: annotation, n: int = 0): ...
            return Tool.from_function(take)

        def nullable(schema):
            members = {"v": {"anyOf": [schema, {"type": "null"}]}, "n": {"type": "integer"}}
            return Tool("take", input_schema={"properties": members}, handler=dict)

        items, keys = ["x"] * 950_000, dict.fromkeys(map(str, range(300_000)), "x")
        Pair = collections.namedtuple("Pair", "a b")
        integers = {"type": "array", "items": {"type": "integer"}}
        lists = list[int] | None, set[int], tuple[int, ...], collections.deque[int], Pair, int, Box
        cases = [
            *((typed(annotation), items) for annotation in lists),
            *((typed(annotation), keys) for annotation in (dict[str, int] | None, Box, Pair, Counts)),
            (typed(list[Box]), [{"ids": items}]),
            (typed(Box), {"ids": [0] * 950_000}),
            (nullable(integers), items),
            (nullable({"type": "string"}), items),
            (nullable({"properties": {"ids": integers}}), {"ids": items}),
            (nullable({"additionalProperties": {"type": "integer"}}), keys),
        ]
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024

        before = peak()
        for tool, value in cases:
            try:
                tool.parameters.check({"n": None, "v": value})
            except TypeError as error:
                assert len(str(error)) < 1000
            else:
                raise AssertionError(tool.input_schema)
        print(peak() - before)
    """
    grown = subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)])
    assert int(grown) < 40  # MiB; an error for each item would take hundreds


@on_each_backend
def test_equal_callables_of_two_runs_are_not_taken_for_each_other(bilingual):
    @dataclasses.dataclass
    class Cart:
        items: list = dataclasses.field(default_factory=list, compare=False)

        def __call__(self, item: str):
            self.items.append(item)

        def add(self, item: str):
            self.items.append(item)

    alice, bob = Cart(), Cart()
    with bilingual.session() as session:  # Its runs take their tools as any others do, and start no Node.
        for cart, item in (alice, "a"), (bob, "b"):
            assert session.run_sync(f"await tools.add({item!r})", tools=[cart.add]).ok
    for cart, item in (alice, "a"), (bob, "b"):
        assert bilingual.run_sync(f"await tools.Cart({item!r})", tools=[cart]).ok
    assert (alice.items, bob.items) == (["a", "a"], ["b", "b"])
