"""The service's Prometheus metrics. With several workers, each reply covers them all."""

import os
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from wearout.serving.http.health import STORE_PROBLEMS, store_problems
from wearout.serving.state.health import StoreHealth

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""The environment variable that names the folder in which several workers share their metrics."""
OTHER, LONGEST_LABEL = "(other)", 64
_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class BoundedLabels:
    """Turns texts that clients chose into label values, of which each costs Prometheus a time series."""

    def __init__(self, most: int):
        self._most, self._known = most, set[str]()

    def __call__(self, text: str) -> str:
        """The text's start, or `OTHER` once that many other texts have been seen."""
        label = text[:LONGEST_LABEL]
        if len(self._known) < self._most:
            self._known.add(label)
        return label if label in self._known else OTHER


class Metrics:
    """One worker's counters and gauges."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._seconds = Histogram(
            "wearout_request_seconds",
            "Time to answer a request.",
            ["route", "status"],
            buckets=_BUCKETS,
            registry=self._registry,
        )
        self._seconds_by_labels: dict[tuple[str, int], Histogram] = {}
        self.events = self._counter("events", "Events received, by what became of them.", "outcome")
        self.rejected = self._counter("rejected_events", "Invalid events, by the field at fault.", "field")
        self.refused_batches = self._counter("refused_batches", "Batches without one usable event.")
        self.unknown = self._counter("unknown_events", "Events ignored for an unknown name.", "event")
        self.degraded = self._counter("degraded_ranks", "Ranks that were answered without the store.")
        self.missing = self._counter("missing_inputs", "Calls that lacked an input of the model.", "input")
        self.reloads = self._counter("model_reloads", "New models found, by what became of them.", "outcome")
        self.model_refused = self._gauge("model_refused", "1 while the folder's model is not the served one.")
        self._held = self._counter("rule_held", "Candidates that a rule demoted or dropped.", "rule")
        self._held_by_rule: dict[str, Counter] = {}
        self.policy_refused = self._gauge("policy_refused", "1 while the policy file is not the one in use.")
        self.arm_ranks = self._counter("arm_ranks", "Ranks that each arm of an experiment answered.", "arm")
        feed = ("arm", "surface")
        self.impressions = self._counter("impressions", "Impressions of the monitored ranks.", *feed)
        self.repeats = self._counter("repeat_impressions", "Those of items that the user had seen.", *feed)
        self.clicks = self._counter("clicks", "Clicks on the monitored impressions.", *feed)
        self.predicted_clicks = self._counter("predicted_clicks", "Clicks that the model expected.", *feed)
        self._store_up = self._gauge("store_up", "1 while the store takes both reads and writes.")
        self._store_problem = self._gauge("store_problem", "1 while the store has this problem.", "problem")

    def answered(self, route: str, status: int, seconds: float) -> None:
        """Count a request."""
        if (route, status) not in self._seconds_by_labels:  # Faster than calling `labels` each time.
            self._seconds_by_labels[route, status] = self._seconds.labels(route, status)
        self._seconds_by_labels[route, status].observe(seconds)

    def count_held(self, held: Mapping[str, int], arm: str | None) -> None:
        """Count the candidates that each named rule has held."""
        for name, count in held.items():
            rule = name if arm is None else f"{arm}: {name}"
            if rule not in self._held_by_rule:
                self._held_by_rule[rule] = self._held.labels(rule)
            self._held_by_rule[rule].inc(count)

    def set_store_health(self, health: StoreHealth) -> None:
        self._store_up.set(health.readable and health.writable)
        present = store_problems(health)
        for problem in STORE_PROBLEMS:
            self._store_problem.labels(problem).set(problem in present)

    def text(self) -> bytes:
        """All metrics, in Prometheus's text format."""
        if SHARED_FOLDER not in os.environ:
            return generate_latest(self._registry)
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)
        return generate_latest(registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"wearout_{name}", meaning, labels, registry=self._registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(
            f"wearout_{name}", meaning, labels, multiprocess_mode="mostrecent", registry=self._registry
        )
