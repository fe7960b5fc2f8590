"""Holds the judge's verdicts against those of plain programs, on public sets of problems.

python benchmarks/judge_sets.py python FILE [--mutants N]     HumanEval, HumanEval+, MBPP or MBPP+
python benchmarks/judge_sets.py translated FILE [--every N]   HumanEval-X in C++, Java, Rust, Go or JavaScript
python benchmarks/judge_sets.py kattis FOLDER                 a checkout of Kattis's problemtools

The sets are from github.com/openai/human-eval, evalplus/humanevalplus_release, evalplus/mbppplus_release,
google-research/google-research, THUDM/CodeGeeX and Kattis/problemtools. The plain runs have no sandbox, so
give this only files that you trust.
"""

import argparse
import ast
import gzip
import json
import random
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from codemode.judge import Judge
from codemode.judge.problems import Problem
from codemode.runtime.concurrency.cores import cores

SWAPS = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.FloorDiv: ast.Div, ast.Mod: ast.FloorDiv,
    ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq,
    ast.And: ast.Or, ast.Or: ast.And,
}  # fmt: skip
MUTANT_SECONDS = 2
# It has the part of testify that HumanEval-X uses, since no package can be fetched in the sandbox.
GO_HARNESS = """
type assertions struct{}
var assert assertions
func (assertions) New(*int) assertions { return assertions{} }
func (a assertions) Equal(x, y interface{}, _ ...interface{}) { if !reflect.DeepEqual(x, y) { panic(x) } }
"""


def records(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return [json.loads(line) for line in file if line.strip()]


def reference(record):
    return record["code"] if "code" in record else record["prompt"] + record["canonical_solution"]


def mutated(source, chance):
    """The source with one operator, number or returned type changed."""
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    for node in chance.sample(nodes, len(nodes)):
        if isinstance(node, ast.BinOp | ast.BoolOp | ast.AugAssign) and type(node.op) in SWAPS:
            node.op = SWAPS[type(node.op)]()
        elif isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
            node.ops[0] = SWAPS[type(node.ops[0])]()
        elif isinstance(node, ast.Constant) and type(node.value) is int:
            node.value += 1
        elif isinstance(node, ast.Return) and node.value:
            node.value = ast.Call(ast.Name(chance.choice(["tuple", "list", "bool"])), [node.value], [])
        else:
            continue
        break
    return ast.unparse(tree)


def plain_python(record, solution, seconds):
    if "test_list" in record:
        tests = "\n".join([record["test_setup_code"], *record["test_list"]])
    else:
        call = f"\ncheck({record['entry_point']})" if "def check(" in record["test"] else ""
        tests = record["test"] + call
    bounds = (
        "import resource as r; r.setrlimit(r.RLIMIT_AS, (2**32,) * 2); "
        f"r.setrlimit(r.RLIMIT_CPU, ({seconds},) * 2); del r"
    )
    program = f"{bounds}\n{solution}\n{tests}".encode()
    env = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}
    return not subprocess.run([sys.executable, "-"], input=program, capture_output=True, env=env).returncode


def python(judge, args):
    problems, chance = records(args.path)[args.start :: args.every], random.Random(0)
    references = [(record, reference(record)) for record in problems]
    mutants = [(each, mutated(source, chance)) for each, source in chance.choices(references, k=args.mutants)]
    for name, samples, seconds in (("references", references, 60), ("mutants", mutants, MUTANT_SECONDS)):

        def both(sample, seconds=seconds):
            record, solution = sample
            grade = judge.grade_sync(
                **Problem(record).task({"solution": solution}), limits={"cpu_time": seconds}
            )
            # EvalPlus's own format has no program to run, and its references are right by definition.
            return record, grade, "base_input" in record or plain_python(record, solution, seconds)

        if samples and not (args.only_mutants and name == "references"):
            compare(name, both, samples)


def compare(name, both, samples):
    verdicts, differences = Counter(), 0
    with ThreadPoolExecutor(cores()) as threads:
        for record, grade, passes_outside in threads.map(both, samples):
            verdicts[grade.verdict] += 1
            if grade.passed != passes_outside:
                differences += 1
                print(f"  {record['task_id']}: {grade.verdict}, unlike outside: {grade.message[:300]!r}")
    print(f"{name}: {len(samples) - differences} of {len(samples)} agree; {dict(verdicts)}")


