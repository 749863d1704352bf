"""A worker's background threads: they check the store, pick up new models and rules, and expire events."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from wearout.runtime.progress import notes
from wearout.runtime.threads import WORKER
from wearout.serving.gate.watcher import ModelWatcher
from wearout.serving.http.metrics import Metrics
from wearout.serving.reranker import Reranker
from wearout.serving.stores.base import StoreUnavailable

_SECONDS_BETWEEN_RUNS = 0.5
_SECONDS_AFTER_FAILURE = 60
_SECONDS_BETWEEN_EXPIRY_STEPS = 0.005


class BackgroundTasks:
    """Repeats each task in a thread of its own, so that a slow one delays neither requests nor the others."""

    def __init__(self, live: Reranker, metrics: Metrics, watcher: ModelWatcher | None):
        self._live, self._metrics, self._watcher = live, metrics, watcher
        self._stopping = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._check_store()
        self._check_policy()
        tasks = (self._check_store, self._check_model, self._check_policy, self._expire_events)
        # A thread with this name computes on one core, which leaves the others to ranking.
        threads = [threading.Thread(target=self._repeat, args=[task], name=WORKER) for task in tasks]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            for thread in threads:
                thread.join()

    def _repeat(self, task: Callable[[], None]) -> None:
        while not self._stopping.wait(_SECONDS_BETWEEN_RUNS):
            try:
                with suppress(StoreUnavailable):  # `check_store` reports outages.
                    task()
            except Exception:
                notes.exception("A background task failed, and will be tried again in a minute.")
                self._stopping.wait(_SECONDS_AFTER_FAILURE)

    def _check_store(self) -> None:
        self._metrics.set_store_health(self._live.check_store())

    def _check_model(self) -> None:
        if self._watcher is not None:
            if self._watcher.poll():
                self._metrics.reloads.labels("refused" if self._watcher.refusal else "taken").inc()
            self._metrics.model_refused.set(self._watcher.refusal is not None)

    def _check_policy(self) -> None:
        self._live.check_policy()
        self._metrics.policy_refused.set(self._live.policy_refusal is not None)
        self._metrics.count_held(dict.fromkeys(self._live.policy.named_rules, 0))

    def _expire_events(self) -> None:
        for _ in self._live.expiry_steps():
            if self._stopping.wait(_SECONDS_BETWEEN_EXPIRY_STEPS):
                return
