"""A JavaScript script ends as it would in Node, and `text` names whatever it began and did not finish."""

import json
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from codemode import CodeMode, Limits
from tests.codemode.test_javascript import SLEEP, node_of
from tests.conftest import BACKENDS, examples, require, require_backend

SIX = "for (let n = 0; n < 6; n++) tools.save(n);"
saved = []


def save(n: int) -> int:
    saved.append(n)
    return n


def allowed(n: int = 0) -> bool:
    return False


@pytest.fixture(
    scope="module",
    params=[*(("path", name) for name in BACKENDS), ("22", "auto"), ("latest", "auto")],
    ids="-".join,
)
def js(request, _shared_desk):
    """The Node on PATH on each backend, and each of the others on one."""
    version, backend = request.param
    tools = [save, allowed, _shared_desk.nap, _shared_desk.boom]
    options = {"interpreter": node_of(version).path, "backend": require_backend(backend)}
    with CodeMode(tools, language="javascript", limits=Limits(timeout=20), **options) as mode:
        yield mode


@pytest.fixture(scope="module")
def session(js):
    with js.session() as session:
        yield session


def outcome(runner, script):
    saved.clear()
    return runner.run_sync(f"{SLEEP}\n{script}"), list(saved)


FINISHED = {
    "setTimeout(() => tools.save({ n: 1 }), 30); await Promise.race([Promise.resolve(1)])": [1],
    "setTimeout(() => tools.save(1), 30); await Promise.race([tools.allowed(), sleep(1e5)])": [1],
    "const late = sleep(1e5); sleep(30).then(() => tools.save(1)); await Promise.race([late, 0])": [1],
    "await Promise.race([sleep(30).then(() => tools.save(1)), sleep(1)])": [1],
    "const p = sleep(30); p.then(() => tools.save(1)); await Promise.race([p, 0])": [1],
    "const p = sleep(30); await Promise.race([p, 0]); setTimeout(() => p.then(() => tools.save(1)), 5)": [1],
    "const put = () => tools.save(1); await Promise.race([(async () => { await sleep(9); put() })(), 0])": [
        1
    ],
    "await Promise.race([new Promise((go) => { setTimeout(() => go(tools.save(1)), 30) }), 0])": [1],
    "await Promise.race([(async () => { for (const n of [1, 2]) await tools.save(n) })(), sleep(0)])": [1, 2],
    "await Promise.race([tools.save(1), tools.save(2), tools.save(3)])": [1, 2, 3],
    "await Promise.any([sleep(30).then(() => tools.save(1)), 0])": [1],
    f"{SIX} await Promise.race([sleep(1), Promise.resolve(1)])": [*range(6)],
    f"{SIX} process.exit(0)": [*range(6)],
    "let n = 0; const t = setInterval(() => { tools.save(n); if (++n > 2) clearInterval(t) }); 1": [0, 1, 2],
    "setTimeout(() => tools.save(1), 1e5).unref(); setImmediate(() => tools.save(2)); 1": [2],
    "process.nextTick(() => tools.save(1)); queueMicrotask(() => tools.save(2)); 1": [1, 2],
    "process.on('exit', () => tools.save(1)); 1": [1],
    "process.on('exit', () => { tools.save(1); process.exit(0) }); process.exit()": [1],
    "process.once('beforeExit', async () => { await sleep(5); tools.save(await tools.save(1) + 1) })": [1, 2],
    "process.on('beforeExit', () => {}); clearTimeout(+setTimeout(() => {}, 1e5))": [],
    "process.on('uncaughtException', () => tools.save(1)); setTimeout(() => null.x); tools.boom(); 1": [1, 1],
    "process.on('unhandledRejection', () => tools.save(1)); tools.boom(); 1": [1],
}


def test_work_that_node_would_finish_is_finished(session):
    for script, expected in FINISHED.items():
        result, calls = outcome(session, f"{script}; return 1")
        assert (result.status, calls) == ("ok", expected), (script, result.text)
        if "sleep(0)]" in script or "sleep(1)" in script:
            continue  # So short a timer may lose its race, and is then rightly named as dropped.
        assert ("dropped" in result.text) == ("sleep(1e5)" in script or "unref" in script), (
            script,
            result.text,
        )


