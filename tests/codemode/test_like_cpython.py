"""Scripts built at random make the same calls and print the same lines as they do in plain CPython."""

import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codemode import CodeMode, Limits
from tests.conftest import examples

PRELUDE = """
import atexit, sys, threading, time, weakref
def say(*words): sys.stdout.write(" ".join(map(str, words)) + "\\n")
def work(n, seconds=0.01):
    time.sleep(seconds)
    say("thread", tools.save(n))
def last_words(n): say("main ending", tools.save(n))
class Thing:
    def __init__(self, n): self.n = n
    def __del__(self): say("finalized", tools.save(self.n))
class Plain: pass
default = None
"""
POOL = "from concurrent.futures import ThreadPoolExecutor as Pool\n"
# In each piece, N stands for a number of its own, so N1 and N2 are too.
ANYWHERE = [
    "say('main', N)",
    "threading.Thread(target=work, args=[N]).start()",
    "threading.Timer(0.02, work, [N]).start()",
    "threading.Thread(target=lambda: (work(N1), threading.Timer(0.01, work, [N2]).start())).start()",
    "threading.Thread(target=work, args=[N, 60], daemon=True).start()",
    "t = threading.Timer(60, work, [N]); t.start(); t.cancel()",
    POOL + "poolN = Pool(2)\nfor n in N1, N2, N3: poolN.submit(work, n)",
    POOL + "Pool(1).submit(work, N1); Pool(1).submit(tools.save, N2)",
    POOL + "poolN = Pool(1)\npoolN.submit(time.sleep, 0.3).add_done_callback(lambda _: work(N))",
    POOL + "with Pool(2) as pool: say('main', list(pool.map(tools.save, [N1, N2])))",
]
AT_EXIT = [
    "atexit.register(last_words, N)",
    "global plainN; plainN = Plain(); weakref.finalize(plainN, last_words, N)",
    "global thingN; thingN = Thing(N)",
    "Plain.heldN = Thing(N)",
    "global loopN; loopN = Thing(N); loopN.me = loopN",
    "def genN():\n    try: yield\n    finally: say('closed', N)\nglobal gN; gN = genN(); next(gN)",
]
BLOCKING = ["say('main', tools.save(N))"]
LOSER = "async def loseN():\n    try: await tools.save(N1); await aio.sleep(60); await tools.save(N2)\n"
LOSER += "    finally: say('cancelled', N)\n"
AWAITING = [
    "say('main', await tools.save(N))",
    "say('main', await aio.gather(tools.save(N1), tools.save(N2)))",
    "say('main', await aio.to_thread(tools.save, N))",
    "await aio.sleep(0)",
    "scheduledN = aio.create_task(tools.save(N))",
    "t = aio.create_task(tools.save(N)); t.cancel(); say('main', t.cancelling())",
    "aio.get_running_loop().run_in_executor(default, work, N)",
    "try: await aio.wait_for(tools.slow(N), 0.001)\nexcept TimeoutError: say('main late')",
    "say('main', await aio.wait_for(tools.save(N), 60))",
    LOSER + "taskN = aio.create_task(loseN())",
    LOSER + "racersN = aio.create_task(loseN()), aio.create_task(tools.save(N3))\n"
    "done, _ = await aio.wait(racersN, return_when=aio.FIRST_COMPLETED)\nsay('main', done.pop().result())",
    "racersN = aio.create_task(tools.slow(N)), aio.create_task(aio.sleep(0))\n"
    "await aio.wait(racersN, return_when=aio.FIRST_COMPLETED)",
    "async def tidyN():\n    try: await aio.sleep(60)\n    finally: say('tidied', await tools.save(N))\n"
    "taskN = aio.create_task(tidyN())",
    "async with aio.TaskGroup() as g: g.create_task(tools.save(N1)); g.create_task(tools.save(N2))",
]
ENDINGS = ["pass", "sys.exit()", "sys.exit(0)", "sys.exit(3)", "raise ValueError", "raise KeyboardInterrupt"]
FORMS = {
    "blocking": "{body}",
    "top-level await": "import asyncio as aio\nawait aio.sleep(0)\n{body}",
    "hidden import": "await tools.save(0)\naio = __import__('asyn' + 'cio')\n{body}",
    "asyncio.run": "import asyncio as aio\nasync def main():\n{indented}\naio.run(main())",
}


@st.composite
def scripts(draw):
    """A script, whether it is for a session, and the calls that it schedules and never awaits."""
    form, in_session = draw(st.sampled_from(list(FORMS))), draw(st.booleans())
    choices = ANYWHERE + (BLOCKING if form == "blocking" else AWAITING) + ([] if in_session else AT_EXIT * 2)
    pieces = draw(st.lists(st.sampled_from(choices), min_size=1, max_size=7))
    numbered = {100 + n: piece.replace("N", str(100 + n)) for n, piece in enumerate(pieces)}
    body = "\n".join([*numbered.values(), draw(st.sampled_from(ENDINGS))])
    scheduled = {n for n, piece in numbered.items() if piece.startswith("scheduled")}
    return (
        PRELUDE + FORMS[form].format(body=body, indented=textwrap.indent(body, "    ")),
        in_session,
        scheduled,
    )


def in_cpython(script):
    """Whether it succeeded, its output and its calls."""
    start = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); __import__('plain_python').run()"
    with tempfile.TemporaryFile("a+") as log:
        command = [sys.executable, "-I", "-S", "-B", "-c", start, script, str(log.fileno())]
        ended = subprocess.run(command, pass_fds=[log.fileno()], capture_output=True, text=True, timeout=50)
        log.seek(0)
        return ended.returncode == 0, ended.stdout, sorted(map(int, log))


def lines_of(output):
    """The main thread's lines in their order, and all the lines in any."""
    lines = output.splitlines()
    return [line for line in lines if line.startswith("main")], sorted(lines)


@pytest.fixture(scope="module")
def mode():
    async def save(n: int):
        return n

    async def slow(n: int):
        await anyio.sleep(0.1)
        return n

    with CodeMode([save, slow], limits=Limits(timeout=50)) as cm:
        yield cm


@settings(max_examples=examples(50), deadline=None, derandomize=True)
@given(scripts())
def test_the_calls_and_the_output_are_those_of_cpython(mode, drawn):
    script, in_session, scheduled = drawn
    if in_session:
        with mode.session() as session:
            result = session.run_sync(script)
    else:
        result = mode.run_sync(script)
    ok, output, calls = in_cpython(script)

    assert result.status == ("ok" if ok else "error"), result.text
    assert lines_of(result.stdout) == lines_of(output)
    assert not result.stderr
    made = sorted(call.arguments["n"] for call in result.calls)
    # The one difference that is meant: a call that was scheduled is made, though an exit comes first.
    assert [n for n in made if n in calls or n not in scheduled] == calls
    for call in result.calls:
        assert call.status == "ok" or call.tool in result.text
    if ok and "aio.run(" not in script:
        assert scheduled <= {call.arguments["n"] for call in result.calls if call.status == "ok"}
    elif not scheduled <= set(made):
        assert "cancelled before it was made" in result.text
