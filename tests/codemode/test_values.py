"""Values cross the bridge whole, or fail clearly."""

import dataclasses
import datetime as dt
import decimal
import enum
import ipaddress
import math
import pathlib
import uuid
from collections import OrderedDict, deque, namedtuple
from typing import Any

import msgspec
import numpy as np
import orjson
import pandas as pd
import polars as pl
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from starlette.datastructures import Headers

from codemode import Image, Tool
from codemode.guest import wire
from codemode.guest.values import pack
from codemode.tools import encoding
from tests.conftest import on_each_backend

INF, NAN = math.inf, math.nan
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
NANO = "2024-01-02T03:04:05.000000006"


@dataclasses.dataclass
class Box:
    _item: Any


class Struct(msgspec.Struct, omit_defaults=True):
    item: Any = INF


class Model(pydantic.BaseModel):
    item: Any


class Part(pydantic.BaseModel):
    data: bytes
    link: pydantic.HttpUrl = pydantic.HttpUrl("http://a.example/")
    pin: str = "1234"

    @pydantic.field_serializer("pin", when_used="json")
    def hide(self, _):
        return "****"


class Report(pydantic.BaseModel):
    parts: list[Part]
    counts: dict[int, float]
    chunks: list[bytes]
    key: pydantic.SecretStr = pydantic.SecretStr("secret")
    host: ipaddress.IPv4Address = ipaddress.IPv4Address("127.0.0.1")
    hidden: str = pydantic.Field("secret", exclude=True)


class Tag(pydantic.BaseModel, frozen=True):
    name: str


class Tagged(pydantic.BaseModel):
    tags: set[Tag]


Odd = enum.Enum("Odd", {"far": INF, "raw": b"x", "big": 2**70, "pair": (1, 2)})
Level = enum.IntEnum("Level", ["low"])


def report(data):
    part = {"data": data, "link": "http://a.example/", "pin": "****"}
    rest = {"counts": {1: INF}, "chunks": [data], "key": "**********", "host": "127.0.0.1"}
    return Report(parts=[Part(data=data)], counts={1: INF}, chunks=[data]), {"parts": [part], **rest}


