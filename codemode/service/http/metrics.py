"""Prometheus metrics. They observe runs, so those that come over MCP count too."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from codemode import Call, Result
from codemode.runtime.observers import Observer, Subject, status_of

_STATUSES = ("ok", "error", "timeout", "limit", "crashed", "paused", "cancelled", "failed")
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    """No label holds a client's text, so the number of series is fixed."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.active_runs = 0
        ProcessCollector(registry=registry)
        runs = Counter("codemode_runs", "Runs that have ended", ["status"], registry=registry)
        self.runs = {status: runs.labels(status) for status in _STATUSES}
        self.calls = Counter("codemode_calls", "Tool calls that have ended", ["status"], registry=registry)
        self.refusals = Counter("codemode_refusals", "Requests refused", ["code"], registry=registry)
        self.seconds = Histogram(
            "codemode_run_seconds", "Time of a run, with its wait", buckets=_BUCKETS, registry=registry
        )
        self.sessions = Gauge("codemode_sessions", "Open sessions of /v1/sessions", registry=registry)
        active = Gauge("codemode_active_runs", "Runs under way or queued", registry=registry)
        active.set_function(lambda: self.active_runs)

    def __call__(self, subject: Subject) -> Observer:
        return _Tally(self)


class _Tally(Observer):
    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._began = metrics, time.monotonic()
        metrics.active_runs += 1

    def call_ended(self, call: Call) -> None:
        self._metrics.calls.labels(call.status).inc()

    def run_ended(self, outcome: Result | BaseException) -> None:
        self._metrics.active_runs -= 1
        self._metrics.runs[status_of(outcome)].inc()
        self._metrics.seconds.observe(time.monotonic() - self._began)
