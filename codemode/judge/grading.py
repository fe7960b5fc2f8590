"""Takes a task to its grade: against tests, or case by case."""

import re
import socket
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import sandbox
from codemode.judge.grade import CaseGrade, Grade, Verdict
from codemode.judge.guest import values
from codemode.judge.jobs import Jobs, breach, ending, graded
from codemode.judge.kinds import Kind, tier_for
from codemode.judge.outputs import difference
from codemode.judge.programs import COMPILER_LIMITS, Program, succeeded
from codemode.judge.task import MIB, BadTask, Case, Task
from codemode.judge.worker import Worker

_ARRAY = b'["ndarray",'  # Only a worker with the packages can read one.
_TESTS_AT_LEAST = {"cpu_time": 60, "memory": 2048 * MIB, "processes": 128, "output": 64 * MIB}


def grade(jobs: Jobs, task: Task) -> Grade:
    if task.cases:
        return _grade_cases(jobs, task)
    if not task.tests:
        return Grade("error", "no test ran: the tests are empty", together=task.together)
    outcome = _run_together(jobs, task) if task.together else _run_apart(jobs, task)
    return Grade(**vars(outcome), score=float(outcome.passed), together=task.together)


def _trusted_limits(limits: sandbox.Limits) -> sandbox.Limits:
    """Tests and checkers may do more work than the solution is allowed, such as to run a reference."""
    raised: dict[str, Any] = {
        name: None if (own := getattr(limits, name)) is None else max(own, least)
        for name, least in _TESTS_AT_LEAST.items()
    }
    return sandbox.Limits(**raised, timeout=raised["cpu_time"] and min(2 * raised["cpu_time"], 2**61))


def _reported(worker: Worker, *expected: Verdict) -> tuple[Verdict, bytes]:
    """What the worker said, if it was one of the verdicts that it may give."""
    if not (report := worker.report()):
        return "error", f"the solution did not finish: {ending(worker)}".encode()
    return (report[0], report[1]) if report[0] in expected else ("error", report[1])


def _check_task(worker: Worker) -> None:
    """Raises if the worker that runs the task's own code has found that to be at fault."""
    if (report := worker.report()) and report[0] == "bad_task":
        raise BadTask(_words(report[1]))


def _words(body: bytes) -> str:
    return body[:8192].decode(errors="replace")


def _tests_job(role: str, task: Task) -> dict[str, Any]:
    return {"role": role, "setup": task.setup, "tests": task.tests, "entry_point": task.entry_point}


def _run_apart(jobs: Jobs, task: Task) -> CaseGrade:
    tiers = [tier_for(task.solution), tier_for(f"{task.setup}\n{task.tests}", is_tests=True)]
    if "packages" in tiers:  # Either side may send the other an array.
        tiers = ["packages", "packages"]
    untrusted, trusted = Kind(tiers[0]), Kind(tiers[1], is_trusted=True)
    for kind in (untrusted, trusted):
        jobs.sandboxes.source(kind).prepare()
    with ExitStack() as workers:
        ours, theirs = socket.socketpair()
        with ours, theirs:  # Once the host has let go, either side sees the other's end.
            ours.setblocking(True)
            theirs.setblocking(True)
            job, limits = _tests_job("run_apart", task), _trusted_limits(task.limits)
            tests = workers.enter_context(jobs.started(trusted, job, ours.fileno(), limits))
            job = {"role": "serve", "solution": task.solution}
            solution = workers.enter_context(jobs.started(untrusted, job, theirs.fileno(), task.limits))
        jobs.watch(solution, tests)
        _check_task(tests)
        if passed := breach(tests):
            return graded(solution, passed[0], f"the tests' process passed a limit: {passed[1]}")
        if not (report := tests.report()):
            return graded(solution, "error", f"the tests did not run to their end: {ending(tests)}")
        if report[0] == "lost":
            solution.await_exit()
            jobs.check_machine(solution)
            return graded(solution, "error", f"the solution ended before the tests did: {ending(solution)}")
        verdict, body = _reported(tests, "passed", "wrong", "compile_error")
        return graded(solution, verdict, _words(body))


def _run_together(jobs: Jobs, task: Task) -> CaseGrade:
    kind = Kind(tier_for(f"{task.setup}\n{task.solution}\n{task.tests}", is_tests=True))
    job = _tests_job("run_together", task) | {"solution": task.solution}
    with jobs.finished(kind, job, b"", task.limits) as worker:
        _check_task(worker)
        verdict, body = _reported(worker, "passed", "wrong", "compile_error")
        return graded(worker, verdict, _words(body))


