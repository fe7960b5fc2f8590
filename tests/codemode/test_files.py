"""Files go into a run or a session, and those that it wrote come back."""

import base64
import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import sandbox
from codemode import CodeMode, Limits, SessionLost
from tests.conftest import on_each_backend, require


@pytest.fixture
def data(data_cm):
    return data_cm


def test_files_go_in_and_only_new_or_changed_ones_come_back(backend, tmp_path):
    (tmp_path / "prices").write_bytes(bytes(range(256)) * 9000)
    script = """
import os, tempfile
assert sorted(os.listdir()) == ["in", "prices.bin", "same-size", "untouched"]
os.mkdir("out")
open("out/é.txt", "w").write(open("in/orders.csv").read().upper())
open("same-size", "r+").write("b")
open("empty", "w")
tempfile.mkstemp(), open(os.path.expanduser("~/cache"), "w")
os.path.getsize("prices.bin")
"""
    files = {
        "in/orders.csv": "a,é\r\n",
        "prices.bin": tmp_path / "prices",
        "same-size": b"a",
        "untouched": b"x",
    }
    with closing(CodeMode(policy="data", backend=backend)) as mode:
        result = mode.run_sync(script, files=files)
        assert result.value == 256 * 9000, result.text
        assert result.files == {"out/é.txt": "A,É\n".encode(), "same-size": b"b", "empty": b""}
        assert "- out/é.txt (5 B)" in result.text
        assert mode.run_sync("import os; os.listdir()").value == []
        killed = mode.run_sync("import os; open('a', 'wb', 0).write(b'1'); os.kill(os.getpid(), 9)")
        assert (killed.status, killed.files) == ("crashed", {"a": b"1"})


def test_large_files_cross_whole_through_each_driver(data, drive):
    content = os.urandom(3 * 2**20 + 1)
    result = drive(data, "import shutil; shutil.copy('a', 'b')", files={"a": content})
    assert result.files == {"b": content}
    as_json = json.loads(b"".join(result.to_json()))
    assert as_json == result.to_dict()
    assert base64.b64decode(as_json["files"]["b"]) == content


def test_a_change_through_mmap_comes_back(data):
    script = "import mmap; f = open('a', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] += 1"
    assert data.run_sync(script, files={"a": b"12"}).files == {"a": b"22"}


def test_what_is_left_out_is_named(data, tmp_path):
    (secret := tmp_path / "secret").write_text("host")
    script = f"""
import os
os.symlink({str(secret)!r}, "link"), os.symlink({str(tmp_path)!r}, "folder"), os.mkfifo("pipe")
open("sparse", "w").truncate(2**40), open(b"bad\\xff", "w"), open("new\\nline", "w")
os.makedirs("d/" * 40), os.mkdir("__pycache__"), open("__pycache__/a.pyc", "w")
for name in "xyz": open(name, "w").write(name)
"""
    result = data.run_sync(script, limits=Limits(files=3))
    assert result.ok, result.text
    assert result.files == {"new\nline": b"", "x": b"x", "y": b"y"}
    assert set(result.files_left_out) == {"link", "folder", "pipe", "sparse", "bad\\xff", "z", "d/" * 32}
    assert "- sparse (it is past the file_bytes limit of 64 MiB)" in result.text
    assert "- 'new\\nline' (0 B)" in result.text


def test_a_long_list_of_files_keeps_to_the_room_for_text(data):
    result = data.run_sync("for n in range(1100): open(f'{n:04}', 'w')", limits=Limits(output_tokens=500))
    assert (len(result.files), len(result.files_left_out)) == (1000, 100)
    assert len(result.text) <= 2000
    assert result.text.count("more, with no room to name them") == 2


@pytest.mark.parametrize(
    "files",
    [{name: b""} for name in ("", "/a", "../a", "a/../b", "a/", "a\0", "\ud800", "x" * 256, "d/" * 32 + "a")]
    + [{"a": b"", "a/b": b""}, {"a": b"", "./a": b""}, {"a": 1}, {1: b""}, ["a"]],
)
def test_bad_files_are_refused(data, files):
    with pytest.raises((ValueError, TypeError), match="file"):
        data.run_sync("1", files=files)


def test_with_no_scratch_space_the_error_names_data(cm):
    with pytest.raises(ValueError, match="'data'"):
        cm.run_sync("1", files={"a": b""})
    with cm.session() as session, pytest.raises(ValueError, match="'data'"):
        session.put_file("a", b"")


def test_a_script_imports_what_it_wrote_or_was_given(data):
    script = "import given\nopen('sol.py', 'w').write('x = 2')\nimport sol\ngiven.x + sol.x"
    result = data.run_sync(script, files={"given.py": "x = 1"})
    assert (result.value, list(result.files)) == (3, ["sol.py"])


def test_a_plain_programs_own_modules_come_first(data):
    result = data.run_sync("import json; print(json.x)", files={"json.py": "x = 1"}, plain=True)
    assert result.stdout == "1\n", result.text


def test_files_move_a_run_out_of_the_callers_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(CodeMode(policy="workspace")) as mode:
        assert mode.run_sync("open('here', 'w')", plain=True).files == {}
        assert mode.run_sync("open('b', 'w').write(open('a').read())", files={"a": b"1"}).files == {"b": b"1"}
    assert os.listdir(tmp_path) == ["here"]


def test_a_session_keeps_its_files_and_reports_each_change_once(backend):
    with CodeMode(policy="data", backend=backend) as mode, mode.session() as session:
        assert session.list_files() == {}
        session.put_file("in/a", io.BytesIO(b"1"))
        assert session.run_sync("open('b', 'w').write(open('in/a').read())").files == {"b": b"1"}
        assert session.run_sync("open('b').read()", files={"c": b"3"}).files == {}
        assert session.run_sync("open('b', 'w').write('2')").files == {"b": b"2"}
        session.remove_file("c")
        assert session.list_files() == {"b": 1, "in/a": 1}
        with session.open_file("b") as file:
            assert file.read() == b"2"
        killed = session.run_sync("import os; os._exit(1)")
        assert "files are gone" in killed.text
        with pytest.raises(SessionLost, match="files"):
            session.list_files()
        session.reset()
        assert session.run_sync("import os; os.listdir()").value == []


def test_the_host_follows_no_link_in_a_session(data, tmp_path):
    (tmp_path / "secret").write_text("host")
    with data.session() as session:
        script = f"import os; os.symlink({str(tmp_path)!r}, 'd'); os.symlink('d/secret', 's'); os.mkfifo('p')"
        assert session.run_sync(script).ok
        for name in ("d/secret", "s", "p", "missing"):
            with pytest.raises(FileNotFoundError):
                session.open_file(name)
        with pytest.raises(ValueError, match="in the way"):
            session.run_sync("1", files={"d/secret": b"changed"})
        assert session.run_sync("open('s').read()", files={"s": b"own"}).value == "own"
    assert (tmp_path / "secret").read_text() == "host"


def test_files_that_do_not_fit_are_refused_and_the_session_lives(backend):
    policy = replace(sandbox.Policy.load("data"), scratch=2**20)
    with closing(CodeMode(policy=policy, backend=backend)) as mode, mode.session() as session:
        with pytest.raises(ValueError, match="scratch"):
            mode.run_sync("1", files={"a": bytes(2**20)})
        session.run_sync("x = 1", files={"a": bytes(600_000)})
        with pytest.raises(ValueError, match="scratch"):
            session.run_sync("x = 2", files={"b": bytes(600_000)})
        with pytest.raises(ValueError, match="scratch"):
            session.put_file("a", io.BytesIO(bytes(600_001)))
        assert (session.run_sync("x").value, session.list_files()) == (1, {"a": 600_000})


def test_runs_leave_no_descriptor_of_their_files():
    before = psutil.Process().num_fds()
    for _ in range(2):  # The first may start what lasts, such as the supervisor.
        before = psutil.Process().num_fds()
        with closing(CodeMode(policy="data")) as mode:
            for plain in (False, True):
                assert mode.run_sync("open('b', 'w')", files={"d/a": b"1"}, stdin="1", plain=plain).files
    assert psutil.Process().num_fds() <= before


def test_javascript_uses_files_through_nodes_own_modules():
    require(shutil.which("node"), "Node")
    script = """
fs.writeFileSync("sync", await read("in/a"));
import fs from "fs";
import { readFile as read } from "node:fs/promises";
require("fs").createWriteStream("streamed").end((await import("path")).basename("x/y"));
"""
    with closing(CodeMode(policy="data", language="javascript")) as mode, mode.session() as session:
        for runner in (mode, session):
            result = runner.run_sync(script + "return 1", files={"in/a": b"\xff"})
            assert result.files == {"sync": b"\xff", "streamed": b"y"}, result.text
        assert session.run_sync("fs.readdirSync('.')").value == ["in", "streamed", "sync"]
        assert "only Node's own" in mode.run_sync("require('lodash')").text


