"""Calling tools: the forms, the values, the errors, and where tools run."""

import asyncio
import contextvars
import dataclasses
import datetime
import functools
import threading
import time

import anyio
import pydantic
import pytest
import trio

from codemode import CodeMode, Limits, Tool


@pytest.mark.parametrize(
    "call",
    [
        'await tools.send(to="a")',
        'await tools.send("a")',
        'await tools.send({"to": "a"})',
        'await tools["send"](to="a")',
        'await call_tool("send", {"to": "a"})',
        'tools.send(to="a")',
        'import asyncio\nasyncio.run(tools.send(to="a"))',
        'import asyncio\nawait asyncio.create_task(tools.send(to="a"), name="n")',
        'import asyncio\nawait asyncio.wait_for(tools.send(to="a"), 9)',
        'import asyncio\nawait asyncio.to_thread(tools.send, to="a")',
        'for _ in range(3):\n  try:\n    return await tools.send(to="a")\n  except Exception:\n    pass',
        'import json; json.dumps = json.loads = None\nawait tools.send(to="a")',
        '# await nothing\ntools.send(to="a", body="async")',
    ],
)
def test_each_form_makes_one_call(cm, desk, call):
    result = cm.run_sync(call)
    assert (result.value, desk.sent) == ("sent to a", ["a"]), result.text
    [made] = result.calls
    assert (made.tool, made.arguments["to"], made.status, made.result) == ("send", "a", "ok", "sent to a")


def test_a_script_with_no_await_blocks(cm):
    assert cm.run_sync("print(tools.get())").stdout == "{'a': 1}\n"


def test_a_scheduled_call_is_made_even_if_nobody_waits_for_it(cm, desk):
    result = cm.run_sync('import asyncio\nawait tools.get()\nt = asyncio.create_task(tools.send(to="a"))')
    assert (desk.sent, result.calls[1].status) == (["a"], "ok")


def test_a_call_cancelled_while_it_queues_is_never_made(cm, desk, drive):
    script = """
import asyncio
try:
    await asyncio.wait_for(asyncio.gather(tools.slow(0.3), tools.send(to="a")), 0.05)
except TimeoutError:
    await tools.slow(0)
"""
    assert drive(cm, script).ok
    assert not desk.sent


@pytest.mark.parametrize(
    "value",
    [
        r'b"\x00\xff"',
        "10**30",
        "-2**63",
        'float("nan")',
        '{1: "a", "1": "b"}',
        '{"$tag": "bytes", "v": "YQ=="}',
        r'"\ud800\u2028\n"',
        '[None, float("-inf")]',
        "{(1, 2): {None: 0.1}}",
        '"x" * 3_000_000',
    ],
)
def test_a_value_comes_back_the_same(cm, value):
    assert cm.run_sync(f"v = {value}\nrepr(await tools.echo(v=v)) == repr(v)").value is True


def test_threads_each_get_their_own_reply(cm, drive):
    script = """
from concurrent.futures import ThreadPoolExecutor
await tools.get()
with ThreadPoolExecutor(10) as pool:
    list(pool.map(tools.nap, [0.02, 0, 0.01]))
    values = list(pool.map(lambda i: tools.echo(v=i), range(500)))
values
"""
    assert drive(cm, script).value == list(range(500))


def test_large_calls_and_replies_do_not_deadlock(cm, drive):
    script = "import asyncio\nsum(map(len, await asyncio.gather(*map(tools.echo, ['x' * 100_000] * 100))))"
    assert drive(cm, script).value == 10_000_000


def test_sync_tools_run_one_at_a_time(cm, drive):
    counter = [0]

    def bump():
        seen = counter[0]
        time.sleep(0.001)
        counter[0] = seen + 1

    assert drive(
        cm, "import asyncio\nawait asyncio.gather(*[tools.bump() for _ in range(100)])", tools=[bump]
    ).ok
    assert counter == [100]


def test_a_result_is_taken_before_the_next_call_can_change_it(cm):
    items = []

    def add():
        items.append(0)
        return items

    script = "import asyncio\nlist(map(len, await asyncio.gather(*[tools.add() for _ in range(300)])))"
    assert cm.run_sync(script, tools=[add]).value == list(range(1, 301))


def test_read_only_sync_tools_overlap_up_to_the_limit(cm, drive):
    barrier, inside, most = threading.Barrier(4, timeout=20), [], []

    def meet():
        inside.append(1)
        most.append(len(inside))
        barrier.wait()
        inside.pop()

    script = "import asyncio\nawait asyncio.gather(*[tools.meet() for _ in range(12)])"
    tools = [Tool.from_function(meet, read_only=True)]
    assert drive(cm, script, tools=tools, limits=Limits(concurrent_calls=4)).ok
    assert max(most) == 4


def test_async_tools_overlap(cm, drive):
    script = "import asyncio\n[await c for c in asyncio.as_completed([tools.nap(0.4), tools.nap(0)])]"
    assert drive(cm, script).value == [0, 0.4]


