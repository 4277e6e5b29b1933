"""The metrics of what a replica's runs and completions have used, and of how runs have ended."""

import re

import msgspec
from prometheus_client import CollectorRegistry, Counter

from soba.core.results import Result, Usage
from soba.hub.runs import RunRow

_MAX_CODES = 100
"""A machine chooses its error codes, and each new label takes memory for ever."""


class UsageMetrics:
    """Counts tokens, dollars and endings. No label names an app or a user."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(name, description, labels, registry=registry)

        self._runs = counter("soba_runs", "Runs that have ended", "status", "cost_class")
        self._endings = counter("soba_run_endings", "Ended runs by cause", "code", "cost_class")
        self._tokens = counter("soba_tokens", "Reported tokens", "direction", "cost_class")
        self._cost = counter("soba_cost_dollars", "Known cost in US dollars", "cost_class")
        self._codes: set[str] = set()

    def count_run(self, run: RunRow) -> None:
        """Count a run that has just ended."""
        self._runs.labels(run.status, run.cost_class).inc()
        result = msgspec.json.decode(run.result, type=Result) if run.result else None
        code = result.error.code if result and result.error else run.status
        if len(self._codes) < _MAX_CODES and re.fullmatch(r"[a-z_]{1,32}", code):
            self._codes.add(code)
        self._endings.labels(code if code in self._codes else "other", run.cost_class).inc()
        if result:
            self.count_usage(run.cost_class, result.usage, result.cost)

    def count_usage(self, cost_class: str, usage: Usage, cost: float | None) -> None:
        """Count tokens and a cost, which a machine may have misreported."""
        for direction, tokens in (("input", usage.input_tokens), ("output", usage.output_tokens)):
            self._tokens.labels(direction, cost_class).inc(max(0, min(tokens, 10**12)))
        self._cost.labels(cost_class).inc(max(0, min(cost or 0, 1e6)))
