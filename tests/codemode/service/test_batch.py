import json
import os
import pty
import subprocess
import sys
import threading
from contextlib import suppress
from resource import RLIMIT_FSIZE, setrlimit

import psutil
import pytest

import sandbox
from codemode import Limits, Tool
from codemode.runtime.concurrency.cores import cores
from codemode.service.batch import files, run_batch
from codemode.service.batch.host import shares
from codemode.verify.scene import soon

BATCH = [sys.executable, "-m", "codemode", "batch"]
TOOLS = """
import os, pathlib, time
from codemode import Tool

def host_pid() -> int:
    print("noise")
    return os.getpid()

def is_open() -> bool:
    return pathlib.Path(__file__).with_name("open").exists()

def die(once: bool) -> None:
    mark = pathlib.Path(__file__).with_name("died")
    if not (once and mark.exists()):
        mark.touch()
        os._exit(9)

def pay(n: int, hangs: bool = False) -> int:
    with pathlib.Path(__file__).with_name("paid").open("a") as file:
        print(n, file=file)
    while hangs and not is_open():
        time.sleep(0.05)
    return n

TOOLS = [pay, *(Tool.from_function(each, read_only=True) for each in (host_pid, is_open, die))]
"""
# A line that 0.1.0 wrote, for the first of the scripts "1" and "2".
FIRST_RELEASE = (
    '{"format": 1, "batch": "5a91df42497cfba7", "line": 1, "id": 0, "ok": true, "status": "ok", "value": 1, '
    '"stdout": "", "stderr": "", "error": null, "limit": null, "calls": [], "images": [], "usage": '
    '{"wall_time": 0.0016, "cpu_time": 0.0002, "peak_memory": 8105984}, "isolation": {"backend": "bwrap", '
    '"layers": ["namespaces", "mounts", "seccomp", "python -I -S"]}, "text": "1"}\n'
)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    return ["--tools", tmp_path / "tools.py"]


def write(path, scripts):
    path.write_text("".join(json.dumps({"id": n, "script": s}) + "\n" for n, s in enumerate(scripts)))


def results(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda result: result["line"])


def batch(*args, **options):
    return subprocess.run([*BATCH, *args], capture_output=True, text=True, timeout=60, **options)


def test_each_line_gets_its_result_whatever_its_script_does(source, output):
    tasks = [
        {"id": "a", "script": "print('\u2028')\ntools.double(n=n)", "inputs": {"n": 21}, "metadata": [1]},
        {"id": "a", "script": "1/0", "inputs": None},
        {"id": 10**30, "script": "import os; os.abort()"},
        {"id": {"k": 1}, "script": '# @options: {"timeout_ms": 50}\nwhile True: pass'},
        {"id": None, "script": "tools.double(n=1); tools.double(n=1)"},
        {"id": 5, "script": "x != x, b'hi'", "inputs": {"x": float("nan")}},
    ]
    source.write_text("\n".join(map(json.dumps, tasks)))

    def double(n: int) -> int:
        return 2 * n

    summary = run_batch(source, output, tools=[double], limits=Limits(tool_calls=1))
    found = results(output)
    assert [result["id"] for result in found] == [task["id"] for task in tasks]
    assert [result["status"] for result in found] == ["ok", "error", "crashed", "timeout", "limit", "ok"]
    assert summary.statuses == {"ok": 2, "error": 1, "crashed": 1, "timeout": 1, "limit": 1}
    first = found[0]
    assert (first["format"], first["value"], first["stdout"], first["metadata"]) == (1, 42, "\u2028\n", [1])
    assert found[-1]["value"] == [True, "aGk="]


def test_bad_lines_are_reported_by_number_and_the_rest_go_on(source, output):
    bad = {
        b"{nope": "not valid JSON",
        b'{"id": 1, "script": "1"}\r{"id": 2, "script": "2"}': "carriage return",
        b"[": "JSON array",
        '{"id":\xa01}'.encode(): "U+00A0 (no-break space)",
        b"[1]": "one JSON object",
        b'{"id": 1}': "`script`",
        b'{"id": 1, "script": "1", "input\\u001b": {}}': "`input\\x1b`",
        b'{"id": 1, "script": "1", "inputs": {"a b": 1}}': "'a b'",
        b'{"id": "\xe9", "script": "1"}': "UTF-8",
        b"[" * 100_000: "nested",
    }
    source.write_bytes(b"\n".join([b"", *bad, b'{"id": "good", "script": "7"}']))
    done = batch(source, "-o", output)
    assert done.returncode == 1
    for number, cause in enumerate(bad.values(), 2):
        assert any(f"line {number}: " in line and cause in line for line in done.stderr.splitlines())
    assert "11 lines: 1 ok, 10 bad." in done.stderr
    assert [(result["id"], result["line"]) for result in results(output)] == [("good", 12)]


def test_a_line_past_the_limit_is_passed_over_whole(source, output, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 100)
    write(source, ["1", "#" * 500, "3"])
    bad = []
    run_batch(source, output, on_bad_line=bad.append)
    assert [(line.number, "at most" in line.problem) for line in bad] == [(2, True)]
    assert [result["value"] for result in results(output)] == [1, 3]


def test_a_bom_and_crlf_make_no_difference_even_to_resuming(source, output):
    write(source, ["1", "2"])
    run_batch(source, output)
    source.write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", b"\r\n") + b" \r\n")
    summary = run_batch(source, output)
    assert (summary.total, summary.resumed) == (2, 2)


@pytest.mark.parametrize("processes", ["1", "2"])
def test_after_a_kill_the_same_command_loses_and_doubles_nothing(source, output, tools, processes):
    held_back = "import time\nwhile not tools.is_open(): time.sleep(0.05)\n"
    write(source, [f"{held_back if n == 3 or n >= 30 else ''}{n} * 2" for n in range(60)])
    args = [source, "-o", output, *tools, "--processes", processes, "--workers", "4"]
    with psutil.Popen([*BATCH, *args]) as first:
        try:
            assert soon(lambda: output.exists() and output.read_bytes().count(b"\n") >= 20, 30)
            with pytest.raises(ValueError, match="another batch is writing"):
                run_batch(source, output)
            children = first.children(recursive=True)
        finally:
            first.kill()
    assert soon(lambda: not any(map(is_alive, children)), 30)
    before = output.read_bytes()
    source.with_name("open").touch()
    done = batch(*args)
    assert done.returncode == 0 and "60 lines: 60 ok." in done.stderr and "done earlier" in done.stderr
    assert output.read_bytes().startswith(before)
    assert [(result["id"], result["value"]) for result in results(output)] == [(n, 2 * n) for n in range(60)]


@pytest.mark.parametrize("processes", ["1", "2"])
def test_after_a_kill_no_call_is_made_twice(source, output, tools, processes):
    wait = "import time\nwhile not tools.is_open(): time.sleep(0.05)"
    write(
        source,
        [
            f"a = tools.pay(1)\ntools.pay(2)\n{wait}\na + tools.pay(3)",
            "try: tools.pay(4, hangs=True)\nexcept ToolError: pass",
        ],
    )
    args = [source, "-o", output, *tools, "--processes", processes, "--workers", "4"]
    paid, ledgers = source.with_name("paid"), output.with_name("out.jsonl.ledgers")
    with subprocess.Popen([*BATCH, *args]) as first:
        try:  # A ledger has a heading, and two lines for each call.
            assert soon(lambda: paid.exists() and len(paid.read_text().split()) == 3, 30)
            assert soon(lambda: (ledgers / "1.ledger").read_text().count("\n") == 5, 30)
        finally:
            first.kill()
    source.with_name("open").touch()
    with (ledgers / "1.ledger").open("a") as file:
        file.write('{"codemode_ledger":1,"sha')
    with pytest.raises(ValueError, match=r"\.ledger was made under other settings: tools"):
        run_batch(source, output)
    assert batch(*args).returncode == 0
    resumed, in_doubt = results(output)
    assert sorted(paid.read_text().split()) == ["1", "2", "3", "4"] and not ledgers.exists()
    assert (resumed["value"], resumed["calls"][0]["status"]) == (4, "replayed")
    assert not in_doubt["ok"] and "may have taken effect" in in_doubt["text"]


def test_removing_the_output_starts_every_script_again(source, output):
    paid = []

    def interrupt(summary):
        if paid:
            raise KeyboardInterrupt

    write(source, ["import time\nif tools.pay() == 1: time.sleep(30)"])
    tools = [Tool("pay", handler=lambda _: paid.append(1) or len(paid))]
    with pytest.raises(KeyboardInterrupt):
        run_batch(source, output, tools=tools, on_progress=interrupt)
    output.unlink()
    assert (run_batch(source, output, tools=iter(tools)).statuses, paid) == ({"ok": 1}, [1, 1])


def test_an_output_goes_on_only_under_the_same_settings(source, output, tmp_path):
    def one():
        return 1

    same = {"limits": Limits(timeout=9), "tools": [one]}
    write(source, ["1", "2"])
    run_batch(source, output, **same)
    output.write_bytes(first := output.read_bytes().splitlines(keepends=True)[0])
    changes = {
        "limits": Limits(timeout=8),
        "tools": [Tool.from_function(lambda: 2, name="one")],
        "policy": sandbox.Policy.load("strict").grant(read=tmp_path),
        "language": "javascript",
        "packages": ["numpy"],
        "interpreter": "/usr/bin/python3",
        "mcp_servers": {"a": {"command": "false"}},
        "deny": "one",
    }
    for name, value in changes.items():
        with pytest.raises(ValueError, match=f"other settings: {name.replace('deny', 'rules')} was"):
            run_batch(source, output, **same | {name: value})
    assert output.read_bytes() == first
    assert run_batch(source, output, **same, policy="strict", language="python", workers=1).resumed == 1
    output.write_bytes(first)
    run_batch(source, output, mix_settings=True)
    assert sorted(len(result["settings"]) for result in results(output)) == [0, 2]


