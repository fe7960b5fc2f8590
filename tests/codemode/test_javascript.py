"""JavaScript scripts, on each Node that is installed. `.ci/nodes` installs those that PATH does not have."""

import json
import math
import os
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from datetime import date
from pathlib import Path

import pytest

import sandbox
from codemode import CodeMode, Limits, Tool
from codemode.runtime.workers.node import find_node
from tests.conftest import require

NODES = Path(__file__).parents[2] / ".venv/nodes"
MIB = 2**20
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
QUICK = [Tool.from_function(lambda: 1, name="quick", inline=True)]
SLEEP = "const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));"


def node_of(version):
    path = shutil.which("node" if version == "path" else NODES / version / "bin/node")
    require(path, f"Node ({version}): run .ci/nodes")
    return find_node(path)


@pytest.fixture(scope="module", params=["path", "22", "latest"])
def node(request):
    return node_of(request.param)


@pytest.fixture(scope="module")
def js(node, _shared_desk):
    edit = Tool(
        name="files.edit-file",
        description="Edits a file",
        input_schema={"type": "object", "properties": {"dryRun": {"type": "boolean"}}},
        handler=lambda arguments: arguments,
    )
    with CodeMode([*_shared_desk.tools, edit], language="javascript", interpreter=node.path) as mode:
        yield mode


@pytest.fixture(scope="module")
def _shared_session(js):
    with js.session() as session:
        yield session


@pytest.fixture
def run(_shared_session, desk):
    """Starting a Node for each of these scripts would take most of the suite's time."""
    return _shared_session.run_sync


@pytest.fixture
def default_node():
    require(shutil.which("node"), "Node")


VALUES = {
    "1 + 1 // two": 2,
    "const one = 1\n{ one, two: 2 }": {"one": 1, "two": 2},
    "if (true)\n{ 5 }": None,
    "const half = 1; { half, whole: 2 } // the value": {"half": 1, "whole": 2},
    "`a\n{ b }`": "a\n{ b }",
    "  const y = `a:\n  b: 1`;\ny": "a:\n  b: 1",
    "```js\n  const z = `a\n  b`;\n  z\n```": "a\n  b",
    '"use strict"; return (function () { return this; })() === undefined': True,
    "#!/usr/bin/env node\nexport const n = 2; export {}; n": 2,
    "\ufeff```js\r\n  const n = 1;\r\n  n + 1\r\n```": 2,
    "async function main() { return await tools.get(); }\nmain();": {"a": 1},
    "await Promise.all([1, 2, 3].map((v) => tools.echo({ v })))": [1, 2, 3],
    "[await tools.send('a'), await tools.send({ to: 'b', body: undefined })]": ["sent to a", "sent to b"],
    "await callTool('files.edit-file', { dryRun: true })": {"dryRun": True},
    "[await tools.files.edit_file({ dryRun: null }), await tools['files.edit-file']()]": [{}, {}],
    "[Object.keys(tools.files), 'get' in tools, typeof tools.missing]": [["edit-file"], True, "undefined"],
    "try { await tools.boom(); } catch (e) { return [e instanceof ToolError, e.kind, e.message]; }": [
        True,
        "ValueError",
        "it broke",
    ],
    "(await Promise.allSettled([tools.boom()]))[0].reason": "ToolError: it broke",
    "[new Set([1]), new Date(0), new Map([['a', undefined]]), new (class { x = 1 })()]": [
        [1],
        "1970-01-01T00:00:00.000Z",
        {"a": None},
        {"x": 1},
    ],
    "const loop = [() => 1]; loop.push(loop); loop.map((part) => typeof part).concat([loop[0]])": [
        "function",
        "object",
        "[Function (anonymous)]",
    ],
    "const ring = {}; ring.self = ring; ring": {"self": "<ref *1> { self: [Circular *1] }"},
    "[new URL('/b', 'http://a').href, new TextEncoder().encode('é'), structuredClone([atob('YQ==')])]": [
        "http://a/b",
        "é".encode(),
        ["a"],
    ],
    "(await crypto.subtle.digest('SHA-256', new Uint8Array())).byteLength": 32,
    "new Date(0).toLocaleTimeString('en-GB', { timeZone: 'Asia/Tokyo' })": "09:00:00",
    """JSON.stringify(JSON.parse('{"id": 9007199254740993}'))""": '{"id":9007199254740993}',
    "JSON.stringify(['中', 2n ** 53n, -1n, '1'], null, 1)": '[\n "中",\n 9007199254740992,\n -1,\n "1"\n]',
    "({ $tag: 1, gone: undefined })": {"$tag": 1},
    "store('k', { n: 1n << 64n }); [load('k'), await load('none', 5)]": [{"n": 2**64}, 5],
    "[ALL_TOOLS.length, searchTools('edits a file')[0].name]": [7, "files.edit-file"],
    "(await describeTool(tools.send)).includes('to: string')": True,
}


