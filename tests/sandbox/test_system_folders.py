"""What `data` shows of /usr. The tests' files are put there only in a mount namespace of their own."""

import json
import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a mount namespace")

OPEN = [
    "local/lib/libmine.so",
    "local/lib/node_modules/npm/package.json",
    "local/lib/python3.13/os.py",
    "local/include/mine.h",
    "local/go/src/fmt/print.go",
    "local/cargo/bin/cargo",
    "local/Cellar/jq/1.7/lib/libjq.dylib",
    "local/share/fonts/mine.ttf",
    "local/share/tool-1.2/table",
    "local/kit-2/lib/table",
    "share/dictionary/words",
    "share/tool/package.json",
]
CLOSED = [
    "local/etc/token",
    "local/src/app/main.py",
    "local/var/postgres/base",
    "local/app/bin/serve",
    "local/app/notes",
    "local/cargo/credentials.toml",
    "local/ssl/private/server.key",
    "local/kit-2/conf/password",
    "local/share/app/notes",
    "local/share/linked/.env",
    "local/deployed/.env",
    "local/deployed/lib/notes",
    "local/lib/app/.env",
    "share/app/.env",
    "share/app/data/orders",
    "share/site/package.json",
    "share/private/notes",
    "share/caller/notes",
]
PROGRAMS = {
    "local/bin/tool": "cat /usr/local/share/tool-1.2/table",
    "local/kit-2/bin/kit": "cat /usr/local/kit-2/lib/table",
    "local/deployed/bin/linked": "echo linked",
}
LINKS = {"kit": "../kit-2/bin/kit", "linked": "../deployed/bin/linked", "token": "../etc/token"}
# Runs as /usr/share/caller/main, and prints what a shell in each sandbox printed.
CALLER = """
import json, sys, sandbox
backend, script, *paths = sys.argv[1:]
data = sandbox.Policy.load("data")
for policy in (data, data.grant(read=["/usr/share/app", "/usr/local/etc"])):
    done = sandbox.run_sync(["sh", "-c", script, "sh", *paths], policy=policy, backend=backend, cwd="/")
    print(json.dumps(done.stdout.decode().split()))
"""
SCRIPT = 'for path; do cat "/usr/$path"; done; for name in tool kit linked; do /usr/local/bin/$name; done'


def test_programs_and_libraries_are_readable_and_the_callers_files_are_not(backend, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    if sys.base_prefix.startswith("/usr/local"):
        pytest.skip("would cover this interpreter")
    files = {name: f"{name}\n" for name in OPEN + CLOSED} | {"share/caller/main": CALLER}
    for name, text in (files | {name: f"#!/bin/sh\n{line}\n" for name, line in PROGRAMS.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755 if name in PROGRAMS else 0o644)
    for name, target in LINKS.items():
        (tmp_path / "local/bin" / name).symlink_to(target)
    # No name at the top of a standard library may pass for an application's.
    for name in os.listdir(os.path.dirname(os.__file__)):
        (tmp_path / "local/lib/python3.13" / name).touch()
    (tmp_path / "share/private").chmod(0o700)

    mount = 'mount --bind local /usr/local && mount --bind share /usr/share && exec "$@"'
    caller = [sys.executable, "/usr/share/caller/main", backend.name, SCRIPT, *OPEN, *CLOSED]
    command = ["unshare", "-rm", "sh", "-c", mount, "sh", *caller]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    plain, granted = map(json.loads, done.stdout.splitlines())
    printed = ["local/share/tool-1.2/table", "local/kit-2/lib/table", "linked"]
    assert plain == OPEN + printed
    assert granted == [*OPEN, "local/etc/token", "share/app/.env", "share/app/data/orders", *printed]
