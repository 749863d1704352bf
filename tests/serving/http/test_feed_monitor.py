from functools import partial

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import wearout
from tests.serving.probe import START
from wearout.data.log import DAY, MINUTE
from wearout.serving.http import feed_monitor
from wearout.serving.http.feed_monitor import FeedMonitor
from wearout.serving.http.metrics import Metrics


class Monitored:
    """A `ctr` model whose ranks are monitored, by a clock that moves only at each `counts`."""

    def __init__(self, monkeypatch):
        self.live = wearout.Reranker(wearout.train(wearout.simulate(rows=2000).frame, "ctr"))
        self._metrics, self._clock = Metrics(), 8.0
        self._monitor = FeedMonitor(self.live, self._metrics)
        self.live.on_ranked = partial(self._monitor.ranked, "new")
        monkeypatch.setattr(feed_monitor, "monotonic", lambda: self._clock)

    def report(self, item, minutes, event="view", user="u", **columns):
        time = START + int(minutes * MINUTE)
        self.live.record({"user_id": user, "item_id": item, "timestamp": time, "event": event} | columns)

    def counts(self, name):
        """The metric's values by surface."""
        self._clock *= 2
        self._monitor.update()
        families = text_string_to_metric_families(self._metrics.text().decode())
        samples = [
            each for family in families for each in family.samples if each.name == f"wearout_{name}_total"
        ]
        assert all(each.labels["arm"] == "new" for each in samples)
        return {each.labels["surface"]: each.value for each in samples}


@pytest.fixture
def feed(monkeypatch):
    return Monitored(monkeypatch)


def test_what_was_shown_of_a_rank_is_counted_once_with_its_late_clicks(feed):
    feed.report("seen", -3 * DAY / MINUTE, "view")
    ranking = feed.live.rank("u", ["seen", "fresh", "unshown"], timestamp=START + 400_000, surface="home")
    assert feed.counts("impressions") == {}
    for _ in range(2):
        for item in ("seen", "fresh", "not ranked"):
            feed.report(item, 0)
        feed.report("unshown", 1, surface="push")
        assert (feed.counts("impressions"), feed.counts("clicks")) == ({"home": 2}, {"home": 0})
    for _ in range(2):
        feed.report("fresh", 12, "click")
        assert feed.counts("clicks") == {"home": 1}
    scores = np.array([item.score for item in ranking if item.item_id != "unshown"])
    assert feed.counts("predicted_clicks")["home"] == pytest.approx(
        feed.live.ranker.click_probability(scores).sum()
    )
    assert feed.counts("repeat_impressions") == {"home": 1}


def test_an_impression_belongs_to_one_rank_and_may_name_the_surface_itself(feed):
    for minute in (0, 1, 2):
        feed.live.rank("u", ["a"], timestamp=START + minute * MINUTE)
    for minute in (1, 2, 30):
        feed.report("a", minute, surface="related")
    assert (feed.counts("impressions"), feed.counts("repeat_impressions")) == ({"related": 2}, {"related": 1})


def test_a_linked_id_is_followed_to_its_person_and_unviewed_rows_do_not_count(feed):
    feed.live.rank("phone", ["a", "b"], timestamp=START)
    feed.report("a", 0, user="phone")
    feed.report("b", 0, user="phone", viewed=False)
    feed.live.record_identities({"anonymous_id": "phone", "user_id": "u"})
    assert feed.counts("impressions") == {"": 1}
    feed.report("a", 1, "click")
    assert feed.counts("clicks") == {"": 1}


def test_labels_and_work_are_bounded(feed, monkeypatch):
    monkeypatch.setattr(feed_monitor, "_BURST", 29.5)
    for user in range(50):
        feed.live.rank(user, ["a"], timestamp=START, surface=f"page {user}")
        feed.report("a", 0, user=user)
    counts = feed.counts("impressions")
    assert len(counts) == 21 and counts["(other)"] == 10