SALES = pd.DataFrame({"k": ["a", "a", "b"], "n": [1, 2, 3]})
RECORDS = np.array([(1, NANO, 90), (2, "NaT", "NaT")], [("n", "i8"), ("at", "M8[ns]"), ("took", "m8[m]")])
FINE = pl.Series("at", [1704164645000000006, None]).cast(pl.Datetime("ns"))
FORMS = [
    report(b"text"),
    report(b"\xff"),
    (Model(item={1: "a", "1": "b"}), {"item": {1: "a", "1": "b"}}),
    (Model(item={b"\xff": {b"x"}, (1, 2): NAN}), {"item": {b"\xff": [b"x"], (1, 2): NAN}}),
    (Model(item=[np.arange(2), pd.NaT, pd.Timestamp(NANO)]), {"item": [[0, 1], None, NANO]}),
    (Model(item=pd.NaT), {"item": None}),
    (pydantic.RootModel[bytes](b"\xff"), b"\xff"),
    (Tagged(tags={Tag(name="a")}), {"tags": [{"name": "a"}]}),
    (Box(INF), {"_item": INF}),
    (Struct(), {"item": INF}),
    (list(Odd), [INF, b"x", 2**70, [1, 2]]),
    ([Odd.far], [INF]),
    ({Level.low: Level.low}, {1: 1}),
    (namedtuple("Point", "x y")(1, NAN), [1, NAN]),
    (deque([OrderedDict(a=-0.0)]), [{"a": -0.0}]),
    ([decimal.Decimal("1.10"), pathlib.PurePath("a/b")], ["1.10", "a/b"]),
    (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    ([dt.timedelta(days=-1, microseconds=1), dt.timedelta()], ["-PT86399.999999S", "PT0S"]),
    ([pd.NaT, pd.NA, np.datetime64("NaT"), np.timedelta64("NaT"), np.ma.masked], [None] * 5),
    ([pd.Timestamp(NANO), pd.Timedelta(-1), pd.Timedelta(days=2)], [NANO, "-PT0.000000001S", "P2DT0S"]),
    (
        [np.timedelta64(2, "M"), np.timedelta64(3, "10ms"), np.timedelta64(1, "W")],
        ["P2M", "PT0.03S", "P7DT0S"],
    ),
    (np.array([["2024-01-02", "NaT"]], "M8[D]"), [["2024-01-02", None]]),
    (np.array(NANO, "M8[ns]"), NANO),
    (RECORDS, [[1, NANO, "PT5400S"], [2, None, None]]),
    (RECORDS.view(np.recarray)[0], [1, NANO, "PT5400S"]),
    (np.ma.array(RECORDS[:1], mask=[(0, 1, 0)]), [[1, None, "PT5400S"]]),
    (np.ma.array(RECORDS["at"][[0, 0]], mask=[1, 0]), [None, NANO]),
    (np.ma.array([1.5, 2], mask=[0, 1]), [1.5, None]),
    (np.array([0.5, INF], np.longdouble), [0.5, INF]),
    (pd.DataFrame({"n": [2**60], "x": [NAN]}), [{"n": 2**60, "x": NAN}]),
    (pd.DataFrame(RECORDS[["n", "at"]]), [{"n": 1, "at": NANO}, {"n": 2, "at": None}]),
    (
        pd.DataFrame(
            {"s": pd.array([None], "string"), "n": pd.array([None], "Int64"), "c": pd.Categorical([None])}
        ),
        [{"s": None, "n": None, "c": None}],
    ),
    (SALES.groupby("k").sum(), [{"k": "a", "n": 3}, {"k": "b", "n": 3}]),
    (SALES[2:], [{"index": 2, "k": "b", "n": 3}]),
    (SALES[:1].set_index("k", drop=False), [{"k": "a", "n": 1}]),
    (SALES[:1].set_index(["k", "n"]), [{"k": "a", "n": 1}]),
    (SALES[:1].groupby("k").agg({"n": ["min", "max"]}), [{"k": "a", ("n", "min"): 1, ("n", "max"): 1}]),
    (SALES[:0], []),
    (SALES.n, [1, 2, 3]),
    (SALES.k.value_counts(), {"a": 2, "b": 1}),
    (SALES.groupby(["k", "n"]).size()[:1], {("a", 1): 1}),
    ([SALES.columns, SALES.k.unique()], [["k", "n"], ["a", "b"]]),
    (pd.Series([1], pd.period_range("2024-01", periods=1, freq="M")), {"2024-01": 1}),
    (pl.DataFrame({"n": [1, None], "x": [NAN, None]}), [{"n": 1, "x": NAN}, {"n": None, "x": None}]),
    (FINE.to_frame(), [{"at": NANO}, {"at": None}]),
    (FINE.dt.replace_time_zone("UTC")[:1], [NANO + "+00:00"]),
    (FINE.dt.time(), ["03:04:05.000000006", None]),
    (FINE.to_frame().to_struct().implode(), [[{"at": NANO}, {"at": None}]]),
    (pl.Series([-1]).cast(pl.Duration("ns")), ["-PT0.000000001S"]),
]


@pytest.mark.parametrize(("value", "form"), FORMS, ids=lambda value: type(value).__name__)
def test_each_type_has_its_form_on_the_fast_path_and_the_slow(value, form):
    assert repr(encoding.decode(encoding.encode(value))) == repr(form)
    assert repr(encoding.decode(orjson.dumps(pack(value)))) == repr(form)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.recursive(
        st.none()
        | st.integers()
        | st.floats()
        | st.text(st.characters(), max_size=3)
        | st.binary(max_size=2)
        | st.datetimes()
        | st.timedeltas()
        | st.sampled_from([value for value, _ in FORMS]),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.tuples(inner, inner)
            | st.dictionaries(st.sampled_from(["a", "$tag", 1, None]), inner, max_size=2)
            | st.builds(Box, inner)
            | st.builds(Struct, inner)
        ),
        max_leaves=5,
    ),
    st.booleans(),
)
def test_the_fast_path_agrees_with_the_slow_however_types_are_nested(value, doubles_only):
    fast = encoding.encode(value, doubles_only=doubles_only)
    assert repr(encoding.decode(fast)) == repr(encoding.decode(orjson.dumps(pack(value))))


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (pd.concat([SALES, SALES], axis=1), "two columns or index levels named 'k'"),
        (SALES.rename_axis("n"), "two columns or index levels named 'n'"),
        (SALES.set_index("k").n, "repeats a label"),
        (Headers(raw=[(b"a", b"1"), (b"a", b"2")]), "repeats a key"),
        ({dt.date(2024, 1, 2): 1, "2024-01-02": 2}, "the same JSON form"),
    ],
)
def test_what_a_dict_cannot_hold_is_an_error_even_as_the_value(value, problem):
    for send in (encoding.encode, lambda value: pack(value, repr)):
        with pytest.raises(ValueError, match=problem):
            send(value)


ROWS = [{"n": n} for n in range(100)]


@on_each_backend
def test_a_scripts_frame_is_all_its_rows_as_an_argument_and_as_the_value(data_cm):
    script = """
import numpy as np, pandas as pd, polars as pl
frames = [pd.DataFrame(rows), pl.DataFrame(rows)]
record = dict(never=pd.NaT, none=pd.NA, day=np.datetime64("2024-01-02"), took=np.timedelta64(90, "s"))
[tools.echo(v=[*frames, record]), [*frames, record]]"""
    result = data_cm.run_sync(script, inputs={"rows": ROWS})
    record = {"never": None, "none": None, "day": "2024-01-02", "took": "PT90S"}
    assert result.value == [[ROWS, ROWS, record]] * 2, result.text


