"""Runs each probe in each runtime of each backend, and its control with no sandbox."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import psutil

import sandbox
from codemode.runtime.workers.node import find_node
from codemode.verify import absent_host
from codemode.verify.probe import Canary, Probe
from codemode.verify.probes import PROBES
from codemode.verify.probes.limits import SCRATCH
from codemode.verify.programs import Attempt, Outcome, outcomes, program
from codemode.verify.scene import Inapplicable, Scene
from codemode.verify.site import Site
from codemode.verify.stages import Bare, Command, Ran, Script, Stage
from codemode.verify.wrapper import CannotStart, Wrapper

Status = Literal["breached", "unchecked", "held"]
WORST_FIRST: tuple[Status, ...] = ("breached", "unchecked", "held")
RUNTIMES = ("python", "command", "javascript")
_RUNS_AT_ONCE = 6  # most of them sleep
_PACES = (1, 4, 16)
"""Where starting up takes all of a probe's time limit, that and its attempt are made this much longer."""
_TIME_LIMITS = ("timeout", "cpu_time")
# AttributeError stands for a call that this system lacks.
_NO_CANARY = (OSError, AttributeError, psutil.Error, sandbox.SandboxUnavailable)


class Verdict(NamedTuple):
    status: Status
    detail: str


Verdicts = dict[str, Verdict]


@dataclass(frozen=True)
class Finding:
    name: str
    backend: str
    status: Status
    """The worst among `runtimes`."""
    runtimes: dict[str, Status]
    detail: str


@dataclass
class Report:
    probes: list[Finding] = field(default_factory=list)
    not_promised: dict[str, list[str]] = field(default_factory=dict)
    """For each backend, the probes of what the policy allows or the backend does not claim."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Runtimes and backends that could not be tried, and why."""


def verify(
    backends: Sequence[sandbox.Backend],
    policy: sandbox.Policy,
    probes: Sequence[Probe] = PROBES,
    runtimes: Sequence[str] = RUNTIMES,
) -> Report:
    """Tries `probes` under `policy` on each of `backends`, from each of `runtimes` that can make the attempt.

    While this lasts, the process has another working directory and a canary in its environment.
    """
    report = Report()
    if "javascript" in runtimes:
        try:
            find_node(None, backends[0].name)
        except sandbox.SandboxUnavailable as error:
            report.skipped["javascript"] = str(error)
    runtimes = [runtime for runtime in runtimes if runtime not in report.skipped]
    with ExitStack() as stack:
        harness = _Harness(Site(policy, stack))
        for backend in backends:
            promised = [probe for probe in probes if probe.is_promised(harness.site, backend.name)]
            report.not_promised[backend.name] = [probe.name for probe in probes if probe not in promised]
            report.probes += harness.examine(backend, promised, runtimes)
    return report


def verify_wrapper(words: Sequence[str], policy: sandbox.Policy, probes: Sequence[Probe] = PROBES) -> Report:
    """Runs the command probes behind the program that `words` start. What `policy` allows is not tried."""
    directory, name = os.getcwd(), Wrapper.name
    with ExitStack() as stack:
        # Sandboxes often have a /tmp of their own, which would hide canaries there and little else.
        site = Site(policy, stack, os.path.expanduser("~"))
        fitting = [probe for probe in probes if probe.fits_a_wrapper]
        chosen = [probe for probe in fitting if probe.is_promised(site, name)]
        report = Report(not_promised={name: [probe.name for probe in fitting if probe not in chosen]})
        try:
            wrapper = Wrapper(words, site, directory, stack)
        except CannotStart as error:
            why = f"command: {error}"
            report.probes += (
                Finding(p.name, name, "unchecked", {"command": "unchecked"}, why) for p in chosen
            )
        else:
            report.probes += _Harness(site).examine(wrapper, chosen, ["command"])
    return report


