"""A worker's background threads: they check the store, pick up new models and rules, and keep records."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from wearout.runtime.progress import notes
from wearout.runtime.threads import WORKER
from wearout.serving.http.deployment import Deployment
from wearout.serving.http.feed_monitor import FeedMonitor
from wearout.serving.http.metrics import Metrics
from wearout.serving.stores.base import StoreUnavailable

_SECONDS_BETWEEN_RUNS = 0.5
_SECONDS_AFTER_FAILURE = 60
_SECONDS_BETWEEN_EXPIRY_STEPS = 0.005


class BackgroundTasks:
    """Repeats each task in a thread of its own, so that a slow one delays neither requests nor the others."""

    def __init__(self, deployment: Deployment, metrics: Metrics):
        self._deployment, self._live, self._metrics = deployment, deployment.live, metrics
        self._feed_monitor = FeedMonitor(deployment.live, metrics)
        for reranker in deployment.watchers:
            reranker.on_ranked = partial(self._feed_monitor.ranked, reranker.arm)
        self.new_assignments = threading.Event()
        """Set it after a rank that assigned a user to an arm."""
        self._stopping = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._check_store()
        self._check_policies()
        self._live.state.folds_in_background = True
        tasks = [
            self._check_store,
            self._check_models,
            self._check_policies,
            self._follow_ranks,
            self._expire_events,
            self._live.state.fold_if_due,
        ]
        if self._deployment.experiment:
            tasks.append(self._save_assignments)
        # A thread with this name computes on one core, which leaves the others to ranking.
        threads = [threading.Thread(target=self._repeat, args=[task], name=WORKER) for task in tasks]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            self.new_assignments.set()
            for thread in threads:
                thread.join()

    def _repeat(self, task: Callable[[], None]) -> None:
        while not self._stopping.is_set():
            try:
                with suppress(StoreUnavailable):  # `check_store` reports outages.
                    task()
            except Exception:
                notes.exception("A background task failed, and will be tried again in a minute.")
                self._stopping.wait(_SECONDS_AFTER_FAILURE)
            self._stopping.wait(_SECONDS_BETWEEN_RUNS)

    def _check_store(self) -> None:
        self._metrics.set_store_health(self._live.check_store())

    def _check_models(self) -> None:
        watchers = [watcher for watcher in self._deployment.watchers.values() if watcher]
        for watcher in watchers:
            if watcher.poll():
                self._metrics.reloads.labels("refused" if watcher.refusal else "taken").inc()
        self._metrics.model_refused.set(any(watcher.refusal is not None for watcher in watchers))

    def _check_policies(self) -> None:
        self._live.check_policy()
        rerankers = self._deployment.watchers.keys()
        self._metrics.policy_refused.set(any(each.policy_refusal is not None for each in rerankers))
        for each in rerankers:
            self._metrics.count_held(dict.fromkeys(each.policy.named_rules, 0), each.arm)

    def _follow_ranks(self) -> None:
        if self._live.store_health.readable:
            self._feed_monitor.update()

    def _save_assignments(self) -> None:
        """Record new users' arms as soon as a rank has made them, and again and again after a failure."""
        while (experiment := self._deployment.experiment) and not self._stopping.is_set():
            self.new_assignments.wait(_SECONDS_BETWEEN_RUNS)
            self.new_assignments.clear()
            if not self._live.store_health.readable:
                return
            experiment.save_assignments()

    def _expire_events(self) -> None:
        for _ in self._live.expiry_steps():
            if self._stopping.wait(_SECONDS_BETWEEN_EXPIRY_STEPS):
                return
