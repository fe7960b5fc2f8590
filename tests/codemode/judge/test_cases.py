"""Cases on standard input and as calls, in each language."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from codemode.judge import LANGUAGES, BadTask, Judge, LanguageUnavailable
from codemode.judge.languages import TABLE, find_toolchain
from tests.conftest import require

SUMS = {
    "python": "print(sum(map(int, input().split())))",
    "javascript": "const [a, b] = require('fs').readFileSync('/dev/stdin', 'utf8').split(' ');\n"
    "console.log(+a + +b)",
    "c": '#include <stdio.h>\nint main() { int a, b; scanf("%d %d", &a, &b); printf("%d", a + b); }',
    "cpp": '#include <cstdio>\nint main() { int a, b; scanf("%d %d", &a, &b); printf("%d", a + b); }',
    "java": "package p; // public class No {\nclass A {}\npublic class Sum {"
    " public static void main(String[] a) {"
    " var s = new java.util.Scanner(System.in); System.out.println(s.nextInt() + s.nextInt()); } }",
    "rust": "fn main() { let mut s = String::new(); std::io::stdin().read_line(&mut s).unwrap();"
    ' println!("{}", s.split_whitespace().map(|x| x.parse::<i32>().unwrap()).sum::<i32>()); }',
    "go": 'package main\nimport "fmt"\nfunc main() { var a, b int; fmt.Scan(&a, &b); fmt.Println(a + b) }',
    "bash": "read a b; echo $((a + b))",
}
CASES = [
    {"stdin": "1 2\n", "stdout": "3\n"},
    {"stdin": "2 2\n", "stdout": "5\n"},
    {"stdin": "0 1", "stdout": "1"},
]
ECHO = "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())"


@pytest.mark.parametrize("language", LANGUAGES)
def test_each_language_compiles_and_runs(judge, language):
    require(shutil.which(TABLE[language].tool), language)
    grade = judge.grade_sync(solution=SUMS[language], language=language, cases=CASES, all_cases=True)
    assert [case.verdict for case in grade.cases] == ["passed", "wrong", "passed"]
    assert (grade.verdict, grade.score) == ("wrong", 2 / 3)
    assert grade.message == "case 2: at token 1, expected '5' but got '4'"
    broken = judge.grade_sync(solution=f"){SUMS[language]}", language=language, cases=CASES)
    assert broken.verdict == "compile_error" and broken.message


def test_it_stops_at_the_first_failure(judge):
    grade = judge.grade_sync(solution=SUMS["python"], cases=CASES)
    assert (len(grade.cases), grade.score) == (2, 1 / 3)


@pytest.mark.parametrize(
    ("language", "solution"),
    [
        (
            "python",
            "import os, sys\nprint(+os.path.exists('mark'), +hasattr(sys, 'x'))\nsys.x = open('mark', 'w')",
        ),
        ("bash", "test -e mark && echo 1 || echo 0 0; touch mark"),
    ],
)
def test_each_case_is_fresh(judge, language, solution):
    assert judge.grade_sync(solution=solution, language=language, cases=[{"stdout": "0 0"}] * 3).passed


@pytest.mark.parametrize(
    "solution",
    [
        "print(open(0).read())",
        "print(open('/dev/stdin').read())",
        "import os; os.write(1, os.read(0, os.fstat(0).st_size))",
        "import threading; threading.Thread(target=lambda: print(input())).start()",
        "import atexit; atexit.register(print, input())",
        "out = open(1, 'w'); out.write(input())",
        "def main(): print(input()); exit()\nif __name__ == '__main__': main(); print('more')",
        "import sys; sys.setrecursionlimit(10**6)\ndef f(n): return f(n - 1) if n else input()\n"
        "print(f(10**5))",
    ],
)
def test_python_programs_end_as_python_would_end_them(judge, solution):
    grade = judge.grade_sync(solution=solution, cases=[{"stdin": "é\n", "stdout": "é"}])
    assert grade.passed, grade


@pytest.mark.parametrize(
    ("expected", "got", "options", "passes"),
    [
        ("1 2\n", " 1\r\n\t2", {}, True),
        ("1 2", "1", {}, False),
        ("1", "1 2", {}, False),
        ("", "\n", {}, True),
        ("1", "1.0", {}, False),
        ("Yes", "YES", {}, False),
        ("Yes", "YES", {"ignore_case": True}, True),
        ("a b\n", "a  b\n", {"exact_spacing": True}, False),
        ("a 1\n", "a 1.1\n", {"exact_spacing": True, "tolerance": 0.5}, True),
        ("1000", "1000.5", {"tolerance": 1e-3}, True),
        ("1000", "1000.5", {"tolerance": {"absolute": 1e-3}}, False),
        ("0", "1e-9", {"tolerance": {"relative": 0.1}}, False),
        ("10", "nan", {"tolerance": 1}, False),
        ("10", "1_0", {"tolerance": 1}, False),
        ("1e999", "5", {"tolerance": 1}, False),
        (
            "1 2",
            "2 1",
            {"checker": "def check(i, e, g): return sorted(e.split()) == sorted(g.split())"},
            True,
        ),
        ("1", "1", {"checker": "def check(i, e, g): return False"}, False),
        ("1", "x", {"checker": "def check(i, e, g): return int(g) == 1"}, False),
        ("1", "2", {"checker": "def check(i, e, g): return e == g or (False, 'differs')"}, False),
        ("1", "2", {"checker": "def check(i, e, g): return e == g or exit(0)"}, False),
        ("", "", {"checker": "def check(i, e, g): return int(g) > 0"}, False),
    ],
)
def test_outputs_are_compared_by_tokens(judge, expected, got, options, passes):
    assert (
        judge.grade_sync(solution=ECHO, cases=[{"stdin": got, "stdout": expected}], **options).passed
        is passes
    )


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return g == expectd", ""),
        ("return int(g) / 0", "1"),
        ("return True, 'same'", "1"),
        ("return (", "1"),
    ],
)
def test_a_checker_that_fails_by_itself_gives_no_grade(judge, body, expected):
    cases = [{"stdin": "2", "stdout": expected}]
    with pytest.raises(BadTask, match="the checker"):
        judge.grade_sync(solution=ECHO, cases=cases, checker=f"def check(i, e, g): {body}")


@pytest.mark.parametrize(
    ("result", "expected", "options", "verdict"),
    [
        ("{'b': 1, 'a': x}", {"a": [1], "b": 1}, {}, "passed"),
        ("tuple(x)", [1], {}, "wrong"),
        ("[0.1 + 0.2]", [0.3], {}, "wrong"),
        ("[0.1 + 0.2]", [0.3], {"tolerance": 1e-9}, "passed"),
        ("5", 0, {"checker": "def check(args, expected, got): return got > args[0][0]"}, "passed"),
        ("exit(0)", None, {}, "error"),
    ],
)
def test_calls(judge, result, expected, options, verdict):
    task = {"entry_point": "f", "cases": [{"args": [[1]], "expected": expected}], **options}
    assert judge.grade_sync(solution=f"def f(x): return {result}", **task).verdict == verdict
    assert (
        judge.grade_sync(solution=f"class Solution:\n def f(_, x): return {result}", **task).verdict
        == verdict
    )


@pytest.mark.parametrize(
    ("body", "limits", "verdict"),
    [
        ("", {"memory": "2 MiB"}, "passed"),  # The Python that it replaced held more than this.
        ("TOUCH(24)", {"memory": "32 MiB"}, "passed"),
        ("TOUCH(34)", {"memory": "32 MiB"}, "memory_limit"),
        ("for (;;);", {"cpu_time": 0.1}, "time_limit"),
        ("close(1); close(2); sleep(30);", {"timeout": 0.3}, "time_limit"),
        ('for (;;) puts("flood");', {"output": 9999}, "output_limit"),
        ("return 3;", {}, "error"),
        ("abort();", {}, "error"),
    ],
)
def test_a_native_programs_verdicts(judge, body, limits, verdict):
    solution = (
        "#include <stdio.h>\n#include <stdlib.h>\n#include <unistd.h>\n"
        "#define TOUCH(n) volatile char *p = malloc(n << 20);"
        " for (int i = 0; i < n << 20; i += 999) p[i] = 1;\n"
        f"int main() {{ {body} }}"
    )
    assert (
        judge.grade_sync(solution=solution, language="c", cases=[{"stdout": ""}], limits=limits).verdict
        == verdict
    )


def test_a_compiler_cannot_read_the_hosts_files(judge, tmp_path):
    (secret := tmp_path / "secret.h").write_text("int main() {}")
    task = {"solution": f'#include "{secret}"', "language": "c", "cases": [{"stdout": ""}]}
    assert judge.grade_sync(**task).verdict == "compile_error"
    with Judge(policy=judge.policy.grant(read=secret)) as granted:
        assert granted.grade_sync(**task).passed


def test_waiting_for_a_core_changes_no_verdict():
    solution = "import time\nwhile time.process_time() < 0.15: pass"
    task = {"solution": solution, "cases": [{"stdout": ""}], "limits": {"timeout": 0.4}}
    count = 5 * len(os.sched_getaffinity(0))
    with Judge(workers=count) as judge, ThreadPoolExecutor(count) as threads:
        assert all(threads.map(lambda _: judge.grade_sync(**task).passed, range(count)))


def test_a_missing_compiler_is_an_exception(judge, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    with pytest.raises(LanguageUnavailable, match="rustc"):
        judge.grade_sync(solution="", language="rust", cases=CASES)


def test_a_broken_compiler_is_an_exception(monkeypatch):
    monkeypatch.setitem(TABLE, "c", replace(TABLE["c"], compile=("gcc -lmissing {source}",)))
    with Judge() as judge, pytest.raises(LanguageUnavailable, match="-lmissing"):
        judge.grade_sync(solution=SUMS["c"], language="c", cases=CASES)


def test_javas_version_is_the_one_that_javac_gives():
    require(shutil.which("javac"), "a JDK")
    said = subprocess.check_output(["javac", "-version"], stderr=subprocess.STDOUT, text=True)
    assert f"javac {find_toolchain('java').version}" in said


def test_doctor_lists_the_languages():
    done = subprocess.run([sys.executable, "-m", "codemode", "doctor"], capture_output=True, text=True)
    rows = [line.split()[:2] for line in done.stdout.partition("Judge's languages\n")[2].splitlines()]
    assert rows == [[name, "works" if shutil.which(TABLE[name].tool) else "unusable"] for name in LANGUAGES]