def test_a_script_gives_what_it_returns_or_its_last_expression(run):
    for script, expected in VALUES.items():
        result = run(script)
        assert (result.status, result.value) == ("ok", expected), (script, result.text)


FAULTS = {
    "const a = 1;\nconst = 2": ("SyntaxError", 2, "Unexpected token"),
    "function f() {\n  return null.x;\n}\nf()": ("TypeError", 2, "return null.x;"),
    "\nawait tools.boom()": ("ToolError", 2, "it broke"),
    "for (let i = 0; i < 99; i++) await tools.get();\nawait tools.boom()": ("ToolError", 2, "it broke"),
    "for (let i = 0; i < 99; i++) tools.get();\nawait Promise.all([tools.boom()])": ("ToolError", 2, "broke"),
    "\ntools.boom();\nreturn 1": ("ToolError", 2, "it broke"),
    "\nPromise.reject(new RangeError('lost'));\nreturn 1": ("RangeError", 2, "lost"),
    "setTimeout(() => {\n  throw 'late';\n}, 1)": ("Error", 2, "late"),
    "class Mine extends Error {}\nthrow new Mine('a', { cause: new Error('b') })": ("Mine", 2, "by Error: b"),
    "function down() { down(); }\ndown()": ("RangeError", 1, "call stack"),
    "const { stack } = new Error();\nthrow new Error(stack.split('\\n', 2).join('\\n'))": (
        "Error",
        2,
        "Error",
    ),
    "await new Promise(() => {})": ("Error", None, "nothing is left to settle"),
    "\nprocess.exit(3)": ("Error", 2, "code 3"),
    "\nrequire('fs')": ("Error", 2, "`tools`"),
    "\nawait import('node:fs')": ("Error", 2, "`tools`"),
    "\nawait fetch('/')": ("Error", 2, "`tools`"),
    "\nimport { get } from 'functions'": ("SyntaxError", 2, "tools.get"),
    "await get()": ("ReferenceError", 1, "tools.get"),
    "if (true) await tools.gett()": ("TypeError", 1, "Did you mean tools.get?"),
    "if (true) await tools.file.edit_file()": ("TypeError", 1, "no tool named 'file'"),
    "await tools.files.edit_file({ dry_run: true })": ("TypeError", 1, "dryRun"),
    "JSON.parse(await tools.get())": ("SyntaxError", 1, "gave {a: number}"),
    "const rows = tools.get();\nrows.map(String)": ("TypeError", 2, "`await`"),
    "return { a: tools.get() }": ("TypeError", None, "`await`"),
    "function f() { await tools.get(); }": ("SyntaxError", 1, "`async`"),
    "await tools.echo({ v: 9007199254740993 })": ("RangeError", 1, "9007199254740993n"),
    "await tools.echo({ v: parseInt('9007199254740993') })": ("RangeError", 1, "use a BigInt"),
    "await tools.echo({ v: () => 1 })": ("TypeError", 1, "cannot be sent"),
    "await tools.echo({ v: 'x'.repeat(2 ** 24) })": ("RangeError", 1, "16 MiB"),
    "await tools.echo({ v: Array(1e6).fill(0) })": ("RangeError", 1, "1,000,000"),
    "let deep = []; for (let i = 0; i < 200; i++) deep = [deep]; deep": ("RangeError", None, "200 deep"),
    "await tools.echo({ v: new Date('soon') })": ("TypeError", 1, "invalid Date"),
    "await tools.echo({ v: new (class { get a() { return 1; } })() })": ("TypeError", 1, "cannot be sent"),
    "new Map([[1e20, 'a'], [10n ** 20n, 'b']])": ("TypeError", None, "two keys"),
    "new Map([[[true], 'a'], [[1], 'b']])": ("TypeError", None, "two keys"),
    "image('no image')": ("Error", 1, "no PNG"),
    "\nprocess.getBuiltinModule('fs').readFileSync(process.execPath)": ("Error", 2, "sandbox refused"),
}


