"""An edited script goes on from the record, and nothing is sent twice."""

from codemode import CodeMode, Limits, Tool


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
    with CodeMode(desk.tools, deny=["send"]) as stricter:
        resumed = stricter.run_sync("tools.send('a')", resume=cm.run_sync("tools.send('a') / 0"))
    assert resumed.calls[0].status == "denied"
