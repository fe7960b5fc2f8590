"""A script makes one call and pauses on a second. Its process is killed, and a new one finishes it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("framework", ["pydantic_ai", "langgraph"])
def test_each_effect_happens_once_and_a_refusal_leaves_none(framework, tmp_path):
    program = [sys.executable, Path(__file__).with_name("bank.py"), framework]
    options = {"text": True, "stdout": subprocess.PIPE, "env": os.environ | {"LANGSMITH_TRACING": "false"}}
    (tmp_path / "yes").mkdir()
    with subprocess.Popen([*program, tmp_path / "yes", "start"], stdin=subprocess.PIPE, **options) as first:
        assert first.stdout.readline() == "refund\n"
        first.kill()
        assert first.wait() == -9
    shutil.copytree(tmp_path / "yes", tmp_path / "no")

    def finish(answer):
        done = subprocess.run([*program, tmp_path / answer, answer], input="", check=True, **options)
        return done.stdout, (tmp_path / answer / "effects").read_text().splitlines()

    said, effects = finish("yes")
    assert said.startswith("receipt-1") and effects == ["charge 5", "refund receipt-5", "charge 1"]
    said, effects = finish("no")
    assert ("denied" in said or "rejected" in said) and effects == ["charge 5"]
