import json
import os
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import trio

import sandbox
from codemode import CodeMode, Tool


def records(path, event=None):
    found = [json.loads(line) for line in path.read_text("ascii").splitlines()]
    return [record for record in found if event in (None, record["event"])]


def echo(v: int):
    return v


@pytest.fixture
def log(tmp_path):
    return tmp_path / "audit.jsonl"


def test_a_run_is_recorded_with_its_script_policy_isolation_and_outcome(log):
    script = "# é \x1b[2J\ntools.echo(v=1)\n1/0"
    with closing(CodeMode([echo], audit_log=log)) as cm:
        result = cm.run_sync(script, inputs={"key": "a secret"})
    started, call, call_ended, ended = found = records(log)
    assert {(record["version"], record["run"]) for record in found} == {(1, started["run"])}
    assert (started["script"], started["policy"]["name"]) == (script, "strict")
    assert started["isolation"] == result.to_dict()["isolation"]
    assert (call["tool"], call["arguments"], call_ended["status"]) == ("echo", {"v": 1}, "ok")
    assert (ended["status"], ended["error"]["type"], ended["error"]["line"]) == (
        "error",
        "ZeroDivisionError",
        3,
    )
    assert "a secret" not in log.read_text() and "\x1b" not in log.read_text()


def test_each_decision_is_recorded(log):
    tools = [echo, *(Tool(name, handler=lambda _: 1) for name in ("pay", "wipe"))]
    calls = ["echo(v=1)", "echo(v='x')", "pay(ok=True)", "pay(ok=False)", "wipe()"]
    script = "".join(f"try: tools.{call}\nexcept Exception: pass\n" for call in calls)
    gate = {"deny": ["wipe"], "ask": ["pay"], "approve": lambda call: call.arguments["ok"]}
    with closing(CodeMode(tools, audit_log=log, **gate)) as cm:
        cm.run_sync("tools.echo(v=1)", resume=cm.run_sync(script))
    decisions = [record["decision"] for record in records(log, "call")]
    assert decisions == ["allowed", "invalid", "approved", "denied", "denied", "replayed"]


def test_a_call_is_on_record_before_its_tool_runs(log):
    with closing(CodeMode([Tool("look", handler=lambda _: records(log)[-1])], audit_log=log)) as cm:
        seen = cm.run_sync("tools.look()").value
    assert (seen["event"], seen["tool"]) == ("call", "look")


async def test_cancelled_and_refused_runs_are_recorded_under_their_session(log):
    async def hang():
        scope.cancel()
        await trio.sleep_forever()

    async with CodeMode([hang], audit_log=log) as cm, cm.session() as session:
        await session.run("# @options: nonsense")
        with trio.CancelScope() as scope:
            await session.run("tools.hang()")
        await cm.tool().call({"script": "1"})
    assert [record["status"] for record in records(log, "run_ended")] == ["error", "cancelled", "ok"]
    assert records(log, "call_ended")[0]["status"] == "unknown"
    first, second, third = (record["session"] for record in records(log, "run_started"))
    assert first == second != third and third is None


@pytest.mark.parametrize("is_async", [False, True])
def test_no_tool_runs_once_the_log_cannot_be_written(log, is_async):
    sent = []

    def spoil(call):
        if call.id == 2:
            log.unlink()
            log.mkdir()

    def run(script):
        return trio.run(cm.run, script) if is_async else cm.run_sync(script)

    with CodeMode([Tool("send", handler=sent.append)], audit_log=log, before=spoil) as cm:
        for script in (
            "for n in range(3):\n  try: tools.send(n=n)\n  except Exception: pass",
            "tools.send(n=9)",
        ):
            with pytest.raises(OSError, match="cannot write the audit log"):
                run(script)
        log.rmdir()
        assert run("tools.send(n=10)").ok
    assert sent == [{"n": 0}, {"n": 10}]


def test_no_queued_tool_runs_once_the_log_cannot_be_written(log):
    sent = []

    def send(n: int):
        sent.append(n)
        time.sleep(0.2)  # The others are allowed meanwhile, and queue.
        if n == 0:
            log.unlink()
            log.mkdir()

    with (
        closing(CodeMode([send], audit_log=log)) as cm,
        pytest.raises(OSError, match="cannot write the audit log"),
    ):
        cm.run_sync("import asyncio\nawait asyncio.gather(*map(tools.send, range(5)))")
    time.sleep(0.1)
    assert sent == [0]


