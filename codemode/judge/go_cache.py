"""Go's standard library comes uncompiled, which would cost each solution many seconds.

So its common packages are compiled once, from no solution's code, into a folder that compilers can only read.
"""

import hashlib
import os
import shutil
import tempfile
from dataclasses import replace

import sandbox
from codemode.judge.languages import TABLE, LanguageUnavailable, Toolchain

_PACKAGES = (
    "bufio bytes container/... crypto/md5 errors fmt io/... log math/... os reflect regexp sort strconv "
    "strings sync time unicode/..."
)


def go_cache(toolchain: Toolchain, backend: sandbox.Backend) -> str:
    """The folder, in the user's cache. It is made if it is not there."""
    root = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "codemode")
    name = hashlib.sha256(os.fsencode(f"{toolchain.path} {toolchain.version} {_PACKAGES}")).hexdigest()[:16]
    folder = os.path.abspath(f"{root}/go-{name}")
    if os.path.isdir(folder):
        return folder
    try:
        os.makedirs(root, exist_ok=True)
        draft = os.path.abspath(tempfile.mkdtemp(prefix="draft-", dir=root))
    except OSError as error:
        raise LanguageUnavailable(
            f"go needs a cache ({error}): set XDG_CACHE_HOME to a writable folder"
        ) from None
    try:
        with sandbox.spawn(
            [toolchain.path, "build", *_PACKAGES.split()],
            policy=replace(sandbox.Policy.load("data"), locks=True).grant(write=draft),
            backend=backend,
            needs=toolchain.needs,
            env={**TABLE["go"].env, "GOCACHE": draft},
            stderr=sandbox.STDOUT,
            limits=sandbox.Limits(cpu_time=600),
        ) as process:
            assert process.stdout
            said = process.stdout.read().decode(errors="replace")
            if process.wait().exit_code:
                raise LanguageUnavailable(f"go cannot compile its own library: {said[-500:]!r}")
        if os.path.exists(record := f"{draft}/trim.txt"):  # Each build must be able to write its own.
            os.remove(record)
        try:
            os.rename(draft, folder)
        except OSError:
            if not os.path.isdir(folder):  # Otherwise another process was quicker.
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder
