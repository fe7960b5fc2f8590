"""The manual's code runs as a reader would run it, and every link leads somewhere.

CONTRIBUTING.md says what each kind of block means.
"""

import doctest
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import sandbox
from tests.conftest import require

ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)): page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
BLOCK = re.compile(r"(?:Save\sthis\sas\s`(\S+)`:\n\n)?^(`{3,})(\w*)\n(.*?)^\2$", re.M | re.S)
PROGRAMS = {
    f"{name}-{number}": code
    for name, page in PAGES.items()
    for number, (file, _, kind, code) in enumerate(BLOCK.findall(page.read_text()), 1)
    if kind == "python" and not file
}
END = "--- the command ended with"


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_block_runs(name, tmp_path):
    (program := tmp_path / "block.py").write_text(PROGRAMS[name])
    done = subprocess.run(
        [sys.executable, program], cwd=tmp_path, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def type_in(commands, folder):
    """Runs them in one shell, and gives the output and the exit status of each."""
    script = "".join(f"{command}\necho {END} $?\n" for command in commands)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with subprocess.Popen(
        ["bash", "-c", script],
        cwd=folder,
        env={**os.environ, "PATH": path, "no_proxy": "127.0.0.1", "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            return re.findall(rf"(.*?){END} (\d+)\n", shell.communicate(timeout=100)[0], re.S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if "```console\n" in page.read_text()])
def test_a_page_can_be_followed_to_its_end(name, tmp_path):
    text = re.sub(r"\b8000\b", str(free_port()), PAGES[name].read_text())
    if "hide = " in text:
        require(sandbox.select("auto", sandbox.Policy.load("data")).name != "landlock", "namespaces")
    steps = []
    for file, _, kind, code in BLOCK.findall(text):
        if file:
            (tmp_path / file).write_text(code)
        elif kind == "console":
            steps += re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code, re.M)
    outcomes = type_in([command for command, _ in steps], tmp_path)
    for (command, shown), (printed, status) in zip(steps, outcomes, strict=True):
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(shown, printed, flags), f"$ {command}\n{printed}"
        assert status == "0" or shown.strip(".\n"), f"$ {command}\n{printed}"  # A failure must be shown.


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    page = PAGES[name]
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text()
    assert [name for name in PAGES if name.startswith("docs/") and f"]({name})" not in readme] == []