@on_each_backend
def test_models_frames_and_records_reach_a_script_as_inputs_and_as_results(bilingual):
    model, form = report(b"\xff")
    values = [model, pd.DataFrame(ROWS), pl.DataFrame(ROWS), RECORDS, {"a": pd.NaT, "b": pd.NA}]
    forms = [form, ROWS, ROWS, [[1, NANO, "PT5400S"], [2, None, None]], {"a": None, "b": None}]
    script = "[given, await tools.make()]"
    result = bilingual.run_sync(script, inputs={"given": values}, tools=[_returning(values)])
    assert result.value == [forms, forms], result.text


@on_each_backend
def test_two_keys_of_a_script_with_one_json_form_are_an_error(bilingual):
    script = {
        "python": "import datetime\n{datetime.date(2024, 1, 2): 1, '2024-01-02': 2}",
        "javascript": "new Map([[new Date(0), 1], [new Date(0).toISOString(), 2]])",
    }[bilingual.language]
    result = bilingual.run_sync(script)
    assert (result.status, "two keys" in result.text) == ("error", True), result.text


@on_each_backend
def test_an_image_is_attached_wherever_it_is_in_a_result(bilingual):
    images = [Image(PNG + bytes([n])) for n in range(5)]
    results = [
        {"raw": b"x", "image": images[0]},
        {1: images[1]},
        [2**70, Box(images[2])],
        Model(item=[images[3]]),
        pd.DataFrame({"raw": [b"x"], "image": [images[4]]}),
    ]
    script = "".join(f"await tools.make({n}); " for n in range(5)) + "1"
    result = bilingual.run_sync(script, tools=[Tool.from_function(lambda n: results[n], name="make")])
    assert [image.data for image in result.images] == [image.data for image in images]


def test_an_image_that_is_left_out_is_counted_once(cm):
    images = [Image(PNG + bytes([n])) for n in range(21)]
    result = cm.run_sync("tools.make()\nNone", tools=[_returning([*images, None, b"x"])])
    assert len(result.images) == 20 and "1 more images were left out" in result.text


@pytest.mark.parametrize("before", range(32_765, 32_770))
def test_text_with_lone_surrogates_keeps_its_pairs_wherever_they_fall(before):
    text = "\ud800" * before + '😀\udc00"é\ud800'
    assert encoding.decode(encoding.encode(text)) == text


def _returning(value):
    def make():
        return value

    return make


@pytest.mark.parametrize(
    "odd",
    [
        *(
            1,
            None,
            "é",
            (1, (2,)),
            {"a": {"b": []}},
            2**53,
            -(2**53),
            INF,
            NAN,
            "\ud800",
            b"a",
            {1: 2},
            {True: 2},
        ),
        *({"$tag": "int", "v": "0x1"}, {"\ud800": 1}, {2, 1}, OrderedDict(a=1), np.float64(1.5), dt.date.min),
        *(enum.IntEnum("Size", "big").big, {enum.StrEnum("Key", "n").n: 1}),
    ],
    ids=ascii,
)
def test_a_long_list_is_packed_as_its_items_are(odd):
    for items in ([0.5] * 50 + [odd], [{"n": 1}] * 50 + [{"n": [odd]}], [odd] * 50):
        assert wire.encode(pack(items)) == wire.encode([pack(item) for item in items])


def test_a_long_list_may_not_hold_itself_or_nest_too_deep():
    items, deep = [0] * 50, []
    items += [items] * 50
    for _ in range(200):
        deep = [deep]
    with pytest.raises(ValueError, match="holds itself"):
        pack(items)
    with pytest.raises(ValueError, match="nested more than"):
        pack([deep] * 50)


def test_text_says_when_the_value_has_a_repr_in_place_of_data(cm):
    result = cm.run_sync("{'a': [map(str, 'ab'), map(str, 'cd')]}")
    assert result.ok and result.value["a"][0].startswith("<map object")
    assert "The value shows a map as its repr, since that is not data. (2 times)" in result.text
    assert cm.run_sync("{'a': [1]}").notes == []


@pytest.mark.parametrize("language", ["javascript"], indirect=True)
def test_text_says_when_javascripts_value_has_text_in_place_of_data(bilingual):
    result = bilingual.run_sync("({ a: Math.max })")
    assert result.value == {"a": "[Function: max]"} and "as text, since that is not data" in result.text
    assert bilingual.run_sync("({ a: [1] })").notes == []
