"""Small logs that hold what makes bucketing hard, and comparing diagnoses."""

import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import wearout
from tests.serving.probe import as_events
from wearout.execution.bucketed_log import join
from wearout.io.options import ReadOptions
from wearout.io.tables import log_frame

TINY = "1MB"
T = 1_700_000_000


def feed(rows=12_000, seed=3):
    """In no order, with duplicates and late clicks."""
    frame = wearout.simulate(rows=rows, seed=seed, item_strength=0.4, click_rate=0.1).frame
    frame = frame.drop(pl.selectors.starts_with("true_"))
    return pl.concat([frame, frame.head(200)]).sample(fraction=1, shuffle=True, seed=0)


def events(rows=4000, users=40):
    """Text ids, no lists, clicks with and without a showing, and categories that change or are missing."""
    random = np.random.default_rng(1)
    return pl.DataFrame(
        {
            "user_id": [f"u{user}" for user in random.integers(users, size=rows)],
            "item_id": [f"i{item}" for item in random.zipf(1.3, rows) % 300],
            "timestamp": T + 900 * random.integers(500, size=rows),
            "event": random.choice(["view", "click", "share"], rows, p=[0.7, 0.25, 0.05]),
            "category": random.choice(["a", "b", "c", None], rows, p=[0.1, 0.1, 0.1, 0.7]).tolist(),
        }
    )


def with_strays(frame):
    """With three impressions whose timestamps are 0, 2099 and 9999, in different places."""
    strays = (
        frame.filter(event="view")
        .head(3)
        .with_columns(timestamp=pl.Series([0, 4_070_908_800, 253_402_300_799]))
    )
    return pl.concat([strays[0], frame[:2000], strays[1], frame[2000:], strays[2]])


def app(**settings):
    """An app's events, whose views and outcomes are reported apart, and the options that read it whole."""
    usual = {"rows": 6000, "days": 7, "anonymous_share": 0.5, "hide_rate": 0.05, "unsubscribe_rate": 0.1}
    feed = wearout.simulate(scenario="app", seed=2, **usual | settings)
    users = feed.frame.select(user_id="true_user_id", country="country").unique()
    reading = {"groups": ["tags"], "by": ["kind", "country"], "outcomes": ["revenue", "hide", "unsubscribe"]}
    return as_events(feed.frame), ReadOptions(
        items=feed.items, users=users, identities=feed.identities, **reading
    )


def tiring_app():
    """An app whose users tire so clearly that the diagnosis of a small log advises rules."""
    return app(rows=30_000, production_cap=0, item_strength=0.6, click_rate=0.15, unsubscribe_rate=0.01)


def assert_same_log(buckets, log):
    """The buckets of a log hold what the whole log does."""
    joined = join(list(buckets.buckets))
    assert_frame_equal(*(log_frame(each).cast(pl.String) for each in (joined, log)))
    np.testing.assert_equal(joined.outcome_times, log.outcome_times)
    assert buckets.outline.embeddings is log.embeddings and buckets.outline.reading == log.reading
    assert [list(each.segments) for each in (joined, log)] == [["surface", "kind", "country"]] * 2


def skewed():
    """One user has a million events, and item 0 is in every list."""
    row = np.arange(1_100_000)
    return pl.DataFrame(
        {
            "user_id": np.where(row < 1_000_000, 0, row // 20),
            "item_id": np.where(row % 2, 0, row % 997 + 1),
            "timestamp": T + row % 1_000_000 // 2,
            "clicked": row % 7 == 0,
        }
    )


def assert_same_diagnosis(found, expected):
    """Sums are added in another order, so the last digits may differ."""

    def leaves(value, path=""):
        if not isinstance(value, dict | list):
            return {path: value}
        inner = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, part in inner for key, leaf in leaves(part, f"{path}/{name}").items()}

    found, expected = (leaves(json.loads(each.to_json())) for each in (found, expected))
    assert found.keys() == expected.keys()
    for key, leaf in expected.items():
        assert found[key] == (pytest.approx(leaf, rel=1e-6, abs=1e-9) if isinstance(leaf, float) else leaf), (
            f"{key}: {found[key]} != {leaf}"
        )
