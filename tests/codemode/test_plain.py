"""Plain programs do what they do outside, and standard input is a real descriptor."""

import os
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from codemode import CodeMode, Limits
from tests.conftest import require

STDIN = "3 4\r\né\n"
PYTHON = [
    "print(input().split(), input()); input()",
    "print(open(0, 'rb').read())",
    "import os; print(os.read(0, os.fstat(0).st_size))",
    "import pathlib; print(pathlib.Path('/dev/stdin').read_bytes()); open('/dev/stdout', 'w').write('x')",
    "import inspect, os\ndef f(): pass\nprint(inspect.getsource(f), os.path.basename(__file__))",
    "print(open(__file__).read())",
    "import os; print(1, flush=True); print(2); os._exit(0)",
    "import sys; sys.exit('why')",
    "raise SystemExit(259)",
    "list(range(2_000_000))",
    "def f(n):\n try: return f(n + 1)\n except RecursionError: return n\nprint(f(0))",
    "import sys; sys.setrecursionlimit(9); print(sys.getrecursionlimit())",
    "return 1",
    "  print(1)\n  print(2)",
    "text(1)",
    "tools",
    "await f()",
    "```python\nprint(1)\n```",
    "# @options: nonsense\nx: int = 1\nprint(__annotations__, __name__, __spec__, sorted(globals()))",
    "\ufeffprint('a')\r\nprint('b')\r\n",
    "import atexit, threading; atexit.register(print, 2); threading.Timer(0.01, print, [1]).start(); 1 / 0",
    "class A:\n def __del__(self): print('freed')\na = A(); o = open(1, 'w', closefd=False); o.write('x')",
    "import sys; sys.stdout.reconfigure(encoding='utf-16-le'); print(sys.argv, sys.stdout.line_buffering)",
    "import sys; sys.excepthook = lambda *_: sys.exit(7); 1 / 0",
    "raise KeyboardInterrupt",
]
JAVASCRIPT = [
    "console.log(require('fs').readFileSync(0, 'utf8'), require.main === module, typeof tools)",
    "console.log(require('fs').readFileSync('/dev/stdin'), require('path').basename(__filename))",
    "require('readline').createInterface({ input: process.stdin }).on('line', console.log)",
    "console.log({ a: { b: { c: { d: 1 } } } }, JSON.parse('12345678901234567890')); process.exitCode = 3",
    "setTimeout(() => text(1)); console.log(1)",
    "await 1; console.log(1)",
    "#!/bin/node\nimport fs from 'fs'; console.log(await fs.readFileSync(0), import.meta.url.slice(-8))",
    "console.log(1); await Promise.reject(new Error('no'))",
    "await new Promise(() => {})",
    "await 1; process.exit()",
]


@pytest.fixture(scope="module", params=["strict", "data"])
def python(request):
    with CodeMode(policy=request.param) as mode:
        yield mode


@pytest.fixture(scope="module", params=["strict", "data"])
def node(request):
    require(shutil.which("node"), "node")
    with CodeMode(policy=request.param, language="javascript") as mode:
        yield mode


def assert_as_outside(mode, command, source, folder):
    (folder / command[-1]).write_bytes(source.encode())
    (folder / "input").write_bytes(STDIN.encode())
    with open(folder / "input") as stdin:
        outside = subprocess.run(
            command, cwd=folder, stdin=stdin, capture_output=True, env={"LANG": "C.UTF-8"}
        )
    result = mode.run_sync(source, stdin=STDIN, plain=True)
    code = outside.returncode if outside.returncode >= 0 else 128 - outside.returncode
    assert (result.stdout, result.exit_code) == (outside.stdout.decode(), code), result.text
    assert (result.ok, result.value, result.files) == (code == 0, None, {})
    return result.stderr, outside.stderr.decode()


@pytest.mark.parametrize("source", PYTHON)
def test_python_programs_behave_as_outside(python, source, tmp_path):
    ours, theirs = assert_as_outside(python, [sys.executable, "-S", "main.py"], source, tmp_path)
    assert (
        ours.partition(". Did you")[0].splitlines()[-1:] == theirs.partition(". Did you")[0].splitlines()[-1:]
    )
    assert ours.count("File ") == theirs.count("File ")


