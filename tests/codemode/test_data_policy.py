"""Scripts with scratch space, processes and granted folders."""

import zipfile
from contextlib import closing, suppress
from dataclasses import replace

import psutil
import pytest

import sandbox
from codemode import CodeMode, Limits
from tests.conftest import on_each_backend


@on_each_backend
def test_a_script_has_files_and_processes_of_its_own(data_cm):
    script = """
import os, shutil, subprocess, tempfile
earlier = os.listdir(tempfile.gettempdir())
with open(os.path.join(tempfile.gettempdir(), "mine"), "w") as file:
    file.write("b\\na\\n")
shutil.copy(file.name, "copy")
subprocess.run(["sort", "copy"], check=True)
"mine" in earlier
"""
    for _ in range(2):
        result = data_cm.run_sync(script)
        assert (result.value, result.stdout) == (False, "a\nb\n"), result.text


def test_sqlite_files_work_though_locks_that_other_runs_could_see_do_not(backend):
    script = """
import fcntl, os, sqlite3
with sqlite3.connect("a.db") as db:
    db.execute("create table t as select 7")
print(sqlite3.connect("a.db").execute("select * from t").fetchall())
fcntl.flock(os.open(os.__file__, os.O_RDONLY), fcntl.LOCK_SH)
"""
    for locks in (False, True):
        with closing(
            CodeMode(policy=replace(sandbox.Policy.load("data"), locks=locks), backend=backend)
        ) as cm:
            result = cm.run_sync(script)
        assert (result.stdout, result.ok) == ("[(7,)]\n", locks), result.text


def test_multiprocessing_works_where_dev_shm_can_be_private(data_cm, backend):
    script = (
        "import multiprocessing\ndef square(n): return n * n\nmultiprocessing.Pool(2).map(square, [2, 3])"
    )
    result = data_cm.run_sync(script)
    assert "sandbox refused" in result.text if backend == "landlock" else result.value == [4, 9]


def test_granted_folders_are_read_and_written_and_nothing_buffered_is_lost(backend, tmp_path):
    inbox, outbox = tmp_path / "in", tmp_path / "out"
    for folder in (inbox, outbox):
        folder.mkdir()
    (inbox / "a").write_text("data")
    script = """
import zipfile
left_open = open(f"{outbox}/b", "w")
left_open.write(open(f"{inbox}/a").read())
archive = zipfile.ZipFile(f"{outbox}/c.zip", "w")
archive.writestr("c", "more")
"""
    inputs = {"inbox": inbox, "outbox": outbox}
    with closing(
        CodeMode(policy=sandbox.Policy.load("data").grant(read=[inbox], write=[outbox]), backend=backend)
    ) as cm:
        assert cm.run_sync(script, inputs=inputs).ok
        assert "sandbox refused" in cm.run_sync("open(f'{inbox}/a', 'w')", inputs=inputs).text
    assert (outbox / "b").read_text() == (inbox / "a").read_text() == "data"
    assert zipfile.ZipFile(outbox / "c.zip").read("c") == b"more"


def test_a_timeout_kills_what_the_script_started(backend):
    def find():
        with suppress(psutil.NoSuchProcess):
            found.extend(p for p in psutil.Process().children(recursive=True) if p.name() == "sleep")
        return bool(found)

    found = []
    script = """
import subprocess
child = subprocess.Popen(["sleep", "41"], start_new_session=True)
while not tools.find(): pass
child.wait()
"""
    with closing(CodeMode([find], policy="data", backend=backend)) as cm:
        assert cm.run_sync(script, limits=Limits(timeout=2)).status == "timeout"
        assert found
        assert not any(process.is_running() for process in found)


def test_pandas_and_matplotlib_work_and_each_figure_is_one_image(data_cm):
    script = """
import matplotlib.pyplot as plt, pandas as pd
pd.Series([1, 3]).plot(); plt.show(); plt.close()
image(pd.Series([2, 1]).plot.bar())
plt.figure().gca().plot([5, 5])
"""
    result = data_cm.run_sync(script)
    assert [image.mime_type for image in result.images] == ["image/png"] * 3, result.text


def test_a_figure_outlives_being_shown_and_is_shown_again_only_if_it_changes(data_cm):
    script = """
import matplotlib.pyplot as plt
first, second = plt.figure(), plt.figure()
plt.figure(first)
plt.title("t"); plt.show()
assert plt.gca().get_title() == "t"
plt.show(); plt.savefig("a.png")
"""
    for more, count in ("", 2), ("plt.title('u'); first.canvas.draw()", 3):
        result = data_cm.run_sync(script + more)
        assert (result.status, len(result.images)) == ("ok", count), result.text


def test_the_working_directory_is_the_one_at_opening(tmp_path, monkeypatch):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.txt").touch()
    monkeypatch.chdir(tmp_path / "first")
    with CodeMode(policy="read-only") as cm:
        monkeypatch.chdir(tmp_path / "second")
        assert [cm.run_sync("import os\nos.listdir()").value for _ in range(4)] == [["first.txt"]] * 4


def test_a_package_that_strict_cannot_import_names_the_policy_that_can():
    with pytest.raises(sandbox.SandboxUnavailable, match=r'(?s)has matplotlib.*policy="data"') as raised:
        CodeMode(packages=["matplotlib"]).run_sync("1")
    assert 'File "' not in str(raised.value)


@on_each_backend
def test_processes_that_the_ending_kills_are_named(data_cm):
    start = "import subprocess, multiprocessing.resource_tracker as tracker\n"
    with data_cm.session() as session:
        for left in ("subprocess.Popen(['sleep', '30'])", "subprocess.run('sleep 30 &', shell=True)"):
            assert "still running, so they were killed: 's" in data_cm.run_sync(f"{start}{left}; 1").text
        assert session.run_sync(f"{start}p = subprocess.Popen(['sleep', '30']); 1").text == "1"
        for ended in (
            "subprocess.run(['true'])",
            "subprocess.Popen(['sleep', '30']).kill()",
            "import os; os.waitid(os.P_PID, (p := subprocess.Popen(['true'])).pid, os.WEXITED | os.WNOWAIT)",
            "tracker.ensure_running(); tracker.register('a', 'noop'); import time; time.sleep(0.1)",
        ):
            assert not data_cm.run_sync(f"{start}{ended}; 1").notes
