"""A script stops at a call that needs a person, and goes on later from its ledger."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anyio
import pytest

import codemode
from codemode import BadLedger, CodeMode, Image, Limits, Pause, Tool


def later(call):
    raise Pause


def yes(call):
    return True


def no(call):
    return False


class Bank:
    def __init__(self):
        self.made = []
        self.tools = [self.note, self.pay, self.fail, Tool.from_function(self.count, read_only=True)]

    def note(self, text=""):
        self.made.append(("note", text))
        return len(self.made)

    def pay(self, amount=0):
        self.made.append(("pay", amount))
        return amount

    def fail(self):
        self.made.append(("fail",))
        raise KeyError("no such order")

    def count(self):
        return len(self.made)

    def run(self, runner, script, approve=later, **options):
        def for_payments(call):
            return approve(call) if call.tool == "pay" else True

        return runner.run_sync(script, tools=self.tools, approve=for_payments, **options)


@pytest.fixture
def bank():
    return Bank()


def test_a_script_pauses_and_goes_on_from_the_text_of_its_ledger(bilingual, bank):
    script = "[await tools.note('a'), await tools.pay(5)]"
    paused = bank.run(bilingual, script)
    assert (paused.status, paused.ok, paused.error, paused.value) == ("paused", False, None, None)
    assert [(call.tool, call.arguments) for call in paused.pending] == [("pay", {"amount": 5})]
    assert "pay(amount=5) is waiting" in paused.text
    assert bank.made == [("note", "a")]
    assert bank.run(bilingual, script, no, resume=paused.ledger).calls[1].status == "denied"
    assert bank.made == [("note", "a")]
    done = bank.run(bilingual, script, yes, resume=paused.ledger)
    assert (done.value, done.pending, bank.made) == ([1, 5], [], [("note", "a"), ("pay", 5)])


@pytest.mark.parametrize(
    "script",
    [
        "try:\n    tools.pay()\nexcept BaseException:\n    tools.note()\nfinally:\n    tools.note()",
        "import asyncio\ntask = asyncio.create_task(tools.pay())\n"
        "while await tools.count() < 1: pass\ntask.cancel()",
    ],
)
def test_a_script_cannot_catch_or_outrun_a_pause(cm, bank, script):
    assert (bank.run(cm, script).status, bank.made) == ("paused", [])


def test_a_script_that_gives_up_on_a_pending_call_gets_no_further(cm, bank):
    is_paused = threading.Event()

    def hear(event):
        if event.type == "call_ended" and event.call.status == "pending":
            is_paused.set()

    bank.tools += [
        Tool.from_function(lambda: is_paused.wait(20), name="until_paused", read_only=True),
        Tool.from_function(lambda: time.sleep(0.3), name="linger", read_only=True),
    ]
    script = """