def test_a_fresh_worker_finishes_it_too(js):
    for script in (next(iter(FINISHED)), f"{SIX} process.exit(0)"):
        result, calls = outcome(js, script)
        assert (result.status, calls) == ("ok", FINISHED[script]), result.text


@pytest.mark.parametrize(
    "script",
    [
        "async () => await tools.save(1)",
        "async () => {\n  return tools.save(1);\n};",
        "(async function () { return tools.save(1) })",
        "// Saves.\nasync function () { return tools.save(1) }",
    ],
)
def test_a_script_that_is_only_a_function_is_called(session, script):
    assert session.run_sync(script).value == 1


LOSERS = [
    "Promise.race([tools.allowed(), sleep(1e5)])",
    "Promise.race([tools.allowed(), new Promise((_, no) => setTimeout(() => no(new Error('late')), 1e5))])",
    "Promise.race([0, (async function () { await sleep(1e5); throw new Error('late') })()])",
    "Promise.race([tools.nap(100), sleep(5)])",
    "Promise.race([tools.nap(100).then((n) => n + 1), sleep(5).then(() => 'late')])",
    "Promise.race([Promise.all([tools.nap(100), tools.nap(100)]), sleep(5)])",
    "Promise.race([(async () => tools.nap(100))(), sleep(5)])",
    "Promise.race([(async () => { const n = await tools.nap(100); return n.toFixed(1) })(), sleep(5)])",
]


def test_an_idle_loser_of_a_race_against_a_timer_is_dropped_and_named(js, session):
    for runner, race in [(js, LOSERS[-1]), *((session, race) for race in LOSERS)]:
        result, _ = outcome(runner, f"await {race}")
        assert result.ok and "losers of the race at line 2" in result.text, (race, result.text)
        assert ("nap(seconds=100)" in result.text) == ("nap" in race), (race, result.text)
    assert "race at line 1" in session.run_sync("await Promise.race([0, sleep(1e5)])").text


def test_what_an_exit_or_an_error_cuts_short_is_named(session):
    for ending in ("process.exit(0)", "process.exit(2)", "null.x"):
        result, calls = outcome(session, f"setTimeout(() => tools.save(1), 1e4);\nawait 0; {ending}")
        assert calls == [] and "timer set at line 2 (`setTimeout(() => tools.save(1), 1e4);`)" in result.text
    assert "nap(seconds=100)" in session.run_sync("tools.nap(100); process.exit(0)").text
    assert "interval set at line 1" in session.run_sync("setInterval(() => tools.save(1), 1e4); 1").text
    assert "`setImmediate`" in session.run_sync("setImmediate(() => tools.save(1)); process.exit()").text
    assert session.run_sync("clearImmediate(setImmediate(Date)); setTimeout(process.exit); 1").text == "1"
    assert "on 11 more lines" in session.run_sync("setTimeout(Date, 1e4);\n" * 30 + "process.exit()").text


def test_exit_listeners_and_codes_belong_to_one_run(session):
    listen = "process.on('exit', (code) => console.log(code));"
    assert session.run_sync(f"{listen} null.x").stdout == "1\n"
    assert session.run_sync(f"{listen} process.exitCode = 3").stdout == "3\n"
    assert not session.run_sync("process.on('exit', () => { process.exitCode = 4 }); 1").ok
    assert session.run_sync("setTimeout(() => process.exit(0), 5); 7").text == "7"
    assert session.run_sync("var ran = []; try { process.exit() } catch { ran = 1 } finally { ran = 2 }").ok
    assert session.run_sync("ran").text == "[]"


