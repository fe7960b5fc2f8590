"""`codemode run`, as a real process."""

import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import require

EXAMPLES = Path(__file__).parents[3] / "examples"
COMMAND = [sys.executable, "-m", "codemode", "run"]


def run(*arguments, script=""):
    return subprocess.run([*COMMAND, *arguments], input=script, capture_output=True, text=True, timeout=60)


def test_the_example_does_its_job():
    done = run(EXAMPLES / "scripts" / "most_imported.py", "--tools", EXAMPLES / "stdlib_tools.py")
    assert json.loads(done.stdout.splitlines()[-1])["sys"] > 30, done.stderr


@pytest.mark.parametrize(
    ("arguments", "script", "status", "words"),
    [
        (["-", "--input", "n=2"], "print('a', end='')\nn + 1", 0, "a\n3\n"),
        (["-"], "1 / 0", 1, "ZeroDivisionError"),
        (["-", "--timeout", "0.1"], "while True: pass", 124, "timeout"),
        (["missing.py"], "", 2, "missing.py"),
        (["-", "--tools", "missing.py"], "", 2, "missing.py"),
        (["-", "--backend", "sandbox-exec" if sys.platform == "linux" else "bwrap"], "", 125, "codemode:"),
    ],
)
def test_the_exit_status_says_how_it_went(arguments, script, status, words):
    done = run(*arguments, script=script)
    assert done.returncode == status
    assert words in (done.stderr if status else done.stdout)


def test_json_is_the_whole_result_whatever_the_tools_print(tmp_path):
    (tools := tmp_path / "tools.py").write_text(
        "import asyncio\nfrom os import getcwd\nasync def add(a: int, b: int):\n"
        "    print('noise')\n    await asyncio.sleep(0)\n    return a + b\n"
    )
    (script := tmp_path / "script.py").write_bytes(
        b"\xef\xbb\xbfx = await tools.add(1, 2)\r\nx, dir(tools)\r\n"
    )
    result = json.loads(run(script, "--tools", tools, "--json").stdout)
    assert (result["value"], result["calls"][0]["arguments"]) == ([3, ["add"]], {"a": 1, "b": 2})


def test_a_script_cannot_send_escape_codes_to_a_terminal():
    ours, theirs = pty.openpty()
    subprocess.run([*COMMAND, "-"], input=rb"print('\x1b[2J')", stdout=theirs, timeout=60, check=True)
    assert os.read(ours, 100).strip() == rb"\x1b[2J"
    for fd in (ours, theirs):
        os.close(fd)


def test_files_go_in_and_are_saved_through_no_link(tmp_path):
    (given := tmp_path / "in").mkdir()
    (given / "a.csv").write_text("1")
    (out := tmp_path / "out").mkdir()
    (out / "report").symlink_to(given / "a.csv")
    script = "import os; os.mkdir('d'); os.mkfifo('p')\nfor n in ('d/x', 'report'): open(n, 'w').write(text)"
    script = "text = open('in/a.csv').read() + open('b').read()\n" + script
    flags = ["--file", given, "--file", f"b={given / 'a.csv'}", "--out", out, "--overwrite"]
    done = run("-", "--policy", "data", *flags, script=script)
    assert done.returncode == 0, done.stderr
    assert [path.read_text() for path in (out / "d/x", out / "report", given / "a.csv")] == ["11", "11", "1"]
    assert "'p' was left out" in done.stderr
    assert "'data'" in run("-", *flags, script=script).stderr


def test_a_file_in_the_out_folder_is_never_lost(tmp_path):
    for name, text in {"a.txt": "mine", "same": "same"}.items():
        (tmp_path / name).write_text(text)
    script = "for name in ('a.txt', 'a.1.txt', 'same'): open(name, 'w').write(name)"
    done = run("-", "--policy", "data", "--out", tmp_path, script=script)
    assert done.returncode == 2 and "'a.2.txt'" in done.stderr and "--overwrite" in done.stderr
    saved = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert saved == {"a.txt": "mine", "a.1.txt": "a.1.txt", "a.2.txt": "a.txt", "same": "same"}


def test_a_plain_program_has_our_stdin_and_gives_its_status(tmp_path):
    (program := tmp_path / "sum.py").write_text("print(sum(map(int, input().split()))); exit(5)")
    done = run(program, "--plain", script="3 4\n")
    assert (done.stdout, done.stderr, done.returncode) == ("7\n", "", 5)


def test_a_plain_programs_bytes_are_passed_on():
    data = "é😀".encode() + bytes(range(256)) + b"\xf0\x9f"
    source = f"import os\nfor byte in {data}: os.write(1, bytes([byte])), os.write(2, bytes([byte]))"
    done = subprocess.run([*COMMAND, "--plain", "-"], input=source.encode(), capture_output=True, timeout=60)
    assert (done.stdout, done.stderr) == (data, data)


def test_a_cjs_file_is_javascript(tmp_path):
    require(shutil.which("node"), "Node")
    (tmp_path / "m.cjs").write_text("console.log(typeof require)")
    assert run("--plain", tmp_path / "m.cjs").stdout == "function\n"


def test_notes_are_shown_beside_a_value():
    done = run("-", "--policy", "data", script="open('../out.csv', 'w').write('a')")
    assert done.stdout == "1\n" and "'../out.csv'" in done.stderr
