"""Runs real projects' tests and builds outside the sandbox and under `workspace`, and compares the results.

python benchmarks/projects.py FOLDER [--only NAME ...] [--backend NAME ...] [--verbose]

FOLDER holds checkouts named express, click, ptyprocess and human-eval, each with its dependencies installed
in `node_modules` or `.venv`. Their code is also run outside any sandbox. The other rows are small projects
that are written here, and need their toolchain on PATH. Nothing is fetched, so Maven's two plugins must be in
its local repository. The status is 1 if any result differs.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import sandbox
from sandbox.launcher import prepare

NOBODY = 65534
PYTEST = r"\d+ (?:passed|failed|skipped|xfailed|errors?)"


class Row(NamedTuple):
    program: str
    """Without it on PATH, the row is left out."""
    script: str
    result: str
    """What to compare in the output, besides the exit status."""
    files: dict[str, str] | None = None
    """The project. Without any, it is the checkout of the row's name."""
    setup: str = "true"
    refuses_root: bool = False


ROWS = {
    "express": Row("npm", "npm test", r"\d+ (?:passing|failing)"),
    "click": Row("bash", "source .venv/bin/activate && pytest -q -p no:cacheprovider", PYTEST),
    "ptyprocess": Row("bash", "source .venv/bin/activate && pytest -q -p no:cacheprovider", PYTEST),
    "human-eval": Row(
        "bash",
        ".venv/bin/python -m human_eval.evaluate_functional_correctness data/example_samples.jsonl "
        "--problem_file=data/example_problem.jsonl",
        r"pass@1\W+(?:np.float64.)?([\d.]{3,5})",
    ),
    "uv": Row(
        "uv",
        "uv run --offline pytest -q && ls .venv/kept",
        PYTEST + r"|\.venv/kept",
        {
            "pyproject.toml": '[project]\nname = "sums"\nversion = "1"\nrequires-python = ">=3.11"\n',
            "test_sums.py": "def test_sum():\n    assert sum([1, 2]) == 3\n",
        },
        # pytest is copied from the environment that runs this file.
        r"""uv venv -q --offline -p "$PYTHON" && touch .venv/kept
        cp -r "$SITE"/{pytest,_pytest,pluggy,iniconfig,packaging,pygments,py.py} .venv/lib/*/site-packages
        printf '#!%s\nimport pytest\nexit(pytest.main())' "$PWD/.venv/bin/python" > .venv/bin/pytest
        chmod +x .venv/bin/pytest""",
    ),
    "cargo": Row(
        "cargo",
        "cargo test --offline",
        r"[1-9]\d* (?:passed|failed)",
        {
            "Cargo.toml": '[package]\nname = "sums"\nversion = "0.1.0"\nedition = "2021"\n',
            "src/lib.rs": "#[test]\nfn sums() { assert_eq!(1 + 2, 3); }\n",
        },
    ),
    "go": Row(
        "go",
        "go test -v -count=1",
        r"--- (PASS|FAIL)",
        {
            "go.mod": "module sums\n",
            "sums_test.go": 'package sums\nimport "testing"\n'
            "func TestSum(t *testing.T) { if 1+2 != 3 { t.Fail() } }\n",
        },
    ),
    "mvn": Row(
        "mvn",
        "mvn -o -B compile && java -cp target/classes Sums",
        r"BUILD \w+|sum \d+",
        {
            "pom.xml": "<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId>"
            "<artifactId>sums</artifactId>"
            "<version>1</version><properties><maven.compiler.source>8</maven.compiler.source>"
            "<maven.compiler.target>8</maven.compiler.target></properties><build><plugins>"
            "<plugin><artifactId>maven-resources-plugin</artifactId><version>3.3.1</version></plugin>"
            "<plugin><artifactId>maven-compiler-plugin</artifactId><version>3.13.0</version></plugin>"
            "</plugins></build></project>",
            "src/main/java/Sums.java": "class Sums { public static void main(String[] arguments) {"
            ' System.out.println("sum " + (1 + 2)); } }',
        },
    ),
    "AddressSanitizer": Row(
        "gcc",
        "gcc -fsanitize=address main.c && { ./a.out; echo status $?; ! ./a.out overflow; }",
        r"status \d+|ERROR: AddressSanitizer: ([\w-]+)",
        {"main.c": "#include <stdlib.h>\nint main(int n) { char *p = malloc(2); p[n] = 0; free(p); }\n"},
    ),
    "PostgreSQL": Row(
        "initdb",
        'initdb -N -A trust data && pg_ctl -D data -o "-h \'\' -k $PWD" -l log -w start && '
        "{ psql -h $PWD -Atc \"select 'sum ' || 1 + 2\" postgres; pg_ctl -D data -m immediate stop; }",
        r"Success|server started|sum \d+",
        {},
        refuses_root=True,
    ),
}  # fmt: skip