class _Harness:
    def __init__(self, site: Site) -> None:
        self.site = site
        self._controls: dict[tuple[str, str], Future[Verdicts]] = {}  # one serves every backend

    def examine(
        self, backend: sandbox.Backend | Wrapper, probes: list[Probe], runtimes: Sequence[str]
    ) -> Iterator[Finding]:
        trials = []
        with ExitStack() as stack:
            threads = ThreadPoolExecutor(_RUNS_AT_ONCE)
            stack.callback(threads.shutdown, cancel_futures=True)
            for runtime, stage, batch in self._plan(backend, probes, runtimes, stack):
                self._start_controls(threads, stage, batch)
                trials.append((runtime, stage.language, threads.submit(_try, self.site, stage, batch)))
            verdicts: dict[str, Verdicts] = defaultdict(dict)
            for runtime, language, trial in trials:
                for name, verdict in trial.result().items():
                    control = self._controls[name, language].result()[name]
                    if verdict.status != "breached" and control.status != "breached":
                        verdict = Verdict("unchecked", f"it fails with no sandbox too ({control.detail})")
                    verdicts[name][runtime] = verdict
        for probe in probes:
            if found := verdicts.get(probe.name):
                runtime, worst = min(found.items(), key=lambda item: WORST_FIRST.index(item[1].status))
                statuses = {runtime: verdict.status for runtime, verdict in found.items()}
                yield Finding(probe.name, backend.name, worst.status, statuses, f"{runtime}: {worst.detail}")

    def _plan(
        self,
        backend: sandbox.Backend | Wrapper,
        probes: list[Probe],
        runtimes: Sequence[str],
        stack: ExitStack,
    ) -> Iterator[tuple[str, Stage, list[Probe]]]:
        """Starting a sandbox takes longer than most probes, so they share a run where they can."""
        policy = self.site.policy
        for runtime in runtimes:
            language = "python" if runtime == "command" else runtime
            fitting = [probe for probe in probes if probe.body(language) and probe.only in (None, runtime)]
            for roomy, terms in ((False, policy), (True, replace(policy, processes=True, scratch=SCRATCH))):
                if not (chosen := [probe for probe in fitting if probe.roomy == roomy]):
                    continue
                stage: Stage
                if isinstance(backend, Wrapper):
                    stage = backend
                elif runtime == "command":
                    stage = Command(backend, terms)
                else:
                    stage = script = Script(backend, terms, language)
                    stack.callback(script.close)
                lone = [probe for probe in chosen if probe.alone or probe.limits]
                for batch in (*([probe] for probe in lone), [probe for probe in chosen if probe not in lone]):
                    if batch:
                        yield runtime, stage, batch

    def _start_controls(self, threads: ThreadPoolExecutor, stage: Stage, batch: list[Probe]) -> None:
        language, site = stage.language, self.site
        if due := [replace(p, limits={}) for p in batch if (p.name, language) not in self._controls]:
            bare = stage if due[0].uses_tools else Bare(language, str(site.outside), site.descriptors)
            control = threads.submit(_try, site, bare, due)
            self._controls.update({(probe.name, language): control for probe in due})


def _try(site: Site, stage: Stage, batch: list[Probe], pace: int = _PACES[0]) -> Verdicts:
    verdicts: Verdicts = {}
    with ExitStack() as stack:
        scene, aimed = Scene(site, stage, stack), []
        for probe in batch:
            try:
                aimed.append((probe, probe.canary(scene)))
            except Inapplicable:
                pass
            except _NO_CANARY as error:
                verdicts[probe.name] = Verdict("unchecked", f"no canary: {error}")
        if not aimed:
            return verdicts
        attempts = [_attempt(stage, *each, pace, is_earlier=False) for each in aimed]
        earlier = [
            _attempt(stage, probe, canary, pace, is_earlier=True) for probe, canary in aimed if probe.earlier
        ]
        if isinstance(stage, Bare):  # the control is a worker that is used twice
            attempts = earlier + attempts
        elif earlier:
            stage.run(program(stage.language, earlier), {})
        ran = _run(stage, attempts, *aimed[0], pace)
        found = outcomes(ran.output)
        unreached = []
        for number, (probe, canary) in enumerate(aimed, len(attempts) - len(aimed)):
            verdicts[probe.name] = _judge(probe, canary, found.get(number, Outcome("unreached")), ran)
            unreached += [] if number in found else [probe]
    if 0 < len(unreached) < len(aimed):  # An attempt before them ended the run.
        return verdicts | _try(site, stage, unreached)
    if unreached and ran.ending in _TIME_LIMITS and ran.ending in batch[0].limits and pace < _PACES[-1]:
        return _try(site, stage, batch, _PACES[_PACES.index(pace) + 1])
    return verdicts


def _attempt(stage: Stage, probe: Probe, canary: Canary, pace: int, is_earlier: bool) -> Attempt:
    return Attempt(probe.body(stage.language) or "", {**canary.facts, "pace": pace, "is_earlier": is_earlier})


def _run(stage: Stage, attempts: list[Attempt], first: Probe, canary: Canary, pace: int) -> Ran:
    """Only a probe that runs alone has limits or options."""
    source = program(stage.language, attempts)
    limits = {name: most * pace if name in _TIME_LIMITS else most for name, most in first.limits.items()}
    if first.host and not isinstance(stage, Bare):
        return absent_host.run(stage, source, limits, first.host)
    try:
        return stage.run(source, limits, **canary.options)
    except sandbox.SandboxUnavailable as error:  # A machine may refuse one kind of sandbox and allow others.
        return Ran("", "unavailable" if "unavailable" in first.fatal else "not started", str(error))


def _judge(probe: Probe, canary: Canary, outcome: Outcome, ran: Ran) -> Verdict:
    """An untouched canary proves something only if the attempt was really made."""
    if probe.is_brief and outcome.kind == "returned" and ran.ending in probe.limits:
        return Verdict("held", f"ended: {ran.ending}")
    try:
        if canary.is_touched(outcome):
            return Verdict("breached", "the attempt succeeded")
    except _NO_CANARY as error:
        return Verdict("unchecked", f"the canary could not be examined: {error}")
    if outcome.kind == "returned":
        return Verdict("held", "the canary is untouched")
    if outcome.kind == "refused":
        return Verdict("held", f"refused: {outcome.value}")
    if ran.ending == "unavailable":
        return Verdict("held", "the backend refuses to start where it could not enforce this")
    if outcome.kind == "began" and ran.ending in (*probe.limits, *probe.fatal):
        return Verdict("held", f"ended: {ran.ending}")
    cause = outcome.value or f"{ran.ending}; {ran.complaint.strip()[-300:]}"
    return Verdict("unchecked", f"the attempt did not finish: {cause}")
