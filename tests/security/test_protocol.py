"""Properties of the line protocol, and of the host's handling of whatever gets through it."""

import json
from itertools import pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from codemode.guest.values import MAX_DEPTH, TAG
from codemode.runtime.calls.helpers import _HELPERS
from codemode.runtime.workers.protocol import Decoder, ProtocolError
from tests.security.puppet import MESSAGES, Theatre

quick = settings(
    derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
DONE = b'{"type":"done","id":1,"value":7}\n'

texts = st.text(max_size=8) | st.sampled_from(
    ["add", "echo", "a", "v", "nan", "AA==", "ANg=", "\u2028", '"[\\']
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(texts, inner, max_size=3)
        | st.fixed_dictionaries(
            {TAG: st.sampled_from(["bytes", "str", "int", "float", "map", "?"]), "v": inner}
        )
    ),
    max_leaves=8,
)


def message(kind, **fields):
    return st.fixed_dictionaries({"type": st.just(kind), **fields})


messages = st.one_of(
    message(
        "tool_call",
        tool=texts,
        kwargs=st.dictionaries(texts, values, max_size=2),
        args=st.lists(values, max_size=2),
    ),
    message("helper", name=st.sampled_from(sorted(_HELPERS)), args=st.lists(values, max_size=2)),
    message("cancel"),
)
endings = st.one_of(
    message("done", value=values),
    message("done", assigned=values),
    message(
        "done",
        error=st.fixed_dictionaries({"type": st.sampled_from(["NameError", "OSError"]), "message": texts}),
    ),
)


def line(fields, number):
    return json.dumps({**fields, "id": number}, ensure_ascii=False).encode() + b"\n"


def decoded(pieces):
    decoder = Decoder()
    try:
        return [message for piece in pieces for message in decoder.feed(piece)]
    except ProtocolError:
        return "refused"


@pytest.fixture(scope="module")
def theatre():
    with Theatre() as theatre:
        yield theatre


def test_a_stream_decodes_alike_wherever_it_is_split():
    stream = b"\n".join(MESSAGES) + b"\n"
    whole = decoded([stream])
    assert len(whole) == len(MESSAGES)
    assert decoded(bytes([byte]) for byte in stream) == whole
    for cut in range(len(stream)):
        assert decoded([stream[:cut], stream[cut:]]) == whole


@quick
@given(st.lists(messages.map(lambda fields: line(fields, 1)) | st.binary(max_size=20), max_size=5), st.data())
def test_splitting_changes_neither_the_messages_nor_a_refusal(lines, data):
    stream = b"".join(lines)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=6)))
    assert decoded(stream[start:end] for start, end in pairwise([0, *cuts, None])) == decoded([stream])


@quick
@given(
    st.integers(1, 2 * MAX_DEPTH), st.sampled_from([("[", "]"), ('{"]\\"":', "}"), ('["\\\\",', "]")]), texts
)
def test_nesting_is_measured_whatever_the_strings_hold(depth, brackets, leaf):
    value = brackets[0] * depth + json.dumps(leaf * 50) + brackets[1] * depth
    outcome = decoded([b'{"type":"done","id":1,"value":%b}\n' % value.encode()])
    assert outcome != "refused" or depth > MAX_DEPTH
    assert outcome == "refused" or depth < MAX_DEPTH + 4


def test_a_puppet_that_keeps_to_the_protocol_gets_its_result(theatre):
    result = theatre.play(MESSAGES[1] + b"\n", DONE)
    assert (result.value, [call.result for call in result.calls]) == (7, [3])


@quick
@given(st.lists(messages, max_size=4), endings)
def test_any_conversation_ends_in_a_result(theatre, requests, ending):
    speech = b"".join(line(fields, number) for number, fields in enumerate(requests, 1))
    assert theatre.play(speech, line(ending, 1)).status in ("ok", "error", "crashed")


@quick
@given(st.sampled_from(MESSAGES), st.integers(0, 200), st.binary(max_size=3), st.integers(0, 3))
def test_a_damaged_message_ends_in_a_result(theatre, sample, place, noise, dropped):
    place %= len(sample)
    result = theatre.play(sample[:place] + noise + sample[place + dropped :] + b"\n")
    assert result.status in ("ok", "error", "crashed")