@contextmanager
def project(name: str, checkouts: Path) -> Iterator[Path]:
    """A written project is made anew for each run, so that none finds another's build."""
    row = ROWS[name]
    if row.files is None:
        yield checkouts / name
        return
    with tempfile.TemporaryDirectory() as folder:
        for path, text in row.files.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_text(text)
        env = os.environ | {"PYTHON": sys.executable, "SITE": site_packages()}
        subprocess.run(["bash", "-ec", row.setup], cwd=folder, env=env, check=True)
        yield Path(folder)


def site_packages() -> str:
    return sysconfig.get_path("purelib")


def as_ordinary_user(folder: Path) -> tuple[str, dict[str, Any]]:
    """An interpreter that `nobody` can reach, and the options that run it as that user."""
    os.chown(folder, NOBODY, NOBODY)
    python = shutil.which(f"python3.{sys.version_info[1]}", path=os.defpath) or sys.executable
    paths = os.pathsep.join([str(Path(sandbox.__file__).parents[1]), site_packages()])
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": paths}
    return python, {"user": NOBODY, "group": NOBODY, "extra_groups": [], "env": env}


def outcome(name: str, checkouts: Path, backend: str | None, verbose: bool) -> str:
    row = ROWS[name]
    with project(name, checkouts) as folder:
        python, options = (
            as_ordinary_user(folder) if row.refuses_root and os.geteuid() == 0 else (sys.executable, {})
        )
        command = ["bash", "-c", row.script]
        if backend:
            flags = ["--policy", "workspace", "--backend", backend, "--timeout", "300"]
            if backend == "landlock":  # It cannot protect these, so it starts only once they are granted.
                layout = prepare(["true"], "workspace", "unsafe-none", folder, {})[1].layout
                flags += [f"--write={path}" for path in layout.protected]
            command = [python, "-m", "codemode", "exec", *flags, "--", *command]
        done = subprocess.run(
            command, cwd=folder, input=b"", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
        )
    output = done.stdout.decode(errors="replace")
    if verbose:
        print(f"--- {name}, {backend or 'outside'}\n{output[-1500:]}", file=sys.stderr)
    found = [match[match.lastindex or 0] for match in re.finditer(row.result, output)]
    return ", ".join([*found, f"exit {done.returncode}"])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--backend", nargs="+")
    parser.add_argument("--verbose", action="store_true", help="show the end of each run's output")
    args = parser.parse_args()
    backends = args.backend or [each.name for each in sandbox.detect("workspace") if each.usable]
    print(f"| project | outside | {' | '.join(backends)} |\n{'| --- ' * (len(backends) + 2)}|")
    differs = False
    for name in args.only:
        row, checkouts = ROWS[name], args.folder.resolve()
        if not shutil.which(row.program) or (row.files is None and not (checkouts / name).is_dir()):
            print(f"| {name} | not run: its checkout or `{row.program}` is missing |")
            continue
        outside = outcome(name, checkouts, None, args.verbose)
        inside = [outcome(name, checkouts, backend, args.verbose) for backend in backends]
        # Two failures that agree show nothing.
        differs |= any(each != outside for each in inside) or outside.startswith(("exit", "BUILD FAILURE"))
        cells = [outside, *("same" if each == outside else each for each in inside)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return differs


if __name__ == "__main__":
    sys.exit(main())
