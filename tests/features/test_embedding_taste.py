from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import wearout
from wearout.data.log import HOUR
from wearout.features.batch import Batch
from wearout.features.embedding_taste import EmbeddingTaste
from wearout.features.key_exposure import KeyValues, value_exposure
from wearout.features.sweep import MAX_EVENTS

RETENTION = 5 * HOUR
TAGS = [["a"], ["a", "b"], ["c", "b", "a"], None, ["c"], ["b", "d"]]


@pytest.fixture(scope="module")
def log():
    """Clicks come up to seven hours late, which is after their impression has expired."""
    random = np.random.default_rng(0)
    user, item, hour = np.unique(random.integers([3, 6, 40], size=(200, 3)), axis=0).T
    frame = pl.DataFrame({"user_id": user, "item_id": item, "timestamp": 1_700_000_000 + 3600 * hour})
    frame = frame.with_columns(
        clicked=random.random(len(user)) < 0.4, delay=random.integers(8, size=len(user))
    )
    frame = frame.with_columns(
        click_time=pl.when("clicked").then(pl.col("timestamp") + 3600 * pl.col("delay"))
    )
    vectors = [*random.normal(size=(5, 4)).tolist(), None]
    items = pl.DataFrame({"item_id": range(6), "embedding": vectors, "tags": TAGS})
    return wearout.read_log(frame, items=items, groups=["tags"])


def visible(log, row):
    """Masks of the clicks and of the impressions that a row can see."""
    now = log.time[row]
    shown = (log.user.codes == log.user.codes[row]) & (log.time < now) & (log.time >= now - RETENTION)
    return shown & (log.click_time < now), shown


def test_embedding_features_equal_a_plain_sum_over_the_other_items(log):
    taste, rows = EmbeddingTaste.fit(log.embeddings, log.item.keys()), log.embeddings.rows_of(log.item.keys())
    vectors = (log.embeddings.vectors[rows] - taste.centre) * (rows >= 0)[:, None]
    expected, own_counts = np.empty((2, 2, len(log)))
    for row in range(len(log)):
        same = log.item.codes == log.item.codes[row]
        for kind, events in enumerate(visible(log, row)):
            others, own_counts[kind, row] = events & ~same & (rows >= 0), (events & same).sum()
            expected[kind, row] = (vectors[others] @ vectors[row]).sum() / (others.sum() + 10 * (1 + kind))
    found = taste.measure(Batch.of(log), RETENTION, 0.5, own_counts)
    np.testing.assert_allclose(np.log([*found.values()]), expected / taste.spread, atol=1e-4)


def test_embedding_features_see_no_more_events_than_the_sweep(log):
    row = np.arange(MAX_EVENTS + 5001)
    frame = pl.DataFrame(
        {"user_id": 1, "item_id": row // 5001, "timestamp": 1_700_000_000 + row, "clicked": 1}
    )
    taste = EmbeddingTaste.fit(log.embeddings, log.item.keys())

    def of_last_row(rows):
        batch = replace(Batch.of(wearout.read_log(rows)), embeddings=log.embeddings)
        return [each[-1] for each in taste.measure(batch, 24 * HOUR, 0.5, np.zeros((2, len(rows)))).values()]

    assert of_last_row(frame) == of_last_row(frame.tail(MAX_EVENTS + 1)) != of_last_row(frame.tail(1000))


def test_an_event_counts_for_each_of_its_tags(log):
    batch, tags = Batch.of(log), [TAGS[item] or [] for item in log.item.decode()]
    values = KeyValues.of(batch.candidates, "tags", every_value=True)
    found = values.reduce(np.add, value_exposure(batch, "tags", values, True, RETENTION)[:, :2], 0)
    for row in range(len(log)):
        shared = np.array([len({*own} & {*tags[row]}) for own in tags])
        clicks, shown = visible(log, row)
        assert found[row].tolist() == [shared[shown].sum(), shared[clicks].sum()]