def test_the_model_is_told_of_files_only_where_there_are_some(data, cm):
    assert "reach the user" in data.tool().description
    copy = {"script": "import shutil; shutil.copy('a', 'b')"}
    assert data.tool().call_sync(copy, files={"a": b"1"}).files == {"b": b"1"}
    assert "reach the user" not in cm.tool().description


def test_the_example_turns_a_csv_file_into_a_chart_and_a_workbook(tmp_path):
    import openpyxl

    example = Path(__file__).parents[2] / "examples" / "sales_report.py"
    subprocess.run([sys.executable, example], cwd=tmp_path, check=True, timeout=60)
    assert (tmp_path / "sales.png").read_bytes().startswith(b"\x89PNG")
    rows = list(openpyxl.load_workbook(tmp_path / "sales.xlsx")["By month"].values)
    assert rows[:2] == [("month", "North", "South"), ("2025-01", 162.75, 80)]


@on_each_backend
@pytest.mark.parametrize(
    ("path", "named"),
    [("$TMPDIR/o.csv", "../o.csv"), ("../a/b/o.csv", "../a/b/o.csv"), ("$HOME/o.csv", "~/o.csv")],
)
def test_a_file_outside_the_folder_is_named(data_cm, path, named):
    script = f"""import os, tempfile
tempfile.mkstemp(), open(tempfile.mkdtemp() + "/work", "w"), open("../.hidden", "w")
os.makedirs(os.path.dirname(path := os.path.expandvars({path!r})), exist_ok=True)
open(path, "w").write("a")
"""
    with data_cm.session() as session:
        assert data_cm.run_sync("1").text == "1"
        assert f"outside the working folder: {named!r}. " in session.run_sync(script).text
        assert not session.run_sync("1").notes
        assert repr(named) in data_cm.run_sync(f"{script}open('kept', 'w')").text


def test_a_file_outside_the_folder_is_named_wherever_its_path_came_from(data):
    script = "import tempfile\nfor _ in range(200): tempfile.mkstemp()\nopen(path, 'w').write('a')"
    assert "'../o.csv'" in data.run_sync(script, inputs={"path": "../o.csv"}).text
    assert "'../o.csv'" in data.run_sync("open(input(), 'w')", stdin="../o.csv", plain=True).text
    assert not data.run_sync(script, inputs={"path": "o.csv"}).notes


@pytest.mark.parametrize(
    ("language", "read", "leave"),
    [
        ("python", "open({!r}).read()", "import os; os.chdir('..')"),
        ("javascript", "require('fs').readFileSync({!r}, 'utf8')", "process.chdir('..')"),
    ],
)
def test_a_missing_file_is_answered_with_those_that_are_there(language, read, leave):
    require(language == "python" or shutil.which("node"), "Node")
    files = {f"{n}.txt": "" for n in range(20)} | {"orders.csv": "a"}
    with closing(CodeMode(policy="data", language=language)) as cm, cm.session() as session:
        text = cm.run_sync(read.format("order.csv"), files=files).text
        assert "folder has 'orders.csv', " in text and "and 11 more" in text and "`tools`" not in text
        session.run_sync(leave)
        lost = session.run_sync(read.format("orders.csv"), files=files)
        remedy = lost.error.message.rpartition("go back with ")[2].removesuffix(".")
        assert session.run_sync(f"{remedy}; {read.format('orders.csv')}").value == "a"


def test_a_stream_of_text_is_stored_as_utf8(data):
    with data.session() as session:
        session.put_file("q", io.StringIO("é\r\n"))
        assert session.run_sync("open('q', 'rb').read()").value == "é\r\n".encode()


def test_a_file_past_a_limit_is_said_to_be_lost_only_if_it_is(data):
    script, limits = "import os; open('a', 'w').write('a'); os.symlink('a', 'b')", Limits(file_bytes=0)
    assert "does not get them:\n- a (" in data.run_sync(script, limits=limits).text
    with data.session() as session:
        text = session.run_sync(script, limits=limits).text
        assert "fetch them from the session:\n- a (" in text and "does not get them:\n- b (" in text
        assert session.list_files() == {"a": 1}
