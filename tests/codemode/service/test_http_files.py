"""Files, standard input and plain programs over HTTP."""

import hashlib
import random
import sys
from base64 import b64decode, b64encode, encodebytes
from urllib.parse import quote

import pytest

from tests.codemode.service.serving import TOKEN, eventually, first, serving
from tests.conftest import require

MIB = 2**20
FILES = {"in/a.bin": b64encode(b"\xff\0").decode()}


@pytest.fixture(scope="module")
def data():
    with serving("--policy", "data", "--cpu-time", "2", "--memory", "200M", "--read-timeout", "2") as server:
        server.headers["Connection"] = "close"  # It could drop an idle connection just as we reused it.
        yield server


@pytest.fixture
def folder(data):
    """A new session's id, and the path of its files."""
    id = data.session()
    yield id, f"/v1/sessions/{id}/files"
    data.delete(f"/v1/sessions/{id}")


def put_head(path, length):
    lines = [f"PUT {path} HTTP/1.1", "Host: x", f"Authorization: Bearer {TOKEN}", f"Content-Length: {length}"]
    return "\r\n".join([*lines, "", ""]).encode()


def test_files_go_in_and_come_out_of_a_run_and_of_a_stream(data):
    script = "open('out.bin', 'wb').write(open('in/a.bin', 'rb').read() * 2)"
    with data.lines(script, files=FILES) as lines:
        results = [first("result", lines)["result"], data.run(script, files=FILES).json()]
    for result in results:
        assert {name: b64decode(text) for name, text in result["files"].items()} == {"out.bin": b"\xff\0" * 2}
        assert result["exit_code"] is None


@pytest.mark.parametrize("stream", [False, True])
def test_a_plain_program_reads_its_input_and_has_an_exit_code(server, stream):
    program = "print(sum(map(int, input().split())))\nraise SystemExit(3)"
    reply = server.run(program, stdin="3 4\n", plain=True, stream=stream).text.splitlines()[-1]
    assert '"stdout":"7\\n"' in reply and '"exit_code":3' in reply and '"ok":false' in reply


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"files": {"../a": ""}}, "relative path"),
        ({"files": {"/a": ""}}, "relative path"),
        ({"files": {"a": "not base64!"}}, "'a' is not base64"),
        ({"files": {"a": "", "a/b": ""}}, "rename one"),
        ({"files": {"main.py": ""}, "plain": True}, "main.py"),
        ({"plain": True, "inputs": {"x": 1}}, "inputs"),
        ({"stdin": 1}, "stdin"),
        ({"limits": {"memory": 0}}, "memory"),
    ],
)
def test_a_bad_field_is_refused_with_its_cause(data, fields, named, stream):
    response = data.run("1", stream=stream, **fields)
    assert response.status_code == 400 and named in response.text


def test_a_plain_program_has_no_session_and_no_tools(data, folder):
    for fields in ({"session": folder[0]}, {"tools": [{"name": "a"}], "stream": True}):
        response = data.run("1", plain=True, **fields)
        assert response.status_code == 400 and "a plain program" in response.text


def test_without_scratch_space_the_refusal_names_the_policy_to_use(server):
    path = f"/v1/sessions/{server.session()}/files"
    for response in (server.run("1", files=FILES), server.put(f"{path}/a", content=b"x"), server.get(path)):
        assert response.status_code == 400 and "'data'" in response.text


def test_the_flags_for_cpu_time_and_memory_are_ceilings(data):
    take = "len(b'x' * {} * 2**20)".format
    assert data.run(take(100)).json()["ok"]
    assert data.run(take(100), limits={"memory": 50 * MIB}).json()["limit"] == "memory"
    assert data.run(take(300), limits={"memory": 2000 * MIB}).json()["limit"] == "memory"
    assert data.run("while True: pass", limits={"cpu_time": 60, "timeout": 25}).json()["limit"] == "cpu_time"


