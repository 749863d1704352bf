"""Counting and logging what became of the events that clients sent, however many bad ones they send."""

import time
from collections import Counter

from wearout.runtime.progress import notes
from wearout.serving.http.metrics import LONGEST_LABEL, OTHER, BoundedLabels, Metrics
from wearout.serving.messages import Receipt

MOST_EVENT_NAMES = 20
"""How many unknown event names a worker tells apart."""
_SECONDS_BETWEEN_REPEATS = 60


class EventMonitor:
    """Turns receipts into metrics and log lines. Each kind of problem is logged once a minute at most."""

    def __init__(self, metrics: Metrics):
        self._metrics = metrics
        self._by_outcome = list(map(metrics.events.labels, ("accepted", "ignored", "rejected")))
        self._event_names = BoundedLabels(MOST_EVENT_NAMES)
        self._logged_at: dict[str, float] = {}

    def received(self, receipt: Receipt) -> None:
        """Report a batch that was stored, in whole or in part."""
        metrics = self._metrics
        counts = receipt.accepted, receipt.ignored, receipt.rejected_count
        for counter, count in zip(self._by_outcome, counts, strict=True):
            if count:
                counter.inc(count)
        for name in receipt.missing:
            metrics.missing.labels(f"{name} of events").inc()

        for field, count in Counter(rejection.field for rejection in receipt.rejected).items():
            metrics.rejected.labels(field).inc(count)
            reason = next(each.reason for each in receipt.rejected if each.field == field)
            self._warn(f"field {field}", f"Rejected {count:,} of a batch's events. The first: {reason!r}")
        if unlisted := receipt.rejected_count - len(receipt.rejected):
            metrics.rejected.labels(OTHER).inc(unlisted)

        for name, count in receipt.unknown_events.items():
            label = self._event_names(name)
            metrics.unknown.labels(label).inc(count)
            self._warn(
                f"event {label}",
                f"Ignored {count:,} of a batch's events, named {name[:LONGEST_LABEL]!r}. If that means an "
                "impression or a click, add it with --shown-event or --click-event.",
            )

    def refused(self, reason: str) -> None:
        """Report a batch of which nothing could be used."""
        self._metrics.refused_batches.inc()
        self._warn("batch", f"Refused a whole batch of events: {reason!r}")

    def _warn(self, problem: str, message: str) -> None:
        now = time.monotonic()
        if problem not in self._logged_at or now - self._logged_at[problem] >= _SECONDS_BETWEEN_REPEATS:
            self._logged_at[problem] = now
            notes.warning(message)
