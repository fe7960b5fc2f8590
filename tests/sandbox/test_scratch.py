import os
import tempfile
import time
from dataclasses import replace

import pytest

import sandbox


def test_scratch_space_outlasts_its_sandbox_for_as_long_as_the_host_holds_it(backend):
    script = 'echo "$TMPDIR"; read x; echo made > note'
    with sandbox.spawn(["sh", "-c", script], policy="data", backend=backend, stdin=sandbox.PIPE) as process:
        path = process.stdout.readline().strip()
        folder = process.open_scratch()
        process.stdin.close()
        assert process.wait().exit_code == 0
    with open(os.open("note", os.O_RDONLY, dir_fd=folder)) as note:
        assert note.read() == "made\n"
    os.close(folder)
    deadline = time.monotonic() + 20
    while b"/sandbox_" in path and os.path.exists(path):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("is_fork", [True, False])
def test_the_folders_on_the_way_to_a_grant_in_scratch_space_are_read_only(namespaced, sh, is_fork):
    openings = dict.fromkeys(("unix_sockets", "ptys", "shared_memory"), is_fork)
    policy = replace(sandbox.Policy.load("workspace"), **openings)
    with tempfile.TemporaryDirectory(dir="/tmp") as top:
        os.makedirs(project := f"{top}/a/project")
        script = "echo x > /tmp/own && echo x > ~/own && echo x > kept && echo x > ../lost"
        done = sh(namespaced, script, policy=policy, cwd=project)
        assert done.exit_code and os.listdir(project) == ["kept"]
        assert done.hint.endswith(f"writing '{top}/a/lost'; --write {top}/a grants that")


def test_a_project_in_tmp_has_temporary_files_as_any_other_does(backend, sh):
    with tempfile.TemporaryDirectory(dir="/tmp") as top:
        done = sh(backend, f'touch "$TMPDIR/own" kept && touch {top}.txt', policy="workspace", cwd=top)
        assert os.listdir(top) == ["kept"] and not os.path.exists(f"{top}.txt")
        if backend.name == "landlock":
            assert done.hint.endswith("temporary files go in $TMPDIR")
        else:
            assert done.exit_code == 0


def test_a_command_starts_in_its_cwd_even_if_it_cannot_read_that(backend, sh, project):
    for name in "open", "closed":
        (project / name).write_text(f"{name}\n")
    script = "pwd; cat open closed; touch new && echo wrote"
    data = sandbox.Policy.load("data")
    for policy, seen in (data, []), (data.grant(read=project / "open"), ["open"]):
        assert sh(backend, script, policy=policy).stdout.decode().split() == [str(project), *seen]
    listing = sh(backend, "ls", policy=data)
    assert listing.exit_code and f"--read {project} grants that" in listing.hint
    whole = sandbox.run_sync(["ls"], policy="strict", backend=backend, cwd=project)
    assert b"Permission denied" in whole.stderr