def _grade_cases(jobs: Jobs, task: Task) -> Grade:
    program = Program(jobs, task.language, task.solution)
    if program.is_compiled and (failure := _compile(jobs, task, program)) is not None:
        return failure
    cases: list[CaseGrade] = []
    for case in task.cases:
        cases.append(outcome := (_call if case.is_call else _run)(jobs, task, program, case))
        is_suspect = len(cases) == 1 and outcome.verdict == "error" and not program.is_compiled
        if is_suspect and (failure := _compile(jobs, task, program)) is not None:
            return failure  # Checking first would cost every right solution a process.
        if not (outcome.passed or task.all_cases):
            break
    number, first = next(((n, each) for n, each in enumerate(cases, 1) if not each.passed), (0, cases[-1]))
    whole = replace(
        first,
        message=f"case {number}: {first.message}" if number else "",
        cpu_time=max(each.cpu_time for each in cases),
        peak_memory=max(each.peak_memory for each in cases),
    )
    return Grade(**vars(whole), score=sum(map(bool, cases)) / len(task.cases), cases=tuple(cases))


def _compile(jobs: Jobs, task: Task, program: Program) -> Grade | None:
    """The grade, if the source does not compile."""
    if task.language == "python":
        job = {"role": "check_syntax", "solution": task.solution}
        with jobs.finished(program.kind, job, b"", COMPILER_LIMITS) as worker:
            verdict, body = _reported(worker, "passed")
            if verdict == "passed" and not worker.limit:
                return None
    else:
        with program.compiling() as worker:
            if succeeded(worker):
                return None
            body = bytes(worker.stderr or worker.stdout) or ending(worker).encode()
    passed = breach(worker)
    message = f"the compiler passed a limit: {passed[1]}" if passed else _words(body[:4096]).strip()
    return Grade("compile_error", message, stderr=graded(worker, "compile_error", "").stderr)


def _complaint(worker: Worker) -> str:
    """The line of standard error that most likely says what went wrong. It decides no verdict."""
    lines = _words(bytes(worker.stderr[-4096:])).strip().splitlines() or [""]
    return ([line for line in lines if re.search("Error|Exception|panic", line)] or lines)[-1][:300]


def _run(jobs: Jobs, task: Task, program: Program, case: Case) -> CaseGrade:
    with program.running(case.given, task.limits) as worker:
        if not succeeded(worker):
            return graded(worker, "error", f"{ending(worker)}: {_complaint(worker)}".removesuffix(": "))
    if task.checker is not None:
        texts = (
            values.dumps(each.decode(errors="replace")) for each in (case.given, case.expected, worker.stdout)
        )
        return graded(worker, *_compare(jobs, task, *texts))
    problem = difference(case.expected, bytes(worker.stdout), task)
    return graded(worker, "wrong" if problem else "passed", problem or "")


def _call(jobs: Jobs, task: Task, program: Program, case: Case) -> CaseGrade:
    job = {"role": "call", "solution": task.solution, "entry_point": task.entry_point}
    kind = Kind("packages") if _ARRAY in case.given else program.kind
    with jobs.finished(kind, job, case.given, task.limits) as worker:
        verdict, body = _reported(worker, "passed")
    if verdict != "passed" or worker.limit:
        return graded(worker, "error", _words(body))
    if body == case.expected and task.checker is None:
        return graded(worker, "passed", "")
    return graded(worker, *_compare(jobs, task, case.given, case.expected, body))


def _compare(jobs: Jobs, task: Task, given: bytes, expected: bytes, got: bytes) -> tuple[Verdict, str]:
    """In a sandbox, since a hostile value can take any amount of time and memory to read."""
    job = {
        "role": "compare", "given": given, "expected": expected, "got": got,
        "checker": task.checker, "tolerance": task.tolerance,
    }  # fmt: skip
    has_array = any(_ARRAY in value for value in (given, expected, got))
    kind = Kind("packages" if has_array else tier_for(task.checker or ""), is_trusted=True)
    with jobs.finished(kind, job, b"", _trusted_limits(task.limits)) as worker:
        if passed := breach(worker):
            return passed[0], f"comparing its result passed a limit: {passed[1]}"
        if not worker.report():
            return "error", f"its result could not be compared: {ending(worker)}"
        _check_task(worker)
        verdict, body = _reported(worker, "passed", "wrong")
        return verdict, _words(body)
