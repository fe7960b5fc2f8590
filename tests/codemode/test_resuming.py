"""An edited script goes on from the record, and nothing is sent twice."""

import threading
from contextlib import closing

import pytest

from codemode import CodeMode, Image, Limits, Tool
from tests.conftest import on_each_backend


def test_earlier_calls_are_answered_from_the_record(cm, desk):
    failed = cm.run_sync("await tools.send(to='a', body='x')\n1 / 0")
    fixed = cm.run_sync("r = await tools.send(body='x', to='a')\nawait tools.send('b')\nr", resume=failed)
    assert (fixed.value, desk.sent) == ("sent to a", ["a", "b"])
    assert [call.status for call in fixed.calls] == ["replayed", "ok"]


def test_each_entry_is_used_once_and_in_order(cm):
    numbers = iter(range(9))
    tools = [Tool.from_function(lambda: next(numbers), name="count")]
    failed = cm.run_sync("tools.count(), tools.count(), 1 / 0", tools=tools)
    assert cm.run_sync("[tools.count() for _ in range(3)]", tools=tools, resume=failed).value == [0, 1, 2]


def test_a_call_that_has_changed_is_refused_naming_the_earlier_one(cm, desk):
    script = "import time\nawait tools.send(to='a', body=str(time.time_ns()))\n"
    resumed = cm.run_sync(script, resume=cm.run_sync(script + "1 / 0"))
    assert (resumed.calls[0].status, desk.sent) == ("denied", ["a"])
    assert 'earlier call send(to="a"' in resumed.error.message


def test_a_read_only_tool_may_be_called_differently(cm):
    tools = [Tool.from_function(lambda n: n, name="look", read_only=True)]
    assert (
        cm.run_sync("tools.look(2)", tools=tools, resume=cm.run_sync("tools.look(1) / 0", tools=tools)).value
        == 2
    )


def test_a_call_that_failed_is_tried_again(cm):
    assert cm.run_sync("tools.boom()", resume=cm.run_sync("tools.boom()")).calls[0].status == "error"


def test_a_call_of_unknown_outcome_is_never_repeated(cm):
    failed = cm.run_sync("tools.nap(30)", limits=Limits(timeout=0.3))
    assert "may have taken effect" in cm.run_sync("tools.nap(30)", resume=failed).error.message


def test_a_call_whose_result_was_dropped_fails_rather_than_repeats(cm):
    made = []
    tools = [Tool.from_function(lambda: made.append(1) or "x" * 9999, name="big")]
    failed = cm.run_sync("tools.big() / 0", tools=tools, limits=Limits(ledger=1000))
    assert "not kept" in cm.run_sync("tools.big()", tools=tools, resume=failed).error.message
    assert made == [1]


def test_the_record_carries_through_later_resumes(cm, desk):
    result = cm.run_sync("tools.send('a'), tools.send('b'), 1 / 0")
    for script in (
        "tools.send('a'), 1 / 0",
        "not python!",
        "# @options: nonsense",
        "tools.send('a'), tools.send('b')",
    ):
        result = cm.run_sync(script, resume=result)
    assert (result.ok, desk.sent) == (True, ["a", "b"])


def test_a_replay_still_passes_deny(cm, desk):
    with closing(CodeMode(desk.tools, deny=["send"])) as stricter:
        resumed = stricter.run_sync("tools.send('a')", resume=cm.run_sync("tools.send('a') / 0"))
    assert resumed.calls[0].status == "denied"


@on_each_backend
def test_reads_are_made_afresh_once_a_new_call_has_taken_effect(bilingual):
    account = [100]
    tools = [
        Tool.from_function(lambda: sum(account), name="balance", read_only=True),
        Tool.from_function(lambda amount: account.append(amount), name="deposit"),
    ]
    failed = bilingual.run_sync("await tools.balance(); oops", tools=tools)
    fixed = bilingual.run_sync("await tools.deposit(50); await tools.balance()", tools=tools, resume=failed)
    assert fixed.value == 150
    script = "[await tools.balance(), await tools.deposit(1), await tools.balance()]"
    fixed = bilingual.run_sync(script, tools=tools, resume=failed)
    assert fixed.value == [100, None, 151]
    assert "balance() completed earlier" in fixed.text