def test_tools_see_the_callers_context_and_cannot_change_it(cm, drive):
    user = contextvars.ContextVar("user")
    user.set("ada")

    def sync_tool():
        return user.set("x").old_value

    async def async_tool():
        return user.set("x").old_value

    script = "[tools.sync_tool(), tools.async_tool(), tools.async_tool()]"
    assert drive(cm, script, tools=[sync_tool, async_tool]).value == ["ada"] * 3
    assert user.get() == "ada"


def test_only_inline_and_async_tools_run_on_the_callers_thread(cm):
    async def on_loop():
        return threading.get_ident()

    tools = [on_loop, Tool.from_function(lambda: threading.get_ident(), name="inline", inline=True),
             Tool.from_function(lambda: threading.get_ident(), name="apart")]  # fmt: skip
    idents = asyncio.run(cm.run("[tools.on_loop(), tools.inline(), tools.apart()]", tools=tools)).value
    assert [ident == threading.get_ident() for ident in idents] == [True, True, False]


def test_blocking_runs_take_async_tools_of_either_kind(cm):
    async def on_asyncio():
        await asyncio.sleep(0)
        return id(asyncio.get_running_loop())

    async def on_trio():
        await trio.sleep(0)
        return 1

    first, second = (
        cm.run_sync("[tools.on_asyncio(), tools.on_trio()]", tools=[on_asyncio, on_trio]) for _ in "ab"
    )
    assert first.ok
    assert first.value == second.value
    detached = [Tool.from_function(tool).detached() for tool in (on_asyncio, on_trio)]
    result = trio.run(lambda: cm.run("[tools.on_asyncio(), tools.on_trio()]", tools=detached))
    assert result.value == first.value


@pytest.mark.parametrize(
    ("raised", "caught"),
    [
        (KeyError("k"), "KeyError"),
        (IndexError("k"), "LookupError"),
        (UnicodeError("k"), "ValueError"),
        (NotImplementedError("k"), "RuntimeError"),
        (ConnectionResetError("k"), "ConnectionResetError"),
        (ZeroDivisionError("k"), "Exception"),
        (SystemExit("k"), "Exception"),
        (StopIteration("k"), "Exception"),
    ],
)
def test_a_tools_error_is_a_tool_error_and_the_nearest_built_in(cm, raised, caught):
    def fail():
        raise raised

    script = f"try:\n    tools.fail()\nexcept {caught} as e:\n    return isinstance(e, ToolError), e.args"
    assert cm.run_sync(script, tools=[fail]).value == [True, ["k"]]
    assert __file__ not in cm.run_sync("tools.fail()", tools=[fail]).text


def test_a_result_that_cannot_be_sent_fails_clearly(cm):
    result = cm.run_sync("tools.odd()", tools=[Tool.from_function(lambda: {"a": object()}, name="odd")])
    assert "odd completed" in result.error.message
    assert "type object cannot be sent" in result.error.message


class Address(pydantic.BaseModel):
    city: str


@dataclasses.dataclass
class Stay:
    start: datetime.date
    address: Address


def test_rich_types_cross_in_their_json_form(cm):
    def book(stay: Stay, nights: tuple[int, int] = (1, 2)) -> Stay:
        return Stay(stay.start + datetime.timedelta(nights[1]), stay.address)

    script = "tools.book({'start': '2024-01-01', 'address': {'city': 'Oslo'}}, (0, 3))"
    assert cm.run_sync(script, tools=[book]).value == {"start": "2024-01-04", "address": {"city": "Oslo"}}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("to=5", "'to'"),
        ("", "missing its required argument 'to'"),
        ("**{'to': 'a', 'bdy': ''}", "'body'?"),
        ("'a', to='b'", "two values"),
        ("'a', 'b', 'c'", "3 positional"),
        ("to=object()", "cannot be sent"),
        ("to=None", "'to'"),
    ],
)
def test_a_bad_argument_never_reaches_the_tool(cm, desk, arguments, words):
    result = cm.run_sync(f"await tools.send({arguments})")
    assert (result.error.type, desk.sent) == ("TypeError", [])
    assert words in result.error.message


def test_what_a_partial_fixes_is_not_the_scripts_to_change(cm):
    def query(sql: str, tenant: str, **options):
        return tenant

    tools = [functools.partial(query, tenant="ours")]
    assert cm.run_sync("tools.query('q')", tools=tools).value == "ours"
    assert not cm.run_sync("tools.query('q', tenant='theirs')", tools=tools).ok


def schema_tool(name, **properties):
    return Tool(
        name=name,
        input_schema={"type": "object", "properties": properties},
        handler=lambda args: [name, args],
    )


def test_a_misspelt_key_is_refused_where_the_schema_is_silent_on_extra_keys(cm):
    tools = [schema_tool("edit", dryRun={"type": "boolean"})]
    assert "'dryRun'?" in cm.run_sync("if 1: await tools.edit(dry_run=True)", tools=tools).error.message
    assert "boolean" in cm.run_sync("await tools.edit(dryRun=1)", tools=tools).error.message
    assert cm.run_sync("await tools.edit(dryRun=True)", tools=tools).ok