@pytest.mark.parametrize("source", JAVASCRIPT)
def test_javascript_programs_behave_as_outside(node, source, tmp_path):
    assert_as_outside(node, [shutil.which("node"), "main.js"], source, tmp_path)


def test_limits_hold_and_give_no_exit_code(python):
    slow = python.run_sync("while True: pass", plain=True, limits=Limits(timeout=0.1))
    large = python.run_sync("x = b'x' * 80_000_000", plain=True, limits=Limits(memory=50 * 2**20))
    assert (slow.status, slow.exit_code, large.limit, large.exit_code) == ("timeout", None, "memory", None)
    assert python.run_sync("1").exit_code is None


def test_what_a_plain_program_cannot_use_is_refused(cm):
    with pytest.raises(ValueError, match="inputs"):
        cm.run_sync("", plain=True, inputs={"a": 1})
    with cm.session() as session, pytest.raises(ValueError, match="session"):
        session.run_sync("", plain=True)


def test_stdin_of_any_size_on_each_backend(backend, tmp_path):
    (path := tmp_path / "input").write_bytes(b"x" * 20_000_000)
    with closing(CodeMode(backend=backend)) as mode:
        assert mode.run_sync("len(open('/dev/stdin').read())", stdin=path).value == 20_000_000
        assert mode.run_sync("import os; os.write(0, b'y')", stdin=path).error.type == "PermissionError"


def test_stdin_may_be_a_pipe_that_never_ends(python, drive):
    reader, writer = os.pipe()
    with open(reader, "rb") as stream, open(writer, "wb", 0) as feed:
        feed.write(b"first\n")
        assert drive(python, "print(input())", stdin=stream, plain=True).stdout == "first\n"


def test_each_run_of_a_session_has_its_own_stdin(python):
    with python.session() as session:
        assert session.run_sync("input()", stdin="a\nb\n").value == "a"
        assert session.run_sync("import sys; sys.stdin.read()").value == ""
        assert session.run_sync("input()", stdin=b"c").value == "c"


def test_node_reads_a_large_stdin_or_none_of_it(node):
    read = "console.log(require('fs').readFileSync(0).length)"
    assert node.run_sync(read, stdin=bytes(3_000_000), plain=True).stdout == "3000000\n"
    assert node.run_sync(read, plain=True).stdout == "0\n"
    assert node.run_sync("", stdin=bytes(3_000_000), plain=True).exit_code == 0


def test_each_run_of_a_javascript_session_has_its_own_stdin(node):
    read = "let all = ''; for await (const piece of process.stdin) all += piece; return all"
    with node.session() as session:
        assert session.run_sync(read, stdin="a").value == "a"
        assert session.run_sync("1", stdin=bytes(1_000_000)).value == 1
        assert session.run_sync(read).value == ""
        assert session.run_sync(read, stdin="b" * 200_000).value == "b" * 200_000
        assert session.run_sync("require('fs').readFileSync('/dev/stdin', 'utf8')", stdin="c").value == "c"


def test_an_uncaught_error_quotes_the_programs_own_line(node):
    for source in ("null.x // here", "await 1; null.x // here"):
        assert f"\n{source}\n" in node.run_sync(source, plain=True).stderr


def test_worker_threads_need_a_policy_with_processes(node):
    source = """const { Worker } = require('worker_threads')
new Worker('require("worker_threads").parentPort.postMessage(7)', { eval: true })
  .on('message', console.log)"""
    result = node.run_sync(source, plain=True)
    if node.policy.processes:
        assert (result.stdout, result.exit_code) == ("7\n", 0)
    else:
        assert "ERR_ACCESS_DENIED" in result.stderr


@pytest.mark.parametrize("count", [1, 100_000])
def test_output_that_is_not_text_is_kept_whole(python, count):
    source = f"import os, sys; sys.stdout.buffer.write(b'\\xff\\xc3\\xa9' * {count}); os.write(2, b'a')"
    result = python.run_sync(source, plain=True)
    assert result.stdout == "\ufffdé" * count
    assert (result.stdout_bytes, result.stderr_bytes) == (b"\xff\xc3\xa9" * count, b"a")