def test_an_output_of_the_first_release_goes_on(source, output):
    write(source, ["1", "2"])
    output.write_text(FIRST_RELEASE)
    assert run_batch(source, output, limits=Limits(timeout=9)).resumed == 1
    assert [(result["format"], result["value"]) for result in results(output)] == [(1, 1), (1, 2)]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(("kept", "whole"), [(1, 1), (70, 1), (-2, 1), (-1, 2)])
def test_only_a_result_that_a_kill_cut_short_is_made_again(source, output, kept, whole):
    write(source, ["1", "2"])
    run_batch(source, output)
    first, second = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(first + second[:kept])
    assert run_batch(source, output).resumed == whole
    assert [result["value"] for result in results(output)] == [1, 2]


def test_an_interrupted_batch_records_nothing_for_the_scripts_that_it_kills(source, output):
    write(source, ["1", "import time; time.sleep(30)"])

    def interrupt(summary):
        if summary.finished:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_batch(source, output, on_progress=interrupt)
    assert soon(lambda: not any(t.name.startswith("codemode-batch") for t in threading.enumerate()), 30)
    assert [result["status"] for result in results(output)] == ["ok"]


def test_the_output_of_anything_else_is_left_as_it_is(source, output):
    write(source, ["1", "2"])
    run_batch(source, output)
    own = output.read_bytes()
    write(source, ["1", "3"])
    for content, cause in [
        (own, "different input"),
        (own.replace(b"\n", b"\r"), "not a batch's result"),
        (own[:100], "not a batch's result"),
        (own.replace(b'"format": 1', b'"format": 2'), "format 2"),
        (b"my notes", "not a batch's result"),
        (source.read_bytes(), "not a batch's result"),
    ]:
        output.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            run_batch(source, output)
        assert output.read_bytes() == content


def test_the_input_is_refused_as_the_output_under_any_name(source, output):
    write(source, ["1"])
    before = source.read_bytes()
    output.symlink_to(source)
    with pytest.raises(ValueError, match="is the input"):
        run_batch(source, output)
    assert source.read_bytes() == before


def test_an_output_with_no_room_is_named_and_the_batch_goes_on_later(source, output):
    write(source, [f"print('x' * 5000); {n}" for n in range(40)])
    done = batch(source, "-o", output, preexec_fn=lambda: setrlimit(RLIMIT_FSIZE, (100_000, 100_000)))
    assert done.returncode == 2 and f"cannot write {output}: File too large" in done.stderr
    assert run_batch(source, output).resumed > 0
    assert [result["value"] for result in results(output)] == list(range(40))


def test_an_input_that_changes_under_the_batch_stops_it(source, output):
    write(source, ["1"] * 50)
    with pytest.raises(ValueError, match="changed while"):
        run_batch(source, output, on_progress=lambda now: now.finished and write(source, ["22"] * 50))
    assert {result["value"] for result in results(output)} == {1}


def test_pipes_carry_only_results_and_each_process_has_its_own_tools(source, tools):
    write(source, ["import time; time.sleep(0.05); tools.host_pid()"] * 40)
    done = batch("-", "-o", "-", *tools, "--processes", "2", "--workers", "2", input=source.read_text())
    pids = [json.loads(line)["value"] for line in done.stdout.splitlines()]
    assert (len(pids), len(set(pids))) == (40, 2)


def test_a_lost_host_is_replaced_but_a_line_that_keeps_killing_hosts_is_named(source, output, tools):
    write(source, ["1", "tools.pay(1); tools.die(once=True)", "3"])
    done = batch(source, "-o", output, *tools, "--processes", "2")
    assert "3 ok" in done.stderr and "Lost 1 host" in done.stderr
    assert [result["id"] for result in results(output)] == [0, 1, 2]
    assert source.with_name("paid").read_text() == "1\n"

    write(source, ["tools.die(once=False)"])
    done = batch(source, "-o", "-", *tools, "--processes", "2")
    assert done.returncode == 2 and "died while they held line 1" in done.stderr


def test_a_fault_in_another_process_is_raised_here(source, output):
    write(source, ["1"])
    with pytest.raises(ValueError, match="language must be"):
        run_batch(source, output, processes=2, language="cobol")
    with pytest.raises(ValueError, match="module that can be imported"):
        run_batch(source, output, processes=2, tools=[lambda: 1])


