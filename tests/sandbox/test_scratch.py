import os
import time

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
