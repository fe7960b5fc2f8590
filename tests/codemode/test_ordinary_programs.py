"""What ordinary programs take for granted: a PATH, child interpreters, local time and a fair share of CPU."""

import os
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from codemode import CodeMode, Limits
from tests.conftest import require

CHILDREN = """
import subprocess
open("a.c", "w").write("int main() { return 4; }")
subprocess.run(["gcc", "a.c"], check=True)
open("x.py", "w").write("import msgspec, sys; print(sys.version)")
for name in ("python", "python3"):
    subprocess.run([name, "x.py"], check=True)
subprocess.run(["./a.out"]).returncode
"""


def test_scripts_find_programs_and_their_own_interpreter(backend):
    with closing(CodeMode(policy="data", backend=backend)) as mode:
        result = mode.run_sync(CHILDREN)
    assert (result.value, result.stdout, result.stderr) == (4, f"{sys.version}\n" * 2, ""), result.text


def test_python_is_found_where_the_interpreter_has_no_such_name(tmp_path):
    (interpreter := tmp_path / "other").symlink_to(os.path.realpath(sys.executable))
    with closing(CodeMode(policy="data", interpreter=interpreter)) as mode:
        result = mode.run_sync("import os; os.system('python -c \"import sys; print(sys.version)\"')")
    assert result.stdout == f"{sys.version}\n", result.text


def test_joblib_leaves_no_traceback_in_this_run_or_the_next():
    script = "import joblib; joblib.Parallel(n_jobs=2)(joblib.delayed(abs)(-n) for n in range(3))"
    with closing(CodeMode(policy="data")) as mode, mode.session() as session:
        results = [mode.run_sync(script), session.run_sync(script), session.run_sync(script)]
    assert [(result.value, result.stderr, result.files) for result in results] == [([0, 1, 2], "", {})] * 3


@pytest.mark.parametrize(
    ("language", "script"),
    [("python", "import time; time.localtime(0).tm_hour"), ("javascript", "new Date(0).getHours()")],
)
def test_local_time_is_the_hosts_and_the_model_is_told(monkeypatch, language, script):
    require(language == "python" or shutil.which("node"), "Node")
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    with closing(CodeMode(language=language)) as mode:
        assert mode.run_sync(script).value == 9
        assert "Asia/Tokyo" in mode.tool().description


def test_a_timeout_says_when_the_run_was_starved(cm):
    core = min(os.sched_getaffinity(0))
    pin, limits = f"import os, time; os.sched_setaffinity(0, [{core}])\n", Limits(timeout=0.4)
    hog = [sys.executable, "-Sc", pin + "print(flush=True)\nwhile time.process_time() < 2: pass"]
    with subprocess.Popen(hog, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        starved = cm.run_sync(pin + "os.nice(5)\nwhile True: pass", limits=limits, plain=True)
        process.kill()
    asleep = cm.run_sync("import time; time.sleep(9)", limits=limits)
    assert (starved.status, asleep.status) == ("timeout", "timeout")
    assert "starved" in starved.text
    assert "starved" not in asleep.text