def test_a_sessions_files_are_put_listed_fetched_and_removed(data, folder):
    id, path = folder
    name = "in/é %?#.html"
    assert data.get(path).json() == {"files": {}}
    assert data.put(f"{path}/{quote(name)}", content=b"old").status_code == 204
    assert data.put(f"{path}/{quote(name)}", content=b"<b>").status_code == 204
    assert data.put(f"{path}/empty").status_code == 204
    script = f"import os, shutil; shutil.copy({name!r}, 'copy'); os.symlink('copy', 'link')"
    assert data.run(script, session=id).json()["files"].keys() == {"copy"}
    assert data.get(path).json() == {"files": {name: 3, "copy": 3, "empty": 0}}
    fetched = data.get(f"{path}/{quote(name)}")
    assert (fetched.content, fetched.headers["Content-Type"]) == (b"<b>", "application/octet-stream")
    assert data.head(f"{path}/copy").headers["Content-Length"] == "3"
    assert data.get(f"/v1/sessions/{data.session()}/files/copy").status_code == 404
    assert data.delete(f"{path}/copy").status_code == 204
    assert [data.get(f"{path}/{one}").status_code for one in ("copy", "link", "in")] == [404] * 3
    assert data.delete(f"{path}/copy").status_code == 404


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE"])
def test_a_file_needs_the_token_a_session_and_a_good_name(data, folder, method):
    _, path = folder
    assert data.request(method, f"{path}/a", headers={"Authorization": ""}).status_code == 401
    assert data.request(method, "/v1/sessions/made-up/files/a").status_code == 404
    for name in ("", "%2E%2E/a", "%2Fa", "a%00", "a" * 300, "a%0A%2F"):
        assert data.request(method, f"{path}/{name}").status_code == 400


def test_a_name_is_taken_whole_or_refused(data, folder):
    _, path = folder
    for name in ("a%0A", "a%0Ab", "%C3%A9"):
        assert data.put(f"{path}/{name}", content=b"x").status_code == 204
    assert data.put(f"{path}/%FF", content=b"x").status_code == 400
    assert data.get(path).json()["files"].keys() == {"a\n", "a\nb", "é"}


def test_a_lost_session_has_no_files_to_give(data, folder):
    id, path = folder
    data.put(f"{path}/a", content=b"x")
    data.run("import os; os.abort()", session=id)
    assert data.get(f"{path}/a").status_code == data.put(f"{path}/a", content=b"x").status_code == 409


def test_an_upload_that_is_too_large_stalls_or_is_cut_short_changes_nothing(data, folder):
    _, path = folder
    data.put(f"{path}/a", content=b"whole")
    with data.connect() as large, data.connect() as stalled:
        large.sendall(put_head(f"{path}/a", 600 * MIB))
        stalled.sendall(put_head(f"{path}/a", 100) + b"half")
        with data.connect() as cut_short:
            cut_short.sendall(put_head(f"{path}/a", 100) + b"half")
        assert b" 413 " in large.recv(4096) and b" 408 " in stalled.recv(4096)
    assert data.get(path).json() == {"files": {"a": 5}} and data.get(f"{path}/a").content == b"whole"


def test_a_client_that_leaves_a_download_frees_its_place():
    with serving("--policy", "data", "--workers", "1", "--max-queue", "0") as server:
        id = server.session()
        server.run("open('a', 'wb').write(bytes(50_000_000))", session=id, limits={"file_bytes": 0})
        with server.stream("GET", f"/v1/sessions/{id}/files/a") as response:
            assert response.status_code == 200 and server.run("1").status_code == 429
        eventually(lambda: server.run("1").status_code == 200)


def test_a_file_of_100_mib_goes_in_and_out_while_the_servers_memory_stays_flat(data, folder):
    require(sys.platform == "linux", "Linux")
    (id, path), sent, fetched = folder, hashlib.sha256(), hashlib.sha256()

    def pieces():
        block = random.Random(0).randbytes(MIB)
        for n in range(100):
            sent.update(piece := block[n:] + block[:n])
            yield piece

    data.put(f"{path}/small", content=b"x")
    before = data.peak_memory()
    assert data.put(f"{path}/big", content=pieces()).status_code == 204
    result = data.run("import shutil; shutil.copy('big', 'copy')", session=id).json()
    assert result["ok"] and "copy" in result["files_left_out"]
    with data.stream("GET", f"{path}/copy") as response:
        for piece in response.iter_bytes():
            fetched.update(piece)
    assert fetched.digest() == sent.digest()
    assert data.peak_memory() - before < 20 * MIB


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_base64_may_be_wrapped(data, line_end):
    wrapped = encodebytes(bytes(range(200))).decode().replace("\n", line_end)
    assert data.run("list(open('a', 'rb').read())", files={"a": wrapped}).json()["value"] == list(range(200))


def test_a_models_call_takes_files_and_limits(data):
    order = {"arguments": {"script": "print(open('in/a.bin', 'rb').read())"}, "files": FILES}
    assert data.post("/v1/tool/call", json=order).json()["stdout"] == "b'\\xff\\x00'\n"
    assert data.post("/v1/tool/call", json=order | {"limits": {"output": 1}}).json()["limit"] == "output"
    assert data.post("/v1/tool/call", json=order | {"plain": True}).status_code == 400