def test_a_fault_has_its_type_its_line_and_a_remedy(run):
    for script, (kind, line, words) in FAULTS.items():
        result = run(script)
        assert result.status == "error", (script, result.text)
        assert (result.error.type, result.error.line) == (kind, line), (script, result.text)
        assert words in result.text and "guest/node" not in result.text, (script, result.text)


def test_data_crosses_both_ways_unchanged(run):
    deep = json.loads("[" * 190 + "]" * 190)
    values = [b"\0\xff", 10**30, -(2**53) - 1, 1e20, -math.inf, "\ud800😀", {1: "a", "1": "b"}, deep]
    values += [{"$tag": "int", "v": "1"}, {"__proto__": {"a": b"1"}}, "é" * MIB, ["中", 1e20]]
    result = run("await tools.echo({ v: values })", inputs={"values": values})
    assert result.value == values and list(map(type, result.value)) == list(map(type, values))
    for flat in ({"a": "\ud800"}, {"\ud800": 1}, {"a": math.inf}, {"a": 1e20}, {"a": True, "b": 0.5}):
        assert repr(run("flat", inputs={"flat": flat}).value) == repr(flat)
    assert math.isnan(run("await tools.echo({ v: NaN })").value)
    assert run("[values[0].constructor.name, typeof values[1]]").value == ["Uint8Array", "bigint"]


@pytest.mark.parametrize("clash", [{date(2024, 1, 31): 1, "2024-01-31": 2}, {math.nan: 1, float("nan"): 2}])
def test_two_keys_with_one_json_form_are_an_error(run, clash):
    tools = [
        Tool.from_function(lambda: clash, name="alone"),
        Tool.from_function(lambda: [clash, *range(5000)], name="listed"),
    ]
    for name in ("alone", "listed"):
        assert "same JSON form" in run(f"(await tools.{name}()).length", tools=tools).error.message
    assert run("apart.size", inputs={"apart": {1: 1, "1": 2}}).value == 2


def test_a_long_list_arrives_whole_and_leaves_nothing_in_the_next_reply(run):
    rows = [[number, b"x"] for number in range(5000)]
    script = "await Promise.all([tools.echo({ v: rows }), tools.echo({ v: [1] })])"
    assert run(script, inputs={"rows": rows}).value == [rows, [1]]


def test_output_is_whole_and_in_order(run):
    result = run(
        "console.log('%d', 1, {c: {d: 1}}); text({a: 1}); process.stdout.write('x'.repeat(1e6));"
        "console.error('\\ud800'); console.log(tools.get()); image(png)",
        inputs={"png": PNG},
    )
    assert result.stdout == '1 { c: { d: 1 } }\n{"a": 1}\n' + "x" * 10**6 + "{ a: 1 }\n"
    assert (result.stderr, result.images[0].data) == ("\ufffd\n", PNG)
    shown = run("console.log(Array(200).fill(7), [[[[[8]]]]])").stdout
    assert (shown.count("7"), shown.count("8")) == (200, 1)


def test_a_final_assignment_is_shown_when_there_is_nothing_else(run):
    assert run("const r = await tools.get()").text == 'r = {"a": 1}'
    assert "more)" in run("const huge = Array(2e6).fill(0)").text


