"""Whatever a script is put through, no effect happens twice, and no read misses a write before it."""

import pytest
from hypothesis import HealthCheck, example, given, seed, settings
from hypothesis import strategies as st

from codemode import CodeMode, Pause, Tool

WRITES = st.tuples(st.sampled_from(["save", "pay", "flaky", "timeout"]), st.integers(0, 5))
READ = st.just(("read", 0))
STEPS = st.one_of(READ, READ, WRITES, st.lists(WRITES | READ, min_size=2, max_size=3), st.just("fail"))
EDITS = st.tuples(st.sampled_from(["insert", "delete", "move"]), st.integers(0, 9), st.integers(0, 9), STEPS)
ROUNDS = st.tuples(
    st.none() | EDITS,
    st.lists(st.sampled_from(["yes", "yes", "later", "no"]), min_size=1, max_size=3),
    st.none() | st.integers(0, 5),  # how many lines are stored before the host dies
)
PRELUDE = """
import asyncio
done = set()
async def call(tool, n):
    before = set(done)
    try:
        got = await (tools.read() if tool == "read" else call_tool(tool, n=n))
    except (OSError, ToolError, RuntimeError):
        return
    if tool != "read":
        done.add(f"{tool}{n}")
    elif not before <= set(got):
        print("STALE", before, got, flush=True)
"""


class Died(Exception):
    pass


def script_of(steps):
    """A write that is named twice would be two effects by right, so only its first mention stays."""
    lines, seen = [], set()
    for step in steps:
        calls = []
        for call in [] if step == "fail" else step if isinstance(step, list) else [step]:
            if call[0] == "read" or call not in seen:
                seen.add(call)
                calls.append(f"call{call}")
        lines.append("1 / 0" if step == "fail" else f"await asyncio.gather({', '.join(calls)})")
    return PRELUDE + "\n".join(lines)


def edited(steps, kind, at, to, step):
    steps = steps.copy()
    if kind != "insert" and steps:
        step = steps.pop(at % len(steps))
    if kind != "delete":
        steps.insert(to, step)
    return steps


@pytest.fixture(scope="module")
def runner():
    with CodeMode() as cm:
        yield cm


@seed(1)
@settings(max_examples=80, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(STEPS, min_size=2, max_size=7), st.lists(ROUNDS, min_size=2, max_size=5))
@example([("read", 0), ("save", 1)], [(None, ["yes"], None), (("move", 0, 1, "fail"), ["yes"], None)])
def test_no_effect_is_repeated_and_no_read_is_stale(runner, steps, rounds):
    effects, tried, approved = [], set(), set()

    def writer(name):
        async def write(n: int):
            if name == "flaky" and n not in tried:
                tried.add(n)
                raise RuntimeError("not now")
            effects.append(f"{name}{n}")
            if name == "timeout":
                raise TimeoutError

        return Tool.from_function(write, name=name)

    tools = [*map(writer, ["save", "pay", "flaky", "timeout"])]
    tools.append(Tool.from_function(lambda: effects.copy(), name="read", read_only=True, inline=True))
    ledger = None
    for edit, answers, lifetime in rounds:
        steps, lines = edited(steps, *edit) if edit else steps, []

        def approve(call, answers=answers):
            answer = answers[call.arguments["n"] % len(answers)] if call.tool == "pay" else "yes"
            if answer == "later":
                raise Pause
            if answer == "yes":
                approved.add(f"{call.tool}{call.arguments['n']}")
            return answer == "yes"

        def store(line, lines=lines, lifetime=lifetime):
            if len(lines) == lifetime:
                raise Died
            lines.append(line)

        def hear(event):
            assert event.type != "output", event.text

        options = {} if lifetime is None else {"checkpoint": store}
        try:
            result = runner.run_sync(
                script_of(steps), tools=tools, approve=approve, resume=ledger, on_event=hear, **options
            )
            assert result.status in ("ok", "paused") or result.error.type == "ZeroDivisionError"
            ledger = result.ledger
        except RuntimeError as error:
            if not isinstance(error.__cause__, Died):
                raise
            ledger = "".join(lines) or ledger
        assert len(effects) == len(set(effects))
        assert set(effects) <= approved