def test_a_record_that_does_not_fit_leaves_no_half_line(log):
    program = f"""
import resource, codemode
with codemode.CodeMode(audit_log={str(log)!r}) as cm:
    cm.run_sync("1")
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    cm.run_sync("#" * 20_000)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert "no room for a whole record" in done.stderr
    assert [record["event"] for record in records(log)] == ["run_started", "run_ended"]


def test_only_the_owner_can_read_the_log_even_if_it_was_there_before(log):
    CodeMode(audit_log=log)
    assert stat.S_IMODE(os.stat(log).st_mode) == 0o600
    log.write_text("{}\n")
    log.chmod(0o644)
    CodeMode(audit_log=log)
    assert (stat.S_IMODE(os.stat(log).st_mode), log.read_text()) == (0o600, "{}\n")


def test_a_log_that_is_unwritable_or_within_a_scripts_reach_is_refused_at_once(tmp_path, log):
    with pytest.raises(OSError, match="audit log"):
        CodeMode(audit_log=tmp_path / "missing" / "audit.jsonl")
    (outbox := tmp_path / "outbox").mkdir()
    policy = sandbox.Policy.load("strict").grant(write=outbox)
    with pytest.raises(ValueError, match="could alter the audit log"):
        CodeMode(policy=policy, audit_log=outbox / "audit.jsonl")
    CodeMode(policy=policy, audit_log=log)


def test_a_log_that_scripts_could_read_is_refused(tmp_path, log, monkeypatch):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    for policy in ("read-only", sandbox.Policy.load("strict").grant(read=project)):
        with pytest.raises(ValueError, match="could read other runs"):
            CodeMode(policy=policy, audit_log="audit.jsonl")
        CodeMode(policy=policy, audit_log=log)
    CodeMode(policy="data", audit_log="audit.jsonl")


def test_threads_and_processes_can_share_a_log(log, tmp_path):
    (tools := tmp_path / "tools.py").write_text("def take(text: str): pass")
    script = "for _ in range(50): tools.take(text='x' * 20_000)"
    command = [sys.executable, "-m", "codemode", "run", "-", "--tools", tools, "--audit-log", log]
    with CodeMode([Tool("take", handler=len)], audit_log=log) as cm, ThreadPoolExecutor(6) as threads:
        others = [threads.submit(subprocess.run, command, input=script.encode(), check=True) for _ in "12"]
        runs = 2
        while not all(other.done() for other in others) and runs < 40:
            runs += sum(result.ok for result in threads.map(cm.run_sync, [script] * 2))
    assert len(records(log, "call")) == 50 * runs
    assert len({record["pid"] for record in records(log, "run_started")}) == 3


def test_large_arguments_are_recorded_whole_on_one_line_of_ascii(tmp_path):
    def take(rows):
        pass

    row = {"text": '\u00e9\U0001f600\x7f\t"', "raw": b"\0", "n": 1.5}
    with closing(CodeMode([take], audit_log=tmp_path / "log")) as cm:
        result = cm.run_sync("tools.take(rows=[row] * 9000)", inputs={"row": row})
    records = [json.loads(line) for line in (tmp_path / "log").read_text("ascii").splitlines()]
    [call] = [record for record in records if record["event"] == "call"]
    assert (call["arguments"], call["decision"]) == (result.calls[0].to_dict()["arguments"], "allowed")


def test_files_and_stdin_are_recorded_by_name_and_size_alone(log, tmp_path):
    (path := tmp_path / "given").write_text("a secret")
    reader, writer = os.pipe()
    os.close(writer)
    with (
        closing(CodeMode(policy="data", audit_log=log)) as cm,
        open(path, "rb") as file,
        open(reader, "rb") as pipe,
    ):
        cm.run_sync("open('out', 'w').write(input() * 2)", files={"a": path, "b/é": "é"}, stdin="a secret")
        file.read(2)
        for stdin in (path, file, pipe, None):
            cm.run_sync("1", stdin=stdin)
    started = records(log, "run_started")
    assert (started[0]["files"], records(log, "run_ended")[0]["files"]) == ({"a": 8, "b/é": 2}, {"out": 16})
    assert [record["stdin"] for record in started] == [*({"size": n} for n in (8, 8, 6, None)), None]
    assert "a secret" not in log.read_text()
