"""A ranker whose score changes with anything that a ranker can see, and its offline result."""

import numpy as np
import polars as pl

from wearout.api.rank import rank
from wearout.data.log import MINUTE
from wearout.features import far, sweep
from wearout.features.far_plus import SPANS
from wearout.io.options import ReadOptions
from wearout.policies.policy import Policy
from wearout.rankers.base import Ranker, Settings

START = 1_700_000_000_000_000 // MINUTE * MINUTE


class Probe(Ranker):
    name, spans = "probe", (60, 5)

    def __init__(self, *inputs, days=28, features=None, clicks_only=False):
        self._features, self._clicks_only = features or {}, clicks_only
        super().__init__(Settings(retention_days=days), frozenset((*inputs, *self._features)))

    feature_kinds = property(lambda self: self._features)
    clicks_only = property(lambda self: self._clicks_only)
    fit = save = load = None

    def score(self, batch):
        candidates, past, retention = batch.candidates, batch.past, self.settings.retention
        used = [place for place, name in enumerate(far.MEASURED) if self._uses(name)]
        columns = [far.measure(batch, retention)[:, used], batch.item_rates(retention, self.spans).tallies]
        columns += [
            sweep.exposure(batch, past.groups[g], candidates.groups[g], retention)
            for g in sorted(self.groups)
        ]
        columns += [
            getattr(candidates, name) % 97 for name in ("gender", "base_score") if name in self.inputs
        ]
        columns += [candidates.features[name] % 97 for name in self._features]
        columns.append(np.repeat(batch.users % 97, np.diff(batch.offsets)))
        table = np.nan_to_num(
            np.hstack([column.reshape(len(batch), -1) for column in columns], dtype=float), nan=-7
        )
        return (table * np.sqrt(np.arange(2, table.shape[1] + 2))).sum(axis=1)

    def _uses(self, feature):
        return all(column in self.inputs for column in ("category", "age") if feature in far.SOURCES[column])


class AppProbe(Probe):
    """A probe of all that an app's log adds."""

    segments, outcomes = frozenset({"kind", "country"}), frozenset({"revenue", "hide", "unsubscribe"})
    similar_threshold, spans = 0.88, SPANS  # A spilled log has item rates only for these spans.

    def __init__(self):
        of_items = ("category", "published", "tags", "similar", "embedding")
        super().__init__("surface", *of_items, *self.segments, *self.outcomes)

    def score(self, batch):
        candidates, past, scores = batch.candidates, batch.past, super().score(batch)
        scores += sum(candidates.labels(name) % 89 for name in (*self.segments, "surface", "similar"))
        scores += np.diff(candidates.members("tags")[0])
        scores += batch.embeddings.vectors[batch.embeddings.rows_of(candidates.item), 0]
        for user, bounds in enumerate(zip(batch.past_start, batch.past_stop, strict=True)):
            own = past[slice(*bounds)]
            total = (own.members("tags")[1] % 83).sum() + (own.labels("surface") % 79).sum()
            for name in self.outcomes:
                total += own.outcomes[name].astype(float) @ (own.outcome_times[name] % 997)
            scores[batch.offsets[user] : batch.offsets[user + 1]] += total
        return scores


def event(item, minute, user="u", clicked=0, **more):
    row = {"user_id": user, "item_id": item, "timestamp": START + round(minute * MINUTE), "clicked": clicked}
    return row | more


def click(item, minute, user="u", **more):
    return event(item, minute, user, None, event="click", **more)


def frame(events):
    table = pl.DataFrame(events, infer_schema_length=None)
    return table.with_columns(pl.col("event").fill_null("view")) if "event" in table.columns else table


def as_events(rows):
    """An app's rows as its clients would report them: each view, click and outcome apart, and later."""
    ids = ("user_id", "item_id", "impression_id")

    def later(seconds, name, *columns):
        time = pl.col("timestamp") + pl.duration(seconds=seconds)
        return [*ids, time, pl.lit(name).alias("event"), *columns]

    is_late = pl.col("viewed") & (pl.col("position") % 3 == 0)
    parts = [
        rows.select(*later(0, "impression", "position", "surface"), viewed=pl.col("viewed") & ~is_late),
        rows.filter(is_late).select(later(8, "view")),
        rows.filter(clicked=1).select(*ids, timestamp="click_time", event=pl.lit("click")),
        rows.filter(pl.col("revenue") > 0).select(later(900, "purchase", "revenue")),
        rows.filter(hide=1).select(later(20, "hide")),
        rows.filter(unsubscribe=1).select(later(30, "unsubscribe")).drop("item_id", "impression_id"),
    ]
    return pl.concat(parts, how="diagonal_relaxed").with_columns(pl.col("timestamp").dt.epoch("us"))


def offline(ranker, events, user, items, minute, policy=None, /, **reading):
    """The scores of `wearout rank`, by item."""
    asked = pl.DataFrame([event(item, minute, user) for item in items]).drop("clicked")
    ranked = rank(ranker, asked, frame(events), policy or Policy(), ReadOptions(**reading))
    return dict(zip(items, ranked["score"], strict=True))


def online(live, user, items, minute, **more):
    ranking = live.rank(user, list(items), timestamp=START + round(minute * MINUTE), **more)
    assert not ranking.degraded
    return {item.item_id: item.score for item in ranking}
