"""Each limit ends the run that passes it, and not the one that stays within it."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import anyio
import pytest

from codemode import CodeMode, Limits
from sandbox import Policy, PolicyError
from tests.conftest import on_each_backend, on_each_kind_of_worker, require

MIB = 2**20
THREADS = (
    "import threading, time\nfor _ in range({}): threading.Thread(target=time.sleep, args=[0.3]).start()"
)
CALLS = "for _ in range({}):\n  try: await tools.echo(v='x' * 1000)\n  except BaseException: continue"


@pytest.fixture(params=["strict", "data"])
def either(request, shared):
    return shared(policy=request.param)


@pytest.fixture
def js(shared):
    require(shutil.which("node"), "Node")
    return shared("javascript")


@pytest.mark.parametrize(
    ("limit", "amount", "script", "within", "past"),
    [
        ("cpu_time", 0.2, "for _ in range({}): pass", 10, 10**11),
        ("memory", 64 * MIB, "import time\nx = b'x' * {}\ntime.sleep(0.1)", 20 * MIB, 300 * MIB),
        ("processes", 8, THREADS, 6, 30),
        ("tool_calls", 5, CALLS, 5, 6),
        ("output", 10_000, "for _ in range({}): print('x' * 999)", 10, 10**9),
        ("ledger", 10_000, CALLS, 5, 50),
    ],
)
def test_a_limit_ends_the_run_and_is_named(either, limit, amount, script, within, past):
    limits = Limits(**{"timeout": 30, limit: amount})
    assert either.run_sync(script.format(within), limits=limits).ok
    result = either.run_sync("print('so far')\n" + script.format(past), limits=limits)
    assert (result.status, result.limit) == ("limit", limit), result.text
    assert limit in result.error.message
    assert result.stdout.startswith("so far\n")
    assert len(result.stdout) <= limits.output


@pytest.mark.parametrize(
    "wait", ["time.sleep(30)", "await asyncio.sleep(30)", "while True: pass", "await tools.nap(30)"]
)
def test_a_timeout_keeps_the_output_and_names_the_line(either, wait):
    result = either.run_sync(f"import asyncio, time\nprint('a', end='')\n{wait}", limits=Limits(timeout=0.5))
    assert (result.status, result.stdout, result.error.line) == ("timeout", "a", 3)


def test_a_script_that_ignores_signals_is_killed_all_the_same(cm):
    script = (
        "import signal\nsignal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\nwhile True: pass"
    )
    assert cm.run_sync(script, limits=Limits(timeout=0.1)).status == "timeout"


def test_a_timeout_does_not_wait_for_a_blocking_tool(cm, drive):
    finished = []

    def slow_tool():
        time.sleep(5)
        finished.append(1)

    result = drive(cm, "await tools.slow_tool()", tools=[slow_tool], limits=Limits(timeout=0.3))
    assert (result.status, result.calls[0].status, finished) == ("timeout", "unknown", [])
    assert "slow_tool() was still running" in result.text


def test_a_timeout_cancels_an_async_tool(cm):
    unwound = []

    async def hang():
        try:
            await anyio.sleep(30)
        finally:
            unwound.append(1)

    for backend in ("trio", "asyncio"):
        anyio.run(
            lambda: cm.run("await tools.hang()", tools=[hang], limits=Limits(timeout=0.3)), backend=backend
        )
    assert unwound == [1, 1]


def test_a_timeout_cancels_an_async_tool_of_a_blocking_run_and_no_other_runs(cm):
    unwound = threading.Event()

    async def hang():
        try:
            await anyio.sleep(30)
        finally:
            unwound.set()

    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(cm.run_sync, "[tools.nap(0.1) for _ in range(6)]")
        assert cm.run_sync("tools.hang()", tools=[hang], limits=Limits(timeout=0.3)).status == "timeout"
        assert unwound.wait(10)
        assert other.result().value == [0.1] * 6


def test_a_script_cannot_catch_its_memory_limit(cm):
    script = "try:\n    bytearray(2**27)\nexcept MemoryError:\n    return 1"
    assert cm.run_sync(script, limits=Limits(memory=32 * MIB)).limit == "memory"
    assert cm.run_sync("x = []\nwhile True: x.append([0])", limits=Limits(memory=32 * MIB)).limit == "memory"


@pytest.mark.parametrize("size", [55 * MIB, 120 * MIB])
@pytest.mark.parametrize("call", ["tools.big()", "await asyncio.gather(tools.big(), tools.get())"])
def test_a_result_with_no_room_in_the_worker_ends_the_run_at_its_memory_limit(cm, call, size):
    def big():
        return "x" * size

    limits = Limits(memory=100 * MIB, timeout=60)
    with cm.session() as session:
        session.run_sync("import asyncio", limits=limits)
        assert session.run_sync(f"r = {call}", tools=[big], limits=limits).limit == "memory"
        assert session.is_lost
        session.reset()
        assert session.run_sync("tools.get()", limits=limits).value == {"a": 1}
        assert session.run_sync("x", inputs={"x": big()}, limits=limits).limit == "memory"


def test_as_many_threads_start_as_the_default_limit_allows(cm):
    assert cm.run_sync(THREADS.format(63)).ok


def test_results_past_the_ledger_still_reach_the_script(cm):
    def big():
        return "x" * 6000

    result = cm.run_sync("len(tools.big() + tools.big())", tools=[big], limits=Limits(ledger=10_000))
    assert (result.value, [call.result is None for call in result.calls]) == (12_000, [False, True])


def test_none_lifts_a_limit(cm):
    lifted = Limits(**dict.fromkeys(Limits.__dataclass_fields__))
    assert cm.run_sync(
        "import mmap\nlen(mmap.mmap(-1, 2**31, mmap.MAP_PRIVATE)), tools.get()", limits=lifted
    ).ok


def test_a_script_past_one_mebibyte_is_refused(cm):
    assert cm.run_sync("#" * MIB).ok
    assert cm.run_sync("#" * (MIB + 1)).status == "limit"


@pytest.mark.parametrize(
    "bad", [{"timeout": 0}, {"memory": 1.5}, {"processes": -1}, {"timeout": float("nan")}]
)
def test_a_senseless_limit_is_refused_by_name(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        Limits(**bad)


def test_usage_is_reported(cm):
    usage = cm.run_sync("import time\nx = b'x' * 50 * 2**20\nwhile time.process_time() < 0.2: pass").usage
    assert usage.wall_time >= usage.cpu_time > 0.1
    assert usage.peak_memory > 50 * MIB


def test_a_runs_limits_change_only_those_that_it_names(desk, backend, language):
    script = "await tools.get(); await tools.get(); await tools.get()"
    capped = CodeMode(desk.tools, limits=Limits(tool_calls=2), backend=backend, language=language)
    with closing(capped) as cm, cm.session() as session:
        assert cm.run_sync(script, limits=Limits(timeout=5)).limit == "tool_calls"
        for named in (Limits().tool_calls, None):  # even where what it names is the default
            assert session.run_sync(script, limits=Limits(tool_calls=named)).ok
        assert session.run_sync(script).limit == "tool_calls"


def fail():
    raise RuntimeError("can't start new thread")


@on_each_backend
def test_the_wording_of_an_error_names_no_limit(either):
    for script in ("raise RuntimeError('can\\'t start new thread')", "raise MemoryError", "tools.fail()"):
        result = either.run_sync(script, tools=[fail])
        assert (result.status, result.limit) == ("error", None)


@on_each_backend
def test_the_wording_of_a_javascript_error_or_crash_names_no_limit(js):
    with js.session() as session:
        for script, status in [
            ("throw new RangeError('Array buffer allocation failed')", "error"),
            ("await tools.fail()", "error"),
            ("console.error('FATAL ERROR: JavaScript heap out of memory'); process.abort()", "crashed"),
        ]:
            result = session.run_sync(script, tools=[fail])
            assert (result.status, result.limit) == (status, None)


def test_memory_that_is_never_touched_does_not_count(either):
    script = """