def whole_program(record):
    """The language, a program that tests itself, and the commands that build and run it outside."""
    language, test = record["task_id"].partition("/")[0].lower(), record["test"]
    solution = record["prompt"] + record["canonical_solution"]
    if language == "rust":
        solution = record["declaration"] + record["canonical_solution"]
        solution = re.sub(r"^use (rand|regex|md5)\b.*", "", solution, flags=re.MULTILINE)
        test = re.sub(r"#\[test\]\s*fn \w+", "pub fn run", test.replace("#[cfg(test)]", ""))
        program = f"{solution}\n{test}\nfn main() {{ tests::run() }}"
        return language, program, "main.rs", ["rustc --edition=2021 -O main.rs", "./main"]
    if language == "go":
        body = solution.replace(record["import"], "") + test.replace("*testing.T", "*int") + GO_HARNESS
        code = re.sub(r"//.*", "", body)
        known = [
            "fmt",
            "math",
            "math/rand",
            "crypto/md5",
            "reflect",
            "regexp",
            "sort",
            "strconv",
            "strings",
            "time",
        ]
        imports = "".join(
            f'import "{each}"\n' for each in known if re.search(rf"\b{each.split('/')[-1]}\.", code)
        )
        main = f"func main() {{ {re.search(r'func (Test[A-Za-z0-9_]+)', test)[1]}(nil) }}"
        return language, f"package main\n{imports}{body}{main}", "main.go", ["go build main.go", "./main"]
    if language == "javascript":  # Left alone, a failed `console.assert` would only print.
        program = f"console.assert = require('assert');\n{solution}\n{test}"
        return language, program, "main.js", ["node main.js"]
    if language == "java":
        return language, f"{solution}\n{test}", "Main.java", ["javac Main.java", "java Main"]
    program = f"{record['declaration']}{record['canonical_solution']}\n{test}"
    return language, program, "main.cpp", ["g++ -std=gnu++17 -O2 -o main main.cpp", "./main"]


def translated(judge, args):
    def both(record):
        language, program, file, commands = whole_program(record)
        checker = "def check(stdin, expected, got): return True"  # The program's exit status decides.
        grade = judge.grade_sync(solution=program, language=language, cases=[{"stdout": ""}], checker=checker)
        if grade.passed:  # Only a failure needs explaining.
            return record, grade, True
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, file).write_text(program)
            runs = (
                subprocess.run(each.split(), cwd=folder, capture_output=True, timeout=120)
                for each in commands
            )
            return record, grade, not any(run.returncode for run in runs)

    compare("references", both, records(args.path)[args.start :: args.every])


def kattis(judge, args):
    folders = sorted(args.path.glob("tests/default_validator_tests/test_*"))
    agreed = 0
    for folder in folders:
        flags = (folder / "args.txt").read_text().split() if (folder / "args.txt").exists() else []
        tolerance = {
            kind: float(flags[flags.index(flag) + 1])
            for kind in ("absolute", "relative")
            for flag in (f"float_{kind}_tolerance", "float_tolerance")
            if flag in flags
        }
        grade = judge.grade_sync(
            solution="import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())",
            cases=[
                {"stdin": (folder / "user.out").read_bytes(), "stdout": (folder / "judge.ans").read_bytes()}
            ],
            tolerance=tolerance or None,
            ignore_case="case_sensitive" not in flags,
            exact_spacing="space_change_sensitive" in flags,
        )
        agreed += (
            grade.verdict == {42: "passed", 43: "wrong"}[int((folder / "expected_exit_code.txt").read_text())]
        )
    print(f"comparisons: {agreed} of {len(folders)} agree")

    example = args.path / "examples/different"
    cases = [
        {"stdin": path.read_text(), "stdout": path.with_suffix(".ans").read_text()}
        for path in sorted(example.glob("data/*/*.in"))
    ]
    languages = {
        ".c": "c",
        ".cc": "cpp",
        ".go": "go",
        ".java": "java",
        ".js": "js",
        ".py": "py",
        ".rs": "rust",
    }
    verdicts = {"accepted": "passed", "wrong_answer": "wrong", "time_limit_exceeded": "time_limit"}
    verdicts["slow_accepted"] = "time_limit"  # It takes several seconds for each line.
    paths = [
        path
        for path in example.glob("submissions/*/*")
        if path.suffix in languages and "py2" not in path.name
    ]
    for busy in (0, 4 * cores()):
        spin = "import time\nend = time.monotonic() + 180\nwhile time.monotonic() < end: pass"
        spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(busy)]
        try:
            agreed = 0
            for path in paths:
                task = {"solution": path.read_text(), "language": languages[path.suffix], "cases": cases}
                grade = judge.grade_sync(**task, limits={"cpu_time": 1, "timeout": 1})
                agreed += grade.verdict == verdicts[path.parent.name]
                if grade.verdict != verdicts[path.parent.name]:
                    print(f"  {path.name}: {grade.verdict}: {grade.message!r}")
            print(f"programs, beside {busy} busy processes: {agreed} of {len(paths)} get their verdicts")
        finally:
            for spinner in spinners:
                spinner.kill()
                spinner.wait()


def main():
    checks = {check.__name__: check for check in (python, translated, kattis)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=checks)
    parser.add_argument("path", type=Path)
    parser.add_argument("--mutants", type=int, default=0, help="how many changed references to try too")
    parser.add_argument("--only-mutants", action="store_true")
    parser.add_argument("--every", type=int, default=1, help="take only each Nth problem")
    parser.add_argument("--start", type=int, default=0, help="the first problem to take")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # Some references have invalid escapes.
    with Judge() as judge:
        checks[args.check](judge, args)


if __name__ == "__main__":
    main()
