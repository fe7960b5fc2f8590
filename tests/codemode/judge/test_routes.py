"""The judge's routes of `codemode serve`."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2 as httpx
import pytest
from starlette.testclient import TestClient

from codemode import CodeMode
from codemode.service.http import create_app
from codemode.service.http.judging import HEARTBEAT_SECONDS
from tests.codemode.service.serving import AUTH, TOKEN, serving

ADD = {"solution": "def add(a, b): return a + b", "tests": "assert add(1, 2) == 3"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (config := tmp_path_factory.mktemp("server") / "config.toml").write_text("[limits]\nmemory = 209715200")
    with serving("--workers", "2", "--max-queue", "0", "--config", config) as server:
        yield server


def run_code(server, code, language="python", **fields):
    return server.post("/run_code", json={"code": code, "language": language, **fields}).json()


def test_grading(server):
    grade = server.post("/v1/judge", json={"id": 7, **ADD}).json()
    assert (grade["format"], grade["id"], grade["passed"], grade["verdict"]) == (1, 7, True, "passed")
    assert server.post("/v1/judge", json={**ADD, "solution": "exit()"}).json()["verdict"] == "error"
    assert server.post("/v1/judge", json={**ADD, "cases": [{}]}).status_code == 400
    unfit = {"solution": "", "cases": [{"stdout": ""}], "checker": "def check(): pass"}
    assert server.post("/v1/judge", json=unfit).status_code == 400


@pytest.mark.parametrize("memory", [None, "4 GiB"])
def test_no_limit_is_above_the_servers(server, memory):
    task = {**ADD, "solution": "b'x' * (220 << 20)", "limits": {"memory": memory}}
    assert server.post("/v1/judge", json=task).json()["verdict"] == "memory_limit"


def test_a_trainer_gives_the_token_in_the_url_and_is_never_refused(server):
    def post(password, number):
        url = server.url.replace("//", f"//trainer:{password}@")
        order = {"code": "print(input())", "language": "python", "stdin": str(number), "memory_limit_MB": -1}
        return client.post(f"{url}/run_code", json=order)

    with httpx.Client(trust_env=False, timeout=60) as client, ThreadPoolExecutor(40) as threads:
        replies = list(threads.map(post, [TOKEN] * 40, range(40)))
        assert post("wrong", 0).status_code == 401
    assert [each.json()["run_result"]["stdout"] for each in replies] == [f"{n}\n" for n in range(40)]


def test_how_programs_end(server):
    failed = run_code(server, "print(1); raise ValueError('no')")
    assert (failed["status"], failed["compile_result"], failed["run_result"]["return_code"]) == (
        "Failed",
        None,
        1,
    )
    assert failed["run_result"]["stdout"] == "1\n" and "ValueError: no" in failed["run_result"]["stderr"]
    slow = run_code(server, "while True: pass", run_timeout=0.2)["run_result"]
    assert (slow["status"], slow["return_code"]) == ("TimeLimitExceeded", None)
    assert run_code(server, "b'x' * (64 << 20)", memory_limit_MB=32)["status"] == "Failed"
    broken = run_code(server, "int main( {", "cpp")
    assert (broken["status"], broken["compile_result"]["return_code"], broken["run_result"]) == (
        "Failed",
        1,
        None,
    )
    assert run_code(server, "int main() {}", "cpp")["status"] == "Success"
    assert run_code(server, "", "lean")["status"] == "SandboxError"


def test_files_go_in_and_come_out(server):
    code = "import os, lib.words\nopen('out', 'w').write(lib.words.A)\nos.symlink('/etc/passwd', 'link')"
    files = {"lib/words.py": base64.b64encode(b"A = 'hi'").decode(), "skipped": None}
    reply = run_code(server, code, files=files, fetch_files=["out", "link", "missing", "../x"])
    assert (reply["status"], reply["files"]) == ("Success", {"out": base64.b64encode(b"hi").decode()})
    assert run_code(server, "", files={"../x": ""})["error"]["status"] == 400


def test_a_long_wait_is_not_silent(server):
    order = {"code": f"import time; time.sleep({HEARTBEAT_SECONDS + 0.3})", "language": "python"}
    text = server.post("/run_code", json=order).text
    assert text.startswith(" ") and json.loads(text)["status"] == "Success"


def test_both_routes_are_in_the_audit_log_and_stop_without_it(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    order = {"code": "print(1)", "language": "python"}
    cm = CodeMode(audit_log=folder / "log")
    with TestClient(create_app(cm, token=TOKEN), headers=AUTH) as client, closing(cm):
        client.post("/v1/judge", json=ADD)
        assert client.post("/v1/judge", json={**ADD, "tests": "("}).status_code == 400
        client.post("/run_code", json=order)
        records = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
        folder.rename(tmp_path / "moved")
        assert client.post("/v1/judge", json=ADD).status_code == 503
        assert client.post("/run_code", json=order).json()["status"] == "SandboxError"
    started, ended = records[::2], records[1::2]
    assert [each["script"] for each in started] == [ADD["solution"], ADD["solution"], "print(1)"]
    assert [each["status"] for each in ended] == ["passed", "failed", "Success"]
    assert [each["run"] for each in started] == [each["run"] for each in ended]
    assert started[0]["tests"] == ADD["tests"]