UNAWAITED = [
    "if (tools.allowed()) SAVE",
    "if (!tools.allowed()) {} else SAVE",
    "tools.allowed() && SAVE",
    "true && tools.allowed() && SAVE",
    "if (false || tools['allowed']()) SAVE",
    "if (callTool('allowed') ?? false) SAVE",
    "tools.allowed() ? SAVE : 0",
    "while (tools.allowed()) { SAVE; break }",
    "if (tools.allowed() !== false) SAVE",
    "if (!(tools.allowed() < 1)) SAVE",
    "if (Boolean(tools.allowed())) SAVE",
    "if (!tools.allowed().denied) SAVE",
    "const { denied } = tools.allowed(); if (!denied) SAVE",
    "const ok = tools.allowed(); if (ok) SAVE",
    "let may = tools.allowed().then((it) => it); if (may != false) SAVE",
    "async function check() { return await tools.allowed() }; if (check()) SAVE",
    "const ask = (n) => tools.allowed(n); if (ask(1)) SAVE",
    "for (const n of [1].filter((n) => tools.allowed(n))) SAVE",
    "if ([1].some(async (n) => await tools.allowed(n))) SAVE",
    "if ([1].every((n) => { return n > 0 && tools.allowed(n) })) SAVE",
]
PASSED_ON = [
    "if (!(await tools.allowed())) SAVE",
    "let cached; if (!cached) cached = tools.allowed(); if (cached) SAVE",
    "const cache = {}; cache.a ??= tools.allowed(); if (cache.a) SAVE",
    "let answer = tools.allowed(); answer = await answer; if (!answer) SAVE",
    "const one = tools.allowed(); if (![one].filter((other) => other !== one).length) SAVE",
    "const call = tools.allowed(); call.tag = 1; if (call.tag && call instanceof Promise) SAVE",
    "const ok = tools.allowed(); { const ok = true; if (ok) SAVE }",
    "const maybe = (n) => { if (n) return tools.allowed() }; if (!maybe(0)) SAVE",
    "if (((tools) => tools.includes(1) && true)([1])) SAVE",
    "const db = { find: async (test) => test() }; await db.find(async () => SAVE)",
    "!(async function () { SAVE })()",
]


def test_a_promise_is_never_taken_for_its_result(session):
    for script in UNAWAITED:
        result, calls = outcome(session, script.replace("SAVE", "await tools.save(1)"))
        assert result.error and (result.error.line, calls) == (2, []), script
        assert "`await`" in result.text, (script, result.text)
    for script in PASSED_ON:
        result, calls = outcome(session, script.replace("SAVE", "await tools.save(1)"))
        assert (result.status, calls) == ("ok", [1]), (script, result.text)
    assert session.run_sync("const earlier = tools.allowed(); 1").ok
    assert "`await`" in session.run_sync("if (earlier) await tools.save(1)").text


# Plain Node, with `save` stubbed in. It answers within a turn or so of the event loop, as the host does.
PLAIN = """const calls = [];
const tools = { save: (n) => { calls.push(n); return new Promise((answer) => setImmediate(answer, n)); } };
const { writeSync } = require("fs"), { emit } = process;
process.emit = function (event, ...args) {
  try { return emit.call(this, event, ...args); }
  finally { if (event === "exit") writeSync(2, `\\ncalls ${JSON.stringify(calls)}\\n`); }
};
(async () => { %s
})();"""

# In these, each # becomes a number of its own, and each @ some more of the script.
ACTIONS = st.sampled_from(["tools.save(#);", "await tools.save(#);", "console.log(#);", "await sleep(2);"])
DEFERRALS = st.sampled_from(
    [
        "setTimeout(async () => { @ }, 3);",
        "setTimeout(async () => { @ }, 1e5).unref();",
        "clearTimeout(setTimeout(async () => { @ }, 3));",
        "{ const t = setInterval(async () => { clearInterval(t); @ }, 2); }",
        "setImmediate(async () => { @ });",
        "process.nextTick(async () => { @ });",
        "queueMicrotask(async () => { @ });",
        "tools.save(#).then(async () => { @ });",
        "(async () => { @ })();",
        "try { await Promise.reject(#); } catch { @ } finally { console.log(#); }",
        "await Promise.race([(async () => { @ })(), sleep(1)]);",
        "await Promise.race([sleep(4).then(async () => { @ }), Promise.resolve(1)]);",
        "await Promise.race([tools.save(#), sleep(6)]); @",
        "{ const p = sleep(4); p.then(async () => { @ }); await Promise.race([p, 0]); }",
        "{ const p = tools.save(#); await Promise.race([p, sleep(0)]); p.then(async () => { @ }); }",
        "await Promise.any([(async () => { @ })(), sleep(3)]);",
        "await Promise.all([(async () => { @ })(), tools.save(#)]);",
    ]
)
BODIES = st.recursive(
    ACTIONS,
    lambda inner: (
        st.builds(lambda outer, body: outer.replace("@", body), DEFERRALS, inner)
        | st.lists(inner, min_size=2, max_size=3).map("\n".join)
    ),
    max_leaves=6,
)
LISTENERS = st.sampled_from(
    [
        "",
        "process.on('exit', (code) => { console.log('exit', code); tools.save(#); });",
        "process.once('beforeExit', async () => { await tools.save(#); console.log(#); });",
    ]
)
STOPS = st.sampled_from(
    ["process.exit(0);", "process.exit(3);", "throw new Error('stop');", "Promise.reject(new Error('stop'));"]
)
# How far other work gets before a stop depends on the clock, in Node too. So a script stops either before
# the event loop first turns, or once that has run dry.
SCRIPTS = st.one_of(
    st.builds("{}\n{}\n{}".format, LISTENERS, BODIES, st.sampled_from(["", "process.exitCode = 2;"])),
    st.builds("{}\n(async () => {{ {} }})();\n{}".format, LISTENERS, BODIES, STOPS),
    st.builds("{}\nprocess.once('beforeExit', () => {{ tools.save(#); {} }});".format, BODIES, STOPS),
)


def test_generated_scripts_do_what_they_do_in_plain_node():
    require(path := shutil.which("node"), "Node")

    @settings(
        max_examples=examples(40),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(SCRIPTS, st.integers(0, 3))
    def compare(template, place):
        first, *rest = f"{template}\nreturn 1;".split("#")
        script = first + "".join(f"{number}{part}" for number, part in enumerate(rest))
        plain = subprocess.run(
            [path, "-"], input=PLAIN % f"{SLEEP}\n{script}", capture_output=True, text=True, timeout=30
        )
        expected = json.loads(plain.stderr.partition("\ncalls ")[2].partition("\n")[0])
        result, calls = outcome(session if place else js, script)
        assert result.ok == (plain.returncode == 0), result.text
        assert sorted(call.arguments["n"] for call in result.calls) == sorted(expected), result.text
        missing = set(expected) - set(calls)
        assert all(f"save(n={number})" in result.text for number in missing), result.text
        assert not missing or not result.ok or "losers of the race" in result.text
        if sorted(result.stdout.splitlines()) != sorted(plain.stdout.splitlines()):
            assert "losers of the race" in result.text, (result.text, plain.stdout)
            assert set(result.stdout.splitlines()) < set(plain.stdout.splitlines())

    with CodeMode([save], language="javascript", limits=Limits(timeout=20)) as js, js.session() as session:
        compare()


@pytest.mark.parametrize(
    "use", ["'x' + a[0]", "`${a[0]}`", "a.join()", "a[0].toString()", "a[0] * 2", "JSON.stringify({v: a[0]})"]
)
def test_a_calls_promise_refuses_to_become_text_or_json(session, use):
    saved.clear()
    result = session.run_sync(f"var a = [tools.allowed()];\nawait tools.save(String({use}).length)")
    assert (result.error.type, result.error.line, saved) == ("TypeError", 2, [])
    assert "put `await` before it" in result.text
    assert session.run_sync(f"var a = [await tools.allowed()];\n{use}").ok


def test_any_other_promise_becomes_text_as_in_node_and_is_named(session):
    result = session.run_sync("var a = [1].map(async () => await tools.allowed());\na + JSON.stringify(a)")
    assert result.value == "[object Promise][{}]"
    assert "A promise became text or JSON at line 2" in result.text
    assert session.run_sync("console.log('%s', Promise.resolve(1))").text == "Promise { 1 }"


def test_a_failure_is_left_unsaid_only_if_the_script_caught_it(js):
    assert js.run_sync("try { await tools.boom() } catch {}; 1").text == "1"
    for swallower in ("Promise.all([tools.boom(), tools.boom()])", "Promise.race([1, tools.boom()])"):
        assert "- boom() failed" in js.run_sync(f"try {{ await {swallower} }} catch {{}}; 1").text