import asyncio
task, other = asyncio.create_task(tools.pay()), asyncio.create_task(tools.linger())
await tools.until_paused()
task.cancel()
await asyncio.sleep(0)
await tools.note()
"""
    assert (bank.run(cm, script, on_event=hear).status, bank.made) == ("paused", [])


@pytest.mark.parametrize(
    "script",
    [
        "import asyncio\nawait asyncio.gather(*(tools.pay(n) for n in range(3)))",
        "import asyncio\nasync def one(n):\n    await tools.count()\n    return await tools.pay(n)\n"
        "await asyncio.gather(*map(one, range(3)))",
        "from concurrent.futures import ThreadPoolExecutor\n"
        "list(ThreadPoolExecutor(3).map(lambda n: tools.pay(n), range(3)))",
    ],
)
def test_all_that_wait_are_listed_together(cm, bank, script):
    paused = bank.run(cm, script)
    assert sorted(call.arguments["amount"] for call in paused.pending) == [0, 1, 2]
    assert bank.run(cm, script, yes, resume=paused.ledger).value == [0, 1, 2]
    assert sorted(bank.made) == [("pay", 0), ("pay", 1), ("pay", 2)]


def test_each_pending_call_gets_its_own_answer(bilingual, bank):
    script = {
        "python": "import asyncio\nawait asyncio.gather(*map(tools.pay, [7] * 3), return_exceptions=True)\n1",
        "javascript": "await Promise.allSettled([7, 7, 7].map(n => tools.pay(n))); 1",
    }[bilingual.language]
    first, second, third = (paused := bank.run(bilingual, script)).pending
    answers = {first.pause_id: False, third.pause_id: True}
    paused = bank.run(
        bilingual,
        script,
        lambda c: answers[c.pause_id] if c.pause_id in answers else later(c),
        resume=paused.ledger,
    )
    assert [call.status for call in paused.calls] == ["denied", "pending", "ok"]
    assert paused.pending[0].pause_id == second.pause_id
    done = bank.run(bilingual, script, yes, resume=paused.ledger)
    assert ([call.status for call in done.calls], len(bank.made)) == (["denied", "ok", "replayed"], 2)


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_calls_under_way_finish_first(cm, loop):
    made = []

    async def ship():
        await anyio.sleep(0.1)
        made.append("ship")

    async def ask():
        if not codemode.resumed_call():
            raise Pause("may I?")
        made.append("ask")

    async def main():
        script = "import asyncio\nawait asyncio.gather(tools.ship(), tools.ask())"
        paused = await cm.run(script, tools=[ship, ask])
        assert ([call.status for call in paused.calls], made) == (["ok", "pending"], ["ship"])
        assert (paused.pending[0].paused_by, paused.pending[0].pause.args) == ("tool", ("may I?",))
        assert (await cm.run(script, tools=[ship, ask], resume=paused.ledger, approve=no)).status == "error"
        again = await cm.run(script + "\nawait tools.ask()", tools=[ship, ask], resume=paused.ledger)
        assert ([call.id for call in again.pending], made) == ([3], ["ship", "ask"])

    anyio.run(main, backend=loop)


def test_an_approval_covers_only_the_call_that_was_seen(cm, bank):
    script = "import time\ntools.pay(time.time_ns())"
    resumed = bank.run(cm, script, yes, resume=bank.run(cm, script).ledger)
    assert "no approval covers it" in resumed.error.message
    edited = bank.run(cm, "tools.pay(1000)", yes, resume=bank.run(cm, "tools.pay(1)").ledger)
    assert (edited.calls[0].status, bank.made) == ("denied", [])


def test_an_approval_covers_the_arguments_that_a_hook_gave(bank):
    price = [5]
    with closing(CodeMode(bank.tools, before=lambda call: {"amount": price[0]}, approve=later)) as cm:
        paused = cm.run_sync("tools.pay(1)")
        assert (paused.pending[0].arguments, paused.calls[0].arguments) == ({"amount": 5}, {"amount": 1})
        price[0] = 6
        assert "has changed" in cm.run_sync("tools.pay(1)", resume=paused.ledger, approve=yes).text
        price[0] = 5
        assert cm.run_sync("tools.pay(1)", resume=paused.ledger, approve=yes).value == 5
        assert cm.run_sync("tools.pay(1)", approve=yes).status == "paused"
    assert bank.made == [("pay", 5)]


def test_with_nobody_to_ask_it_stays_paused(cm, bank):
    resumed = cm.run_sync("tools.pay()", tools=bank.tools, resume=bank.run(cm, "tools.pay()").ledger)
    assert (resumed.status, bank.made) == ("paused", [])


def test_it_takes_the_same_path_again(cm, bank):
    picture = Image(b"GIF89a" + bytes(20))
    odd = {"raw": b"\xff", "big": 2**70, "keys": {1: float("inf")}, "text": "\ud800\u2028", "chart": picture}
    bank.tools += [
        Tool.from_function(lambda: odd, name="odd"),
        Tool.from_function(lambda n: time.sleep(n) or n, name="wait", read_only=True),
    ]
    script = """
import asyncio
try:
    await tools.fail()
except KeyError as error:
    seen = error.args