def test_a_fault_of_the_machine_stops_the_batch_and_keeps_the_results_before_it(source, output, tmp_path):
    (folder := tmp_path / "logs").mkdir()

    def move_the_log():
        if not (tmp_path / "moved").exists():
            folder.rename(tmp_path / "moved")

    write(source, ["1", "2", "tools.move_the_log()", "4"])
    options = {"tools": [Tool.from_function(move_the_log, read_only=True)], "audit_log": folder / "log"}
    with pytest.raises(OSError, match="audit log"):
        run_batch(source, output, workers=1, **options)
    assert [result["line"] for result in results(output)] == [1, 2]
    folder.mkdir()
    assert run_batch(source, output, **options).statuses == {"ok": 4}


def test_a_grant_that_has_gone_is_blamed_on_no_line(source, output, tmp_path, backend, language):
    (folder := tmp_path / "granted").mkdir()
    # Sandboxes that were started before it went may still work.
    write(source, ["await tools.remove()", *["1"] * 20])
    options = {
        "policy": sandbox.Policy.load("data").grant(read=folder),
        "backend": backend,
        "language": language,
    }
    tools, bad = [Tool.from_function(lambda: folder.rmdir(), name="remove")], []
    with pytest.raises(sandbox.PolicyError, match="granted"):
        run_batch(source, output, workers=1, tools=tools, on_bad_line=bad.append, **options)
    assert not bad and {result["status"] for result in results(output)} == {"ok"}


def test_a_terminal_shows_a_progress_bar(source, output):
    write(source, ["1"] * 3)
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen([*BATCH, source, "-o", output], stderr=theirs, env={**os.environ, "TERM": "xterm"}):
        os.close(theirs)
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                shown += data
    assert b"3/3" in shown and b"3 lines: 3 ok." in shown


@pytest.mark.parametrize(
    ("cores", "workers", "hosts"), [(2, None, 1), (6, None, 2), (64, 100, 16), (64, 3, 3)]
)
def test_a_machine_is_divided_with_nothing_left_over(cores, workers, hosts):
    parts = shares(cores, workers, None)
    assert len(parts) == hosts and all(part.workers for part in parts)
    assert sum(part.cores for part in parts) == cores
    assert sum(part.workers for part in parts) == (workers or cores)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_large_result_is_one_line_of_ascii(source, output, processes):
    write(source, ["print('\\u2028😀' * 50_000)\n{n: 'é' for n in range(20_000)}", "1"])
    run_batch(source, output, processes=processes)
    large, small = results(output)
    assert output.read_bytes().isascii() and large.keys() == small.keys()
    assert large["stdout"] == "\u2028😀" * 50_000 + "\n"
    assert large["value"] == {str(n): "é" for n in range(20_000)}


def test_a_granted_folder_that_is_gone_is_blamed_on_no_line(source, output, tmp_path):
    (folder := tmp_path / "granted").mkdir()
    policy = sandbox.Policy.load("strict").grant(read=folder)
    write(source, ["1"])
    folder.rmdir()
    with pytest.raises(sandbox.PolicyError):
        run_batch(source, output, policy=policy)
    folder.mkdir()
    assert run_batch(source, output, policy=policy).statuses == {"ok": 1}


def test_lines_take_files_stdin_plain_and_limits(source, output):
    spin = "while True: pass"
    tasks = [
        {"script": "open('b', 'w').write(open('in/a').read() + input()); exit(3)", "plain": True}
        | {"files": {"in/a": "aGk="}, "stdin": "!"},
        {"script": spin, "limits": {"cpu_time": 0.05}},
        {"script": "len(b'x' * 90_000_000)", "limits": {"memory": 2**30}},
        {"script": "print('x' * 17 * 2**20)", "limits": {"output": 2**25}},
        {"script": "1", "files": {"../a": ""}},
        {"script": "1", "files": {"a": "not base64"}},
        {"script": "1", "limits": {"timeout": -1}},
        {"script": "1", "plain": True, "inputs": {"a": 1}},
    ]
    source.write_text("\n".join(json.dumps({"id": n} | task) for n, task in enumerate(tasks)))
    done = batch(source, "-o", output, "--policy", "data", "--memory", "80M", "--cpu-time", "20")
    first, *others = results(output)
    assert (first["files"], first["exit_code"]) == ({"b": "aGkh"}, 3)
    assert [result["limit"] for result in others] == ["cpu_time", "memory", None]
    assert all(f"line {number}:" in done.stderr for number in (5, 6, 7, 8))


def test_scripts_that_wait_for_tools_share_a_core(source, output):
    together = threading.Barrier(2 * cores())
    write(source, ["tools.meet()"] * together.parties)
    summary = run_batch(source, output, tools=[Tool("meet", handler=lambda _: together.wait(30))])
    assert summary.statuses == {"ok": together.parties}