def fail_twice(mode, error):
    """The status of a call that raises `error`, and how often it is made if its run is resumed."""
    made = []

    def charge():
        made.append(1)
        raise error

    failed = mode.run_sync("await tools.charge()", tools=[charge])
    mode.run_sync("await tools.charge()", tools=[charge], resume=failed)
    return failed.calls[0].status, len(made)


@on_each_backend
def test_a_tool_that_gave_up_on_its_answer_is_not_called_again(bilingual):
    assert fail_twice(bilingual, TimeoutError()) == ("unknown", 1)


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (ConnectionResetError(), ("unknown", 1)),
        (ExceptionGroup("", [TimeoutError()]), ("unknown", 1)),
        (ConnectionRefusedError(), ("error", 2)),
    ],
)
def test_a_tool_that_lost_its_connection_is_called_again_only_if_it_never_had_one(cm, error, outcome):
    assert fail_twice(cm, error) == outcome


@on_each_backend
def test_a_script_goes_on_once_it_leaves_out_a_call_whose_result_was_not_kept(bilingual):
    made = []
    tools = [Tool.from_function(lambda n: made.append(n) or "x" * 9999, name="big")]
    failed = bilingual.run_sync("await tools.big(1); oops", tools=tools, limits=Limits(ledger=1000))
    refused = bilingual.run_sync("await tools.big(1); await tools.big(2)", tools=tools, resume=failed)
    assert "Leave it out" in refused.text
    assert bilingual.run_sync("await tools.big(2)", tools=tools, resume=refused).ok
    assert made == [1, 2]


@on_each_backend
def test_a_replayed_call_shows_its_image_again(bilingual):
    picture = Image(b"GIF89a" + bytes(20))
    tools = [Tool.from_function(lambda: {"raw": b"x", "chart": picture}, name="draw")]
    result = bilingual.run_sync("await tools.draw(); oops", tools=tools)
    for _ in range(2):
        result = bilingual.run_sync("await tools.draw(); 1", tools=tools, resume=result)
        assert (result.calls[0].status, [image.data for image in result.images]) == (
            "replayed",
            [picture.data],
        )


@pytest.mark.parametrize("as_text", [False, True])
def test_calls_that_queued_behind_one_of_unknown_outcome_are_made(cm, as_text):
    made, hung = [], threading.Event()

    def save(n: int):
        made.append(n)
        if n in (3, 50):
            hung.wait(30)

    script = (
        "import asyncio\nawait asyncio.gather(*[tools.save(n) for n in range({})], return_exceptions=True)"
    )
    result = None
    try:
        for count, status in ((100, "timeout"), (100, "timeout"), (101, "ok")):
            earlier = result and (result.ledger if as_text else result)
            limits = Limits(timeout=30 if status == "ok" else 1.5)
            result = cm.run_sync(script.format(count), tools=[save], resume=earlier, limits=limits)
            assert result.status == status
    finally:
        hung.set()
    assert made == list(range(100))
    assert [call.arguments["n"] for call in result.calls if call.status == "denied"] == [3, 50, 100]


def test_a_failed_call_is_not_made_again_if_another_has_taken_its_place(cm):
    made, is_down = [], [True]

    def post(route: str):
        if route == "fast" and is_down.pop():
            raise ValueError("it is down")
        made.append(route)

    script = "try: tools.post('fast')\nexcept ToolError: tools.post('slow')\n"
    failed = cm.run_sync(script + "1 / 0", tools=[post])
    is_down.append(False)
    assert cm.run_sync(script, tools=[post], resume=failed).ok and made == ["slow"]


@pytest.mark.parametrize("as_text", [False, True])
def test_a_cancelled_call_is_not_made_if_another_has_taken_its_place(cm, as_text):
    made, is_free = [], threading.Event()

    def post(route: str):
        made.append(route)

    script = """
import asyncio
busy = asyncio.ensure_future(tools.hold())
fast = asyncio.ensure_future(tools.post('fast'))
await asyncio.sleep(0)
fast.cancel()
await asyncio.gather(tools.post('slow'), tools.free(), busy)
1 / 0
"""

    async def free():
        is_free.set()

    tools = [post, free, Tool("hold", handler=lambda _: is_free.wait(30))]
    failed = cm.run_sync(script, tools=tools)
    assert failed.error.type == "ZeroDivisionError" and made == ["slow"]
    resumed = cm.run_sync("tools.post('fast')", tools=tools, resume=failed.ledger if as_text else failed)
    assert (resumed.calls[0].status, made) == ("denied", ["slow"])
