"""A real worker whose script takes over the protocol's socket. Only its own run may suffer."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import trio

from codemode import CodeMode, Limits, Tool

MIB = 2**20
HOSTILE = """
import os, time
def send(data):
    view = memoryview(data)
    while view:
        view = view[os.write(3, view):]
def call(number, tool, kwargs=b"{}", padding=b""):
    return b'{"type":"tool_call","id":%d,"tool":"%b","kwargs":%b%b}\\n' % (number, tool, kwargs, padding)
def helper(number, name, args=b"[]", padding=b""):
    return b'{"type":"helper","id":%d,"name":"%b","args":%b%b}\\n' % (number, name, args, padding)
"""


@pytest.fixture(scope="module")
def mode():
    over = threading.Event()
    tools = [
        Tool.from_function(lambda v=None: v, name="echo"),
        Tool.from_function(lambda: "x" * MIB, name="large"),
        Tool.from_function(lambda v=None: over.wait(60), name="hang", read_only=True),
    ]
    with CodeMode(tools) as mode:
        yield mode
    over.set()


def beside_honest_runs(mode, script, **limits):
    """The hostile run's result, and the most that the host's memory grew by meanwhile."""
    host, limits = psutil.Process(), Limits(**{"timeout": 20, **limits})
    before = peak = host.memory_info().rss
    with ThreadPoolExecutor(1) as thread:
        hostile = thread.submit(mode.run_sync, f"{HOSTILE}\n{script}\ntime.sleep(30)", limits=limits)
        while True:
            assert mode.run_sync("tools.echo(v=n)", inputs={"n": peak}).value == peak
            peak = max(peak, host.memory_info().rss)
            if hostile.done():
                return hostile.result(), peak - before
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("send(b'hello\\n')", "malformed"),
        ("""send(b'{"type":"run","id":1,"script":""}\\n')""", "malformed"),
        ("""send(b'{"type":"tool_result","id":1,"value":1}\\n')""", "malformed"),
        ("""send(b'{"type":"ready"}\\n')""", "malformed"),
        ("""send(b'{"type":"done","id":2,"value":1}\\n')""", "out of turn"),
        ("""send(b'{"type":"done","id":1}\\n' + call(9, b"echo"))""", "out of turn"),
        ("send(call(9, b'echo') * 2)", "used before"),
        ("send(call(9, b'echo', b'[]'))", "in place of a dict"),
        ("""send(call(9, b'echo', b'{"v":{"$tag":"pickle","v":""}}'))""", "malformed"),
        ("""send(call(9, b'echo', b'{"v":%b}' % (b'[' * 100_000 + b']' * 100_000)))""", "nested"),
        ("""send(call(9, b'echo', b'{"v":[%b0]}' % (b'[],' * 2_000_000)))""", "1,000,000 values"),
        ("""send(call(9, b'echo', b'{"v":"%b"}' % (b'x' * (17 << 20))))""", "16 MiB"),
        ("for _ in range(500): send(b'x' * (1 << 20))", "16 MiB"),
        ("for n in range(1, 500_000): send(helper(n, b'all_tools'))", "flood"),
    ],
)
def test_a_forged_message_ends_its_own_run_alone(mode, script, complaint):
    result, growth = beside_honest_runs(mode, script)
    assert result.status == "crashed"
    assert complaint in result.error.message
    assert not any(call.took_effect for call in result.calls)
    assert growth < 150 * MIB


def test_a_worker_that_says_it_has_exited_is_killed(mode):
    result, _ = beside_honest_runs(mode, """send(b'{"type":"exit","status":0}\\n')""")
    assert result.status == "crashed"


def test_printing_a_message_is_only_printing(mode):
    result = mode.run_sync("""print('{"type":"done","id":1,"value":"forged"}'); "real" """)
    assert (result.value, result.calls) == ("real", [])


def test_a_flood_of_calls_meets_the_limit(mode):
    result, growth = beside_honest_runs(mode, "for n in range(1, 500_000): send(call(n, b'echo'))")
    assert (result.limit, len(result.calls)) == ("tool_calls", 10_000)
    assert growth < 100 * MIB


def test_a_worker_that_never_reads_its_replies_stalls_only_itself(mode):
    result, growth = beside_honest_runs(mode, "for n in range(1, 999): send(call(n, b'large'))", timeout=1)
    assert result.status == "timeout"
    assert 0 < sum(call.took_effect for call in result.calls) < 100
    assert growth < 150 * MIB


@pytest.mark.parametrize(
    "request_", ["call(n, b'hang', padding=padding)", "helper(n, b'all_tools', padding=padding)"]
)
def test_waiting_requests_do_not_keep_the_padding_that_they_came_in(mode, request_):
    script = f"""
send(call(1, b'large') + call(2, b'large'))  # replies that are never read hold up all that follows
time.sleep(0.2)
padding = b' ' * (900 << 10)
for n in range(3, 200): send({request_})
os.abort()"""
    result, growth = beside_honest_runs(mode, script)
    assert result.status == "crashed"
    assert growth < 100 * MIB


def test_calls_whose_arguments_swell_when_decoded_take_turns(mode):
    script = """
for n in range(1, 13): send(call(n, b'hang', b'{"v":[%b0]}' % (b'[],' * 499_000)))
time.sleep(0.5)
os.abort()"""
    result, growth = beside_honest_runs(mode, script)
    assert len(result.calls) == 12
    assert growth < 250 * MIB


@pytest.mark.parametrize("chatter", [b"\n", b'{"type":"cancel","id":5}\n', b'{"type":"position"}\n'])
async def test_endless_chatter_does_not_starve_the_event_loop(mode, chatter):
    async def chat():
        script = f"{HOSTILE}\ntools.echo()\nfor _ in range(10**6): send({chatter} * 1000)"
        result = await mode.run(script, limits=Limits(timeout=20), on_event=lambda _: begun.set())
        pytest.fail(f"the honest runs had not been served by its end: {result.text}")

    begun = trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(chat)
        await begun.wait()
        for number in range(5):
            assert (await mode.run(f"tools.echo(v={number})")).value == number
        nursery.cancel_scope.cancel()