def test_a_run_waits_for_its_calls_and_timers_but_not_for_the_loser_of_a_race(run, desk):
    script = f"{SLEEP} ['a', 'b'].forEach(async (to) => {{ await sleep(5); await tools.send({{ to }}); }}); 1"
    assert run(script).value == 1 and desk.sent == ["a", "b"]
    limits = Limits(timeout=20)
    assert run("console.log(await Promise.race([tools.get(), sleep(1e5)]))", limits=limits).ok
    lost = run("await Promise.race([tools.nap(100), sleep(50).then(() => 'late')])", limits=limits)
    assert (lost.value, lost.calls[0].status) == ("late", "unknown")
    assert run("setInterval(() => console.log('tick'), 50); 1", limits=limits).value == 1
    assert run("await sleep(80)").stdout == ""


def test_a_race_does_not_drop_what_was_only_started_beside_it(run, desk):
    script = f"""{SLEEP}
        sleep(50).then(() => tools.send({{ to: 'timer' }}));
        tools.nap(0.1).then(() => tools.send({{ to: 'call' }}));
        await Promise.race([tools.get(), sleep(1e5)])"""
    assert run(script, limits=Limits(timeout=20)).ok and sorted(desk.sent) == ["call", "timer"]
    wrapped = "await Promise.race(new Set([(async () => await tools.nap(100))(), sleep(5).then(() => 1)]))"
    assert run(wrapped, limits=Limits(timeout=20)).value == 1


@pytest.mark.parametrize(
    "chain", ["(function again() { setImmediate(again); })()", "const t = setTimeout(() => t.refresh(), 1)"]
)
def test_a_timer_that_renews_itself_ends_with_its_run(run, chain):
    assert run(f"{chain}; await tools.nap(0.02); throw 'stop'").error.message == "stop"
    assert run("new Promise((resolve) => setImmediate(resolve, 1))", limits=Limits(timeout=5)).value == 1


def test_races_may_share_one_deadline(run):
    script = f"""{SLEEP} const late = sleep(5);
        Promise.all([9, 99].map((seconds) => Promise.race([tools.nap(seconds), late])))"""
    assert run(script, limits=Limits(timeout=5)).value == [None, None]


def test_a_stream_of_calls_holds_up_no_timer(run):
    script = "let isDue = false; setTimeout(() => (isDue = true), 20); while (!isDue) await tools.quick()"
    assert run(script + "; 1", tools=QUICK).value == 1


def test_waiting_for_a_slow_reply_after_quick_ones_takes_no_cpu(run):
    quick = "for (let i = 0; i < 1000; i++) await tools.quick();"
    waits = "const before = process.cpuUsage(); await tools.nap(0.5); process.cpuUsage(before)"
    assert sum(run(quick + waits, tools=QUICK).value.values()) / 1e6 < 0.25
    assert "nothing is left to settle" in run(quick + "await new Promise(() => {})", tools=QUICK).text


def test_calls_that_overfill_the_socket_all_arrive_whole(run):
    script = "await Promise.all(texts.map((v) => tools.echo({ v })))"
    texts = [f"{number}é" * 2000 for number in range(500)]
    assert run(script, inputs={"texts": texts}).value == texts


def test_nothing_is_sent_after_exit_even_if_the_script_catches_it(run, desk):
    assert run("for (const to of 'ab') try { await tools.send({ to }); process.exit(0); } catch {}").ok
    assert desk.sent == ["a"]


def test_a_misspelt_tool_is_refused_before_any_call(run, desk):
    result = run("await tools.send({ to: 'a' });\nconst r = await tools.gett();")
    assert (result.error.line, desk.sent) == (2, []) and "tools.get?" in result.text
    assert run("if (!tools.gett) return 1;\nawait tools.gett();").value == 1
    assert run("if (!tools.gett) process.exit();\nawait tools.gett();").ok
    for no_guard in ("'return; throw; exit(); tools = 1'", "[1].map((n) => { return n; })"):
        assert not run(f"await tools.send({{ to: 'a' }});\n{no_guard};\nawait tools.gett()").ok
    assert not run("await tools.send({ to: 'a' });\nawait tools.send({ too: 'b' })").ok
    assert desk.sent == []


def test_a_resumed_script_repeats_no_call(run, desk):
    failed = run("await tools.send({ to: 'a' });\nnull.x")
    assert failed.error.line == 2 and 'send(to="a") completed' in failed.text
    assert not run("await tools.send({ to: 'a', body: `${Date.now()}` })", resume=failed).ok
    assert run("await tools.send({ to: 'a' })", resume=failed).value == "sent to a"
    assert desk.sent == ["a"]