def test_none_leaves_out_an_optional_argument_that_is_not_nullable(cm):
    tools = [schema_tool("read", head={"type": "number"}, tail={"type": ["number", "null"]})]
    assert cm.run_sync("tools.read(head=None, tail=None)", tools=tools).value == ["read", {"tail": None}]
    assert cm.run_sync("tools.send('a', body=None)").ok


def test_a_lone_dict_is_read_in_the_one_way_that_is_valid(cm):
    assert cm.run_sync("tools.echo({'other': 1})").value == {"other": 1}
    assert "cannot tell" in cm.run_sync("tools.echo({'v': 1})").error.message


def test_no_two_tools_share_a_spelling(cm):
    tools = [schema_tool(name) for name in ("read-file", "read_file", "git.show-log", "a-b", "a b", "import")]
    script = """[t()[0] for t in (tools["read-file"], tools.read_file, tools.git.show_log, tools.import_)]"""
    assert cm.run_sync(script, tools=tools).value == ["read-file", "read_file", "git.show-log", "import"]
    assert cm.run_sync("hasattr(tools, 'a_b'), dir(tools.git)", tools=tools).value == [False, ["show-log"]]
    with pytest.raises(ValueError, match="two tools are named 'get'"):
        cm.run_sync("1", tools=[schema_tool("get")])


def test_a_broken_schema_is_reported_by_name_and_the_other_tools_work(caplog):
    with CodeMode([schema_tool("bad", x={"$ref": "#/nowhere"}), schema_tool("good")]) as cm:
        assert "'bad'" in caplog.text
        assert "bad() cannot be called" in cm.run_sync("tools.bad()").error.message
        assert cm.run_sync("tools.good()").ok


def test_events_come_in_order_and_while_the_script_runs(cm, drive):
    events, printed = [], threading.Event()

    def on_event(event):
        events.append(event.text if event.type == "output" else (event.type, event.call.tool))
        printed.set()

    def saw_output():
        return printed.wait(20)

    result = drive(
        cm, "print('a')\nx = tools.saw_output()\ntools.get()\nx", tools=[saw_output], on_event=on_event
    )
    assert result.value is True
    assert events == [
        "a\n",
        *((kind, tool) for tool in ("saw_output", "get") for kind in ("call_started", "call_ended")),
    ]


def test_an_async_listener_is_awaited_and_its_error_is_the_callers(cm, drive):
    async def on_event(event):
        raise LookupError(event.text)

    with pytest.raises(LookupError, match="a"):
        drive(cm, "print('a')", on_event=on_event)


@pytest.mark.parametrize("library", [asyncio, trio])
@pytest.mark.parametrize(
    "script",
    ["import asyncio\nawait asyncio.gather(*[tools.note() for _ in range(10)])", "await tools.note()\n" * 10],
)
def test_each_async_call_has_a_task_and_a_context_of_its_own(cm, library, script):
    tasks, variable = [], contextvars.ContextVar("variable", default=0)

    async def note():
        tasks.append(asyncio.current_task() if library is asyncio else trio.lowlevel.current_task())
        variable.set(variable.get() + 1)
        return variable.get()

    result = anyio.run(lambda: cm.run(script, tools=[note]), backend=library.__name__)
    assert (len(set(tasks)), [call.result for call in result.calls]) == (10, [1] * 10)


def test_a_call_that_follows_quick_ones_can_wait_and_be_cancelled(cm, drive):
    script = "for n in range(9): await tools.echo(n)\nawait tools.nap(0.01)\nawait tools.nap(30)"
    result = drive(cm, script, limits=Limits(timeout=0.5))
    assert (result.status, [call.status for call in result.calls]) == ("timeout", ["ok"] * 10 + ["unknown"])


def test_sync_calls_in_a_row_are_each_made_once_and_in_order(cm, drive):
    made = []

    def save(n: int):
        made.append(n)
        if n % 7 == 3:
            raise ValueError(f"no {n}")
        return object() if n % 11 == 5 else [n] * (3000 if n % 13 == 0 else 1)

    script = """
import asyncio
found = await asyncio.gather(*[tools.save(n) for n in range(200)], return_exceptions=True)
[each[0] if type(each) is list else None for each in found]
"""
    result = drive(cm, script, tools=[save])
    assert made == list(range(200))
    assert result.value == [None if n % 7 == 3 or n % 11 == 5 else n for n in made]


def test_no_sync_call_starts_once_its_run_has_reported_it_as_never_started(cm):
    made, go_on, went_on = [], threading.Event(), threading.Event()

    def save(n: int):
        made.append(n)
        if n == 5:
            go_on.wait(30)
        if n > 5:
            went_on.set()

    def end_the_run(event):
        if event.type == "output":
            raise ZeroDivisionError

    script = """
import asyncio
calls = asyncio.gather(*[tools.save(n) for n in range(20)])
while await tools.count() < 6:
    pass
print("stop")
await calls
"""
    count = Tool("count", handler=lambda _: len(made), inline=True)
    with pytest.raises(ZeroDivisionError):
        cm.run_sync(script, tools=[save, count], on_event=end_the_run)
    go_on.set()
    assert not went_on.wait(0.2) and made == [0, 1, 2, 3, 4, 5]