order = [await each for each in asyncio.as_completed([tools.wait(0.2), tools.wait(0), tools.wait(0.1)])]
got = await tools.odd()
await tools.pay(repr([seen, order, got]))
got["raw"], got["big"], got["keys"], got["text"]
"""
    paused = bank.run(cm, script)
    done = bank.run(cm, script, yes, resume=paused.ledger)
    assert done.value == [b"\xff", 2**70, {1: float("inf")}, "\ud800\u2028"]
    assert bank.made == [("fail",), ("pay", paused.pending[0].arguments["amount"])]
    assert [image.data for image in done.images] == [picture.data]


def test_a_damaged_or_foreign_ledger_is_refused_before_anything_runs(cm, bank):
    script = "tools.note('a'); tools.pay(5)"
    text = bank.run(cm, script).ledger
    with closing(CodeMode(language="javascript")) as other:
        foreign = other.run_sync("1").ledger
    later_format = text.replace('"codemode_ledger":1', '"codemode_ledger":2')
    for bad in ("", "{}", "[" * 9999, "\ud800", text[:-9], text.replace(":5", ":6"), later_format, foreign):
        with pytest.raises(BadLedger, match="Nothing was run"):
            bank.run(cm, script, yes, resume=bad)
    assert len(bank.made) == 1
    assert bank.run(cm, script, yes, resume="\ufeff\r\n" + text.replace("\n", "\r\n\r\n")).ok
    assert len(bank.made) == 2


def test_a_ledger_of_format_1_still_opens(cm, bank, request):
    text = request.path.with_name("ledger_1.jsonl").read_text()
    done = bank.run(cm, "[tools.note('a'), tools.pay(5)]", yes, resume=text)
    assert (done.value, bank.made) == ([1, 5], [("pay", 5)])


def test_a_session_keeps_its_variables_and_changes_them_once(bilingual, bank):
    script = "total += 1; await tools.pay(total); await tools.pay(9); total"
    with bilingual.session() as session:
        session.run_sync("total = 10" if bilingual.language == "python" else "let total = 10")
        first = bank.run(session, script, limits=Limits(timeout=60))
        saved = first.ledger
        assert session.paused is first
        with pytest.raises(codemode.SessionPaused):
            session.run_sync("total")
        assert session.tool().call_sync({"script": "total"}).error.type == "SessionPaused"
        second = bank.run(session, script, lambda call: bool(call.pause_id) or later(call), resume=saved)
        assert [call.status for call in (*first.calls, *second.calls)] == ["pending", "ok", "pending"]
        with pytest.raises(BadLedger, match="already gone on"):
            bank.run(session, script, yes, resume=saved)
        done = bank.run(session, script, yes, resume=second.ledger)
        assert (done.value, session.paused, session.run_sync("total").value) == (11, None, 11)
        assert len(done.record.entries) == 2
    assert bank.made == [("pay", 11), ("pay", 9)]


def test_a_call_that_waited_and_is_not_reached_again_is_said_not_to_be_made(cm, bank):
    script = "tools.note(price); tools.pay(price)"
    with cm.session() as session:
        session.run_sync("price = 5")
        saved = bank.run(session, script).ledger
    with cm.session() as session:
        failed = bank.run(session, script, yes, resume=saved)
        assert failed.error.type == "NameError" and bank.made == [("note", 5)]
        assert "pay(amount=5) waited for an answer, and was not made" in failed.text
        assert "note(text=5) completed earlier" in failed.text
        session.run_sync("price = 5")
        done = bank.run(session, script, yes, resume=failed.ledger)
        assert "not made" not in done.text and bank.made == [("note", 5), ("pay", 5)]


def test_a_paused_session_takes_no_place_and_no_time_and_can_be_reset(bank):
    with closing(CodeMode(workers=1, limits=Limits(timeout=1))) as cm, cm.session() as session:
        paused = bank.run(session, "tools.pay(1)")
        assert cm.run_sync("1 + 1").value == 2
        time.sleep(1.1)
        assert bank.run(session, "tools.pay(1)", yes, resume=paused).value == 1
        bank.run(session, "tools.pay(2)")
        session.reset()
        assert (session.run_sync("3").value, bank.made) == (3, [("pay", 1)])


def test_a_call_that_a_paused_session_gives_up_on_is_dropped_and_named(cm, bank):
    script = """