def test_a_session_keeps_declarations_and_takes_them_again(js):
    with js.session() as session:

        def value(script):
            result = session.run_sync(script)
            assert result.ok, result.text
            return result.value

        value("""const rate = 2, {a, b: [c] = [3]} = await tools.get()
            let count
            for (var i = 0; i < 2; i++) var last = i
            class Box { size() { return scale(1) } }
            count = scale(1)
            function scale(n) { return n * rate }""")
        assert value("[a, c, count, i, last, new Box().size(), scale.name]") == [1, 3, 2, 2, 1, 2, "scale"]
        assert value("const rate = 5; let a = 'again'; [new Box().size(), a]") == [5, "again"]
        assert value("function scale(n) { return -n }; new Box().size()") == -1
        assert "constant" in session.run_sync("rate = 6").text
        assert not session.run_sync("const rate = await tools.boom(), never = 1").ok
        assert value("rate") == 5 and "never is not defined" in session.run_sync("never").text
        value("const process = 1, text = 'a', Promise = 2; JSON.stringify = JSON.parse = null")
        assert value("[text, await tools.echo({ v: 'b' })]") == ["a", "b"]
    assert js.run_sync("const tools = [1], text = 'a'; [typeof rate, text]").value == ["undefined", "a"]


def test_typescript_runs_where_node_strips_types(node, run):
    script = "interface Row { a: number }\nconst row: Row = await tools.get();\nreturn row.a as number"
    if not node.strips_types:
        assert "22.13" in run(script).text
        return
    assert run(script).value == 1
    assert run("new Set<string>(['a'])").value == ["a"]
    assert run("export const n: number = 1\nn").value == 1
    assert run("const m: number = 1\n{ m, k: 2 }").value == {"m": 1, "k": 2}
    assert run("type A = {\n  a: 1 };\n(null as any).x").error.line == 3
    assert run("let n: number = 1;\n\nlet m: = 2").error.line == 3
    assert "enum is not supported" in run("enum Colour { Red }").text


def test_a_timeout_keeps_the_output_and_names_the_line_that_waits(js):
    waiting = js.run_sync('// @options: {"timeout_ms": 300}\nconsole.log("a");\nawait tools.nap(9)')
    assert (waiting.status, waiting.stdout, waiting.calls[0].status) == ("timeout", "a\n", "unknown")
    assert waiting.error.line == 3
    busy = js.run_sync("console.log('a'); for (;;);", limits=Limits(timeout=0.3))
    assert (busy.status, busy.stdout) == ("timeout", "a\n")


def test_memory_runs_out_at_the_limit_and_not_before(js):
    limits = Limits(memory=192 * MIB)
    hoard = "const kept = []; for (let i = 0; i < {}; i++) kept[i % {}] = Array(2 ** 17).fill(0.5); 1"
    assert js.run_sync(hoard.format(400, 20), limits=limits).value == 1
    result = js.run_sync(hoard.format(800, 800), limits=limits)
    assert (result.status, result.limit) == ("limit", "memory")


def test_limits_cannot_be_caught_and_a_crash_harms_no_later_run(default_node, desk):
    with closing(CodeMode(desk.tools, language="javascript", limits=Limits(tool_calls=5, output=MIB))) as js:
        assert js.run_sync("for (;;) try { await tools.get(); } catch {}").limit == "tool_calls"
        assert js.run_sync("for (;;) console.log('x'.repeat(9999))").limit == "output"
        assert js.run_sync("process.abort()").status == "crashed"
        assert js.run_sync("1").value == 1


def test_the_gate_and_each_interface_work_as_for_python(default_node, desk, drive):
    with closing(
        CodeMode(desk.tools, language="javascript", ask=["send"], approve=lambda call: call.id == 1)
    ) as js:
        result = drive(js, "await tools.send({ to: 'a' }); await tools.send({ to: 'b' })")
    assert [call.status for call in result.calls] == ["ok", "denied"] and desk.sent == ["a"]


