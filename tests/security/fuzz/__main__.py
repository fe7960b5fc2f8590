"""Fuzzes one of the places where untrusted bytes are read. Each module beside this one is such a target.

pip install atheris
python -m tests.security.fuzz [worker|judge|proxy|ledger] -max_total_time=600

A target has `seeds`, and `target`, which gives a function that raises if some bytes are mishandled.
"""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

import atheris

name = sys.argv.pop(1) if sys.argv[1:] and not sys.argv[1].startswith("-") else "worker"
with atheris.instrument_imports(include=["codemode", "sandbox"]):
    module = import_module(f"tests.security.fuzz.{name}")

with module.target() as check, tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(module.seeds()):
        Path(corpus, str(number)).write_bytes(seed)
    options = ["-timeout=60", "-rss_limit_mb=2048", f"-artifact_prefix={tempfile.gettempdir()}/"]
    atheris.Setup([sys.argv[0], *options, *sys.argv[1:], corpus], lambda data: check(data) and None)
    atheris.Fuzz()