import asyncio
try: await asyncio.wait_for(tools.pay(), 1)
except TimeoutError: await tools.note()
"""
    with cm.session() as session:
        paused = bank.run(session, script)
        time.sleep(1.2)
        assert "pay() was dropped" in bank.run(session, script, yes, resume=paused).text
    assert bank.made == [("note", "")]


def test_the_models_tool_pauses_and_only_the_host_resumes_it(cm, bank):
    arguments = {"script": "tools.pay(2)"}
    with cm.session() as session:
        for tool in (cm.tool(tools=bank.tools), session.tool(tools=bank.tools)):
            paused = tool.call_sync(arguments, approve=later)
            assert (paused.status, '"resume"' in paused.text) == ("paused", False)
            assert tool.call_sync(arguments, resume=paused.ledger, approve=yes).value == 2
    assert len(bank.made) == 2


def test_runs_that_wait_for_an_approver_leave_room_for_others(bank):
    asked, answer = threading.Semaphore(0), threading.Event()
    with CodeMode(workers=2) as cm, ThreadPoolExecutor(3) as threads:
        slow = lambda call: asked.release() or answer.wait(30)  # noqa: E731
        waiting = [threads.submit(bank.run, cm, "tools.pay(1)", slow) for _ in range(2)]
        assert all(asked.acquire(timeout=20) for _ in waiting)
        try:
            assert threads.submit(cm.run_sync, "1 + 1").result(20).value == 2
        finally:
            answer.set()
        assert [run.result().value for run in waiting] == [1, 1]
        assert cm._engine.open().places.places == 2


def test_the_audit_log_records_a_pause_and_a_replay_as_such(bank, tmp_path, backend, language):
    script = {
        "python": "tools.note()\ntry: tools.fail()\nexcept KeyError: tools.pay()",
        "javascript": "await tools.note(); try { await tools.fail() } catch { await tools.pay() }",
    }[language]
    with closing(CodeMode(audit_log=tmp_path / "log", ask=["pay"], backend=backend, language=language)) as cm:
        bank.run(cm, script, yes, resume=bank.run(cm, script).ledger)
    records = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    decisions = [record["decision"] for record in records if record["event"] == "call"]
    assert decisions == ["allowed", "allowed", "paused", "replayed", "replayed", "approved"]
    assert [record["status"] for record in records if record["event"] == "run_ended"] == ["paused", "ok"]


@pytest.mark.parametrize("is_async", [False, True])
def test_from_any_checkpoint_no_effect_is_repeated(cm, bank, is_async):
    script = (
        "import asyncio\nawait asyncio.gather(*map(tools.note, 'abc'))\nawait tools.pay(await tools.count())"
    )
    lines, moments = [], []

    def store(line):
        lines.append(line)
        moments.append(("".join(lines), bank.made.copy()))

    async def store_async(line):
        await anyio.sleep(0.001)
        store(line)

    assert bank.run(cm, script, yes, checkpoint=store_async if is_async else store).value == 3
    everything = bank.made
    for (text, before), (_, after) in zip(moments, [*moments[1:], moments[-1]], strict=True):
        bank.made = after.copy()  # All that can have happened with no further line stored.
        resumed = bank.run(cm, script, yes, resume=text)
        assert len(set(bank.made)) == len(bank.made)
        assert bank.made == everything if before == after else "may have taken effect" in resumed.text
    with pytest.raises(BadLedger):
        bank.run(cm, script, yes, resume="".join(lines[:1] + lines[2:]))


def test_no_call_is_made_unless_its_checkpoint_is_stored(cm, bank):
    def full_disk(line):
        raise OSError("no room")

    with pytest.raises(codemode.CheckpointFailed, match="no room"):
        bank.run(cm, "try: tools.note()\nexcept Exception: tools.note()", checkpoint=full_disk)
    assert bank.made == []


HOST = """
import os, pathlib, signal, sys
import codemode

folder, answer = pathlib.Path(sys.argv[1]), sys.argv[2]

def act(what: str):
    with open(folder / "effects", "a") as file:
        print(what, file=file)

def approve(call):
    if call.arguments["what"] == "second" and answer == "later":
        raise codemode.Pause
    return answer != "no"

ledger = folder / "ledger"
with codemode.CodeMode([act]) as cm:
    earlier = None if answer == "later" else ledger.read_text()
    result = cm.run_sync("tools.act('first'); tools.act('second')", approve=approve, resume=earlier)
    print(result.status, flush=True)
    if result.status == "paused":
        ledger.write_text(result.ledger)
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_new_process_finishes_what_a_killed_one_paused(tmp_path):
    def host(answer):
        done = subprocess.run([sys.executable, "-c", HOST, tmp_path, answer], capture_output=True, text=True)
        return done.returncode, done.stdout.strip(), (tmp_path / "effects").read_text().split()

    assert host("later") == (-9, "paused", ["first"])
    assert host("no") == (0, "error", ["first"])
    assert host("yes") == (0, "ok", ["first", "second"])


@pytest.mark.parametrize("kind", ["plain", "async", "gives a coroutine"])
def test_a_ledger_that_is_resumed_twice_gives_each_call_one_key(cm, kind):
    async def key_later():
        await anyio.sleep(0)
        return codemode.call_key()

    def key_now():
        if kind == "plain":
            return codemode.call_key()
        return key_later()

    def approve(call):
        return call.tool == "mail" or bool(call.pause_id) or later(call)

    tools = [Tool.from_function(key_later if kind == "async" else key_now, name=n) for n in ("pay", "mail")]

    def run(**options):
        script = "[tools.mail(), tools.pay(), tools.mail(), tools.mail()]"
        return cm.run_sync(script, tools=tools, approve=approve, **options)

    one, other = run(), run()
    keys = run(resume=one.ledger).value
    assert run(resume=one.ledger).value == run(resume=one).value == keys
    assert len({*keys, *run(resume=other.ledger).value}) == 8
    with pytest.raises(RuntimeError, match="only in a tool"):
        codemode.call_key()