def test_each_backend_runs_node_with_only_the_files_that_the_policy_grants(node, backend, tmp_path):
    for name in ("granted", "secret"):
        (tmp_path / name).write_text(name)
    script = """const attempt = (action) => { try { return action(); } catch (error) { return error.code; } };
        const fs = process.getBuiltinModule("fs");
        [attempt(() => fs.readFileSync(`${folder}/granted`, "utf8")),
         attempt(() => fs.readFileSync(`${folder}/secret`, "utf8")),
         attempt(() => fs.writeFileSync(`${folder}/granted`, "")),
         attempt(() => process.getBuiltinModule("child_process").execFileSync(process.execPath, ["-v"]))]"""
    policy = sandbox.Policy.load("strict").grant(read=[tmp_path / "granted"])
    with closing(
        CodeMode(language="javascript", interpreter=node.path, backend=backend, policy=policy)
    ) as js:
        result = js.run_sync(script, inputs={"folder": str(tmp_path)})
    assert result.value == ["granted", *["ERR_ACCESS_DENIED"] * 3]
    assert result.isolation.backend == backend and result.isolation.layers[-1] == f"node {node.flag}"


def test_the_network_is_closed_unless_the_policy_opens_it(node, js):
    script = """new Promise((resolve) => process.getBuiltinModule("net").connect(port, "127.0.0.1")
        .on("connect", function () { this.destroy(); resolve("connected"); })
        .on("error", (error) => resolve(error.code)))"""
    policy = sandbox.Policy.load("strict").grant(network="allow")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        inputs = {"port": listener.getsockname()[1]}
        refusal = "ERR_ACCESS_DENIED" if node.guards_network else "EPERM"
        assert js.run_sync(script, inputs=inputs).value == refusal
        with closing(CodeMode(language="javascript", interpreter=node.path, policy=policy)) as online:
            assert online.run_sync(script, inputs=inputs).value == "connected"


def test_the_data_policy_gives_scratch_and_programs(default_node):
    script = """const path = `${process.env.TMPDIR}/note`;
        process.getBuiltinModule("fs").writeFileSync(path, "kept");
        String(process.getBuiltinModule("child_process").execFileSync("/bin/cat", [path]))"""
    with closing(CodeMode(language="javascript", policy="data")) as js:
        assert js.run_sync(script).value == "kept"


def test_without_a_usable_node_the_error_says_so(tmp_path):
    with pytest.raises(sandbox.SandboxUnavailable, match=r"needs Node.*install Node 20"):
        CodeMode(language="javascript", interpreter=tmp_path / "node").run_sync("1")
    with pytest.raises(sandbox.SandboxUnavailable, match="does not run as Node"):
        CodeMode(language="javascript", interpreter=sys.executable).run_sync("1")
    with pytest.raises(ValueError, match="packages"):
        CodeMode(language="javascript", packages=["numpy"]).run_sync("1")


def test_the_command_line_picks_the_language_from_the_file_name(tmp_path):
    require((NODES / "22/bin/node").exists(), "Node 22: run .ci/nodes")
    env = os.environ | {"PATH": f"{NODES / '22/bin'}:{os.environ['PATH']}"}
    script = tmp_path / "sum.ts"
    script.write_bytes(b"\xef\xbb\xbfconst n: number = 2;\r\nconsole.log(n + 1);\r\n")
    done = subprocess.run([sys.executable, "-m", "codemode", "run", script], env=env, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"3\n")


def test_a_worker_that_starts_from_bytecode_is_like_one_that_compiles(js, node, monkeypatch):
    """The first needs no zlib to unpack its parser, which is how this test tells the two apart."""
    script = """const unpacked = process.moduleLoadList.includes("NativeModule zlib");
        const frame = new Error().stack.split("\\n")[1];
        [unpacked, Math.random(), Object.keys(globalThis), Object.keys(process.env), process.argv, frame]"""
    first, second = (js.run_sync(script).value for _ in range(2))
    assert first[0] == (sys.platform != "linux") and first[1] != second[1]
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as on macOS
    with closing(CodeMode(language="javascript", interpreter=node.path)) as compiling:
        unpacked, _, *seen = compiling.run_sync(script).value
    assert unpacked and seen == first[2:]
