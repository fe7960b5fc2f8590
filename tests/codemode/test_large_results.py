"""Large values and output are handled in pieces: the outcome is the same, and memory stays in step."""

import json
import tracemalloc
from itertools import groupby

import msgspec
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from codemode import Call, Image, Limits, Result
from codemode.runtime.result import Isolation
from codemode.runtime.workers.protocol import Decoder, Helper, ProtocolError, unpack
from codemode.tools import encoding, large_values, pieces
from codemode.tools.shortening import shorten
from tests.conftest import on_each_backend

quick = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
NOWHERE = Isolation("none", ())
MANY = 60_000
SIZE = 2**21

texts = st.text('a"\\\n,:[]{}é😀\x01\ud800', max_size=40) | st.just("$tag")
scalars = (
    st.none() | st.integers() | st.integers(2**300, 2**301) | st.floats() | texts | st.binary(max_size=60)
)
keys = st.sampled_from([-1, -2, 1, "1", 1.5, None, "null", (1, ("a",)), b"k"]) | texts
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(keys, inner, max_size=6),
    max_leaves=25,
)


@quick
@given(values, st.sampled_from([48, 64, 200]))
@example(":::::::::\ud800", 48)
@example("😀\ud800" * 40, 200)
def test_a_value_reads_alike_whole_and_in_pieces(value, size):
    encoded = encoding.encode([value, value])
    with pytest.MonkeyPatch.context() as patch:
        for module in (pieces, large_values):
            patch.setattr(module, "PIECE", size)
        plain = large_values.finish(large_values.check(encoded)).plain
        assert json.loads(b"".join(large_values.plain_pieces(encoded))) == json.loads(plain)
        text = "".join(pieces.unquote(b"".join(pieces.quote(plain))))
    assert text.encode() == plain
    assert json.loads(plain) == encoding.plain(encoding.decode(encoded))


def tagged(tag, content):
    return b'{"$tag":"%b","v":%b}' % (tag, content)


PAIRS = b",".join(b"%d,0" % n for n in range(2, MANY // 2))
FILLER = b"0," * pieces.LARGE
FLAWED = {
    "not UTF-8": b'["\xff"]',
    "a float out of range": b"1e999",
    "an integer out of range": b"1" * 5000,
    "a longer one": b"1" * pieces.LARGE,
    "an unknown tag": tagged(b"?", b"0"),
    "a large unknown tag": tagged(b"?", b"[%b0]" % FILLER),
    "a tag that comes last": b'{"v":[%b0],"$tag":"?"}' % FILLER,
    "a tag that is large itself": b'{"$tag":[%b0]}' % FILLER,
    "a tag in disguise": b'["$tag",%b{"\\u0024tag":"?"}]' % FILLER,
    "half a unit of text": tagged(b"str", b'"%b"' % (b"AAAA" * 40_001)),
    "bytes cut short": tagged(b"bytes", b'"%b"' % (b"A" * 160_001)),
    "keys that are equal": tagged(b"map", b"[1,0,%b,1.0,0]" % PAIRS),
    "a key with no value": tagged(b"map", b"[%b,1]" % PAIRS),
    "a dict as a key": tagged(b"map", b"[%b,{},0]" % PAIRS),
    "keys with one hash": tagged(
        b"map", b"[%b]" % b",".join(b"%d,0" % (n * (2**61 - 1)) for n in range(MANY // 10))
    ),
}


@pytest.mark.parametrize("flawed", FLAWED.values(), ids=FLAWED)
def test_a_large_value_is_refused_at_once_if_it_would_not_decode(flawed):
    unpack(b"[%b%b]" % (FILLER, tagged(b"map", b"[-1,0,-2,0,%b]" % PAIRS)))
    with pytest.raises(ValueError):
        encoding.decode(flawed)
    with pytest.raises(ProtocolError):
        unpack(b"[%b%b]" % (FILLER, flawed))


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def read_as_a_server_does(result):
    assert len(result.text.encode()) <= 4 * result.output_tokens
    assert max(map(len, result.to_json())) < 8 * pieces.PIECE


SHAPES = {
    "empty dicts": lambda: [{}] * 200_000,
    "distinct keys": lambda: {str(n): 0 for n in range(150_000)},
    "quotes": lambda: '"' * SIZE,
    "one emoji": lambda: "a" * SIZE + "😀",
    "surrogates": lambda: "\ud800" * (SIZE // 8) + "😀",
    "bytes": lambda: bytes(SIZE),
    "small maps": lambda: [{1: 1, 2: "a" * 40}] * 15_000,
    "one map": lambda: dict.fromkeys(range(10**12, 10**12 + MANY), 0),
}


@pytest.mark.parametrize("make", SHAPES.values(), ids=SHAPES)
def test_a_value_costs_the_host_at_most_eight_times_its_size(make):
    line = b'{"type":"done","id":1,"value":%b}\n' % encoding.encode(make())

    def receive():
        decoder = Decoder()
        [done] = [message for piece in pieces.cut(line) for message in decoder.feed(piece)]
        return Result("ok", NOWHERE, unpack(done.value), output_tokens=1000)

    assert peak_of(lambda: read_as_a_server_does(receive())) <= 8 * len(line)
    result = receive()
    assert json.loads(b"".join(result.to_json())) == result.to_dict()
    assert result.value == make()


@pytest.mark.parametrize("unit", [b"a\nb\n", b"\xff", b"\x01", b"\n", "é".encode()])
def test_output_costs_the_host_at_most_three_times_its_size(unit):
    data = unit * (SIZE // len(unit)) + "😀".encode()
    result = Result("ok", NOWHERE, output_tokens=1000)
    result.set_output("stdout", data)
    assert peak_of(lambda: read_as_a_server_does(result)) <= 3 * len(data)
    assert json.loads(b"".join(result.to_json()))["stdout"] == result.stdout == data.decode(errors="replace")


@on_each_backend
def test_a_flood_of_lines_and_images_from_a_script_costs_the_host_in_step(bilingual):
    script = {
        "python": "print('a\\nb\\n' * lines)\nfor n in range(20): image(gif + bytes([n]) * size)",
        "javascript": "console.log('a\\nb\\n'.repeat(lines));"
        "for (let n = 0; n < 20; n++) image(Buffer.concat([gif, Buffer.alloc(size, n)]))",
    }[bilingual.language]
    size = 2**20
    inputs, results = {"lines": size // 4, "gif": b"GIF89a", "size": size // 20}, []

    def run():
        results.append(bilingual.run_sync(script, inputs=inputs, limits=Limits(output_tokens=1000)))
        read_as_a_server_does(results[0])

    assert bilingual.run_sync("1").ok  # Opening is not counted.
    assert peak_of(run) <= 4 * 2 * size
    assert (results[0].status, len(results[0].stdout), len(results[0].images)) == ("ok", size + 1, 20)


def test_images_and_arguments_are_written_without_being_held_again():
    calls = [Call(n, "save", encoding.encode({"rows": [{}] * 50_000, "to": b"a"})) for n in range(10)]
    images = [Image(b"GIF89a" + bytes([n]) * SIZE) for n in range(3)]
    result = Result("ok", NOWHERE, calls=calls, images=images, output_tokens=1000)
    assert peak_of(lambda: read_as_a_server_does(result)) < 2 * SIZE
    assert json.loads(b"".join(result.to_json())) == result.to_dict()
    assert str(calls[0]).startswith("save(rows=[{},{},") and str(calls[0]).endswith('..., to="YQ==")')


def test_arguments_that_grow_as_plain_json_are_never_held_in_that_form():
    call = Call(1, "save", encoding.encode({"text": SHAPES["surrogates"]()}))
    assert peak_of(lambda: sum(map(len, call.outline()["arguments"]))) < 3.5 * len(call.encoded_arguments)


def test_a_helper_shows_a_large_value_but_decodes_none():
    value = [{}] * 150_000 + [b"x"]
    helper = Helper(1, "store", msgspec.Raw(encoding.encode([value])))
    assert json.loads(large_values.finish(helper.show())) == encoding.show(encoding.encode(value))
    with pytest.raises(ValueError, match="too much data for store"):
        helper.arguments()
    assert Helper(1, "store", msgspec.Raw(b"[1]")).arguments() == [1]


def test_a_large_value_from_a_script_is_whole_and_may_be_changed(cm):
    result = cm.run_sync("{n: b'x' for n in range(20_000)}")
    assert result.text.startswith('{"0": "eA==", ') and result.text.endswith('"19999": "eA=="}')
    assert result.value == dict.fromkeys(range(20_000), b"x")
    result.value.clear()
    assert json.loads(b"".join(result.to_json()))["value"] == {}


def unfold(text):
    lines = []
    for line in text.split("\n"):
        is_note = line.startswith("[the line above came ")
        lines += lines[-1:] * (int(line.split()[-2].replace(",", "")) - 1) if is_note else [line]
    return "\n".join(lines)


@quick
@given(
    st.lists(st.tuples(st.text("aé😀", max_size=30), st.sampled_from([1, 1, 2, 30, 1001])), max_size=20),
    st.integers(120, 600),
)
def test_shortened_text_accounts_for_every_character(runs, room):
    text = "\n".join(line for line, count in runs for _ in range(count))
    short = shorten(bytearray(text.encode()), room, "")
    assert len(short.encode()) <= room
    front, mark, tail = short.partition(" characters were cut here.]\n")
    if not mark:
        assert unfold(short) == text
        return
    head, _, count = front.rpartition("\n[")
    head, tail = unfold(head), unfold(tail)
    assert text.startswith(head) and text.endswith(tail)
    assert len(head) + int(count.replace(",", "")) + len(tail) == len(text)
    assert sum(len(line.encode()) + 40 for line, _ in groupby(text.split("\n"))) > room