import mmap, threading
threading.stack_size(2**28)
thread = threading.Thread(target=print, args=["ran"])
thread.start()
untouched = bytes(2**30), mmap.mmap(-1, 2**31, mmap.MAP_PRIVATE)"""
    result = either.run_sync(script, limits=Limits(memory=64 * MIB))
    assert (result.status, result.stdout) == ("ok", "ran\n")


@on_each_backend
def test_a_brief_peak_never_passes(either):
    for size, limit in [(20, None), *[(34, "memory")] * 4]:
        assert either.run_sync(f"len(b'x' * {size * MIB})", limits=Limits(memory=32 * MIB)).limit == limit


@on_each_backend
def test_a_sessions_peak_is_that_of_each_run(either):
    with either.session() as session:
        peaks = [session.run_sync(s).usage.peak_memory for s in ("1", f"len(b'x' * {100 * MIB})", "1")]
        assert peaks[1] > 100 * MIB > 60 * MIB > max(peaks[0], peaks[2])
        assert session.run_sync("1", limits=Limits(memory=50 * MIB)).ok


@on_each_backend
def test_a_peak_in_javascript_is_that_of_its_own_run_and_never_passes(js):
    # A resizable buffer gives its pages back as it shrinks, where any other would wait for the collector.
    peak = "var b = new ArrayBuffer(size, { maxByteLength: size }); new Uint8Array(b).fill(1); b.resize(0)"
    with js.session() as session:
        peaks = [session.run_sync(s, inputs={"size": 100 * MIB}).usage.peak_memory for s in ("1", peak, "1")]
        assert peaks[1] - 80 * MIB > max(peaks[0], peaks[2])
        limits = Limits(memory=90 * MIB)
        assert session.run_sync(peak, inputs={"size": 10 * MIB}, limits=limits).ok
        assert session.run_sync(peak, inputs={"size": 100 * MIB}, limits=limits).limit == "memory"


def test_filling_scratch_space_is_always_a_limit(backend, language):
    script, tries = {
        "python": ("with open('file', 'wb') as file: file.write(bytes({}))", 4),
        "javascript": ("process.getBuiltinModule('fs').writeFileSync('file', Buffer.alloc({}))", 1),
    }[language]
    policy = replace(Policy.load("data"), scratch=MIB)
    with closing(CodeMode(policy=policy, backend=backend, language=language)) as cm:
        assert cm.run_sync(script.format(MIB // 2)).ok
        assert [cm.run_sync(script.format(2 * MIB)).limit for _ in range(tries)] == ["scratch"] * tries


@on_each_kind_of_worker
def test_a_grant_that_has_gone_is_a_policy_error_or_no_matter(tmp_path, backend, policy, language):
    (tmp_path / "granted").mkdir()
    policy = Policy.load(policy).grant(read=tmp_path / "granted")
    with closing(CodeMode(policy=policy, backend=backend, language=language)) as cm:
        assert cm.run_sync("1").ok
        (tmp_path / "granted").rmdir()
        for _ in range(8):  # Spares and fork servers that have started need it no more.
            try:
                assert cm.run_sync("1").value == 1
            except PolicyError as error:
                assert str(tmp_path / "granted") in str(error)


@on_each_backend
def test_a_huge_mistyped_argument_is_refused_in_a_few_words(bilingual):
    def tag(ids: list[int] | None):
        raise AssertionError

    items = {"python": "['x'] * {}", "javascript": "Array({}).fill('x')"}[bilingual.language]
    with bilingual.session(tools=[tag]) as session:
        for count, words in (950_000, "more than 500,000 values"), (50_000, "'ids.0'"):
            message = session.run_sync(f"await tools.tag({items.format(count)})").error.message
            assert words in message and len(message) < 1000


def test_a_call_with_too_many_values_is_refused_before_its_tool(cm):
    def count(ids: list[int] | str):
        return len(ids)

    def run(script):
        return cm.run_sync(script, tools=[count])

    assert run("tools.count(ids=[0] * 499_999)").value == 499_999
    assert run("tools.count(',[{' * 500_000)").value == 1_500_000  # What a string holds does not count.
    for script in ("tools.count(ids=[0] * 500_000)", "tools.count(['x'] * 950_000)"):
        error = run(script).error
        assert (error.type, "more than 500,000 values" in error.message) == ("TypeError", True)


def test_a_call_whose_arguments_would_swell_is_refused_before_its_tool(cm):
    def count(rows):
        return len(rows)

    rows = "[{'id': n, 'name': 'é' * 9, 'tags': ['a']} for n in range(70_000)]"
    assert cm.run_sync(f"tools.count(rows={rows})", tools=[count]).value == 70_000
    for rows in (
        "[{'a': {'b': {}}}] * 160_000",
        "['ab'] * 400_000 + ['a' * 14_000_000 + '\\U0001f600']",
    ):
        error = cm.run_sync(f"tools.count(rows={rows})", tools=[count]).error
        assert (error.type, "more than 88 MiB" in error.message) == ("TypeError", True)
